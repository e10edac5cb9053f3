"""Resolve the callee or the operands of a frame's current instruction, from its bytecode and its variables.

Native code such as PyAV, OpenCV and NumPy has no Python frame, so these names are the only way to identify it.
"""

import bisect
import dis
import functools
import inspect
import sys
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from dldoctor.capture.metadata import arrays
from dldoctor.capture.sampling.frames import FrameSnapshot

_VARIABLE_LOAD_PREFIXES = ("LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME", "STORE_FAST_LOAD_FAST")
_ARRAY_METHODS = (set(dir(np.ndarray)) | set(dir(torch.Tensor))) - set(dir(dict)) - set(dir(str)) - {"sort"}
_NDARRAY = "numpy.ndarray"
# Subclasses precede their base classes.
_ARRAY_CLASS_NAMES = {np.memmap: "numpy.memmap", np.ndarray: _NDARRAY, torch.Tensor: "torch.Tensor"}
_DECODER_PREFIXES = ("cv2.im", "av.")
_UNBOUND = object()
# A source position is encoded as line * _LINE_STRIDE + column.
_LINE_STRIDE = 100_000

_AttributeChain = list[str]
"""A dotted expression, such as ["self", "reader", "read"]."""


class _Disassembly(NamedTuple):
    """Instructions as parallel lists. One object per instruction would trigger a full garbage collection."""

    offsets: list[int]
    opnames: list[str]
    arguments: list[Any]
    start_positions: list[int]
    end_positions: list[int]


