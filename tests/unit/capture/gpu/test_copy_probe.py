"""Time an unedited job's copies at their call sites, on a simulated device."""

import os
import sys
import threading

import pytest
import torch
from torch.overrides import _get_current_function_mode_stack

from dldoctor.capture.guard import warning_log
from dldoctor.diagnosis.planning import _estimate_memory
from dldoctor.results import FindingId, Gpu, Location, Verdict
from tests.helpers.simulated_device import SimulatedModel, Stream

BATCH_BYTES = 8 * 3 * 64 * 64 * 4
DEVICE_BUFFER = torch.empty(8, 3, 64, 64, device="meta")
NON_BLOCKING = {"non_blocking": True}
COPY_CALLS = {
    "to": (lambda batch: batch.to("cuda"), True),
    "to with keyword": (lambda batch: batch.to("cuda", non_blocking=True), False),
    "to with unpacked keywords": (lambda batch: batch.to("cuda", **NON_BLOCKING), False),
    "unbound to": (lambda batch: torch.Tensor.to(batch, "cuda"), True),
    "cuda": (lambda batch: batch.cuda(), True),
    "copy_": (lambda batch: DEVICE_BUFFER.copy_(batch), True),
    "copy_ with positional flag": (lambda batch: DEVICE_BUFFER.copy_(batch, True), False),
}


def train(job, move_batch, model=None, step_count=30):
    """Diagnose a loop that calls `move_batch`, then runs a 70 ms model and waits for it."""
    model = model or SimulatedModel(job.gpu, 0.07)
    for _ in job.iterate_steps(step_count):
        job.run_model(model, move_batch())
        job.gpu.wait_for_stream()
    assert _get_current_function_mode_stack() == []
    assert warning_log.topics == set()
    return job.diagnose()


@pytest.mark.parametrize(("copy_batch", "is_blocking"), COPY_CALLS.values(), ids=COPY_CALLS)
def test_copy_is_timed_at_its_line(job, copy_batch, is_blocking):
    is_pinned = not is_blocking
    batch = job.gpu.create_tensor(0.03, is_pinned)
    diagnosis = train(job, lambda: copy_batch(batch))
    transfer = diagnosis.transfer
    location = Location(__file__, copy_batch.__code__.co_firstlineno)
    assert (transfer.ms_per_step, transfer.exposed_ms_per_step) == pytest.approx((30, 30), rel=1e-3)
    assert (transfer.bytes_per_step, transfer.dtype, transfer.device) == (BATCH_BYTES, "float32", "cuda:3")
    assert (transfer.pinned, transfer.blocking, transfer.location) == (is_pinned, is_blocking, location)
    assert diagnosis.lost_share == pytest.approx(0.3, abs=1e-3)
    assert [(finding.id, finding.location) for finding in diagnosis.findings] == [(FindingId.SLOW_TRANSFER, location)]
    assert job.gpu.window_count == 0


def test_periodic_copy_is_averaged_over_all_steps(job):
    chunk = job.gpu.create_tensor(0.05)
    steps = iter(range(200))
    diagnosis = train(job, lambda: chunk.cuda() if next(steps) % 10 == 0 else None, SimulatedModel(job.gpu, 0.2), 100)
    assert diagnosis.transfer.ms_per_step == pytest.approx(5, rel=0.15)


def test_dtype_conversion_is_not_a_copy(job):
    batch = torch.ones(4)
    assert train(job, lambda: batch.to(torch.float16), step_count=60).transfer is None


def test_offloaded_weights_are_not_input(job):
    batch = job.gpu.create_tensor(0.001)
    model = SimulatedModel(job.gpu, 0.05, [job.gpu.create_tensor(0.1)] * 3)
    diagnosis = train(job, batch.cuda, model)
    assert diagnosis.transfer.ms_per_step == pytest.approx(1, rel=1e-2)
    assert (diagnosis.verdict, diagnosis.findings) == (Verdict.COMPUTE_BOUND, [])
    assert job.summarize_gpu().weight_bytes_per_step == 3 * BATCH_BYTES


