"""Report when a model is called and when a backward pass ends, through sys.monitoring.

Nothing is patched and no hook is registered with torch, so pickling and Dynamo's guards are unaffected.
"""

import sys
from collections.abc import Callable
from threading import get_ident
from types import CodeType, FrameType

import torch

from dldoctor.capture import torch_internals
from dldoctor.capture.guard import report_probe_error

_PROBE_NAME = "phase timing"
# The other tool ids are reserved by convention.
_TOOL_IDS = (4, 3)
_PY_START = sys.monitoring.events.PY_START
_PY_RETURN = sys.monitoring.events.PY_RETURN
# A module that has no parameter among this many of its submodules is a transform or a loss.
_MAX_INSPECTED_MODULES = 256


class ModelEvents:
    """The monitoring tool of a process. Its listeners are called only on the thread that armed it."""

    def __init__(self) -> None:
        self._on_backward_end: Callable[[], None] | None = None
        self._on_model_call: Callable[[FrameType], None] | None = None
        self._thread_id: int | None = None
        self._tool_id: int | None = None
        self._entry_codes: list[CodeType] = []
        self._has_compile_entry = False

    def install(self) -> bool:
        """Claim a tool id, if that has not been done. Return False if other tools hold all of them."""
        if self._tool_id is not None:
            return True
        tool_id = next((tool_id for tool_id in _TOOL_IDS if sys.monitoring.get_tool(tool_id) is None), None)
        if tool_id is None:
            return False
        for callback in (ModelEvents._handle_start, ModelEvents._handle_return):
            torch_internals.exclude_from_compilation(callback.__code__)
        self._entry_codes = [torch.nn.Module.__call__.__code__]
        sys.monitoring.use_tool_id(tool_id, "dldoctor")
        sys.monitoring.register_callback(tool_id, _PY_START, self._handle_start)
        sys.monitoring.register_callback(tool_id, _PY_RETURN, self._handle_return)
        self._tool_id = tool_id
        return True

    def arm(self, on_model_call: Callable[[FrameType], None]) -> None:
        """Call `on_model_call` with the calling frame, once, at the next call of a model or of compiled code."""
        if not self._has_compile_entry and (code := torch_internals.find_compile_wrapper_code()):
            self._has_compile_entry = True
            self._entry_codes.append(code)
        self._thread_id = get_ident()
        self._on_model_call = on_model_call
        self._set_entry_events(_PY_START)

    def set_backward_listener(self, listener: Callable[[], None] | None) -> None:
        """Call `listener` after each backward pass, or stop doing so if it is None."""
        self._on_backward_end = listener
        if self._tool_id is not None:
            sys.monitoring.set_local_events(
                self._tool_id, torch.autograd.backward.__code__, _PY_RETURN if listener else 0
            )

    def disarm(self) -> None:
        if self._on_model_call:
            self._on_model_call = None
            self._set_entry_events(0)

    def _set_entry_events(self, events: int) -> None:
        if self._tool_id is not None:
            for code in self._entry_codes:
                sys.monitoring.set_local_events(self._tool_id, code, events)

    def _handle_start(self, code: CodeType, _offset: int) -> None:
        listener = self._on_model_call
        if listener is None or get_ident() != self._thread_id:
            return
        try:
            frame = sys._getframe(1)
            if code is not self._entry_codes[0] or _has_parameters(frame.f_locals[code.co_varnames[0]]):
                self.disarm()
                listener(frame.f_back or frame)
        except Exception as error:
            self.disarm()
            report_probe_error(_PROBE_NAME, error)

    def _handle_return(self, _code: CodeType, _offset: int, _value: object) -> None:
        if self._on_backward_end and get_ident() == self._thread_id:
            try:
                self._on_backward_end()
            except Exception as error:
                report_probe_error(_PROBE_NAME, error)
                self._on_backward_end = None


def _has_parameters(module: torch.nn.Module) -> bool:
    """Return whether `module` is a model. It calls no method of `module`, which may be overridden."""
    pending = [module]
    for _ in range(_MAX_INSPECTED_MODULES):
        if not pending:
            break
        parameters, children = torch_internals.get_module_members(pending.pop())
        if parameters:
            return True
        pending += children
    return False
