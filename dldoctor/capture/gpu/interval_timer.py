"""Time the phases of a step on the GPU's current stream, where work that queued kernels hide takes no time."""

from collections.abc import Callable
from typing import Any

from torch import cuda

from dldoctor.capture.gpu.copy_probe import CopyProbe
from dldoctor.capture.gpu.event_timer import CudaEventTimer, OpenInterval
from dldoctor.capture.guard import report_probe_error

_PROBE_NAME = "GPU timing"


class PhaseIntervalTimer:
    """The DeviceIntervalTimer of the phase probe."""

    def __init__(self, timer: CudaEventTimer, copy_probe: CopyProbe) -> None:
        self._timer = timer
        self._copy_probe = copy_probe
        self._is_enabled = True

    def begin(self) -> OpenInterval | None:
        try:
            device = self._timer.get_usable_device() if self._is_enabled and cuda.is_initialized() else None
            if device is None:
                return None
            self._timer.collect()
            self._copy_probe.mark_interval(device)
            return self._timer.begin_interval(device, [device.get_current_stream()])
        except Exception as error:
            self._disable(error)
            return None

    def end(self, interval: Any, on_complete: Callable[[float], None]) -> None:
        try:
            self._timer.end_interval(interval, on_complete)
        except Exception as error:
            self._disable(error)

    def _disable(self, error: Exception) -> None:
        report_probe_error(_PROBE_NAME, error)
        self._is_enabled = False
