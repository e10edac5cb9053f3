"""Segments and slowdowns in seeded random series of step times."""

from itertools import pairwise

import numpy as np
import pytest

from dldoctor.analysis.change_points import MAX_SEGMENTS
from dldoctor.analysis.ranks import align_ranks
from dldoctor.analysis.segments import segment_job
from tests.helpers.factories import make_calls, make_loop, make_process, make_run
from tests.helpers.varying_runs import make_levels

SEEDS = range(20)


def segment_durations(durations, workers=0):
    loader = make_loop(make_calls(durations / 2, durations / 2), workers=workers)
    return segment_job(align_ranks(make_run(make_process(loader))))


def make_baseline(rng, min_step_count=100):
    """Return the step seconds of a steady job of random length, speed and jitter."""
    step_count = int(min_step_count * 10 ** rng.uniform(0, 1.7))
    return 10 ** rng.uniform(-2, 0) * rng.lognormal(0, rng.uniform(0, 0.15), step_count)


def add_noise(rng, durations):
    return durations * rng.lognormal(0, rng.uniform(0.3, 1.2), len(durations))


def add_correlated_noise(rng, durations):
    width = rng.integers(2, len(durations) // 20)
    noise = np.convolve(rng.normal(size=len(durations) + width - 1), np.ones(width), "valid") / width**0.5
    return durations * np.exp(0.3 * noise)


def add_random_stalls(rng, durations):
    return durations * np.where(rng.random(len(durations)) < rng.uniform(0.002, 0.3), rng.uniform(3, 100), 1)


def add_bursts(rng, durations):
    """Alternate between fast and slow intervals of random lengths, at least 10 times on average."""
    mean_length = rng.uniform(2, len(durations) / 20)
    lengths = rng.geometric(1 / mean_length, len(durations))
    factors = np.repeat(np.resize([1, rng.uniform(2, 10)], len(lengths)), lengths)
    return durations * factors[: len(durations)]


def add_periodic_phases(rng, durations):
    """Slow a fixed part of each period, of which there are at least two."""
    period = rng.integers(4, len(durations) // 2)
    positions = (np.arange(len(durations)) + rng.integers(period)) % period
    return durations * np.where(positions < rng.uniform(0.1, 0.9) * period, rng.uniform(1.5, 10), 1)


def add_oscillation(rng, durations):
    angles = np.linspace(0, 2 * np.pi * rng.uniform(2, 30), len(durations)) + rng.uniform(0, 2 * np.pi)
    return durations * (1 + 0.7 * np.sin(angles))


def add_warm_up(rng, durations):
    return durations * (1 + rng.uniform(1, 50) * np.exp(-np.arange(len(durations)) / rng.uniform(1, 60)))


def add_epoch_starts(rng, durations):
    """Stall at the start of each epoch, after which the prefetched batches are fast."""
    positions = np.arange(len(durations)) % rng.integers(10, len(durations))
    return durations * np.select([positions == 0, positions < 8], [rng.uniform(10, 500), 0.3], 1)


def add_checkpoints(rng, durations):
    interval = rng.integers(40, len(durations))
    return durations * np.where(np.arange(1, len(durations) + 1) % interval == 0, rng.uniform(20, 2000), 1)


def add_one_stall(rng, durations):
    """Stall up to 4 consecutive steps, at the end of the run or anywhere."""
    start = rng.choice([len(durations) - 4, rng.integers(len(durations))])
    stalled = durations.copy()
    stalled[start : start + rng.integers(1, 5)] *= rng.uniform(20, 5000)
    return stalled


@pytest.mark.parametrize(
    "disturb",
    [
        add_noise,
        add_correlated_noise,
        add_random_stalls,
        add_bursts,
        add_periodic_phases,
        add_oscillation,
        add_warm_up,
        add_epoch_starts,
        add_checkpoints,
        add_one_stall,
    ],
)
def test_stationary_job_has_no_slowdown(disturb):
    failed_seeds = []
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        durations = disturb(rng, make_baseline(rng))
        segmentation = segment_durations(durations)
        segments = segmentation.segments
        assert len(segments) <= MAX_SEGMENTS
        assert (segments[0].first, segments[-1].last) == (3, len(durations))
        assert all(before.last + 1 == after.first for before, after in pairwise(segments))
        if segmentation.slowdown:
            failed_seeds.append(seed)
    assert failed_seeds == []


@pytest.mark.parametrize("disturb", [None, add_checkpoints, add_one_stall])
def test_steady_job_is_one_segment(disturb):
    failed_seeds = []
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        durations = make_baseline(rng)
        if len(segment_durations(disturb(rng, durations) if disturb else durations).segments) != 1:
            failed_seeds.append(seed)
    assert failed_seeds == []


@pytest.mark.parametrize("checkpoint_s", [0, 10])
def test_slowdown_is_found_at_its_step(checkpoint_s):
    failed_seeds = []
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        durations = make_baseline(rng, min_step_count=500)
        step_s = durations.mean()
        index = int(len(durations) * rng.uniform(0.2, 0.8))
        durations[index:] *= rng.uniform(2, 10)
        durations[::97] += checkpoint_s * step_s
        slowdown = segment_durations(durations).slowdown
        if slowdown is None or abs(slowdown.after.first - (index + 1)) > 8 or slowdown.after.last != len(durations):
            failed_seeds.append(seed)
    assert failed_seeds == []


def test_starved_loop_that_waits_once_per_round_of_workers():
    durations = np.r_[np.full(800, 0.01), np.tile([0.4, *[0.01] * 7], 10)]
    assert segment_durations(durations, workers=8).slowdown.after == (801, 880)


def test_stalls_that_begin_late_are_a_slowdown():
    durations = np.full(8000, 0.05)
    durations[4000::50] = 5
    assert segment_durations(durations).slowdown.after.first == pytest.approx(4001, abs=100)


def test_gradual_slowdown_is_found():
    segmentation = segment_durations(np.linspace(0.1, 0.4, 3000))
    assert len(segmentation.segments) > 2
    assert segmentation.slowdown.after.last == 3000


def test_speedup_is_a_segment_but_no_slowdown():
    segmentation = segment_durations(make_levels((200, 0.3), (300, 0.1)))
    assert segmentation.segments == [(3, 200), (201, 500)]
    assert segmentation.slowdown is None


@pytest.mark.parametrize(("slow_step_count", "expected"), [(40, None), (400, (501, 900))])
def test_recovered_slowdown_is_reported_only_if_sustained(slow_step_count, expected):
    segmentation = segment_durations(make_levels((500, 0.1), (slow_step_count, 0.3), (500, 0.1)))
    assert segmentation.segments[1] == (501, 500 + slow_step_count)
    assert (segmentation.slowdown and segmentation.slowdown.after) == expected
