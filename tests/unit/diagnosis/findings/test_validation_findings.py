"""The `slow-validation` finding."""

import pytest

from dldoctor.diagnosis.run import diagnose_run
from dldoctor.records import tables
from dldoctor.records.tables import CallFlags
from dldoctor.results import FindingId, GainKind, Verdict
from tests.helpers.factories import (
    AUGMENT,
    COLLECT,
    DECODE,
    START_TIME,
    approx_speedup,
    make_calls,
    make_loader,
    make_loop,
    make_process,
    make_run,
)

VALIDATION_S = 4


def make_validation(costs, workers=0, **info):
    """Return a validation loader with one pass of 100 steps from START_TIME, each with 10 ms of compute."""
    loader = make_loader(costs, workers=workers, line=9, **info)
    calls = loader.get_rows(tables.CALLS)
    calls["flags"] = CallFlags.GRAD_OFF
    calls["optimizer_steps"] = 0
    return loader


def make_training(training_s, start=None, **info):
    """Return a loader that never waits, and that ends just before START_TIME unless `start` is given."""
    calls = make_calls([0] * 40, training_s / 40, start=start or START_TIME - training_s - 0.01)
    return make_loop(calls, 1, name="Train", **info)


def diagnose(*loaders, cores=8):
    return diagnose_run(make_run(make_process(*loaders, cores=cores)))


def test_too_few_workers_gain_per_epoch():
    diagnosis = diagnose(make_training(2), make_validation({DECODE: 0.03}))

    (finding,) = diagnosis.findings
    assert diagnosis.verdict == Verdict.COMPUTE_BOUND
    assert (finding.id, finding.gain) == (FindingId.SLOW_VALIDATION, GainKind.PER_EPOCH)
    assert finding.speedup == pytest.approx((2 + VALIDATION_S) / (2 + 1), rel=0.06)
    assert finding.location.line == 9
    assert "num_workers=" in finding.fix
    assert "dataset.py:11" in finding.evidence


def test_slow_line_is_located():
    diagnosis = diagnose(make_training(2), make_validation({COLLECT: 0.08}, workers=2), cores=2)

    (finding,) = diagnosis.findings
    assert finding.id == FindingId.SLOW_VALIDATION
    assert finding.location.line == 14
    assert finding.speedup == approx_speedup(2)


def test_predicted_gain_preferred_to_upper_bound():
    (finding,) = diagnose(make_training(2), make_validation({AUGMENT: 0.03}), cores=2).findings

    assert "num_workers=2" in finding.fix
    assert finding.speedup == pytest.approx((2 + VALIDATION_S) / (2 + 1.5), rel=0.06)


def test_small_part_of_epoch():
    assert diagnose(make_training(60), make_validation({DECODE: 0.03})).findings == []


def test_validation_that_keeps_up():
    assert diagnose(make_training(1), make_validation({DECODE: 0.01}, workers=2)).findings == []


def test_validation_before_training_only():
    training = make_training(2, start=START_TIME + VALIDATION_S + 1)

    assert diagnose(training, make_validation({DECODE: 0.03})).findings == []


def test_unmeasured_cause_has_no_gain():
    validation = make_loop(make_calls([0.03] * 100, 0.01, flags=CallFlags.GRAD_OFF), workers=None)

    (finding,) = diagnose(make_training(2), validation).findings

    assert (finding.id, finding.speedup) == (FindingId.SLOW_VALIDATION, None)


@pytest.mark.parametrize("validating_ranks", [[1], [0, 1]])
def test_distributed_validation(validating_ranks):
    processes = []
    for rank in range(2):
        loaders = [make_training(2, rank=rank, world_size=2)]
        if rank in validating_ranks:
            loaders.append(make_validation({DECODE: 0.03}, rank=rank, world_size=2))
        processes.append(make_process(*loaders, cores=16))

    (finding,) = diagnose_run(make_run(*processes)).findings

    assert finding.id == FindingId.SLOW_VALIDATION
    assert finding.speedup == pytest.approx(2, rel=0.06)
