"""Test the downsampled series of wait and compute time."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dldoctor.records.events import HangContext, HangDetected, WorkerState
from dldoctor.records.log import LogRecord, LogWindow
from dldoctor.render.charts.step_times import build_log_step_times
from tests.helpers.factories import READ, make_calls, make_loop, make_process
from tests.helpers.html_runs import STALL_S, make_charts, make_random_waits, make_saturated_loader


@settings(max_examples=15, deadline=None, derandomize=True)
@given(step_count=st.integers(20, 60_000), stall_fraction=st.floats(0.3, 0.99))
def test_levels_preserve_total_and_max_wait(step_count, stall_fraction):
    stall_index = int(step_count * stall_fraction)
    waits = make_random_waits(step_count, stall_index)

    series = make_charts(make_process(make_loop(make_calls(waits, 0.01)))).step_times

    for level in series.levels:
        bin_sizes = np.diff(level.last_step, prepend=series.warm_up_steps)
        assert (level.wait_s * bin_sizes).sum() == pytest.approx(waits[series.warm_up_steps :].sum(), rel=1e-4)
        assert level.max_wait_s[np.searchsorted(level.last_step, stall_index + 1)] == pytest.approx(STALL_S)
        assert level.compute_s == pytest.approx(0.01, rel=1e-3)
    assert len(series.levels[-1].wait_s) <= 150


def test_epoch_boundaries():
    series = make_charts(make_process(make_saturated_loader(np.full(90, 0.04), epochs=3))).step_times

    assert series.epoch_boundaries.tolist() == [30, 60]
    assert series.epoch_numbers.tolist() == [2, 3]


def test_step_numbers_include_hung_step():
    calls = make_calls([0.1] * 20 + [95] + [0.1] * 20 + [0.5] + [0.1] * 20, 0.01)
    request_time = float(calls["timestamp"][21])
    hang = HangDetected(
        timestamp=request_time + 10,
        request_time=request_time,
        loader_id=0,
        max_previous_wait_s=0.1,
        blocked_processes=[WorkerState(pid=9, worker=0, index="7", file=None, stack=READ)],
        context=HangContext(),
    )

    [level] = make_charts(make_process(make_loop(calls), events=[hang])).step_times.levels

    assert level.last_step[level.wait_s.argmax()] == 42
    assert level.last_step[-1] == 62


def test_log_windows_become_bins():
    windows = [
        LogWindow(end_step=10, step_count=10, step_s=1, data_s=0.5, epoch=0),
        LogWindow(end_step=40, step_count=30, step_s=2, data_s=1.5, epoch=1),
    ]

    series = build_log_step_times(LogRecord(name="log", windows=windows))

    [level] = series.levels
    assert level.last_step.tolist() == [10, 40]
    assert level.wait_s.tolist() == [0.5, 1.5]
    assert level.compute_s.tolist() == [0.5, 0.5]
    assert series.epoch_boundaries.tolist() == [10]
    assert series.epoch_numbers.tolist() == [1]
