"""Instrument any iterable: time the wait for each item, and move the item to a device if requested.

The class gets hooks that act only on registered instances. So wrap() returns the object itself, and stores nothing
on it. An object whose class cannot be modified, such as a list or a generator, gets a proxy instead.
"""

import copy
import copyreg
import functools
from collections.abc import Callable
from contextlib import nullcontext
from types import MethodType
from typing import Any, SupportsIndex

import torch

from dldoctor.capture.gpu.batch_mover import BatchMover
from dldoctor.capture.guard import instrument_function, remove_wrapper_frame
from dldoctor.capture.identity_map import IdentityMap
from dldoctor.capture.metadata.loader import describe_iterable
from dldoctor.capture.probes.step import LoaderCall, call_context, end_iter_call, end_next_call
from dldoctor.capture.sampling.frames import is_internal_frame
from dldoctor.capture.session import process_state

_PROBE_NAME = "iterable timing"
_PICKLE_PROTOCOL = 4
_FORWARDED_METHODS = "len getitem setitem delitem contains reversed eq ne hash add mul repr enter exit"


class IterableInstrumentation:
    """What happens to the items of one iterable whose class is named `name`."""

    def __init__(self, name: str, is_timed: bool, device: Any) -> None:
        self.name = name
        self.is_timed = is_timed
        self.device = device

    def call_iter(self, create_iterator: Callable[[Any], Any], source: Any) -> Any:
        iterator = _record_iter(self, create_iterator, source)
        return source if iterator is source else _create_proxy(iterator, self)

    def call_next(self, advance: Callable[[Any], Any], iterator: Any) -> Any:
        item = _record_next(self, advance, iterator)
        return item if self.device is None else move_batch(item, self.device)

    def begin_call(self, is_next: bool) -> LoaderCall | None:
        if not self.is_timed or process_state.is_in_worker():  # In a worker, the iterable is part of a dataset's work.
            return None
        registry = process_state.get_or_create_session().registry
        probe = registry.get_or_create_probe(self, lambda: describe_iterable(self.name, is_wrapped=True))
        if probe is None or call_context.active_probe is probe:
            return None
        return probe.begin_call(is_next)

    def cancel_call(self, *_: object) -> None:
        if process_state.session and (probe := process_state.session.registry.find_probe(self)):
            probe.cancel_call()


_instrumentations: IdentityMap[IterableInstrumentation] = IdentityMap()


def instrument_iterable(source: Any, is_timed: bool, device: Any) -> Any:
    """Instrument `source` and return it, or a proxy for it. Its items are moved to `device` unless that is None."""
    instrumentation = _instrumentations.get(source)
    if instrumentation is None:
        instrumentation = IterableInstrumentation(type(source).__name__, is_timed, device)
        try:
            _instrument_class(type(source))
            _instrumentations.set(source, instrumentation)
        except TypeError:
            return _create_proxy(source, instrumentation)
    if device is not None:
        instrumentation.device = device
        if not isinstance(source, _IterableProxy):
            copyreg.dispatch_table.setdefault(type(source), _reduce_iterable)
    return source


def move_batch(batch: Any, device: Any) -> Any:
    """Return `batch` with its tensors on `device`, and time the copy."""
    mover = BatchMover(torch.device(device), process_state.pinned_memory)
    session = process_state.session
    with session.transfer_probe.time_copy(mover) if session else nullcontext():
        return mover.move_batch(batch)


def _instrument_class(cls: type) -> None:
    """Add the hooks to `cls`. Raise TypeError if it is immutable or is iterated by index."""
    method_names = [name for name in ("__iter__", "__next__") if hasattr(cls, name)]
    if not method_names:
        raise TypeError(f"{cls.__name__} is iterated by index")
    for name in method_names:
        if not isinstance(vars(cls).get(name), _MethodHook):
            setattr(cls, name, _MethodHook(name, getattr(cls, name)))


def _reduce_iterable(source: Any) -> Any:
    """Reduce `source` so that a copy, or a rank that receives it, still moves its batches to the device."""
    reduced = source.__reduce_ex__(_PICKLE_PROTOCOL)
    instrumentation = _instrumentations.get(source)
    if instrumentation is None or instrumentation.device is None or isinstance(reduced, str):
        return reduced
    create, arguments, *state = reduced
    return _restore_iterable, (create, arguments, instrumentation.is_timed, instrumentation.device), *state


