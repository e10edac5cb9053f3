"""The watchdogs and worker monitors of one session."""

import threading
from collections.abc import Callable
from typing import Any

from dldoctor.capture.hangs.watchdog import HangTimeouts, LoaderWatchdog
from dldoctor.capture.hangs.worker_monitor import WorkerMonitor
from dldoctor.capture.probes.step import StepProbe
from dldoctor.capture.record_buffer import RecordSink
from dldoctor.records.events import HangDetected, LoaderInfo


class Supervisor:
    def __init__(self, sink: RecordSink) -> None:
        self.timeouts = HangTimeouts()
        self.hang_listeners: list[Callable[[HangDetected, LoaderInfo], None]] = []
        """Called with each confirmed hang."""
        self._sink = sink
        self._watchdogs: dict[int, LoaderWatchdog] = {}
        self._monitors: list[WorkerMonitor] = []
        self._has_dropped_records = False
        self._lock = threading.RLock()  # Never held during file I/O.

    def watch_loader(self, probe: StepProbe) -> None:
        self._watchdogs[probe.info.loader_id] = LoaderWatchdog(probe, self.timeouts, self._report_hang)

    def monitor_workers(self, iterator: Any, probe: StepProbe, worker_count: int) -> WorkerMonitor:
        """Monitor the workers that `iterator` is about to start."""
        self._remove_finished_monitors()  # Short epochs would otherwise accumulate descriptors between two checks.
        monitor = WorkerMonitor(iterator, probe, worker_count, self._sink)
        self._monitors.append(monitor)
        return monitor

    def get_monitors(self, probe: StepProbe) -> list[WorkerMonitor]:
        return [monitor for monitor in list(self._monitors) if monitor.probe is probe]

    def check(self) -> None:
        """Record failed workers and hangs."""
        self.record_exits()
        watchdogs = list(self._watchdogs.values())
        probes = [watchdog.probe for watchdog in watchdogs]
        is_dataloader_waiting = any(probe.request_time and probe.info.num_workers is not None for probe in probes)
        for watchdog in watchdogs:
            # When a plain iterable waits for a DataLoader, the DataLoader reports the hang for both.
            can_report = watchdog.probe.info.num_workers is not None or not is_dataloader_waiting
            watchdog.check(self.get_monitors(watchdog.probe), can_report)

    def record_exits(self, can_reap: bool = False) -> None:
        for monitor in list(self._monitors):
            monitor.record_exits(can_reap)

    def collect_records(self) -> bool:
        """Forward the workers' records to the sink. Return False if any were dropped since the previous call."""
        with self._lock:
            self._remove_finished_monitors()
            for monitor in list(self._monitors):
                self._has_dropped_records |= not monitor.collect_records()
            is_complete = not self._has_dropped_records
            self._has_dropped_records = False
        return is_complete

    def _remove_finished_monitors(self) -> None:
        with self._lock:
            for monitor in list(self._monitors):
                if monitor.is_iterator_freed:
                    self._monitors.remove(monitor)
                    monitor.record_exits(can_reap=True)
                    self._has_dropped_records |= not monitor.collect_records()
                    monitor.buffer.close()

    def _report_hang(self, event: HangDetected) -> None:
        self._sink.write_event(event)
        if not event.may_be_starting:
            for listener in self.hang_listeners:
                listener(event, self._watchdogs[event.loader_id].probe.info)
