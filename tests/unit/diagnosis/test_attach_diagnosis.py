"""The verdict, findings and notes for an attach observation."""

from dataclasses import replace

import pytest

from dldoctor.diagnosis.attach import diagnose_observation
from dldoctor.diagnosis.findings import catalog
from dldoctor.diagnosis.findings.wont_help import CORES_SATURATED_MESSAGE
from dldoctor.records.attach import Observation, SampledLoop, StalledProcess, WorkerProfile
from dldoctor.records.events import WorkerState
from dldoctor.records.stack import Frame, Stack, Stage
from dldoctor.render import terminal
from dldoctor.results import FindingId, Verdict
from tests.helpers.factories import AUGMENT, COLLECT, DECODE, READ, make_stack

MOSTLY_WAITING = [True, True, True, False] * 100
ALWAYS_WAITING = [True] * 99


def make_observation(stacks, waiting=MOSTLY_WAITING, *, io_share=0.0, cores_used=2.0, worker_count=2, **loop_fields):
    """Make a 20 s observation of one loop on two cores. `stacks` maps stacks to seconds in each worker."""
    profile = WorkerProfile(
        seconds=20, stacks=stacks, stack_sample_count=200, io_share=io_share, running_share=1 - io_share, queued_share=0
    )
    return Observation(
        name="process 1",
        seconds=20,
        loops=[SampledLoop(pid=1, waiting=waiting, worker_count=worker_count, **loop_fields)],
        worker_profiles=[profile] * 2,
        cores=2,
        cores_used=cores_used,
        cores_busy=cores_used,
    )


def get_finding_ids(diagnosis):
    return [finding.id for finding in diagnosis.findings]


def get_finding(diagnosis, finding_id):
    (finding,) = [finding for finding in diagnosis.findings if finding.id == finding_id]
    return finding


def has_note(diagnosis, text):
    return any(text in note for note in diagnosis.notes)


def test_shares_without_times():
    diagnosis = diagnose_observation(make_observation({DECODE: 15, AUGMENT: 5}))

    assert diagnosis.verdict == Verdict.DATA_BOUND
    assert diagnosis.data_wait_share == 0.75
    assert diagnosis.max_speedup == 4
    assert diagnosis.step_s is None
    assert diagnosis.wait_s is None
    assert diagnosis.stages[Stage.DECODE].ms_per_sample is None
    assert diagnosis.stages[Stage.DECODE].share == 0.75
    assert diagnosis.lines[0].location.line == 11
    assert get_finding_ids(diagnosis) == [FindingId.SLOW_DECODE, FindingId.SLOW_AUGMENT]


def test_terminal_report_without_times():
    diagnosis = diagnose_observation(make_observation({DECODE: 15, AUGMENT: 5}))
    text = " ".join(terminal.render_diagnosis(diagnosis).plain.split())

    assert diagnosis.notes[0] in text
    assert CORES_SATURATED_MESSAGE in text
    assert "GPU" not in text


def test_slow_decode_advice_needs_no_run():
    assert "backends VIDEOS" in diagnose_observation(make_observation({DECODE: 20})).findings[0].fix


def test_slow_collate_unknown_batch_size():
    padding = make_stack("builtins.list.append", 30, in_collate=True)
    (finding,) = diagnose_observation(make_observation({padding: 20})).findings

    assert finding.id == FindingId.SLOW_COLLATE
    assert finding.location.line == 30
    assert finding.speedup == 4
    assert "100%" in finding.evidence
    assert finding.fix == catalog.advise_collate(has_source_line=True, is_batch_size_unknown=True).fix


def test_speedup_limited_by_wait_share():
    (finding,) = diagnose_observation(make_observation({COLLECT: 20})).findings

    assert finding.id == FindingId.SLOW_LINE
    assert finding.speedup == 4


def test_compute_bound_job():
    diagnosis = diagnose_observation(make_observation({DECODE: 5}, [False] * 399 + [True], io_share=0.75))

    assert diagnosis.verdict == Verdict.COMPUTE_BOUND
    assert diagnosis.findings == []
    assert diagnosis.stages[Stage.DECODE].share == 1  # An idle worker's polling does not count as reading.


def test_decoder_io_counts_as_read():
    diagnosis = diagnose_observation(make_observation({DECODE: 20}, io_share=0.8, cores_used=0.4))

    assert diagnosis.stages[Stage.READ].share == pytest.approx(0.8)
    assert set(get_finding_ids(diagnosis)[:2]) == {FindingId.TOO_FEW_WORKERS, FindingId.SLOW_STORAGE}


def test_slow_storage_ignores_page_cache():
    assert get_finding_ids(diagnose_observation(make_observation({READ: 20}))) == [FindingId.SLOW_LINE]


