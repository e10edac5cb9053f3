"""Instrument torch's fetchers. The probes reach a worker, under any start method, inside the collate function."""

import functools
import os
from collections.abc import Callable
from time import perf_counter
from typing import Any

from torch.utils.data import Subset, get_worker_info

from dldoctor.capture import torch_internals
from dldoctor.capture.guard import instrument_function, isolate_errors, remove_wrapper_frame
from dldoctor.capture.hooks import ipc
from dldoctor.capture.probes.batch import CHEAP_BATCH_S, BatchProbe
from dldoctor.capture.probes.sample import InstrumentedIndices
from dldoctor.capture.session import process_state
from dldoctor.capture.worker_session import WorkerConfig, WorkerSession, start_process_session

_PROBE_NAME = "batch timing"


class CollateWrapper:
    """Replaces `collate` on one iterator. It has a `probe` in the training process, and a `config` for workers."""

    def __init__(
        self, collate: Callable[[Any], Any], probe: BatchProbe | None = None, config: WorkerConfig | None = None
    ) -> None:
        self.collate = collate
        self.probe = probe
        self.config = config
        self.worker_session: WorkerSession | None = None
        self.is_timing_gaps = False
        self.thread_wrappers: dict[int, CollateWrapper] = {}

    def __call__(self, samples: Any) -> Any:
        if self.probe:
            self.probe.begin_collate(samples)
        try:
            return self.collate(samples)
        except BaseException as error:
            remove_wrapper_frame(error)
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_in_worker, (self.collate, self.config)


@functools.cache
def instrument_fetchers() -> None:
    """Instrument the fetcher classes, once per process. A spawned worker needs no other hook."""
    torch_internals.patch_fetchers(_instrument_fetch)
    torch_internals.patch_stream_setup(_instrument_setup)


def _instrument_setup(original: Callable[..., Any]) -> Callable[..., Any]:
    return instrument_function(_PROBE_NAME, original, _begin_setup, _end_setup)


def _begin_setup(*arguments: Any) -> BatchProbe | None:
    wrapper = next((argument for argument in arguments if type(argument) is CollateWrapper), None)
    probe = _start_recording(wrapper).probe if wrapper else None
    if probe:
        probe.gap_probe.end()
        probe.setup_probe.begin()
    return probe


def _end_setup(probe: BatchProbe, _result: None, _error: BaseException | None) -> None:
    probe.setup_probe.end()


def _instrument_fetch(original: Callable[..., Any]) -> Callable[..., Any]:
    recorded_fetch = instrument_function(
        _PROBE_NAME, original, _begin_fetch, _end_fetch, _replace_indices, _cancel_fetch
    )

    @functools.wraps(original)
    def fetch(fetcher: Any, index: Any) -> Any:
        wrapper = getattr(fetcher, "collate_fn", None)
        try:
            if type(wrapper) is not CollateWrapper:
                return original(fetcher, index)
            probe = wrapper.probe
            if not (probe and probe.batches_to_skip):
                return recorded_fetch(fetcher, index)
            start_time = perf_counter()
            try:
                fetcher.collate_fn = wrapper.collate  # A call through __call__ costs a microsecond.
                batch = original(fetcher, index)
            finally:
                fetcher.collate_fn = wrapper
        except BaseException as error:
            remove_wrapper_frame(error)
            raise
        probe.batches_to_skip -= 1
        wall_s = perf_counter() - start_time
        if wall_s > CHEAP_BATCH_S:
            probe.slow_time_excess_s += wall_s
        return batch

    return fetch


def _restore_in_worker(collate: Callable[[Any], Any], config: WorkerConfig | None) -> CollateWrapper:
    with isolate_errors(_PROBE_NAME):
        instrument_fetchers()
        if config:
            config.start_responder()
    return CollateWrapper(collate, config=config)


def _begin_fetch(fetcher: Any, index: Any) -> CollateWrapper | None:
    wrapper = fetcher.collate_fn = _start_recording(fetcher.collate_fn)
    if wrapper.probe is None:
        return None
    wrapper.probe.begin_batch(index, fetcher.auto_collation)
    return wrapper


def _start_recording(wrapper: CollateWrapper) -> CollateWrapper:
    """Return the wrapper for the calling thread's fetches. In a worker, the first call starts its session."""
    config = wrapper.config
    if wrapper.probe or config is None:
        return wrapper
    if config.training_pid == os.getpid():
        return _get_thread_wrapper(wrapper, config)
    worker_info = get_worker_info()
    if worker_info is None:
        return wrapper
    session = wrapper.worker_session = start_process_session(config, worker_info.id, process_state.decoder_hooks)
    wrapper.probe = session.batch_probe
    with isolate_errors(_PROBE_NAME):
        ipc.instrument_send(session.ring, session.owner)
        if torch_internals.find_current_worker_id() is not None:  # Another loop may not queue its batches.
            ipc.instrument_put(session.batch_probe.gap_probe)
            wrapper.is_timing_gaps = True
    return wrapper


def _get_thread_wrapper(shared_wrapper: CollateWrapper, config: WorkerConfig) -> CollateWrapper:
    """Return the calling worker thread's own copy of `shared_wrapper`, which all threads of an iterator receive."""
    worker_id = torch_internals.find_current_worker_id()
    if worker_id is None or process_state.session is None:
        return shared_wrapper
    if worker_id not in shared_wrapper.thread_wrappers:
        session = WorkerSession(config, worker_id, process_state.session.sampler, decoder_hooks=None)
        wrapper = shared_wrapper.thread_wrappers[worker_id] = CollateWrapper(
            shared_wrapper.collate, session.batch_probe
        )
        wrapper.worker_session = session
    return shared_wrapper.thread_wrappers[worker_id]


def _replace_indices(wrapper: CollateWrapper, fetcher: Any, index: Any) -> tuple[Any, Any]:
    """Observe each sample by instrumenting the list of indices that torch iterates over."""
    probe = wrapper.probe
    if not (probe and (probe.is_timing_samples or probe.slot)):
        return fetcher, index
    if not fetcher.auto_collation or type(index) is not list or _fetches_whole_batches(fetcher.dataset):
        return fetcher, index
    indices = InstrumentedIndices(index)
    indices.timer = probe.sample_timer
    indices.has_real_indices = not torch_internals.is_iterable_fetcher(fetcher)
    indices.is_timed = probe.is_timing_samples
    return fetcher, indices


def _end_fetch(wrapper: CollateWrapper, batch: Any, error: BaseException | None) -> None:
    if wrapper.probe:
        wrapper.probe.end_batch(batch, error)
    if wrapper.worker_session:
        wrapper.worker_session.end_batch(error)
    if wrapper.probe and wrapper.is_timing_gaps and error is None:
        wrapper.probe.gap_probe.begin()


def _cancel_fetch(fetcher: Any, *_: object) -> None:
    if probe := fetcher.collate_fn.probe:
        probe.cancel_batch(perf_counter())


def _fetches_whole_batches(dataset: Any) -> bool:
    """Return whether `dataset` has __getitems__, and so would receive the list of indices itself."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return hasattr(type(dataset), "__getitems__") or "__getitems__" in getattr(dataset, "__dict__", ())
