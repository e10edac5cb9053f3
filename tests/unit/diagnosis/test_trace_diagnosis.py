"""Diagnose torch.profiler traces through dldoctor.report()."""

import pytest

from dldoctor import report
from dldoctor.errors import InputError
from dldoctor.results import FindingId, Verdict
from dldoctor.sources.profiler_trace import read_trace
from tests.helpers.profiler_traces import LOADER_ANNOTATION, make_event, make_steps, save_trace


def diagnose_events(directory, events):
    return report(save_trace(directory / "trace.json", events)).diagnosis


def make_step_annotations():
    """Return the annotations of one 100 ms step that starts with a 1 ms wait."""
    return [
        make_event("user_annotation", "ProfilerStep#3", 0, 100),
        make_event("user_annotation", LOADER_ANNOTATION, 0, 1),
    ]


def make_copy(start_ms, duration_ms, correlation_id, memory="Pinned", tid=1, stream=7, call_ms=None):
    """Return a host-to-device copy and its API call, which occurs at `call_ms` (default: `start_ms`)."""
    name = f"Memcpy HtoD ({memory} -> Device)"
    return [
        make_event("cuda_runtime", "cudaMemcpyAsync", call_ms or start_ms, 0.01, tid, correlation=correlation_id),
        make_event("gpu_memcpy", name, start_ms, duration_ms, correlation=correlation_id, stream=stream),
    ]


def make_launch_bound_kernels(start_ms):
    """Return 20 ms of short kernels with correlation ids from 10. The GPU is idle most of that time."""
    events = []
    for index in range(500):
        launch_ms = start_ms + index * 0.04
        events.append(make_event("cuda_runtime", "cudaLaunchKernel", launch_ms, 0.01, correlation=10 + index))
        events.append(make_event("kernel", "add", launch_ms + 0.02, 0.005, correlation=10 + index))
    return events


def make_synchronize(scope, start_ms):
    return [make_event("cuda_runtime", f"cuda{scope}Synchronize", start_ms, 1, correlation=3)]


@pytest.mark.parametrize(
    ("launch_ms", "expected_exposed_ms", "expected_ids"),
    [(10, 20, [FindingId.SLOW_TRANSFER]), (25, 5, [FindingId.SLOW_TRANSFER]), (60, 0, [])],
)
def test_async_copy_exposed_while_kernel_waits(tmp_path, launch_ms, expected_exposed_ms, expected_ids):
    events = [
        *make_step_annotations(),
        make_event("gpu_memcpy", "Memcpy HtoD (Pinned -> Device)", 10, 20, bytes="N/A"),
        make_event("cuda_runtime", "cudaLaunchKernel", launch_ms, 0, correlation=1),
        make_event("kernel", "gemm", max(launch_ms, 30), 30, correlation=1),
    ]

    diagnosis = diagnose_events(tmp_path, events)

    assert diagnosis.transfer.exposed_ms_per_step == pytest.approx(expected_exposed_ms, abs=1e-3)
    assert diagnosis.transfer.bytes_per_step is None
    assert [finding.id for finding in diagnosis.findings] == expected_ids


def test_peak_memory_excludes_cpu(tmp_path):
    gpu_memory_event = {"ph": "i", "name": "[memory]", "args": {"Device Type": 1, "Total Allocated": 700}}
    cpu_memory_event = {"ph": "i", "name": "[memory]", "args": {"Device Type": 0, "Total Allocated": 900}}

    diagnosis = diagnose_events(tmp_path, [*make_steps(), gpu_memory_event, cpu_memory_event])

    assert diagnosis.gpu.peak_memory_bytes == 700


