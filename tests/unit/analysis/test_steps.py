"""Step timing from a loader's calls."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dldoctor.records.events import BatchFreed
from dldoctor.records.tables import CallKind
from tests.helpers.factories import START_TIME, make_calls, make_loop
from tests.helpers.synthetic_runs import diagnose_loaders


def test_wait_share_periodic_stalls():
    diagnosis = diagnose_loaders(make_loop(make_calls([0, 0] + [0, 0, 0, 12] * 5, 1)))

    assert diagnosis.data_wait_share == pytest.approx(0.75)


def test_wait_share_includes_later_epoch_startup():
    diagnosis = diagnose_loaders(make_loop(make_calls([0] * 10, 1, epochs=3, iter_s=7, gap_s=100)))

    assert diagnosis.steps == 28
    assert diagnosis.data_wait_share == pytest.approx(14 / 42)


def test_deallocation_counts_as_wait():
    compute = np.full(12, 0.7)
    compute[4] = 0.5  # The probe frees this step's batch off the loop.
    loader = make_loop(make_calls([0.3] * 12, compute))
    loader.events.append(BatchFreed(timestamp=START_TIME + 4.301, seconds=0.2, cpu=0.2))

    diagnosis = diagnose_loaders(loader)

    assert diagnosis.wait_s == pytest.approx(0.48)
    assert diagnosis.compute_s == pytest.approx(0.5)


def test_step_excludes_time_after_break():
    first_epoch = make_calls([1] * 10, 1)[:-1]
    second_epoch = make_calls([1] * 10, 1, start=START_TIME + 500)[:-1]

    diagnosis = diagnose_loaders(make_loop(np.concatenate([first_epoch, second_epoch])))

    assert diagnosis.step_s == pytest.approx(2)


def test_wait_share_new_iterator_per_batch():
    calls = make_calls([0.5], 1, epochs=20, iter_s=2.5)

    diagnosis = diagnose_loaders(make_loop(calls[calls["kind"] != CallKind.EXHAUSTED]))

    assert diagnosis.data_wait_share == pytest.approx(0.75)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    steps=st.lists(st.tuples(st.floats(0, 10), st.floats(0.01, 10)), min_size=7, max_size=40),
    scale=st.floats(0.01, 100),
)
def test_wait_share_is_ratio_of_sums(steps, scale):
    waits, compute = np.array(steps).T * scale

    diagnosis = diagnose_loaders(make_loop(make_calls(waits, compute)))

    assert diagnosis.data_wait_share == pytest.approx(waits[2:].sum() / (waits + compute)[2:].sum(), abs=1e-4)
    assert diagnosis.wait_s + diagnosis.compute_s == pytest.approx(diagnosis.step_s)