@pytest.mark.parametrize(
    ("stack", "io_share", "is_reported", "expected_wont_help"),
    [(READ, 0.95, True, []), (DECODE, 0, False, [CORES_SATURATED_MESSAGE])],
)
def test_too_few_workers_busy_host(stack, io_share, is_reported, expected_wont_help):
    observation = make_observation({stack: 20}, io_share=io_share, cores_used=0.2)
    diagnosis = diagnose_observation(replace(observation, cores_busy=2))

    assert (FindingId.TOO_FEW_WORKERS in get_finding_ids(diagnosis)) is is_reported
    assert diagnosis.wont_help == expected_wont_help


@pytest.mark.parametrize(("function", "is_stream"), [("__iter__", True), ("__getitem__", False)])
def test_too_few_workers_stream_warning(function, is_stream):
    frame = Frame("dataset", function, "/project/dataset.py", 3)
    stack = Stack(frames=(frame,), referenced_names=READ.referenced_names)
    diagnosis = diagnose_observation(make_observation({stack: 20}, io_share=1, cores_used=0.1))

    assert ("stream" in get_finding(diagnosis, FindingId.TOO_FEW_WORKERS).fix) is is_stream


def test_too_few_workers_main_guard_advice():
    diagnosis = diagnose_observation(make_observation({DECODE: 20}, cores_used=1, worker_count=0))

    assert "__main__" in get_finding(diagnosis, FindingId.TOO_FEW_WORKERS).fix


def test_epoch_startup():
    diagnosis = diagnose_observation(make_observation({DECODE: 20}, restart_count=3, restart_sample_count=200))
    finding = get_finding(diagnosis, FindingId.EPOCH_STARTUP)

    assert finding.speedup == 2
    assert "persistent_workers=True" in finding.fix


def test_slow_handoff():
    diagnosis = diagnose_observation(make_observation({DECODE: 20}, receive_sample_count=200))
    finding = get_finding(diagnosis, FindingId.SLOW_HANDOFF)

    assert finding.speedup == 2
    assert finding.fix == catalog.SEND_FEW_TENSORS.fix


def test_straggler_rank():
    observation = make_observation({DECODE: 20}, rank=1)
    observation.loops.append(SampledLoop(pid=2, waiting=[False] * 400, worker_count=2, rank=0))
    diagnosis = diagnose_observation(observation)

    assert diagnosis.lower_bound
    assert has_note(diagnosis, "rank 0 0%, rank 1 75%")
    assert diagnosis.findings[0].id == FindingId.STRAGGLER_RANK
    assert diagnosis.findings[0].fix == catalog.BALANCE_RANKS.fix


@pytest.mark.parametrize("on_gpu", [True, False])
def test_gpu_note(on_gpu):
    diagnosis = diagnose_observation(make_observation({DECODE: 20}, on_gpu=on_gpu))

    assert has_note(diagnosis, "GPU") is on_gpu
    assert diagnosis.gpu is None


def test_pause_excluded():
    diagnosis = diagnose_observation(make_observation({DECODE: 20}, [False] * 400 + MOSTLY_WAITING))

    assert diagnosis.data_wait_share == 0.75
    assert "10.0 s" in diagnosis.notes[0]


def test_inactive_loader():
    diagnosis = diagnose_observation(make_observation({}, [False] * 400, loader_was_active=False))

    assert diagnosis.verdict == Verdict.INCONCLUSIVE


@pytest.mark.parametrize(
    ("sampled_s", "index", "overrides", "expected_ids"),
    [
        (3, "7", {"siblings_idle": True}, [FindingId.HANG]),
        (6, "7", {"is_idle": True}, [FindingId.HANG]),
        (20, "7", {}, [FindingId.HANG]),
        (6, "7", {}, []),
        (20, None, {}, []),
        (20, None, {"is_idle": True}, []),
        (20, None, {"is_idle": True, "was_scheduled": False}, [FindingId.HANG]),
        (20, "0", {"is_idle": True, "startup_age_s": 30}, []),
        (20, "0", {"is_idle": True, "startup_age_s": 300}, [FindingId.HANG]),
    ],
)
def test_hang_thresholds(sampled_s, index, overrides, expected_ids):
    state = WorkerState(pid=5, worker=1, index=index, stack=READ)
    process = replace(StalledProcess(state=state, is_idle=False, was_scheduled=True, siblings_idle=False), **overrides)
    observation = make_observation({READ: 20}, ALWAYS_WAITING)
    diagnosis = diagnose_observation(replace(observation, seconds=sampled_s, stalled_processes=[process]))

    assert diagnosis.verdict == Verdict.INCONCLUSIVE
    assert get_finding_ids(diagnosis) == expected_ids


def test_stream_without_workers():
    state = WorkerState(pid=1, is_worker=False, stack=DECODE)
    process = StalledProcess(state=state, is_idle=False, was_scheduled=True, siblings_idle=False)
    observation = make_observation({DECODE: 20}, ALWAYS_WAITING, worker_count=0)
    diagnosis = diagnose_observation(replace(observation, stalled_processes=[process]))

    assert diagnosis.verdict == Verdict.DATA_BOUND
    assert has_note(diagnosis, "one batch")
