"""Partition the time spent building batches into the totals that timers measured exactly.

The totals are one for each stage that dldoctor.stage() labels, and one for each UnlabeledTotal.
"""

from enum import StrEnum

import numpy as np

from dldoctor.records.run import Rows
from dldoctor.records.stack import Stack, Stage


class UnlabeledTotal(StrEnum):
    """A part of the batch time outside any dldoctor.stage() label."""

    COLLATE_FN = "collate_fn"
    DECODER_CALLS = "decoder_calls"
    DATASET = "dataset"


type TotalKey = Stage | UnlabeledTotal

_DEFAULT_STAGES = {
    UnlabeledTotal.COLLATE_FN: Stage.COLLATE,
    UnlabeledTotal.DECODER_CALLS: Stage.DECODE,
    UnlabeledTotal.DATASET: Stage.OTHER,
}


def compute_exact_totals(batches: Rows, labels: Rows) -> dict[TotalKey, float]:
    """Return the seconds of each total, from rows of the `batches` and `labels` tables."""
    totals: dict[TotalKey, float] = {stage: _sum_column(labels, stage) for stage in Stage}
    wall_s = _sum_column(batches, "wall")
    totals[UnlabeledTotal.COLLATE_FN] = max(_sum_column(batches, "collate") - _sum_column(labels, "in_collate"), 0)
    # Some format 1 runs time the decoder calls of only some batches, so extrapolate from those.
    timed_batches = batches[batches["hooked"] >= 0]
    timed_wall_s = _sum_column(timed_batches, "wall")
    totals[UnlabeledTotal.DECODER_CALLS] = _sum_column(timed_batches, "hooked") * wall_s / (timed_wall_s or 1)
    totals[UnlabeledTotal.DATASET] = max(wall_s - sum(totals.values()), 0)
    return totals


def get_total_key(stack: Stack, totals: dict[TotalKey, float]) -> TotalKey:
    """Return the key of the entry of `totals` that includes the time of `stack`."""
    if stack.label and stack.label in Stage and totals[Stage(stack.label)]:
        return Stage(stack.label)
    if stack.in_collate:
        return UnlabeledTotal.COLLATE_FN
    if stack.hooked:
        return UnlabeledTotal.DECODER_CALLS
    return UnlabeledTotal.DATASET


def get_default_stage(key: TotalKey) -> Stage:
    """Return the stage of the total `key` when no stack sample fell within it."""
    return key if isinstance(key, Stage) else _DEFAULT_STAGES[key]


def _sum_column(rows: Rows, column: str) -> float:
    """Sum the finite, positive values of `rows[column]`."""
    return float(np.nan_to_num(rows[column], posinf=0).clip(0).sum(dtype=np.float64))
