"""Hangs and worker failures in a recorded run."""

import numpy as np
import pytest

from dldoctor.analysis.ranks import align_ranks
from dldoctor.diagnosis.run import diagnose_run
from dldoctor.records import tables
from dldoctor.records.events import (
    HangContext,
    HangDetected,
    ProcessExited,
    SlowSampleDetected,
    StackDefinition,
    WorkerFailed,
    WorkerState,
)
from dldoctor.records.reader import read_run
from dldoctor.records.stack import Stage
from dldoctor.records.tables import ThreadState
from dldoctor.results import FindingId, Verdict
from tests.helpers.factories import (
    DECODE,
    READ,
    START_TIME,
    make_calls,
    make_loader,
    make_loop,
    make_process,
    make_rows,
    make_run,
    save_run,
)

FORKED_CONTEXT = HangContext(forked=True, pyav_in_parent=True)


def make_hang_event(request_time, *, first_batch=False, may_be_starting=False):
    return HangDetected(
        timestamp=request_time + 10,
        request_time=request_time,
        loader_id=0,
        max_previous_wait_s=0.1,
        blocked_processes=[WorkerState(pid=9, worker=0, index="7", file="/data/7.mp4", stack=READ)],
        context=FORKED_CONTEXT,
        first_batch=first_batch,
        may_be_starting=may_be_starting,
    )


def make_hung_run(waits, hung_step):
    calls = make_calls(waits, 0.01)
    event = make_hang_event(float(calls["timestamp"][hung_step + 1]), first_batch=hung_step == 0)
    return make_run(make_process(make_loop(calls), events=[event]))


def get_hang_findings(run):
    return [finding for finding in diagnose_run(run).findings if finding.id == FindingId.HANG]


def test_hang_recovered(tmp_path):
    run = make_hung_run([0.1] * 20 + [95] + [0.1] * 20, 20)
    (finding,) = get_hang_findings(read_run([save_run(run, tmp_path)]))

    assert "95.0 s" in finding.evidence
    assert "sample 7 (/data/7.mp4)" in finding.evidence
    assert finding.location.line == 13


def test_hang_until_process_exit():
    events = [make_hang_event(START_TIME + 5), ProcessExited(timestamp=START_TIME + 65)]
    loader = make_loop(make_calls([0.1] * 20, 0.01)[:-1])
    (finding,) = get_hang_findings(make_run(make_process(loader, events=events)))

    assert "60.0 s" in finding.evidence


def test_hang_ignores_slow_first_batch():
    assert get_hang_findings(make_hung_run([3000] + [0.1] * 20, 0)) == []


def test_hang_ignores_recurring_wait():
    assert get_hang_findings(make_hung_run(([0.1] * 20 + [30]) * 3, 20)) == []


def test_hang_during_startup():
    event = make_hang_event(START_TIME + 1, first_batch=True, may_be_starting=True)
    diagnosis = diagnose_run(make_run(make_process(make_loop(make_calls([], 0)[:1]), events=[event])))

    assert diagnosis.findings == []
    (note,) = diagnosis.notes
    assert "sample 7" in note


def test_hang_excluded_from_steady_state():
    hang_s = 60
    loader = make_loader({DECODE: 0.01}, compute_s=0.02, workers=2)
    calls = loader.tables[tables.CALLS.name]
    request_time = float(calls["timestamp"][51])
    calls["seconds"][51] += hang_s
    calls["timestamp"][52:] += hang_s
    for worker in loader.workers.values():
        for rows in worker.tables.values():
            rows["timestamp"][rows["timestamp"] > request_time + 1e-3] += hang_s

    hung_worker = loader.workers[0]
    batches = hung_worker.tables[tables.BATCHES.name]
    batches["wall"][25] = hang_s
    batches["tail"][25] = hang_s
    stack_samples = hung_worker.tables[tables.STACK_SAMPLES.name]
    stack_samples[25] = (stack_samples["timestamp"][25], hang_s, 99, ThreadState.IN_IO, 1)
    hung_worker.events += [
        StackDefinition(timestamp=START_TIME, id=99, stack=READ),
        SlowSampleDetected(timestamp=float(batches["timestamp"][25]), seconds=hang_s, baseline_s=0.01, index="7"),
    ]
    elapsed = np.arange(0, 62, 0.1)
    cpu_time = elapsed - np.clip(START_TIME + elapsed - request_time, 0, hang_s)
    usage = make_rows(
        tables.USAGE, len(elapsed), timestamp=START_TIME + elapsed, trainer_cpu=cpu_time, workers_cpu=cpu_time / 2
    )
    diagnosis = diagnose_run(make_run(make_process(loader, events=[make_hang_event(request_time)], usage=usage)))

    assert [finding.id for finding in diagnosis.findings] == [FindingId.HANG]
    assert diagnosis.verdict == Verdict.INCONCLUSIVE
    assert diagnosis.step_s == pytest.approx(0.02, rel=0.01)
    assert diagnosis.resources.cores_used == pytest.approx(1.5, rel=0.01)
    assert diagnosis.loader.busy_share == pytest.approx(0.25, rel=0.01)
    assert diagnosis.stages[Stage.DECODE].share == pytest.approx(1)
    assert diagnosis.slow_samples == []


def test_hang_excluded_from_peer_steps():
    hung_waits = np.full(40, 0.1)
    hung_waits[20] = 50
    hung_calls = make_calls(hung_waits, 0.01)
    peer_compute = np.full(40, 0.01)
    peer_compute[23] = 50
    peer_calls = make_calls(np.full(40, 0.1), peer_compute)
    event = make_hang_event(float(hung_calls["timestamp"][21]))
    run = make_run(
        make_process(make_loop(hung_calls, world_size=2), events=[event]),
        make_process(make_loop(peer_calls, rank=1, world_size=2)),
    )

    assert max(steps.duration.max() for steps in align_ranks(run).steps) < 1
    assert "Rank 0" in get_hang_findings(run)[0].evidence


@pytest.mark.parametrize(
    ("exit_code", "expected_cause", "expected_fix"),
    [(-9, "SIGKILL", "dmesg"), (-7, "SIGBUS", "--shm-size"), (3, "code 3", "sample"), (-6, "SIGABRT", "__getitem__")],
)
def test_worker_failure(exit_code, expected_cause, expected_fix):
    state = WorkerState(pid=9, worker=1, batch_indices=["4", "5"], batch_size=16)
    event = WorkerFailed(timestamp=START_TIME, loader_id=0, state=state, context=FORKED_CONTEXT, exit_code=exit_code)
    (finding,) = get_hang_findings(make_run(make_process(events=[event])))

    assert expected_cause in finding.evidence
    assert "4, 5 and 14 more" in finding.evidence
    assert expected_fix in finding.fix
