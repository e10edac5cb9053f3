"""Measure GPU idle time with CUDA events, on a simulated device."""

import random

import pytest

from dldoctor import stage
from dldoctor.capture.guard import warning_log
from dldoctor.records.events import TraceSkipReason
from tests.helpers.simulated_device import Stream


@pytest.fixture
def job(untraced_job):
    return untraced_job


def diagnose_loop(job, step_count, wait_s, kernel_s):
    """Diagnose a loop whose host waits for the previous step's kernel, as it does in a blocking copy."""
    for _ in job.iterate_steps(step_count, wait_s):
        job.gpu.wait_for_stream()
        job.gpu.launch_kernel(kernel_s)
    return job.diagnose()


@pytest.mark.parametrize(("wait_s", "idle_share", "host_share"), [(0.06, 0, 0.6), (0.25, 0.6, 1)])
def test_wait_behind_queued_kernels_is_excluded(job, wait_s, idle_share, host_share):
    diagnosis = diagnose_loop(job, 40, wait_s, 0.1)
    assert diagnosis.data_wait_share == pytest.approx(idle_share, abs=0.002)
    assert diagnosis.host_wait_share == pytest.approx(host_share, abs=0.002)
    assert job.get_probe().device_timer.idle_s == pytest.approx(40 * idle_share * 0.25, abs=0.25)


def test_untraced_job_reports_only_device_info(job):
    diagnosis = diagnose_loop(job, 20, 0.01, 0.1)
    gpu = diagnosis.gpu
    assert (gpu.name, gpu.peak_memory_bytes, gpu.total_memory_bytes) == ("Simulated GPU", 2e9, 16e9)
    assert gpu.busy_share is None
    assert diagnosis.transfer is None
    assert job.summarize_gpu().untraced_reason == TraceSkipReason.DISABLED


def test_short_job_reports_peak_memory(job):
    for step in job.iterate_steps(12, 0.06):
        job.gpu.peak_memory = 2e9 * min(step + 2, 3)
    assert job.diagnose().gpu.peak_memory_bytes == 6e9


@pytest.mark.parametrize("state", [{"is_started": False}, {"peak_memory": 0}], ids=["no CUDA", "only pinning"])
def test_cpu_job_makes_no_cuda_calls(job, state):
    vars(job.gpu).update(state)
    for _ in job.iterate_steps(20, 0.03):
        job.clock.sleep(0.07)
    diagnosis = job.diagnose()
    assert (diagnosis.gpu, diagnosis.host_wait_share, job.gpu.call_count) == (None, None, 0)
    assert diagnosis.data_wait_share == pytest.approx(0.3, abs=0.002)


def test_idle_copy_stream_is_not_idle_time(job):
    side_stream = Stream()
    with job.gpu.use_stream(side_stream):
        for _ in job.iterate_steps(30, 0.06):
            with job.gpu.use_stream(job.gpu.main_stream):
                job.gpu.wait_for_stream()
                job.gpu.launch_kernel(0.1)
    assert job.diagnose().data_wait_share == pytest.approx(0, abs=0.002)


def test_no_cuda_calls_during_graph_capture(job):
    def load_batch(step):
        job.clock.sleep(0.05)
        job.gpu.is_capturing = step in (5, 6)

    for _ in job.iterate_steps(30, load_batch=load_batch):
        with stage("transfer"):
            job.clock.sleep(0.05)
    assert job.diagnose().data_wait_share == pytest.approx(0.5, abs=0.002)


@pytest.mark.parametrize(("kernel_s", "idle_share"), [(0.0, 0.5), (0.002, 0.25)])
def test_fast_loop_is_sampled_at_low_cost(job, kernel_s, idle_share):
    job.gpu.call_cost_s = 4e-6
    job.get_probe().device_timer._limiter._random.seed(1)
    random_state = random.getstate()
    start_time = job.clock.now
    for step in job.iterate_steps(20_000, load_batch=lambda step: job.clock.sleep(0.004 * (step % 4 == 0))):
        job.clock.sleep(0.001)
        job.gpu.launch_kernel(kernel_s * (step % 4 == 3))
    assert job.gpu.call_count * job.gpu.call_cost_s < 0.005 * (job.clock.now - start_time)
    assert job.diagnose().data_wait_share == pytest.approx(idle_share, abs=0.01)
    assert random.getstate() == random_state


def test_event_count_is_bounded_on_stalled_gpu(job):
    job.gpu.launch_kernel(1e6)
    for _ in job.iterate_steps(2000, 0.01):
        pass
    assert 0 < job.gpu.event_count <= 520


def test_probe_error_falls_back_to_host_wait(job):
    job.gpu.Event = None
    for _ in job.iterate_steps(20, 0.03):
        job.clock.sleep(0.07)
    diagnosis = job.diagnose()
    assert warning_log.topics == {"GPU timing"}
    assert diagnosis.data_wait_share == pytest.approx(0.3, abs=0.002)
    assert diagnosis.host_wait_share is None
