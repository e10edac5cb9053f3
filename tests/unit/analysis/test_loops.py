"""Selection of the training loop among several loaders."""

import numpy as np
import pytest

from dldoctor.analysis.ranks import align_ranks
from dldoctor.analysis.step_range import StepRange, restrict_job
from dldoctor.diagnosis.run import diagnose_run
from dldoctor.records import tables
from dldoctor.records.tables import CallFlags
from dldoctor.results import Verdict
from tests.helpers.factories import DECODE, START_TIME, make_calls, make_loader, make_loop, make_process, make_run
from tests.helpers.synthetic_runs import diagnose_loaders


def get_roles(diagnosis):
    return {loader.name: loader.role for loader in diagnosis.other_loaders}


def test_training_loop_preferred_to_longer_loop():
    indexing = make_loop(make_calls([1] * 90, 0, flags=0), name="Index")
    training = make_loop(make_calls([0] * 10, 1, start=START_TIME + 100), 1, name="Train")

    diagnosis = diagnose_loaders(indexing, training)

    assert diagnosis.loader.name == "Train"
    assert diagnosis.verdict == Verdict.COMPUTE_BOUND
    assert get_roles(diagnosis) == {"Index": "other"}


def test_validation_on_training_loader():
    training = make_calls([0] * 10, 1)
    validation = make_calls([1] * 10, 0, flags=CallFlags.GRAD_OFF, start=START_TIME + 100)

    diagnosis = diagnose_loaders(make_loop(np.concatenate([training, validation]), name="Shared"))

    assert diagnosis.data_wait_share == 0
    assert get_roles(diagnosis) == {"Shared": "validation"}


def test_validation_without_no_grad():
    training = make_calls([0] * 40, 1)
    validation = make_calls([1] * 30, 0.01, start=START_TIME + 100)
    validation["optimizer_steps"] = 0

    diagnosis = diagnose_loaders(make_loop(training, name="Train"), make_loop(validation, 1, name="Val"))

    assert diagnosis.loader.name == "Train"
    assert diagnosis.verdict == Verdict.COMPUTE_BOUND
    assert get_roles(diagnosis) == {"Val": "validation"}


def test_concurrent_loaders_select_slowest():
    fast = make_loop(make_calls([0] * 20, 4), name="Fast")
    slow = make_loop(make_calls([3] * 20, 1, start=START_TIME + 1e-3), 1, name="Slow")

    diagnosis = diagnose_loaders(fast, slow)

    assert diagnosis.loader.name == "Slow"
    assert diagnosis.data_wait_share == pytest.approx(0.75)


def test_consecutive_loaders_select_last():
    slow = make_loop(make_calls([1] * 20, 1), name="Slow")
    fixed = make_loop(make_calls([0] * 20, 1, start=START_TIME + 99), 1, name="Fixed")

    diagnosis = diagnose_loaders(slow, fixed)

    assert diagnosis.loader.name == "Fixed"
    assert diagnosis.verdict == Verdict.COMPUTE_BOUND


@pytest.mark.parametrize("flags", [CallFlags.GRAD_OFF, CallFlags.BUILT_GRAPH])
def test_reused_validation_iterator_excludes_training(flags):
    training = make_calls([0] * 30, 1, epochs=3, gap_s=20)
    validation = make_calls([1.5] * 30, np.tile([0.4] * 9 + [31.4], 3), flags=flags, start=START_TIME + 30.5)[:-1]
    validation["optimizer_steps"] = 0
    validation["optimizer_steps"][[11, 21]] = 30

    diagnosis = diagnose_loaders(make_loop(training, name="Train"), make_loop(validation, 1, name="Val"))

    (other,) = diagnosis.other_loaders
    assert (other.name, other.role) == ("Val", "validation")
    assert other.total_s == pytest.approx(30 * 1.9, rel=0.01)
    assert diagnosis.data_wait_share == 0


def make_producer(flags):
    """Return a loader that is all wait for 2 s, on a thread or in a process that does not train."""
    loader = make_loader({DECODE: 0.02}, compute_s=0, workers=0, name="Producer")
    calls = loader.get_rows(tables.CALLS)
    calls["flags"] = flags
    calls["optimizer_steps"] = 0
    return loader


@pytest.mark.parametrize("location", ["thread", "process"])
@pytest.mark.parametrize(("start_offset_s", "is_source"), [(0.1, True), (3, False)])
def test_producer_supplies_lines_but_no_verdict(location, start_offset_s, is_source):
    calls = make_calls([0] * 100, 0.02, start=START_TIME + start_offset_s)
    loop = make_loop(calls, 1, workers=None, name="training loop", is_implicit=True)
    if location == "thread":
        run = make_run(make_process(make_producer(CallFlags.OFF_MAIN_THREAD), loop))
    else:
        run = make_run(make_process(make_producer(0)), make_process(loop))

    diagnosis = diagnose_run(run)

    assert diagnosis.loader.name == ("Producer" if is_source else "training loop")
    assert [line.location.line for line in diagnosis.lines] == ([11] if is_source else [])
    assert diagnosis.data_wait_share == 0
    assert diagnosis.findings == []


def test_step_range_restricts_producer_process():
    loop = make_loop(make_calls([0] * 100, 0.02, start=START_TIME + 0.01), workers=None, is_implicit=True)
    job = align_ranks(make_run(make_process(make_producer(0)), make_process(loop)))

    (rank,) = restrict_job(job, StepRange(21, 40)).ranks

    assert len(rank.source.loader.get_worker_rows(tables.BATCHES)) == pytest.approx(20, abs=1)


@pytest.mark.parametrize("start_offset_s", [3, -0.5])
def test_listed_loader_gets_no_advice(start_offset_s):
    calls = make_calls([0] * 20, 0.02, epochs=2, gap_s=2.5, start=START_TIME + start_offset_s)

    diagnosis = diagnose_loaders(make_producer(0), make_loop(calls, 1, workers=None, is_implicit=True))

    assert get_roles(diagnosis) == {"Producer": "other"}
    assert diagnosis.findings == []
