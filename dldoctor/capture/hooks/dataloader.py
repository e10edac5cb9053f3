"""Instrument torch's loader and iterator classes. The user's loader and dataset objects are not modified."""

import functools
import inspect
import multiprocessing.forkserver
import multiprocessing.util
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from dldoctor.capture import torch_internals
from dldoctor.capture.guard import instrument_function, isolate_errors, remove_wrapper_frame
from dldoctor.capture.hooks import fetcher, ipc
from dldoctor.capture.hooks.prefetch_queue import PrefetchQueueHooks
from dldoctor.capture.metadata.loader import describe_loader, get_dataset_layers
from dldoctor.capture.probes.step import LoaderCall, StepProbe, call_context, end_iter_call, end_next_call
from dldoctor.capture.session import process_state
from dldoctor.capture.worker_session import WorkerConfig
from dldoctor.system.signals import suppress_errors

_PROBE_NAME = "loader timing"
# Set on torch's iterator, which cannot be pickled or copied.
_PROBE_ATTRIBUTE = "_dldoctor_probe"


class _NewIterator(NamedTuple):
    iterator: Any
    probe: StepProbe
    worker_count: int


class DataLoaderHooks:
    """`before_iter` is called with a loader whenever it may be about to create an iterator."""

    def __init__(self, before_iter: Callable[[DataLoader[Any]], None] | None = None) -> None:
        self._before_iter = before_iter
        self._queue_hooks = PrefetchQueueHooks()

    def install(self) -> None:
        torch_internals.patch_iterator(_instrument_init, self._instrument_next)
        self._instrument_loader_class(DataLoader)

        def init_subclass(subclass: Any, /, **kwargs: Any) -> None:
            super(DataLoader, subclass).__init_subclass__(**kwargs)  # type: ignore[misc]
            self._instrument_loader_class(subclass)

        DataLoader.__init_subclass__ = classmethod(init_subclass)  # type: ignore[assignment]

    def _instrument_loader_class(self, cls: Any) -> None:
        if torch_internals.creates_own_iterator(cls):
            cls.__iter__ = self._instrument_iter(cls.__iter__)
        elif self._before_iter and inspect.isfunction(vars(cls).get("__iter__")):
            # The subclass may construct torch's iterator directly.
            cls.__iter__ = instrument_function(_PROBE_NAME, cls.__iter__, self._before_iter)
        torch_internals.patch_iterator_factory(cls, self._instrument_iter)
        for subclass in cls.__subclasses__():
            self._instrument_loader_class(subclass)

    def _instrument_iter(self, original: Callable[..., Any]) -> Callable[..., Any]:
        return instrument_function(_PROBE_NAME, original, self._begin_iter, _end_iter, cancel=_cancel_iter)

    def _begin_iter(self, loader: DataLoader[Any], *_: object) -> LoaderCall | None:
        if self._before_iter:
            self._before_iter(loader)
        if session := process_state.session:
            session.gpu_tracer.interrupt()  # Workers must not be forked from a process that is being traced.
        probe = _get_probe(loader)
        if probe is None or call_context.active_probe is probe:  # __iter__ calls its parent's, or the factory.
            return None
        return probe.begin_call(is_next=False)

    def _instrument_next(self, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        recorded_next = instrument_function(_PROBE_NAME, original, self._begin_next, end_next_call, cancel=_cancel_next)

        @functools.wraps(original)
        def next_batch(iterator: Any) -> Any:
            probe: StepProbe | None = getattr(iterator, _PROBE_ATTRIBUTE, None)
            try:
                if probe and probe.fast_steps_left:
                    return probe.call_next_fast(original, iterator)
                return recorded_next(iterator)
            except BaseException as error:
                remove_wrapper_frame(error)
                if probe and isinstance(error, Exception) and not isinstance(error, StopIteration):
                    _record_worker_failure(probe, error)
                raise

        return next_batch

    def _begin_next(self, iterator: Any) -> LoaderCall | None:
        probe: StepProbe | None = getattr(iterator, _PROBE_ATTRIBUTE, None)
        if probe is None or call_context.active_probe is probe:
            return None
        call = probe.begin_call()
        if probe.is_background:
            self._queue_hooks.follow_producer(probe)
        return call


def is_plain_dataloader(loader: object) -> bool:
    """Return whether iterating `loader` makes exactly one call to torch's iterator per batch."""
    for cls in type(loader).__mro__:
        if torch_internals.creates_own_iterator(cls):
            return inspect.unwrap(type(loader).__iter__) is inspect.unwrap(vars(cls)["__iter__"])  # type: ignore[attr-defined]
    return False


def mark_wrapped(loader: Any) -> None:
    """Mark the dataset of `loader`, because Accelerate and Lightning build a new loader around it."""
    try:
        process_state.wrapped_datasets.set(loader.dataset, True)
    except TypeError:  # A list or a range supports no weak reference.
        process_state.wrapped_datasets.set(loader, True)


def _get_probe(loader: DataLoader[Any]) -> StepProbe | None:
    if process_state.is_in_worker():  # A loader inside a dataset is part of that dataset's work.
        return None

    def describe() -> Any:
        candidates = [loader, *get_dataset_layers(loader.dataset)]
        return describe_loader(loader, is_wrapped=any(map(process_state.wrapped_datasets.get, candidates)))

    return process_state.get_or_create_session().registry.get_or_create_probe(loader, describe)


def _end_iter(call: LoaderCall, iterator: Any, error: BaseException | None) -> None:
    session = process_state.session
    if session and error is None and call.probe.info.num_workers:
        for monitor in session.supervisor.get_monitors(call.probe):
            monitor.refresh_processes()
        session.resource_probe.new_worker_pids += [
            worker.pid
            for worker in torch_internals.get_worker_processes(iterator)
            if not isinstance(worker, threading.Thread)  # The training process's own figures include its threads.
        ]
        ipc.instrument_receive(torch_internals.get_result_queue(iterator), call.probe, session.buffer)
    end_iter_call(call, iterator, error)


def _cancel_iter(loader: DataLoader[Any], *_: object) -> None:
    if process_state.session and (probe := process_state.session.registry.find_probe(loader)):
        probe.cancel_call()


def _cancel_next(iterator: Any) -> None:
    if probe := getattr(iterator, _PROBE_ATTRIBUTE, None):
        probe.cancel_call()


def _instrument_init(original: Callable[..., Any]) -> Callable[..., Any]:
    return instrument_function(_PROBE_NAME, original, _begin_init, _end_init)


def _begin_init(iterator: Any, loader: DataLoader[Any] | None = None) -> _NewIterator | None:
    if loader is None:
        return None
    probe = _get_probe(loader)
    return _NewIterator(iterator, probe, loader.num_workers) if probe else None


def _end_init(state: _NewIterator, _result: None, error: BaseException | None) -> None:
    """Attach the probes to a new iterator, before it starts its workers."""
    iterator, probe, worker_count = state
    if error is not None:
        return
    setattr(iterator, _PROBE_ATTRIBUTE, probe)
    if not worker_count:
        batch_probe = process_state.get_or_create_session().get_batch_probe(probe)
        torch_internals.wrap_collate(iterator, functools.partial(fetcher.CollateWrapper, probe=batch_probe))
        return
    with suppress_errors(OSError):  # Without a spare descriptor, only the wait is recorded.
        config = _create_worker_config(state)
        torch_internals.wrap_collate(iterator, functools.partial(fetcher.CollateWrapper, config=config))


def _create_worker_config(state: _NewIterator) -> WorkerConfig:
    iterator, probe, worker_count = state
    monitor = process_state.get_or_create_session().supervisor.monitor_workers(iterator, probe, worker_count)
    config = WorkerConfig(
        buffer=monitor.buffer,
        loader_id=probe.info.loader_id,
        is_first_pass=probe.pass_count == 0,
        is_distributed=probe.info.world_size > 1,
        age_s=probe.wait_s + probe.compute_s,
        training_pid=os.getpid(),
    )
    pass_count = probe.pass_count

    def start_responder_in_worker(config: WorkerConfig) -> None:
        if call_context.active_probe is probe and probe.pass_count == pass_count:  # This child is one of its workers.
            config.start_responder()

    if probe.info.start_method == "fork":
        multiprocessing.util.register_after_fork(config, start_responder_in_worker)
    elif probe.info.start_method == "forkserver":
        _preload_in_fork_server()
    return config


def _preload_in_fork_server() -> None:
    """Import the worker's hooks once in the fork server, instead of in each epoch's workers."""
    modules = multiprocessing.forkserver._forkserver._preload_modules  # type: ignore[attr-defined]
    if fetcher.__name__ not in modules:
        multiprocessing.forkserver.set_forkserver_preload([*modules, fetcher.__name__])


def _record_worker_failure(probe: StepProbe, error: Exception) -> None:
    with isolate_errors("worker failure detection"):
        if session := process_state.session:
            for monitor in session.supervisor.get_monitors(probe):
                monitor.record_exception(error)
