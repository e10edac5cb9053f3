"""Test which charts a run's page gets."""

import numpy as np
import pytest

from dldoctor.records.tables import CallFlags
from tests.helpers.factories import make_calls, make_loader, make_loop, make_process
from tests.helpers.html_runs import STACK_COSTS, make_charts


def test_scaling_curve_matches_measured_step():
    scaling = make_charts(make_process(make_loader(STACK_COSTS), cores=8)).scaling

    step_s_by_worker_count = dict(zip(scaling.worker_counts, scaling.step_s, strict=True))
    assert step_s_by_worker_count[scaling.current_worker_count] == pytest.approx(0.05, rel=0.05)
    assert step_s_by_worker_count[4] == pytest.approx(0.025, rel=0.1)


def test_background_thread_has_no_step_charts():
    calls = make_calls(np.full(50, 0.04), 0.01, flags=CallFlags.OFF_MAIN_THREAD)

    charts = make_charts(make_process(make_loop(calls)))

    assert charts.step_times is None
    assert charts.timeline is None
    assert charts.scaling is None
