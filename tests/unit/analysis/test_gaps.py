"""Test runs in which a full buffer dropped records."""

import numpy as np
import pytest

from dldoctor.analysis.ranks import align_ranks
from dldoctor.diagnosis.run import diagnose_run
from dldoctor.records.events import RecordsDropped
from tests.helpers.factories import START_TIME, make_calls, make_loop, make_process, make_run

WAITS = np.random.default_rng(0).exponential(0.05, 1_000)


def make_rank(gap=None, rank=0, world_size=1, start=START_TIME, **options):
    """Return a process without the calls in `gap`, a pair of seconds since `start`."""
    calls = make_calls(WAITS, 0.05, start=start)
    events = []
    if gap:
        events.append(RecordsDropped(timestamp=start + gap[0], end_time=start + gap[1]))
        calls = calls[(calls["timestamp"] < start + gap[0]) | (calls["timestamp"] > start + gap[1])]
    return make_process(make_loop(calls, rank=rank, world_size=world_size), events=events, **options)


def test_gap_is_excluded_and_reported():
    diagnosis = diagnose_run(make_run(make_rank(gap=(20, 50))))

    assert diagnosis.compute_s == pytest.approx(0.05)
    assert diagnosis.steps == pytest.approx(700, abs=30)
    assert [note for note in diagnosis.notes if "30" in note]


@pytest.mark.parametrize("gaps", [(None, (20, 50)), ((20, 50), (25, 45)), ((10, 20), (60, 80))])
def test_ranks_stay_aligned_across_hosts(gaps):
    processes = [
        make_rank(gap, rank, 2, start=START_TIME * (1 + rank), host=f"node{rank}") for rank, gap in enumerate(gaps)
    ]

    job = align_ranks(make_run(*processes))

    assert job.step_count > 650
    assert job.steps[0].wait == pytest.approx(job.steps[1].wait, abs=1e-6)


@pytest.mark.parametrize(("gap", "has_died"), [((80, 200), False), ((20, 50), True)])
def test_missing_exit_is_a_death_only_outside_a_gap(gap, has_died):
    job = align_ranks(make_run(make_rank(gap, exited=False)))

    assert bool(job.abnormal_exits) == has_died


def test_run_inside_one_gap_is_inconclusive():
    process = make_process(make_loop(make_calls(WAITS, 0.05)), events=[RecordsDropped(timestamp=1, end_time=1e6)])

    assert diagnose_run(make_run(process)).verdict == "inconclusive"
