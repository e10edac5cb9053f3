"""Time the transfer of a batch from a worker to the training process: pickling, receiving and pinning."""

import functools
import multiprocessing.queues
import threading
import weakref
from collections.abc import Callable
from time import perf_counter, thread_time
from typing import Any, NamedTuple

from dldoctor.capture.guard import instrument_function
from dldoctor.capture.probes.interval import IntervalProbe
from dldoctor.capture.probes.step import StepProbe, call_context
from dldoctor.capture.record_buffer import RecordSink
from dldoctor.capture.session import process_state
from dldoctor.records.tables import PINS, RECEIVES, SENDS, Table

_PROBE_NAME = "worker transfer timing"


class _StartClocks(NamedTuple):
    timestamp: float
    cpu_s: float


class _ReceiverContext(threading.local):
    probe: StepProbe | None = None
    """The probe of the loader whose batch this thread received last."""
    receive_start: _StartClocks | None = None
    is_pinning = False


_receiver = _ReceiverContext()


def instrument_send(sink: RecordSink, owner: tuple[int, int]) -> None:
    """Time, in a worker, how the queue's feeder thread pickles each batch and moves its tensors to shared memory."""
    write_row = sink.open_table(SENDS, *owner)

    def end_send(start: _StartClocks, _result: object, _error: BaseException | None) -> None:
        write_row(_pack_elapsed(SENDS, start))

    queues: Any = multiprocessing.queues
    dumps = instrument_function(_PROBE_NAME, queues._ForkingPickler.dumps, _read_clocks, end_send)
    queues._ForkingPickler = type("ForkingPickler", (queues._ForkingPickler,), {"dumps": staticmethod(dumps)})


def instrument_put(gap_probe: IntervalProbe) -> None:
    """End the interval of `gap_probe` when the calling thread, a worker's main thread, queues its batch."""
    thread_id = threading.get_ident()

    def begin_put(*_: object) -> None:
        if threading.get_ident() == thread_id:
            gap_probe.end()

    queue_class: Any = multiprocessing.queues.Queue
    queue_class.put = instrument_function(_PROBE_NAME, queue_class.put, begin_put)


def instrument_receive(queue: Any, probe: StepProbe, sink: RecordSink) -> None:
    """Time each batch on `queue` from when it is ready to be read until it is unpickled."""
    if not hasattr(queue, "_recv_bytes") or "get" in vars(queue):  # Worker threads use no pipe.
        return
    write_row = sink.open_table(RECEIVES, probe.info.loader_id)

    def begin_read(*_: object) -> None:
        _receiver.receive_start = _read_clocks()

    def end_get(_state: object, _result: object, error: BaseException | None) -> None:
        start = _receiver.receive_start
        _receiver.receive_start = None
        _receiver.probe = probe
        if start is not None and error is None:
            write_row(_pack_elapsed(RECEIVES, start))

    queue._recv_bytes = instrument_function(_PROBE_NAME, queue._recv_bytes, begin_read)
    get = instrument_function(_PROBE_NAME, type(queue).get, lambda *_: True, end_get)
    # The binding is weak: a cycle would keep each epoch's pipes open until the next garbage collection.
    queue.get = functools.partial(get, weakref.proxy(queue))


def instrument_pinning(original: Callable[..., Any]) -> Callable[..., Any]:
    return instrument_function(_PROBE_NAME, original, _begin_pinning, _end_pinning, cancel=_cancel_pinning)


def _begin_pinning(*_: object) -> tuple[StepProbe, float] | None:
    probe = call_context.active_probe or _receiver.probe
    if probe is None or _receiver.is_pinning:  # torch's function calls itself for each part of a batch.
        return None
    _receiver.is_pinning = True
    return probe, perf_counter()


def _end_pinning(state: tuple[StepProbe, float], _result: object, _error: BaseException | None) -> None:
    probe, start_time = state
    _receiver.is_pinning = False
    if session := process_state.session:
        session.buffer.open_table(PINS, probe.info.loader_id)(PINS.pack(start_time, perf_counter() - start_time))


def _cancel_pinning(*_: object) -> None:
    _receiver.is_pinning = False


def _read_clocks(*_: object) -> _StartClocks:
    return _StartClocks(perf_counter(), thread_time())


def _pack_elapsed(table: Table, start: _StartClocks) -> bytes:
    return table.pack(start.timestamp, perf_counter() - start.timestamp, thread_time() - start.cpu_s)
