"""Intercept the job's calls of Tensor.to, Tensor.cuda and Tensor.copy_ through sys.monitoring, without patching.

A CALL event gives the callable and the tensor, but neither the other arguments nor the result. So a call that is
timed runs under a TorchFunctionMode, from its CALL event to its C_RETURN event. All other call sites are disabled.
"""

import atexit
import functools
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from types import BuiltinMethodType, CodeType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple, Protocol

import torch
from torch.overrides import TorchFunctionMode

from dldoctor.capture import torch_internals
from dldoctor.capture.guard import remove_wrapper_frame, report_probe_error

PROBE_NAME = "copy timing"
# The other tool ids are reserved by convention.
_TOOL_IDS = (3, 4)
_EVENTS = sys.monitoring.events
_METHOD_NAMES = frozenset({"to", "cuda", "copy_"})
_METHOD_DESCRIPTOR_TYPE = type(torch.Tensor.to)
_NAMED_CALLABLE_TYPES = (_METHOD_DESCRIPTOR_TYPE, BuiltinMethodType, FunctionType)
# A call site that has never copied to the GPU is disabled after this many inspected calls.
_MAX_MISS_COUNT = 32
# An intercepted call is hidden from stack samples, so one that only converts a dtype counts as this many.
_INTERCEPTED_MISS_WEIGHT = 8


class TensorCall(NamedTuple):
    method_name: str
    args: tuple[Any, ...]
    """The first is the tensor whose method is called."""
    kwargs: dict[str, Any]


type CallCompletion = Callable[[Any], bool]
"""Called with the call's result. It returns whether the call copied to the GPU."""
type CallHook = Callable[[TensorCall], CallCompletion | None]
"""Called just before a call. It returns None if the call cannot be a copy to the GPU."""


class CallObserver(Protocol):
    def is_observing(self) -> bool: ...

    def create_hook(self, caller: FrameType, tensor: torch.Tensor) -> CallHook | None:
        """Return the hook for the call that `caller` is about to make on `tensor`, or None to ignore it."""


@dataclass
class _CallSite:
    has_copied: bool = False
    miss_count: int = 0
    is_retired: bool = False
    thread_ids: set[int] = field(default_factory=set)
    """The threads that need a C_RETURN event from this site, which disabling it would suppress."""


class _Interception(TorchFunctionMode):
    """Runs one call between `hook` and its completion."""

    def __init__(self, site: _CallSite, hook: CallHook, on_error: Callable[[Exception], None]) -> None:
        self.site = site
        self.is_running = False
        self._hook: CallHook | None = hook
        self._on_error = on_error

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.is_running = True
        hook, self._hook = self._hook, None
        try:
            call = TensorCall(getattr(func, "__name__", ""), args, kwargs or {})
            complete = self._run_hook(hook, call) if call.method_name in _METHOD_NAMES else None
            result = func(*args, **call.kwargs)
            if self._run_hook(complete, result):
                self.site.has_copied = True
            else:
                self.site.miss_count += _INTERCEPTED_MISS_WEIGHT
            return result
        except BaseException as error:
            remove_wrapper_frame(error)
            raise
        finally:
            self.is_running = False

    def _run_hook(self, hook: Callable[[Any], Any] | None, argument: Any) -> Any:
        try:
            with torch_internals.disable_torch_function():
                return hook(argument) if hook else None
        except Exception as error:
            self._on_error(error)
            return None


class _ThreadState(threading.local):
    interception: _Interception | None = None