# Case -> (events around a 20 ms copy, expected exposed time in ms).
COPY_CASES = {
    "during-launch-bound-loop": (make_copy(10, 20, 1, stream=9) + make_launch_bound_kernels(10), 0),
    "background-thread": (make_copy(10, 20, 1, "Pageable", tid=2) + make_launch_bound_kernels(10), 0),
    "ahead-of-blocking-copy": (
        make_copy(10, 20, 1) + make_copy(30, 0, 2, call_ms=10.1) + make_synchronize("Stream", 10.2),
        20,
    ),
    "blocking-copy-on-other-stream": (
        make_copy(10, 20, 1, stream=9) + make_copy(10.1, 0, 2) + make_synchronize("Stream", 10.2),
        0,
    ),
    "finished-before-blocking-copy": (make_copy(10, 20, 1) + make_copy(50, 0, 2) + make_synchronize("Stream", 50.1), 0),
    "device-synchronize": (make_copy(10, 20, 1) + make_synchronize("Device", 10.1), 20),
    "launch-call-missing": (
        [*make_copy(10, 20, 1), *make_launch_bound_kernels(40), make_event("kernel", "other", 70, 1, correlation=600)],
        0,
    ),
}


@pytest.mark.parametrize(("events", "expected_exposed_ms"), COPY_CASES.values(), ids=COPY_CASES)
def test_copy_exposed_only_if_awaited(tmp_path, events, expected_exposed_ms):
    diagnosis = diagnose_events(tmp_path, make_step_annotations() + events)

    assert diagnosis.transfer.exposed_ms_per_step == pytest.approx(expected_exposed_ms, abs=0.05)


def test_first_step_only_inconclusive(tmp_path):
    assert diagnose_events(tmp_path, make_steps([0])).verdict == Verdict.INCONCLUSIVE


def test_single_process_loader(tmp_path):
    events = make_steps(loader_annotation=LOADER_ANNOTATION.replace("MultiProcessing", "SingleProcess"))

    diagnosis = diagnose_events(tmp_path, events)

    assert [finding.id for finding in diagnosis.findings] == [FindingId.TOO_FEW_WORKERS, FindingId.SLOW_TRANSFER]


@pytest.mark.parametrize(("overrides", "is_background"), [({"name": "other"}, False), ({"tid": 2}, True)])
def test_missing_wait_inconclusive(tmp_path, overrides, is_background):
    events = make_steps()
    for trace_event in events:
        if trace_event["name"] == LOADER_ANNOTATION:
            trace_event.update(overrides)
    path = save_trace(tmp_path / "trace.json", events)

    diagnosis = report(path).diagnosis

    assert read_trace(path).loader_in_background is is_background
    assert diagnosis.verdict == Verdict.INCONCLUSIVE
    assert ("thread" in diagnosis.reason) is is_background
    assert diagnosis.data_wait_share is None
    assert diagnosis.gpu.busy_share == pytest.approx(0.55)


def save_rank_trace(directory, rank, step_numbers, wait_ms):
    path = directory / f"rank{rank}.{step_numbers[0]}.pt.trace.json"
    return save_trace(path, make_steps(step_numbers, wait_ms), distributedInfo={"rank": rank, "world_size": 2})


def test_ranks_aligned_across_profiler_cycles(tmp_path):
    save_rank_trace(tmp_path, 0, [5, 6], wait_ms=40)
    save_rank_trace(tmp_path, 0, [15, 16], wait_ms=10)
    save_rank_trace(tmp_path, 1, [5, 6], wait_ms=10)
    save_rank_trace(tmp_path, 1, [15, 16], wait_ms=30)

    diagnosis = report(tmp_path).diagnosis

    assert diagnosis.steps == 4
    assert not diagnosis.lower_bound
    assert diagnosis.data_wait_share == pytest.approx(0.25)
    assert [rank.peer_wait_s for rank in diagnosis.ranks] == pytest.approx([0.01, 0.015])


def test_missing_rank_lower_bound(tmp_path):
    path = save_rank_trace(tmp_path, 1, [15, 16], wait_ms=30)

    assert report(path).diagnosis.lower_bound


def test_duplicate_steps_rejected(tmp_path):
    paths = [save_trace(tmp_path / name, make_steps()) for name in ("a.json", "b.json")]

    with pytest.raises(InputError, match=r"b\.json"):
        report(*paths)
