"""Time the copies that a job labels with stage("transfer"), on a simulated device."""

import pytest
import torch

from dldoctor import stage
from dldoctor.capture.gpu.batch_mover import BatchMover, PinnedMemoryTracker
from dldoctor.results import FindingId, Verdict
from tests.helpers.simulated_device import Stream


@pytest.fixture
def job(untraced_job):
    return untraced_job


def test_blocking_copy_excludes_earlier_kernels(job):
    for _ in job.iterate_steps(30):
        with stage("transfer"):
            job.gpu.copy_to_device(0.002)
        job.gpu.launch_kernel(0.098)
    diagnosis = job.diagnose()
    assert diagnosis.transfer.ms_per_step == pytest.approx(2, rel=1e-3)
    assert diagnosis.verdict == Verdict.COMPUTE_BOUND
    assert diagnosis.findings == []


def test_pending_copies_are_extrapolated(job):
    for _ in job.iterate_steps(30):
        with stage("transfer"):
            job.gpu.copy_to_device(0.01, blocking=False)
        job.gpu.launch_kernel(0.03)
        job.clock.sleep(0.02)
    assert job.diagnose().transfer.ms_per_step == pytest.approx(10, rel=1e-3)


def test_side_stream_copy_has_unknown_exposure(job):
    side_stream = Stream()
    for _ in job.iterate_steps(30):
        with job.gpu.use_stream(side_stream), stage("transfer"):
            job.gpu.copy_to_device(0.04, blocking=False)
        job.gpu.launch_kernel(0.05)
        job.gpu.wait_for_stream()
    diagnosis = job.diagnose()
    assert diagnosis.transfer.ms_per_step == pytest.approx(40, rel=1e-3)
    assert diagnosis.transfer.exposed_ms_per_step is None
    assert diagnosis.findings == []


def test_copy_inside_wait_counts_once(job):
    def load_batch(_):
        with stage("transfer"):
            job.gpu.copy_to_device(0.03)

    for _ in job.iterate_steps(30, load_batch=load_batch):
        job.gpu.launch_kernel(0.07)
        job.gpu.wait_for_stream()
    diagnosis = job.diagnose()
    assert diagnosis.transfer.ms_per_step == pytest.approx(30, rel=1e-3)
    assert diagnosis.lost_share == pytest.approx(0.3, abs=1e-3)


def test_host_clock_times_each_training_copy_once(job):
    job.gpu.is_started = False
    mover = BatchMover(torch.device("cpu"), PinnedMemoryTracker())
    for step in job.iterate_steps(30):
        with stage("transfer"), stage("transfer"), job.session.transfer_probe.time_copy(mover):
            job.clock.sleep(0.02)
        job.clock.sleep(0.08)
        with torch.no_grad():
            for _ in job.iterate_steps(50, name="Validation") if step == 10 else ():
                with stage("transfer"):
                    job.clock.sleep(0.05)
    diagnosis = job.diagnose()
    assert diagnosis.transfer.exposed_ms_per_step == pytest.approx(20, rel=1e-3)
    assert diagnosis.gpu is None
    assert [finding.id for finding in diagnosis.findings] == [FindingId.SLOW_TRANSFER]
    assert "pin_memory" not in diagnosis.findings[0].fix
