"""The pipeline simulator against analytic bounds."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from dldoctor.analysis.simulation import Pipeline

DURATIONS = st.floats(0.001, 0.2)
COUNTS = st.integers(1, 8)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(running_s=DURATIONS, blocked_s=DURATIONS, compute_s=DURATIONS, worker_count=COUNTS, cores=COUNTS)
def test_step_time_within_bounds(running_s, blocked_s, compute_s, worker_count, cores):
    pipeline = Pipeline(
        running=np.full(50, running_s),
        blocked=np.full(50, blocked_s),
        compute=np.full(50, compute_s),
        worker_count=worker_count,
        cores=cores,
        epoch_steps=400,
    )
    bottleneck_s = max(compute_s, (running_s + blocked_s) / worker_count, running_s / cores)
    no_overlap_s = compute_s + blocked_s / worker_count + running_s / min(worker_count, cores)

    assert pipeline.step_s >= 0.95 * bottleneck_s
    assert pipeline.step_s <= 1.05 * no_overlap_s