class CallMonitor:
    """Passes tensor copies to `observer`, and calls the listener of each function in `watch_function`."""

    def __init__(self, observer: CallObserver) -> None:
        self._observer = observer
        self._tool_id: int | None = None
        self._is_enabled = True
        self._sites: dict[tuple[int, int], _CallSite] = {}
        self._thread_state = _ThreadState()
        self._listeners: dict[CodeType, tuple[Callable[[FrameType], None], Callable[[], None] | None]] = {}

    def watch_function(
        self, function: Any, on_start: Callable[[FrameType], None], on_return: Callable[[], None] | None = None
    ) -> None:
        """Report each call of the Python `function`, once the monitor is installed."""
        self._listeners[function.__code__] = (on_start, on_return)

    def install(self) -> bool:
        """Claim a tool id and begin monitoring. Return False if other tools hold all ids."""
        tool_id = next((tool_id for tool_id in _TOOL_IDS if sys.monitoring.get_tool(tool_id) is None), None)
        if tool_id is None:
            return False
        callbacks: dict[int, Any] = {
            _EVENTS.CALL: self._handle_call,
            _EVENTS.C_RETURN: self._handle_call_end,
            _EVENTS.C_RAISE: self._handle_call_end,
            _EVENTS.PY_START: self._handle_start,
            _EVENTS.PY_RETURN: self._handle_return,
        }
        for function in (*callbacks.values(), _Interception.__torch_function__):
            torch_internals.exclude_from_compilation(function.__code__)
        sys.monitoring.use_tool_id(tool_id, "dldoctor")
        self._tool_id = tool_id
        os.register_at_fork(after_in_child=self.uninstall)
        atexit.register(self.uninstall)  # The callbacks must not run while modules are being finalized.
        for event, callback in callbacks.items():
            sys.monitoring.register_callback(tool_id, event, callback)
        for code in self._listeners:
            sys.monitoring.set_local_events(tool_id, code, _EVENTS.PY_START | _EVENTS.PY_RETURN)
        sys.monitoring.set_events(tool_id, _EVENTS.CALL)
        return True

    def uninstall(self) -> None:
        """Release the tool id. A thread that is inside an intercepted call keeps its mode, which then does nothing."""
        tool_id, self._tool_id = self._tool_id, None
        if tool_id is not None:
            sys.monitoring.set_events(tool_id, 0)
            for code in self._listeners:
                sys.monitoring.set_local_events(tool_id, code, 0)
            sys.monitoring.free_tool_id(tool_id)

    def _handle_call(self, code: CodeType, offset: int, function: Any, first_argument: Any) -> object:
        try:
            return self._inspect_call((id(code), offset), function, first_argument)
        except Exception as error:
            self._disable(error)
            return None

    def _inspect_call(self, key: tuple[int, int], function: Any, first_argument: Any) -> object:
        """Begin intercepting the call at the site `key` if it may copy. Return the result for sys.monitoring."""
        if type(function) is MethodType:
            function, first_argument = function.__func__, function.__self__
        is_copy_method = type(function) in _NAMED_CALLABLE_TYPES and function.__name__ in _METHOD_NAMES
        site = self._sites.get(key)
        if site is None:
            if not is_copy_method:
                return sys.monitoring.DISABLE
            site = self._sites.setdefault(key, _CallSite())
        if not self._is_enabled or (site.miss_count >= _MAX_MISS_COUNT and not site.has_copied):
            site.is_retired = True
            return None if site.thread_ids else sys.monitoring.DISABLE
        if not self._observer.is_observing():
            return None
        if interception := self._thread_state.interception:
            if interception.is_running:
                return None
            self._end_interception(interception)  # A signal handler's exception suppressed its C_RETURN event.
        site.miss_count += 1
        # A Python method, such as Module.to, has no C_RETURN event. Its own calls are inspected.
        if is_copy_method and type(function) is not FunctionType:
            tensor = function.__self__ if type(function) is BuiltinMethodType else first_argument
            self._begin_interception(site, function.__name__, tensor, sys._getframe(2))
        return None

    def _begin_interception(self, site: _CallSite, method_name: str, tensor: Any, caller: FrameType) -> None:
        if not torch_internals.is_eager_tensor(tensor):
            return
        with torch_internals.disable_torch_function():
            is_candidate = tensor.is_cpu != (method_name == "copy_")  # copy_ is a method of the destination.
            hook = self._observer.create_hook(caller, tensor) if is_candidate else None
        if hook is None:
            return
        # The order of these statements and of those that retire a site prevents a race between threads.
        site.thread_ids.add(threading.get_ident())
        if site.is_retired:
            site.thread_ids.discard(threading.get_ident())
            return
        self._thread_state.interception = _Interception(site, hook, self._disable)
        self._thread_state.interception.__enter__()  # type: ignore[no-untyped-call]

    def _handle_call_end(self, code: CodeType, offset: int, *_: object) -> None:
        # The event also follows other calls, including the one whose CALL event disabled its site.
        interception = self._thread_state.interception
        if interception and not interception.is_running and self._sites.get((id(code), offset)) is interception.site:
            self._end_interception(interception)

    def _end_interception(self, interception: _Interception) -> None:
        self._thread_state.interception = None
        interception.site.thread_ids.discard(threading.get_ident())
        torch_internals.exit_function_mode(interception)

    def _handle_start(self, code: CodeType, _offset: int) -> None:
        self._call_listener(functools.partial(self._listeners[code][0], sys._getframe(1)))

    def _handle_return(self, code: CodeType, _offset: int, _value: object) -> None:
        self._call_listener(self._listeners[code][1])

    def _call_listener(self, listener: Callable[[], None] | None) -> None:
        try:
            if listener and self._is_enabled:
                listener()
        except Exception as error:
            self._disable(error)

    def _disable(self, error: Exception) -> None:
        report_probe_error(PROBE_NAME, error)
        self._is_enabled = False
