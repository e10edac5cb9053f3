"""Open and close torch's real profiler on the CPU, while the GPU's work is simulated."""

import functools
import threading

import pytest
import torch
from torch.profiler import ProfilerActivity, profile, schedule

from dldoctor.capture import torch_internals
from dldoctor.capture.gpu import profiler_plan, profiler_window
from dldoctor.capture.torch_internals import is_profiler_enabled
from dldoctor.records.events import BatchStatistics, TraceSkipReason
from dldoctor.records.tables import BATCHES
from dldoctor.results import FindingId, Verdict
from tests.helpers.simulated_device import Stream


@pytest.fixture
def job(create_job, monkeypatch):
    """A job whose window opens at step 16."""
    monkeypatch.setattr(profiler_plan, "_FORCED_START_STEP", 16)
    return create_job(DLDOCTOR_GPU_TRACE="1")


def iterate_training_steps(job, step_count=40):
    """Yield 100 ms steps: a 10 ms wait, a 30 ms copy, a 50 ms kernel and a 10 ms all-reduce."""
    for step in job.iterate_steps(step_count, 0.01):
        job.gpu.copy_to_device(0.03)
        job.gpu.launch_kernel(0.05)
        job.gpu.launch_kernel(0.01, "ncclDevKernel_AllReduce_Sum_f32_RING_LL")
        job.gpu.wait_for_stream()
        yield step


def test_window_measures_unlabeled_copies(job):
    traced_steps = [step for step in iterate_training_steps(job) if is_profiler_enabled()]
    diagnosis = job.diagnose()
    transfer = diagnosis.transfer
    gpu = diagnosis.gpu
    assert job.gpu.window_count == 1
    assert 10 <= len(traced_steps) <= 13
    figures = (transfer.ms_per_step, transfer.exposed_ms_per_step, transfer.bytes_per_step, transfer.gb_per_s)
    assert figures == pytest.approx((30, 30, 1e8, 10 / 3), rel=1e-3)
    assert (transfer.pinned, transfer.blocking, transfer.device) == (False, True, "cuda:3")
    assert (gpu.busy_share, gpu.compute_share, gpu.nccl_share) == pytest.approx((0.6, 0.5, 0.1), abs=1e-3)
    assert diagnosis.lost_share == pytest.approx(0.4, abs=1e-3)
    assert [finding.id for finding in diagnosis.findings] == [FindingId.SLOW_TRANSFER]


def test_prefetched_copy_is_not_exposed(job):
    side_stream = Stream()
    end_times = [0, 0, 0]
    for _ in job.iterate_steps(50):
        job.clock.sleep(max(end_times[-3] - job.clock.now, 0.02))
        with job.gpu.use_stream(side_stream):
            job.gpu.copy_to_device(0.04, pinned=True, blocking=False)
        job.gpu.launch_kernel(0.1)
        end_times.append(job.gpu.main_stream.end_time)
    diagnosis = job.diagnose()
    assert diagnosis.transfer.ms_per_step == pytest.approx(40, rel=1e-3)
    assert diagnosis.transfer.exposed_ms_per_step == pytest.approx(0, abs=0.01)
    assert diagnosis.gpu.busy_share > 0.95
    assert diagnosis.findings == []


def test_work_is_attributed_to_launching_step(job):
    end_times = [0] * 6
    for step in job.iterate_steps(300):
        # Opening the profiler pauses the host, so the GPU's queue empties and then fills again.
        job.clock.sleep(2 if step == 16 else max(end_times[-6] - job.clock.now, 0.02))
        job.gpu.copy_to_device(0.02, pinned=True, blocking=False)
        job.gpu.launch_kernel(0.08)
        end_times.append(job.gpu.main_stream.end_time)
    diagnosis = job.diagnose()
    assert (diagnosis.transfer.ms_per_step, diagnosis.transfer.bytes_per_step) == pytest.approx((20, 1e8), rel=1e-3)
    assert diagnosis.gpu.busy_share * diagnosis.step_s == pytest.approx(0.08, rel=1e-3)