@pytest.mark.parametrize(("copy_s", "exposed_s"), [(0.04, 0), (0.1, 0.03)], ids=["hidden", "partly hidden"])
@pytest.mark.parametrize("is_before_request", [False, True])
def test_side_stream_copy_is_exposed_only_while_compute_waits(job, copy_s, exposed_s, is_before_request):
    batch = job.gpu.create_tensor(copy_s, pinned=True)
    model = SimulatedModel(job.gpu, 0.07)
    side_stream = Stream()
    for _ in job.iterate_steps(40):
        if not is_before_request:
            job.gpu.wait_for_side_stream(side_stream)
        side_stream.end_time = max(side_stream.end_time, job.gpu.main_stream.end_time)
        with job.gpu.use_stream(side_stream):
            batch.cuda(non_blocking=True)
        job.run_model(model)
        job.gpu.wait_for_stream()
        if is_before_request:
            job.gpu.wait_for_side_stream(side_stream)
    diagnosis = job.diagnose()
    assert diagnosis.transfer.ms_per_step == pytest.approx(copy_s * 1e3, rel=1e-3)
    assert diagnosis.transfer.exposed_ms_per_step == pytest.approx(exposed_s * 1e3, abs=0.01)
    assert diagnosis.lost_share == pytest.approx(exposed_s / (0.07 + exposed_s), abs=1e-3)


def test_copy_on_other_thread_has_unknown_exposure(job):
    batch = job.gpu.create_tensor(0.001, pinned=True)

    def copy_on_thread():
        thread = threading.Thread(target=lambda: batch.cuda(non_blocking=True))
        thread.start()
        thread.join()

    transfer = train(job, copy_on_thread).transfer
    assert (transfer.ms_per_step, transfer.exposed_ms_per_step) == (pytest.approx(1, rel=1e-2), None)


@pytest.mark.parametrize(("is_pinned", "wait_share"), [(False, 0.3), (True, 0)], ids=["blocking", "queued"])
def test_copy_inside_loader_call_counts_once(job, is_pinned, wait_share):
    batch = job.gpu.create_tensor(0.03, is_pinned)
    model = SimulatedModel(job.gpu, 0.07)
    for _ in job.iterate_steps(30, load_batch=lambda _: batch.cuda(non_blocking=True)):
        job.run_model(model)
        job.gpu.wait_for_stream()
    diagnosis = job.diagnose()
    assert (diagnosis.data_wait_share, diagnosis.lost_share) == pytest.approx((wait_share, 0.3), abs=1e-3)


def test_error_of_intercepted_call_reaches_job(job):
    def copy_to_invalid_device():
        with pytest.raises(RuntimeError, match="invalid") as error:
            torch.ones(2).to("invalid")
        assert [entry.name for entry in error.traceback] == ["copy_to_invalid_device"]

    train(job, copy_to_invalid_device, step_count=12)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_monitoring_needs_tensors_on_device_and_ends_at_fork(job):
    def is_monitoring_calls():
        tool_ids = filter(sys.monitoring.get_tool, (3, 4))
        return any(sys.monitoring.get_events(tool_id) & sys.monitoring.events.CALL for tool_id in tool_ids)

    job.gpu.peak_memory = 0
    train(job, lambda: None, step_count=5)
    assert not is_monitoring_calls()
    job.gpu.peak_memory = 10**9
    train(job, lambda: None, step_count=5)
    assert is_monitoring_calls()
    pid = os.fork()
    if pid == 0:
        os._exit(int(is_monitoring_calls()))
    assert os.waitpid(pid, 0)[1] == 0


def test_peak_memory_survives_reset(job):
    model = SimulatedModel(job.gpu, 0.07)
    for step in job.iterate_steps(30):
        job.run_model(model)
        job.gpu.wait_for_stream()
        if step:
            job.gpu.peak_memory, job.gpu.reserved_memory = 9 * 10**9, 11 * 10**9
        job.gpu.reset_peak_memory_stats()
    gpu = job.diagnose().gpu
    assert (gpu.peak_memory_bytes, gpu.peak_reserved_bytes) == (9e9, 11e9)


def test_batch_fits_only_if_reserved_memory_does():
    gpu = Gpu(peak_memory_bytes=7 * 10**9, peak_reserved_bytes=9 * 10**9, total_memory_bytes=16 * 10**9)
    estimate = _estimate_memory(gpu, recorded_batch_size=8, batch_size=16)
    assert (estimate.peak_bytes, estimate.fits) == (18e9, False)
