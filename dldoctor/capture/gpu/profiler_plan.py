"""Decide whether and when to trace a job's GPU.

Once CUPTI is attached to a process, every later kernel launch costs the host a little more, and detaching it has
crashed jobs. So only the last steps of a run with a step limit are traced, unless DLDOCTOR_GPU_TRACE is 1.
"""

import math
import os
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch import cuda
from torch.profiler import supported_activities

from dldoctor.capture import torch_internals
from dldoctor.capture.config import get_run_config
from dldoctor.capture.gpu import profiler_window
from dldoctor.capture.gpu.event_timer import CudaEventTimer
from dldoctor.capture.gpu.profiler_window import PROBE_NAME, ProfilerWindow
from dldoctor.capture.guard import instrument_function, report_probe_error
from dldoctor.capture.probes.optimizer import OptimizerProbe
from dldoctor.capture.probes.registry import ProbeRegistry
from dldoctor.capture.probes.step import StepProbe, call_context
from dldoctor.capture.record_buffer import RecordSink
from dldoctor.capture.writer import FileWriter
from dldoctor.records.events import GpuNotTraced, TraceSkipReason

_TRACE_VARIABLE = "DLDOCTOR_GPU_TRACE"
_FORCED_START_STEP = 8
_MIN_UNTRACED_STEPS = 4
_FINAL_MARGIN_STEPS = 3
_MAX_WINDOWS = 3
# Set by Nsight Systems, Nsight Compute, rocprof and dynolog. CUPTI serves one client at a time.
_OTHER_PROFILER_VARIABLES = (
    "NSYS_PROFILING_SESSION_ID",
    "NV_COMPUTE_PROFILER_PERFWORKS_DIR",
    "CUDA_INJECTION64_PATH",
    "NVTX_INJECTION64_PATH",
    "ROCP_TOOL_LIBRARIES",
    "KINETO_USE_DAEMON",
)


class GpuTracer:
    def __init__(
        self,
        registry: ProbeRegistry,
        timer: CudaEventTimer,
        sink: RecordSink,
        writer: FileWriter,
        optimizer: OptimizerProbe,
    ) -> None:
        self.window: ProfilerWindow | None = None
        self._registry = registry
        self._timer = timer
        self._sink = sink
        self._writer = writer
        self._optimizer = optimizer
        self._is_forced = {"1": True, "0": False}.get(os.environ.get(_TRACE_VARIABLE, ""))
        config = get_run_config()
        # A run that ends itself loses nothing by tracing its last steps.
        max_steps = config.max_steps if config and config.max_steps else math.inf
        self._final_start_step = max_steps - profiler_window.TRACED_STEP_COUNT - _FINAL_MARGIN_STEPS
        self._min_start_step = 0
        self._traced_probe: StepProbe | None = None
        self._window_count = 0
        self._is_finished = False

    def add_probe(self, probe: StepProbe) -> None:
        """Consider tracing the steps of `probe`. Only rank 0 is traced, so that the others run no risk."""
        if probe.info.rank != 0 or self._is_finished:
            return
        if self._is_forced is False:
            self._skip(TraceSkipReason.DISABLED)
            return
        if not self._is_forced and self._final_start_step == math.inf:
            return
        # Tracing pauses the loop and so hides waits. The warm-up and one round of the workers must come first.
        for other in self._registry.probes:
            queued_count = (other.info.num_workers or 0) * ((other.info.prefetch_factor or 2) + 1)
            self._min_start_step = max(self._min_start_step, queued_count + _MIN_UNTRACED_STEPS)
        probe.step_listeners.append(self._on_step)

    def interrupt(self) -> None:
        """Close an open window, because an epoch ends or another loader starts."""
        if self.window:
            self.window.interrupt()

    def _on_step(self, probe: StepProbe) -> None:
        if self._is_finished:
            return
        try:
            if self.window is None:
                if not (probe.is_background or call_context.active_probe):
                    self._consider_tracing(probe)
            elif self.window.closed.is_set():
                self._evaluate_window(self.window)
            elif probe is self._traced_probe:
                self.window.mark_step()
        except Exception as error:
            report_probe_error(PROBE_NAME, error)
            self._is_finished = True
            if self.window:
                self.window.close()

    def _evaluate_window(self, window: ProfilerWindow) -> None:
        if window.has_result is None:
            return
        self.window = None
        if window.has_result:
            self._is_finished = True
        elif window.has_conflict:
            self._skip(TraceSkipReason.CONFLICT)
        elif self._window_count == _MAX_WINDOWS:
            self._skip(TraceSkipReason.NO_GPU_WORK)

    def _consider_tracing(self, probe: StepProbe) -> None:
        step = probe.step_count
        if self._is_forced:
            is_due = probe.is_grad_enabled and step >= _FORCED_START_STEP
        else:
            if probe.info.world_size > 1 and probe.has_optimizer_steps:  # Its step limit counts updates.
                step = min(step, self._optimizer.step_count)
            is_due = probe.is_training and step >= max(self._final_start_step, self._min_start_step)
        if is_due:
            self._open_window(probe)

    def _open_window(self, probe: StepProbe) -> None:
        device = self._timer.get_usable_device()
        if device is None:
            return
        if reason := self._find_skip_reason():
            self._skip(reason)
            return
        if not self._window_count:
            torch_internals.patch_profiler_starts(self._instrument_conflict)
            for graph_class in _get_graph_classes():
                graph_class.capture_begin = self._instrument_conflict(graph_class.capture_begin)
        self._traced_probe = probe
        self._window_count += 1
        self.window = ProfilerWindow(device, self._sink, self._writer)
        self.window.mark_step()

    def _instrument_conflict(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Make `original`, which cannot run beside the profiler, close the window first."""

        def close_window(*_: object) -> None:
            if self.window:
                self.window.close_on_conflict()

        return instrument_function(PROBE_NAME, original, close_window)

    def _find_skip_reason(self) -> TraceSkipReason | None:
        if any(map(os.environ.get, _OTHER_PROFILER_VARIABLES)):
            return TraceSkipReason.EXTERNAL_PROFILER
        if profiler_window.ACTIVITY not in supported_activities():
            return TraceSkipReason.UNSUPPORTED
        if torch_internals.has_user_profiler():
            return TraceSkipReason.USER_PROFILER
        if self._is_forced:
            return None
        if any(torch_internals.find_instances(cls.__module__, cls.__name__) for cls in _get_graph_classes()):
            return TraceSkipReason.CUDA_GRAPHS
        return None

    def _skip(self, reason: TraceSkipReason) -> None:
        self._is_finished = True
        self._sink.write_event(GpuNotTraced(timestamp=perf_counter(), reason=reason.value))


def _get_graph_classes() -> list[Any]:
    accelerator_graph = getattr(getattr(torch, "accelerator", None), "Graph", None)
    return [cuda.CUDAGraph, accelerator_graph] if accelerator_graph else [cuda.CUDAGraph]
