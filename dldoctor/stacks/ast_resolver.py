"""Resolve the callees and operands of a source line, for external stacks that have only a file and a line number.

Native code such as PyAV, OpenCV and NumPy has no Python frame. Its name is inferred from the file's imports, and by
tracing each variable back to the call that produced its value.
"""

import ast
from collections import defaultdict
from typing import NamedTuple

_NDARRAY = "numpy.ndarray"
_ARRAY_LIBRARY_PREFIXES = ("numpy.", "torch.", "torchvision.", "cv2.", "scipy.", "skimage.")
_ARRAY_RETURNING_FUNCTIONS = {"imread", "to_ndarray", "asnumpy", "numpy", "read", "retrieve", "data"}
# Like constructors, these return an object of the same library.
_HANDLE_RETURNING_FUNCTIONS = {
    "open",
    "memmap",
    "connect",
    "begin",
    "socket",
    "decode",
    "demux",
    "reformat",
    "get_batch",
}
_ITERATOR_CONSUMERS = {"next", "list", "tuple", "enumerate", "zip", "iter", "islice"}
# Method names that identify the receiver's type when it cannot be traced, as for a function parameter.
_OWNER_BY_METHOD = {
    **dict.fromkeys(["to_ndarray", "to_image", "reformat", "demux"], "av"),
    **dict.fromkeys(["get_batch", "asnumpy"], "decord"),
    **dict.fromkeys(["grab", "retrieve"], "cv2.VideoCapture"),
    **dict.fromkeys(["recv", "recv_into", "sendall"], "socket.socket"),
    **dict.fromkeys(
        ["astype", "float", "half", "to", "permute", "reshape", "transpose", "contiguous", "clone", "mean",
         "std", "clamp", "clamp_", "flip", "div", "div_", "sub", "sub_", "mul", "mul_", "add_", "repeat"],
        _NDARRAY,
    ),
}  # fmt: skip
_UINT8_MAX = 255
_MAX_DEPTH = 12
# A step that branches adds more than 1 to the depth, which bounds the size of the search.
_BINARY_OPERATION_DEPTH = 2
_INSTANCE_ATTRIBUTE_DEPTH = 4

_Definition = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
_Scope = ast.Module | _Definition


class _Binding(NamedTuple):
    first_line: int
    """The first line on which the binding is in effect."""
    value: ast.expr | None
    """None for a function parameter."""


