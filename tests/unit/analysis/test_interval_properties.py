"""Compare Intervals with set operations on integers."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from dldoctor.analysis.gpu_activity import Intervals

START_LENGTH_PAIRS = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 8)), max_size=8)
PROPERTY_SETTINGS = settings(derandomize=True, deadline=None, max_examples=60, database=None)


def make_intervals(pairs):
    starts, lengths = np.array(pairs, float).reshape(-1, 2).T
    return Intervals(starts, starts + lengths)


def make_integer_set(pairs):
    integers = set()
    for start, length in pairs:
        integers.update(range(start, start + length))
    return integers


@PROPERTY_SETTINGS
@given(START_LENGTH_PAIRS, START_LENGTH_PAIRS)
def test_exclusive_overlap_matches_sets(included, excluded):
    window = [(5, 20)]
    expected = (make_integer_set(included) - make_integer_set(excluded)) & make_integer_set(window)

    overlap = make_intervals(included).compute_exclusive_overlap(make_intervals(excluded), make_intervals(window))

    assert overlap == [len(expected)]


@PROPERTY_SETTINGS
@given(START_LENGTH_PAIRS)
def test_contains_matches_set(pairs):
    is_contained = make_intervals(pairs).contains(np.arange(40))

    assert set(np.flatnonzero(is_contained)) == make_integer_set(pairs)
