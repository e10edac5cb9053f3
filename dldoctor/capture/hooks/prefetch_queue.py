"""Follow the batches that a background thread passes to the training loop through a queue.Queue.

That thread's wait in next() is not the training loop's wait. The loop waits in the queue's get().
"""

import queue
import threading
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

from dldoctor.capture.guard import instrument_function
from dldoctor.capture.identity_map import IdentityMap
from dldoctor.capture.metadata.loader import describe_iterable
from dldoctor.capture.probes.step import LoaderCall, StepProbe, call_context, end_next_call
from dldoctor.capture.session import process_state

_PROBE_NAME = "prefetch queue timing"


@dataclass
class _QueueState:
    source: StepProbe
    put_count: int = 0
    get_count: int = 0


class _GetCall(NamedTuple):
    queue: Any
    start_time: float
    call: LoaderCall | None


class PrefetchQueueHooks:
    def __init__(self) -> None:
        self._producer = threading.local()
        self._queues: IdentityMap[_QueueState] = IdentityMap()
        self._is_installed = False

    def follow_producer(self, probe: StepProbe) -> None:
        """Treat what the calling thread puts on a queue as the batches of `probe`."""
        self._producer.probe = probe
        if not self._is_installed:
            self._is_installed = True
            cls: Any = queue.Queue
            cls.put = instrument_function(_PROBE_NAME, cls.put, self._count_put)
            cls.get = instrument_function(_PROBE_NAME, cls.get, self._begin_get, self._end_get, cancel=self._cancel_get)

    def _count_put(self, target: Any, *_: object) -> None:
        source: StepProbe | None = getattr(self._producer, "probe", None)
        if source is None or not source.is_background or type(target) is not queue.Queue:
            return
        if not source.is_exhausted and source.request_time is None:
            state = self._queues.get(target) or _QueueState(source)
            state.put_count += 1
            self._queues.set(target, state)

    def _begin_get(self, target: Any, *_: object) -> _GetCall | None:
        if threading.get_ident() != threading.main_thread().ident or call_context.active_probe:
            return None
        probe = self._get_probe(target)
        return _GetCall(target, perf_counter(), probe.begin_call() if probe else None)

    def _end_get(self, get_call: _GetCall, _item: object, error: BaseException | None) -> None:
        call = get_call.call
        # Each epoch's first get() begins before any put() has shown that this is the loader's queue.
        if call is None and (probe := self._get_probe(get_call.queue)):
            call = probe.begin_call()._replace(request_time=get_call.start_time)
        state = self._queues.get(get_call.queue)
        if call is None or state is None:
            return
        if error is None and state.get_count == state.put_count:  # This item is the end-of-data sentinel.
            error = StopIteration()
        elif error is None:
            state.get_count += 1
        end_next_call(call, None, error)

    def _cancel_get(self, target: Any, *_: object) -> None:
        if probe := self._get_probe(target):
            probe.cancel_call()

    def _get_probe(self, target: Any) -> StepProbe | None:
        state = self._queues.get(target)
        if state is None or process_state.session is None:
            return None
        name = f"queue of {state.source.info.name}"
        return process_state.session.registry.get_or_create_probe(state.source, lambda: describe_iterable(name, False))