class AstResolver:
    """An index of the imports, bindings and expressions of one module."""

    def __init__(self, tree: ast.Module) -> None:
        self._tree = tree
        self._imports = {"open": "builtins.open", "print": "builtins.print"}
        self._expressions_by_line: dict[int, list[ast.expr]] = defaultdict(list)
        self._definitions: list[_Definition] = []
        self._bindings: dict[tuple[_Scope, str], list[_Binding]] = defaultdict(list)
        for node in ast.walk(tree):  # Breadth first, so a definition is indexed before its contents.
            self._index_node(node)

    def get_class_name(self, line: int) -> str | None:
        """Return the name of the innermost class that contains `line`, or None."""
        classes = self._get_enclosing_classes(line)
        return classes[0].name if classes else None

    def resolve_referenced_names(self, line: int) -> tuple[str, ...]:
        """Return the distinct dotted names, such as "cv2.imread", of the callees and operands on `line`."""
        names = map(self._resolve_operation, self._expressions_by_line.get(line, []))
        return tuple(dict.fromkeys(name for name in names if name))

    def _index_node(self, node: ast.AST) -> None:
        match node:
            case ast.Import(aliases):
                for alias in aliases:
                    if alias.asname:
                        self._imports[alias.asname] = alias.name
                    else:
                        package = alias.name.partition(".")[0]
                        self._imports[package] = package
            case ast.ImportFrom(str(module), aliases, 0):
                for alias in aliases:
                    self._imports[alias.asname or alias.name] = f"{module}.{alias.name}"
            case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef():
                self._definitions.append(node)
            case ast.arg(name):
                function = self._get_enclosing_scopes(node.lineno)[0]
                self._bindings[function, name].append(_Binding(0, None))
            case ast.Assign(targets, value):
                for target in targets:
                    self._add_binding(target, _Binding((node.end_lineno or 0) + 1, value))
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._add_binding(target, _Binding((node.end_lineno or 0) + 1, value))
            case ast.withitem(value, ast.expr() as target):
                self._add_binding(target, _Binding(target.lineno, value))
            case ast.For(target, value) | ast.comprehension(target, value):
                # A comprehension's element expression precedes its target.
                first_line = target.lineno if isinstance(node, ast.For) else 0
                self._add_binding(target, _Binding(first_line, value))
                self._expressions_by_line[value.lineno].append(value)
            case ast.AugAssign(target, operator, value):
                operation = ast.copy_location(ast.BinOp(target, operator, value), node)
                self._expressions_by_line[node.lineno].append(operation)
            case ast.Call(function):  # In a multi-line call chain, Python reports the line of the method name.
                self._expressions_by_line[function.end_lineno or node.lineno].append(node)
            case ast.BinOp() | ast.Subscript():
                self._expressions_by_line[node.lineno].append(node)

    def _add_binding(self, target: ast.expr, binding: _Binding) -> None:
        match target:
            case ast.Tuple(elements):
                for element in elements:
                    self._add_binding(element, binding)
            case ast.Name(name):
                scope = self._get_enclosing_scopes(target.lineno)[0]
                self._bindings[scope, name].append(binding)
            case ast.Attribute(ast.Name("self"), name) | ast.Subscript(ast.Attribute(ast.Name("self"), name)):
                for class_definition in self._get_enclosing_classes(target.lineno):
                    self._bindings[class_definition, name].append(binding)

    def _get_enclosing_scopes(self, line: int) -> list[_Scope]:
        """Return the scopes that contain `line`, innermost first."""
        definitions = [node for node in self._definitions if node.lineno <= line <= (node.end_lineno or 0)]
        return [*reversed(definitions), self._tree]

    def _get_enclosing_classes(self, line: int) -> list[ast.ClassDef]:
        return [scope for scope in self._get_enclosing_scopes(line) if isinstance(scope, ast.ClassDef)]

    def _resolve_operation(self, node: ast.expr) -> str | None:
        """Return the dotted name of the function that `node` calls or of the object that it operates on."""
        if isinstance(node, ast.Call):
            return self._resolve_callee(node, depth=0)
        if isinstance(node, ast.Subscript):
            return self._resolve_value(node.value, depth=0)
        return self._resolve_value(node, depth=0)

    def _resolve_callee(self, call: ast.Call, depth: int) -> str | None:
        function = call.func
        function_name = function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")
        if function_name in _ITERATOR_CONSUMERS and call.args:  # A lazy decoder runs inside these calls.
            return self._resolve_value(call.args[0], depth + 1)
        callee = self._resolve_value(function, depth + 1)
        if callee or not isinstance(function, ast.Attribute):
            return callee
        if function_name == "decode" and "av" in self._imports and not _is_bytes_decode(call):
            return "av.decode"
        owner = _OWNER_BY_METHOD.get(function_name)
        return f"{owner}.{function_name}" if owner else None

    def _resolve_value(self, node: ast.expr | None, depth: int) -> str | None:
        """Return the dotted name of the value of `node`, or of the call that produced it."""
        if depth > _MAX_DEPTH:
            return None
        match node:
            case ast.Name(name):
                return self._resolve_variable(name, node.lineno, depth)
            case ast.Attribute(ast.Name("self"), name):
                return self._resolve_instance_attribute(name, node.lineno, depth)
            case ast.Attribute(owner, name):
                owner_name = self._resolve_value(owner, depth + 1)
                return f"{owner_name}.{name}" if owner_name else None
            case ast.Subscript(owner):
                owner_name = self._resolve_value(owner, depth + 1)
                return _NDARRAY if owner_name and owner_name.startswith("numpy.") else owner_name
            case ast.BinOp():
                return _NDARRAY if self._is_array_operation(node, depth) else None
            case ast.Call():
                return _infer_return_type(node, self._resolve_callee(node, depth) or "")
        return None

    def _is_array_operation(self, operation: ast.BinOp, depth: int) -> bool:
        if isinstance(operation.op, ast.Div) and getattr(operation.right, "value", None) == _UINT8_MAX:
            return True  # Pixel scaling.
        for operand in (operation.left, operation.right):
            name = self._resolve_value(operand, depth + _BINARY_OPERATION_DEPTH)
            if name and name.startswith(_NDARRAY):
                return True
        return False

    def _resolve_instance_attribute(self, attribute: str, line: int, depth: int) -> str | None:
        """Return the first resolvable value assigned to `self.attribute` in a class that contains `line`."""
        for class_definition in self._get_enclosing_classes(line):
            for binding in self._bindings.get((class_definition, attribute), []):
                if name := self._resolve_value(binding.value, depth + _INSTANCE_ATTRIBUTE_DEPTH):
                    return name
        return None

    def _resolve_variable(self, variable: str, line: int, depth: int) -> str | None:
        """Return the value of the latest binding of `variable` that is visible on `line`, or else its import."""
        for index, scope in enumerate(self._get_enclosing_scopes(line)):
            is_local = index == 0
            bindings = self._bindings.get((scope, variable))
            if not bindings or (isinstance(scope, ast.ClassDef) and not is_local):
                continue
            if is_local:
                # In a loop, a binding on a later line may be the only one.
                bindings = [binding for binding in bindings if binding.first_line <= line] or bindings
            value = max(bindings, key=lambda binding: binding.first_line).value
            # `except ImportError: av = None` does not shadow the import.
            if not (variable in self._imports and isinstance(value, ast.Constant)):
                return self._resolve_value(value, depth + 1)
        return self._imports.get(variable)


def _is_bytes_decode(call: ast.Call) -> bool:
    """Return whether `call` has the arguments of `bytes.decode`: none, or a literal encoding."""
    if call.args:
        return isinstance(call.args[0], ast.Constant)
    return not call.keywords


def _infer_return_type(call: ast.Call, callee: str) -> str | None:
    """Return the dotted name that represents the result of `call`, whose function resolved to `callee`."""
    function_name = callee.rpartition(".")[2]
    if callee == "numpy.load" and any(keyword.arg == "mmap_mode" for keyword in call.keywords):
        return "numpy.memmap"
    if getattr(call.func, "id", None) in ("list", "tuple"):
        return None
    if function_name in _HANDLE_RETURNING_FUNCTIONS or function_name[:1].isupper():
        return callee
    if callee.startswith(_ARRAY_LIBRARY_PREFIXES):
        return _NDARRAY
    if function_name in _ARRAY_RETURNING_FUNCTIONS and not callee.startswith("builtins."):
        return _NDARRAY
    return None
