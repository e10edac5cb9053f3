"""Alignment of steps across ranks."""

import numpy as np
import pytest

from dldoctor.analysis.ranks import AbnormalExit, align_ranks
from dldoctor.diagnosis.run import diagnose_run
from dldoctor.diagnosis.run_notes import format_rank_notes
from dldoctor.records.events import ProcessExited
from tests.helpers.factories import START_TIME, make_calls, make_loop, make_process, make_run
from tests.helpers.synthetic_runs import diagnose_loaders


def make_rank(rank, world_size, waits, compute=1, **options):
    """Return a process whose clock is offset from that of every other rank."""
    calls = make_calls(waits, compute, start=START_TIME * (rank + 1))
    return make_process(make_loop(calls, rank=rank, world_size=world_size), **options)


def test_warm_up_covers_prefetch_queue():
    diagnosis = diagnose_loaders(make_loop(make_calls([0] * 16 + [1] * 8, 1), workers=4, prefetch_factor=4))

    assert diagnosis.steps == 8
    assert diagnosis.data_wait_share == 0.5


def test_wait_synchronized_ranks():
    stalls = np.array([3.0, 0] * 11)
    run = make_run(make_rank(0, 2, stalls, 4 - stalls), make_rank(1, 2, 3 - stalls, 1 + stalls))

    diagnosis = diagnose_run(run)

    assert diagnosis.data_wait_share == pytest.approx(0.75)
    assert [rank.wait_s for rank in diagnosis.ranks] == [1.5, 1.5]
    assert [rank.peer_wait_s for rank in diagnosis.ranks] == [1.5, 1.5]
    assert [rank.slowest_share for rank in diagnosis.ranks] == [0.5, 0.5]
    assert diagnosis.findings == []


def test_wait_unsynchronized_ranks():
    stalls = np.array([2.0, 0] * 11)
    run = make_run(make_rank(0, 2, stalls), make_rank(1, 2, 2 - stalls))

    assert diagnose_run(run).data_wait_share == pytest.approx(0.5)


def test_missing_ranks():
    run = make_run(make_rank(0, 4, [1] * 20), make_rank(3, 4, [1] * 20))

    diagnosis = diagnose_run(run)

    assert align_ranks(run).missing_ranks == [1, 2]
    assert diagnosis.lower_bound
    assert "ranks 1-2" in diagnosis.notes[0]


def test_abnormal_exits_grouped_by_error():
    exit_event = ProcessExited(timestamp=START_TIME, error="KeyError")
    run = make_run(
        make_rank(0, 4, [1] * 20),
        make_rank(1, 4, [1] * 20, exited=False),
        make_rank(2, 4, [1] * 18, exited=False),
        make_rank(3, 4, [1] * 20, exited=False, events=[exit_event]),
    )

    job = align_ranks(run)
    killed_note, error_note = format_rank_notes(job)

    assert job.abnormal_exits == [
        AbnormalExit(ranks=[1, 2], error=None, step_count=18),
        AbnormalExit(ranks=[3], error="KeyError", step_count=20),
    ]
    assert "Ranks 1-2" in killed_note
    assert "KeyError" in error_note


def test_concurrent_processes_select_longest():
    job = align_ranks(make_run(make_rank(0, 1, [1] * 10), make_rank(0, 1, [1] * 20)))

    assert [len(rank.loop.steps) for rank in job.ranks] == [20]
    assert job.ignored_process_count == 1
    assert len(format_rank_notes(job)) == 1


def make_attempt(world_size, waits, create_time, ranks=None, **options):
    """Return the processes of one attempt. They share a clock, and start 0.1 s apart from `create_time`."""
    return [
        make_process(
            make_loop(make_calls(waits, 1), rank=rank, world_size=world_size),
            create_time=create_time + rank / 10,
            **options,
        )
        for rank in ranks or range(world_size)
    ]


@pytest.mark.parametrize(
    ("first_size", "is_clean_exit", "latest_size", "latest_ranks"),
    [(2, True, 2, [0, 1]), (1, False, 1, [0]), (4, False, 2, [0, 1]), (2, False, 3, [0, 1, 2]), (2, False, 2, [1])],
)
def test_restart_selects_latest_attempt(first_size, is_clean_exit, latest_size, latest_ranks):
    first = make_attempt(first_size, [0] * 100, 0, exited=is_clean_exit)
    latest = make_attempt(latest_size, [3] * 20, 200, latest_ranks)

    job = align_ranks(make_run(*first, *latest))

    assert [rank.process for rank in job.ranks] == latest
    assert job.wait_s == 3
    assert (job.restarted_process_count, job.ignored_process_count) == (first_size, 0)
    assert job.abnormal_exits == []


def test_process_started_during_training_is_no_restart():
    ranks = make_attempt(2, [0] * 100, 0)

    job = align_ranks(make_run(*ranks, *make_attempt(2, [3] * 20, 50, [0])))

    assert [rank.process for rank in job.ranks] == ranks
    assert job.restarted_process_count == 0


def test_loader_outside_process_group_keeps_rank():
    training = make_loop(make_calls([1] * 20, 1), rank=1, world_size=2)
    final_pass = make_loop(make_calls([1], 1, flags=0, start=START_TIME + 50), 1)

    process = make_process(training, final_pass)

    assert (process.rank, process.world_size) == (1, 2)
