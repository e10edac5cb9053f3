"""Verdict thresholds, and runs that are inconclusive."""

import pytest

from dldoctor.records.tables import CallFlags
from dldoctor.results import Verdict
from tests.helpers.factories import make_calls, make_loop
from tests.helpers.synthetic_runs import diagnose_loaders


@pytest.mark.parametrize(
    ("wait_s", "expected"),
    [
        (0.099, Verdict.COMPUTE_BOUND),
        (0.101, Verdict.PARTLY_DATA_BOUND),
        (0.499, Verdict.PARTLY_DATA_BOUND),
        (0.501, Verdict.DATA_BOUND),
    ],
)
def test_verdict_thresholds(wait_s, expected):
    diagnosis = diagnose_loaders(make_loop(make_calls([wait_s] * 20, 1 - wait_s)))

    assert diagnosis.verdict == expected
    assert diagnosis.step_s == pytest.approx(1)
    assert diagnosis.data_wait_share == pytest.approx(wait_s)
    assert diagnosis.max_speedup == pytest.approx(1 / (1 - wait_s))


def test_unmeasured_fields_are_none():
    diagnosis = diagnose_loaders(make_loop(make_calls([1] * 20, 1)))

    assert diagnosis.stages is None
    assert diagnosis.gpu is None
    assert diagnosis.transfer is None


def test_inconclusive_partial_worker_round():
    diagnosis = diagnose_loaders(make_loop(make_calls([0] * 40, 1), workers=16))

    assert diagnosis.verdict == Verdict.INCONCLUSIVE
    assert diagnosis.data_wait_share is None
    assert "16" in diagnosis.reason


def test_inconclusive_background_thread():
    diagnosis = diagnose_loaders(make_loop(make_calls([1] * 20, 0, flags=CallFlags.OFF_MAIN_THREAD)))

    assert diagnosis.verdict == Verdict.INCONCLUSIVE
    assert "dldoctor.wrap()" in diagnosis.reason