@pytest.mark.parametrize(("batch_bytes", "verdict"), [(10**9, Verdict.DATA_BOUND), (10**5, Verdict.COMPUTE_BOUND)])
def test_offloaded_weights_are_not_data(job, batch_bytes, verdict):
    statistics = BatchStatistics(
        timestamp=job.clock.now, batch_number=1, sample_count=1, batch_size=1, batch_bytes=batch_bytes
    )
    job.session.buffer.write_event(statistics, job.get_probe().info.loader_id, 0)
    job.session.buffer.open_table(BATCHES, job.get_probe().info.loader_id, 0)(bytes(BATCHES.row_size))
    for _ in job.iterate_steps(40):
        job.gpu.copy_to_device(0.3, byte_count=4 * 10**9, pinned=True)
        job.gpu.launch_kernel(0.1)
        job.gpu.wait_for_stream()
    diagnosis = job.diagnose()
    assert (diagnosis.verdict, bool(diagnosis.findings)) == (verdict, verdict == Verdict.DATA_BOUND)
    assert bool(job.summarize_gpu().offload) == (verdict == Verdict.COMPUTE_BOUND)


def test_break_closes_window(job):
    iterator = iter(torch.utils.data.DataLoader(range(3)))
    next(step for step in iterate_training_steps(job) if step == 22)
    assert is_profiler_enabled()
    del iterator
    assert not is_profiler_enabled()
    assert job.diagnose().transfer.ms_per_step == pytest.approx(30, rel=1e-3)


def test_inner_loader_restart_keeps_window_open(job):
    profiler_states = []

    def load_batch(step):
        list(job.iterate_steps(int(step == 20), name="Inner"))
        profiler_states.append(is_profiler_enabled())

    for _ in job.iterate_steps(40, load_batch=load_batch):
        job.gpu.launch_kernel(0.05)
        job.gpu.wait_for_stream()
    assert profiler_states[20]


def test_overrun_window_is_discarded(job):
    for step in iterate_training_steps(job, 50):
        job.gpu.copy_to_device(600 * (step == 22), byte_count=0)
    assert job.gpu.window_count == 2
    assert job.diagnose().transfer.ms_per_step == pytest.approx(30, rel=1e-3)


def test_short_loop_is_not_traced(job):
    list(iterate_training_steps(job, 14))
    assert job.gpu.window_count == 0
    assert job.summarize_gpu().untraced_reason is None
    assert job.diagnose().gpu.busy_share is None


def test_profiled_steps_are_excluded(job):
    for step in iterate_training_steps(job):
        job.clock.sleep(2 * (step == 17))
    assert job.diagnose().step_s == pytest.approx(0.1, rel=1e-3)


@pytest.mark.parametrize("is_readable", [True, False])
def test_steps_during_trace_processing_are_excluded(job, monkeypatch, is_readable):
    """The writer thread processes the trace until step 45, and holds the GIL for 1 s of each step until then."""
    tasks = []

    def fail_to_read(path):
        raise MemoryError

    if not is_readable:
        monkeypatch.setattr(profiler_window, "read_trace", fail_to_read)
    with monkeypatch.context() as patch:
        patch.setattr(job.session.writer, "submit", tasks.append)
        for step in iterate_training_steps(job, 60):
            job.clock.sleep(len(tasks))
            if step == 45:
                patch.undo()
                job.session.writer.submit(tasks.pop())
    assert job.diagnose().step_s == pytest.approx(0.1, rel=1e-3)


