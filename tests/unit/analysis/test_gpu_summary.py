"""Summarize the transfers of several ranks."""

import pytest

from dldoctor.analysis.gpu_summary import summarize_gpu_usage
from dldoctor.analysis.ranks import align_ranks
from dldoctor.records.events import CopyTarget
from dldoctor.records.tables import COPIES
from tests.helpers.factories import START_TIME, make_calls, make_loop, make_process, make_rows, make_run

STEP_COUNT = 40


def make_copying_rank(rank, copy_s):
    """Return a process that copies for `copy_s` seconds per step to the GPU with the index `rank`."""
    calls = make_calls([0.01] * STEP_COUNT, [0.09] * STEP_COUNT)
    target = CopyTarget(timestamp=START_TIME, device=f"cuda:{rank}")
    process = make_process(make_loop(calls, rank=rank, world_size=2), events=[target], pid=rank + 1)
    process.tables[COPIES.name] = make_rows(COPIES, len(calls), timestamp=calls["timestamp"] + 0.02, device_s=copy_s)
    return process


def test_transfer_names_device_of_slowest_rank():
    run = make_run(make_copying_rank(0, copy_s=0.002), make_copying_rank(1, copy_s=0.03))
    transfer = summarize_gpu_usage(align_ranks(run)).transfer
    assert transfer.ms_per_step == pytest.approx(30, rel=0.05)
    assert transfer.device == "cuda:1"
