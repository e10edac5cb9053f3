"""Test the CPU and memory time series."""

import numpy as np
import pytest

from tests.helpers.factories import make_process
from tests.helpers.html_runs import make_charts, make_saturated_loader, make_usage_rows


@pytest.fixture(scope="module")
def usage():
    loaders = [make_saturated_loader(np.full(2000, 0.04), rank=rank, world_size=2) for rank in range(2)]
    processes = [make_process(loader, usage=make_usage_rows(100)) for loader in loaders]
    return make_charts(*processes).usage


def test_cores_are_summed_over_local_ranks(usage):
    assert usage.trainer_cores == pytest.approx(0.5)
    assert usage.workers_cores == pytest.approx(3)


def test_unmeasured_memory_is_not_interpolated(usage):
    assert usage.workers_memory[np.isfinite(usage.workers_memory)].tolist() == [4e9] * 19