@pytest.mark.parametrize("options", [{"DLDOCTOR_GPU_TRACE": "1"}, {"max_steps": 50}])
def test_profiler_pauses_do_not_hide_worker_wait(create_job, monkeypatch, options):
    """Eight workers deliver a batch every 0.3 s and prefetch up to 16."""
    job = create_job(**options)

    def call_after_pause(original, *args):
        job.clock.sleep(2)
        return original(*args)

    for name in ("start_profiler", "stop_profiler"):
        monkeypatch.setattr(torch_internals, name, functools.partial(call_after_pause, getattr(torch_internals, name)))
    monkeypatch.setattr(profiler_plan, "_FORCED_START_STEP", 28)
    ready_times = [job.clock.now]
    delivery_times = [0] * 16

    def load_batch(_):
        ready_times.append(max(ready_times[-1], delivery_times[-16]) + 0.3)
        job.clock.sleep(max(ready_times[-1] - job.clock.now, 0))
        delivery_times.append(job.clock.now)

    for _ in job.iterate_steps(50, load_batch=load_batch, num_workers=8):
        job.gpu.launch_kernel(0.1)
        job.gpu.wait_for_stream()
    diagnosis = job.diagnose()
    figures = (diagnosis.step_s, diagnosis.data_wait_share, diagnosis.gpu.busy_share)
    assert figures == pytest.approx((0.3, 2 / 3, 1 / 3), rel=1e-3)


def test_job_that_continues_is_not_traced(create_job):
    job = create_job()
    list(iterate_training_steps(job, 250))
    assert job.gpu.window_count == 0
    assert job.get_probe().step_listeners == []


def test_step_limit_traces_only_last_steps(create_job):
    job = create_job(max_steps=250)
    traced_steps = [step for step in iterate_training_steps(job, 250) if is_profiler_enabled()]
    assert traced_steps[0] >= 250 - 15
    assert job.diagnose().gpu.busy_share == pytest.approx(0.6, abs=1e-3)


def test_short_epoch_gets_another_window(job):
    for _ in range(3):
        list(iterate_training_steps(job, 17))
        assert not is_profiler_enabled()
    assert job.diagnose().transfer.ms_per_step == pytest.approx(30, rel=1e-3)


def test_empty_trace_gives_no_utilization(job):
    for _ in job.iterate_steps(80):
        job.clock.sleep(0.2)
    assert job.diagnose().gpu.busy_share is None
    assert job.summarize_gpu().untraced_reason == TraceSkipReason.NO_GPU_WORK


def test_job_under_nsight_is_not_traced(job, monkeypatch):
    monkeypatch.setenv("NSYS_PROFILING_SESSION_ID", "1")
    list(iterate_training_steps(job))
    assert job.gpu.window_count == 0
    assert job.summarize_gpu().untraced_reason == TraceSkipReason.EXTERNAL_PROFILER


def run_user_profiler():
    """Profile one operator, and return whether it was recorded."""
    with profile(activities=[ProfilerActivity.CPU]) as user_profiler:
        torch.ones(2).cos()
    return "aten::cos" in {event.name for event in user_profiler.events()}


@pytest.mark.parametrize("start_step", [16, 22, 35], ids=["window opens", "in window", "after window"])
def test_user_profiler_works_at_any_step(job, caplog, start_step):
    assert [run_user_profiler() for step in iterate_training_steps(job) if step == start_step] == [True]
    assert job.gpu.window_count == 1
    assert not caplog.records


def test_user_profiler_on_other_thread_waits_for_close(job):
    results = []
    thread = threading.Thread(target=lambda: results.append(run_user_profiler()))
    for step in iterate_training_steps(job):
        if step == 18:
            window = job.session.gpu_tracer.window
            thread.start()
            while not window.has_conflict:
                thread.join(0.001)
        elif step == 19:
            thread.join()
    assert results == [True]


def test_scheduled_user_profiler_prevents_tracing(job):
    cycles = []
    profiler_schedule = schedule(wait=10, warmup=10, active=3, repeat=1)
    with profile(
        activities=[ProfilerActivity.CPU], schedule=profiler_schedule, on_trace_ready=cycles.append
    ) as user_profiler:
        for _ in iterate_training_steps(job):
            user_profiler.step()
    assert len(cycles) == 1
    assert job.gpu.window_count == 0
    assert job.summarize_gpu().untraced_reason == TraceSkipReason.USER_PROFILER


def test_graph_capture_closes_window(job):
    for step in iterate_training_steps(job):
        if step == 17:
            assert is_profiler_enabled()
            job.gpu.CUDAGraph().capture_begin()
        assert step < 17 or not is_profiler_enabled()
    assert job.summarize_gpu().untraced_reason == TraceSkipReason.CONFLICT