def resolve_referenced_names(snapshot: FrameSnapshot) -> list[str]:
    """Return dotted names such as "cv2.imread" for the instruction of `snapshot`: its callee, or else its operands."""
    code = _disassemble(snapshot.code)
    current_index = max(bisect.bisect_right(code.offsets, snapshot.offset) - 1, 0)
    opname = code.opnames[current_index]
    start = code.start_positions[current_index]
    end = code.end_positions[current_index]
    if opname in ("FOR_ITER", "JUMP_BACKWARD"):  # In some Python versions their span is the whole loop.
        start, end = _get_line_span(start // _LINE_STRIDE)
    indices = [
        index
        for index in range(len(code.offsets))
        if start <= code.start_positions[index] and code.end_positions[index] <= end
    ]
    chains = _find_attribute_chains(code, indices)
    if "CALL" in opname:
        callee_attributes = [
            code.arguments[index]
            for index in indices
            if code.opnames[index] == "LOAD_ATTR" and code.start_positions[index] == start
        ]
        if callee := _resolve_callee(snapshot, chains, callee_attributes):
            return [callee]
    names = list(filter(None, (_resolve_chain_name(snapshot, chain) for chain in chains)))
    if opname in ("BINARY_OP", "COMPARE_OP") and any(name.startswith(_DECODER_PREFIXES) for name in names):
        return [_NDARRAY]  # Arithmetic on a decoder's result is not decoding.
    return names


def get_line_values(snapshot: FrameSnapshot) -> list[Any]:
    """Return the variables on the line of `snapshot`, and their attributes that resolve without running code."""
    code = _disassemble(snapshot.code)
    start, end = _get_line_span(snapshot.line)
    indices = [index for index, position in enumerate(code.start_positions) if start <= position <= end]
    values = []
    for chain in _find_attribute_chains(code, indices):
        values += _resolve_chain_values(snapshot, chain)
    return values


def get_dotted_name(value: Any) -> str:
    """Return the dotted name of `value` if it is a module, class or function, otherwise that of its class."""
    # isinstance() would read `value.__class__`, which runs code in a proxy object.
    if issubclass(type(value), ModuleType):
        return str(value.__name__)
    for cls, class_name in _ARRAY_CLASS_NAMES.items():
        if issubclass(type(value), cls):
            return class_name
    if arrays.is_image(value):  # A decoded image retains the class of its file format.
        return "PIL.Image.Image"
    if inspect.isfunction(value):
        value = inspect.unwrap(value)
    definition = value if isinstance(value, type) or inspect.isroutine(value) else type(value)
    owner = getattr(definition, "__objclass__", definition)
    module = getattr(owner, "__module__", None) or _infer_builtin_module(definition)
    return f"{module}.{getattr(definition, '__qualname__', '')}"


def _infer_builtin_module(function: Any) -> str:
    """Return the module of a native `function` that has no `__module__`, as is the case in OpenCV."""
    cv2_namespace = getattr(sys.modules.get("cv2"), "__dict__", {})
    cv2_function = cv2_namespace.get(getattr(function, "__name__", None))
    if function in (cv2_function, getattr(cv2_function, "__wrapped__", None)):
        return "cv2"
    return type(getattr(function, "__self__", None)).__module__


def _resolve_callee(snapshot: FrameSnapshot, chains: list[_AttributeChain], callee_attributes: list[str]) -> str | None:
    """Return the callee of the call expression that contains `chains` and loads `callee_attributes`."""
    is_plain_chain = bool(chains) and chains[0][1:] == callee_attributes
    # A method of an intermediate result, as in cv2.imread(path).astype(float).
    if callee_attributes and not is_plain_chain and callee_attributes[-1] in _ARRAY_METHODS:
        return f"{_NDARRAY}.{callee_attributes[-1]}"
    return _resolve_chain_name(snapshot, chains[0]) if chains else None


def _resolve_chain_name(snapshot: FrameSnapshot, chain: _AttributeChain) -> str | None:
    values = _resolve_chain_values(snapshot, chain)
    if not values:
        return None
    if len(values) > 1 and (inspect.isroutine(values[-1]) or inspect.isdatadescriptor(values[-1])):
        owner_class = type(values[-2])
        # A method or a module-level function is named through its owner. A function stored in an instance
        # attribute keeps its own name.
        if issubclass(owner_class, ModuleType | type) or hasattr(owner_class, chain[len(values) - 1]):
            values.pop()
    return ".".join([get_dotted_name(values[-1]), *chain[len(values) :]])


def _resolve_chain_values(snapshot: FrameSnapshot, chain: _AttributeChain) -> list[Any]:
    """Return the value of each prefix of `chain`, up to the first that cannot be resolved statically."""
    variable, *attributes = chain
    namespace = next((namespace for namespace in snapshot.namespaces if variable in namespace), None)
    if namespace is None:
        return []
    values = [namespace[variable]]
    for attribute in attributes:
        value = inspect.getattr_static(values[-1], attribute, _UNBOUND)
        if value is _UNBOUND:
            break
        values.append(value)
    return values


def _find_attribute_chains(code: _Disassembly, indices: list[int]) -> list[_AttributeChain]:
    """Return the dotted expressions that the instructions at `indices` load, in execution order."""
    chains: list[_AttributeChain] = []
    in_chain = False
    for index in indices:
        opname = code.opnames[index]
        argument = code.arguments[index]
        if opname.startswith(_VARIABLE_LOAD_PREFIXES):
            variables = argument if isinstance(argument, tuple) else (argument,)  # A superinstruction has two.
            chains += [[variable] for variable in variables]
            in_chain = True
        elif opname == "LOAD_ATTR" and in_chain:
            chains[-1].append(argument)
        elif opname not in ("PUSH_NULL", "EXTENDED_ARG"):
            in_chain = False
    return chains


def _get_line_span(line: int) -> tuple[int, int]:
    """Return the first and the last encoded position on `line`."""
    return line * _LINE_STRIDE, (line + 1) * _LINE_STRIDE - 1


@functools.lru_cache(maxsize=512)
def _disassemble(code: CodeType) -> _Disassembly:
    disassembly = _Disassembly([], [], [], [], [])
    line = 0
    for instruction in dis.get_instructions(code):
        line = instruction.line_number or line
        start_line, end_line, start_column, end_column = instruction.positions or dis.Positions()
        disassembly.offsets.append(instruction.offset)
        disassembly.opnames.append(instruction.opname)
        disassembly.arguments.append(instruction.argval)
        disassembly.start_positions.append((start_line or line) * _LINE_STRIDE + (start_column or 0))
        disassembly.end_positions.append((end_line or line) * _LINE_STRIDE + (end_column or 0))
    return disassembly
