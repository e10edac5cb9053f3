"""Measure the cost of GPU timing and of reading traces: python -m tests.benchmarks.device"""

import tempfile
from pathlib import Path
from time import perf_counter

from dldoctor import report
from dldoctor.capture.gpu.event_timer import CudaEventTimer
from dldoctor.capture.gpu.idle_probe import GpuIdleProbe
from dldoctor.capture.record_buffer import RecordBuffer
from dldoctor.records.tables import IDLE
from tests.helpers.profiler_traces import make_event, make_steps, save_trace
from tests.helpers.simulated_device import install_simulated_cuda


def measure_probe_share(step_s, duration_s=2):
    """Return the share of a loop with steps of `step_s` seconds that the idle probe takes."""
    buffer = RecordBuffer()
    probe = GpuIdleProbe(CudaEventTimer(buffer), buffer.open_table(IDLE, 0), on_pass_boundary=lambda: None)
    probe_s = 0
    deadline = perf_counter() + duration_s
    while (request_time := perf_counter()) < deadline:
        probe.begin_call()
        probe.end_call(request_time, is_delivered=True)
        probe_s += perf_counter() - request_time
        while perf_counter() < request_time + step_s:
            pass
    return probe_s / duration_s


def measure_report_s(kernel_count):
    """Return the seconds that report() takes for a trace with `kernel_count` kernels."""
    kernels = [make_event("kernel", "gemm", 500 + index / 1e3, 0.001) for index in range(kernel_count)]
    with tempfile.TemporaryDirectory() as directory:
        path = save_trace(Path(directory, "trace.json"), make_steps() + kernels)
        start_time = perf_counter()
        report(path)
        return perf_counter() - start_time


def main():
    install_simulated_cuda()
    for step_s in (0.0005, 0.005, 0.05):
        print(f"simulated device, {step_s * 1e3:g} ms steps: {measure_probe_share(step_s):.2%} of the loop")
    for kernel_count in (30_000, 300_000):
        print(f"trace of {kernel_count:,} kernels: {measure_report_s(kernel_count):.2f} s")


if __name__ == "__main__":
    main()
