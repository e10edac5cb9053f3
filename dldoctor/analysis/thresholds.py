"""Thresholds that analysis and diagnosis share. The training process imports this module, so it avoids NumPy."""

from typing import TYPE_CHECKING

from dldoctor.records.tables import MAX_DURATION_S

if TYPE_CHECKING:
    from dldoctor.records.run import Rows

MIN_SPEEDUP = 1.05
DEFAULT_PREFETCH_FACTOR = 2
MIN_WARM_UP_STEPS = 2
# A recorded duration at or above this limit comes from a corrupt row.


def count_warm_up_steps(worker_count: int | None, prefetch_factor: int | None) -> int:
    """Return the number of initial steps to exclude: workers fill their queues while the first, slow steps run."""
    return max(MIN_WARM_UP_STEPS, (worker_count or 0) * (prefetch_factor or DEFAULT_PREFETCH_FACTOR))


def get_valid_duration_mask(seconds: Rows) -> Rows:
    """Return a mask of the `seconds` that were measured (not NaN or negative) and are plausible."""
    return (seconds >= 0) & (seconds < MAX_DURATION_S)
