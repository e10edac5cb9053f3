"""Split the steps of asynchronous loops into phases, on a simulated device whose true times are known."""

import msgspec
import pytest

from dldoctor.results import FindingId, Verdict
from tests.helpers.simulated_device import SimulatedModel

STEP_COUNT = 80


def preprocess_on_host(job, seconds):
    job.clock.sleep(seconds)


def augment_on_device(job, seconds):
    job.clock.sleep(1e-4)
    job.gpu.launch_kernel(seconds)


def log_metrics(job, seconds):
    job.clock.sleep(seconds)


def check_phases(job, finding_ids=(), tolerance_s=3e-4, **expected_s):
    """Require the phases `expected_s`, of which the omitted ones are zero. Return the diagnosis."""
    diagnosis = job.diagnose()
    phases = {name: seconds or 0 for name, seconds in msgspec.structs.asdict(diagnosis.phases).items()}
    assert phases == pytest.approx(dict.fromkeys(phases, 0) | expected_s, abs=tolerance_s)
    assert sum(phases.values()) == pytest.approx(diagnosis.step_s)
    lost_s = sum(expected_s.get(name, 0) for name in ("wait_s", "prepare_s", "transfer_s"))
    assert diagnosis.lost_share == pytest.approx(lost_s / sum(expected_s.values()), abs=0.005)
    assert {finding.id for finding in diagnosis.findings} == set(finding_ids)
    return diagnosis


@pytest.mark.parametrize(("wait_s", "exposed_s"), [(0.06, 0), (0.15, 0.05)])
def test_queued_kernels_hide_wait(job, wait_s, exposed_s):
    batch = job.gpu.create_tensor(0.001)
    model = SimulatedModel(job.gpu, 0.1)
    for _ in job.iterate_steps(STEP_COUNT, wait_s, num_workers=2):
        job.run_model(model, batch.cuda())
    check_phases(job, wait_s=exposed_s, transfer_s=0.001, model_s=0.1)


@pytest.mark.parametrize(("host_s", "exposed_s"), [(0.06, 0), (0.16, 0.06)])
def test_queued_kernels_hide_preprocessing(job, host_s, exposed_s):
    batch = job.gpu.create_tensor(0.004)
    model = SimulatedModel(job.gpu, 0.1)
    for _ in job.iterate_steps(STEP_COUNT, 0.01):
        preprocess_on_host(job, host_s - 0.01)
        job.run_model(model, batch.cuda())
    finding_ids = [FindingId.LOOP_PREPROCESSING] if exposed_s else []
    check_phases(job, finding_ids, prepare_s=exposed_s, transfer_s=0.004, model_s=0.1)


def test_wait_preprocessing_and_copy_each_count_once(job):
    batch = job.gpu.create_tensor(0.03)
    model = SimulatedModel(job.gpu, 0.1)
    for _ in job.iterate_steps(STEP_COUNT, 0.01):
        preprocess_on_host(job, 0.04)
        job.run_model(model, batch.cuda())
        job.gpu.wait_for_stream()
        log_metrics(job, 0.02)
    finding_ids = [FindingId.LOOP_PREPROCESSING, FindingId.SLOW_TRANSFER]
    check_phases(job, finding_ids, wait_s=0.01, prepare_s=0.04, transfer_s=0.03, model_s=0.1, other_s=0.02)


def test_copy_after_optimizer_step_is_not_taken_from_preprocessing(job):
    """Accelerate copies a batch before it requests the next one."""
    batch = job.gpu.create_tensor(0.03)
    model = SimulatedModel(job.gpu, 0.1)
    for _ in job.iterate_steps(STEP_COUNT):
        preprocess_on_host(job, 0.04)
        job.run_model(model)
        batch.cuda()
    finding_ids = [FindingId.LOOP_PREPROCESSING, FindingId.SLOW_TRANSFER]
    check_phases(job, finding_ids, prepare_s=0.04, transfer_s=0.03, model_s=0.1)


def test_preprocessing_on_device_is_input(job):
    """The host spends longer on logging than on launching the augmentation."""
    batch = job.gpu.create_tensor(0.002)
    model = SimulatedModel(job.gpu, 0.1)
    for _ in job.iterate_steps(STEP_COUNT):
        device_batch = batch.cuda()
        augment_on_device(job, 0.06)
        log_metrics(job, 3e-4)
        job.run_model(model, device_batch)
    check_phases(job, [FindingId.LOOP_PREPROCESSING], 6e-4, prepare_s=0.06, transfer_s=0.002, model_s=0.1)


def test_loop_without_loader(job):
    batch = job.gpu.create_tensor(0.005)
    model = SimulatedModel(job.gpu, 0.1)
    for _ in range(STEP_COUNT):
        preprocess_on_host(job, 0.18)
        job.run_model(model, batch.cuda())
    check_phases(job, [FindingId.LOOP_PREPROCESSING], prepare_s=0.08, transfer_s=0.005, model_s=0.1)


def test_logging_before_model_is_not_input(job):
    model = SimulatedModel(job.gpu, 0.1)
    for _ in job.iterate_steps(STEP_COUNT):
        log_metrics(job, 0.05)
        job.run_model(model)
        job.gpu.wait_for_stream()
    check_phases(job, model_s=0.1, other_s=0.05)


@pytest.mark.parametrize(("wait_s", "lost_share"), [(0.001, 0.002 / 0.102), (0.25, 0.152 / 0.252)])
def test_graph_is_captured_and_replayed(job, wait_s, lost_share):
    batch = job.gpu.create_tensor(0.002)
    model = SimulatedModel(job.gpu, 0.1)
    for step in job.iterate_steps(STEP_COUNT, wait_s, num_workers=2):
        device_batch = batch.cuda()
        if step < 10:
            job.run_model(model, device_batch)
        elif step == 10:
            job.gpu.is_capturing = True
            job.run_model(model, batch.cuda())
            job.gpu.is_capturing = False
        else:
            job.gpu.launch_kernel(0.1)
    diagnosis = job.diagnose()
    assert diagnosis.lost_share == pytest.approx(lost_share, abs=0.01)
    assert diagnosis.findings == []


def test_healthy_asynchronous_loop_has_no_finding(job):
    batch = job.gpu.create_tensor(0.002, pinned=True)
    model = SimulatedModel(job.gpu, 0.1)
    end_times = [0] * 3
    for _ in job.iterate_steps(STEP_COUNT, 0.02):
        preprocess_on_host(job, 0.03)
        job.run_model(model, batch.cuda(non_blocking=True))
        end_times.append(job.gpu.main_stream.end_time)
        job.clock.sleep(max(end_times[-3] - job.clock.now, 0))  # The launch queue is full.
    assert check_phases(job, tolerance_s=1e-3, transfer_s=0.002, model_s=0.1).verdict == Verdict.COMPUTE_BOUND