def _restore_iterable(create: Callable[..., Any], arguments: tuple[Any, ...], is_timed: bool, device: Any) -> Any:
    return instrument_iterable(create(*arguments), is_timed, device)


class _MethodHook:
    """An object rather than a closure, so that dill and cloudpickle can still copy the class that holds it."""

    def __init__(self, name: str, original: Callable[[Any], Any]) -> None:
        self.name = name
        self.__wrapped__ = original

    def __get__(self, source: Any, _cls: type | None = None) -> Any:
        return self if source is None else MethodType(self, source)

    def __call__(self, source: Any) -> Any:
        is_outermost_hook = vars(type(source)).get(self.name) is self
        instrumentation = _instrumentations.get(source) if is_outermost_hook else None
        try:
            if instrumentation is None:
                return self.__wrapped__(source)
            if self.name == "__iter__":
                return instrumentation.call_iter(self.__wrapped__, source)
            return instrumentation.call_next(self.__wrapped__, source)
        except BaseException as error:
            _remove_internal_frames(error)
            raise


def _call_method(_instrumentation: IterableInstrumentation, method: Callable[[Any], Any], source: Any) -> Any:
    return method(source)


def _begin_iter(instrumentation: IterableInstrumentation, *_: object) -> LoaderCall | None:
    return instrumentation.begin_call(is_next=False)


def _begin_next(instrumentation: IterableInstrumentation, *_: object) -> LoaderCall | None:
    return instrumentation.begin_call(is_next=True)


_cancel_call = IterableInstrumentation.cancel_call
_record_iter = instrument_function(_PROBE_NAME, _call_method, _begin_iter, end_iter_call, cancel=_cancel_call)
_record_next = instrument_function(_PROBE_NAME, _call_method, _begin_next, end_next_call, cancel=_cancel_call)


def _remove_internal_frames(error: BaseException) -> None:
    while error.__traceback__ and is_internal_frame(error.__traceback__.tb_frame):
        remove_wrapper_frame(error)


class _IterableProxy:
    """Forwards attributes, and isinstance(), to the object that it wraps."""

    __slots__ = ("__weakref__", "_dldoctor_instrumentation", "_dldoctor_target")

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._dldoctor_target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dldoctor_target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dldoctor_target, name, value)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        instrumentation = self._dldoctor_instrumentation
        if instrumentation.device is None:
            return self._dldoctor_target.__reduce_ex__(protocol)
        return instrument_iterable, (copy.copy(self._dldoctor_target), instrumentation.is_timed, instrumentation.device)

    def __iter__(self) -> Any:
        if hasattr(type(self), "__next__"):
            return self
        return self._dldoctor_instrumentation.call_iter(iter, self._dldoctor_target)


def _advance_proxy(proxy: _IterableProxy) -> Any:
    try:
        return proxy._dldoctor_instrumentation.call_next(next, proxy._dldoctor_target)
    except BaseException as error:
        _remove_internal_frames(error)
        raise


def _create_proxy(target: Any, instrumentation: IterableInstrumentation) -> Any:
    proxy = _get_proxy_class(type(target))()  # type: ignore[arg-type]
    object.__setattr__(proxy, "_dldoctor_target", target)
    object.__setattr__(proxy, "_dldoctor_instrumentation", instrumentation)
    _instrumentations.set(proxy, instrumentation)
    return proxy


@functools.cache
def _get_proxy_class(cls: type) -> type:
    """Return a proxy class with exactly the special methods of `cls`, because Python looks those up on the class."""

    def create_forwarder(name: str) -> Callable[..., Any]:
        return lambda proxy, *args: getattr(proxy._dldoctor_target, name)(*args)

    namespace: dict[str, Any] = {"__slots__": ()}
    for short_name in _FORWARDED_METHODS.split():
        name = f"__{short_name}__"
        if getattr(cls, name, None):
            namespace[name] = create_forwarder(name)
    if hasattr(cls, "__next__"):
        namespace["__next__"] = _advance_proxy
    return type(cls.__name__, (_IterableProxy,), namespace)
