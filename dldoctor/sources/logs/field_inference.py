"""Infers what a custom log's two time fields contain, from its timestamps and the fields' covariance."""

import math
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from dldoctor.sources.logs.format_spec import Format
from dldoctor.sources.logs.rows import FloatArray, RowArray
from dldoctor.sources.logs.timestamps import MIN_TIMESTAMP_SPAN_S, TIMESTAMP_RESOLUTION_S
from dldoctor.sources.logs.windows import WindowArray

_TIMESTAMP_TOLERANCE = 0.1
_MIN_SIGNIFICANT_SHARE = 0.1
"""A lower data share is not a bottleneck under any interpretation."""
_NEGLIGIBLE_SHARE = 0.02
"""Below this data share, summed and per-step data times give nearly the same result."""

_MIN_MONOTONIC_ROW_COUNT = 4
_MIN_ELAPSED_GROWTH_RATIO = 2
_MIN_UNIX_TIME_S = 1e8

_EXCESS_RATIO = 1.02
_MAX_EXCESS_ROW_SHARE = 0.1

_MIN_REGRESSION_ROW_COUNT = 8
_RELATIVE_ROUNDING_NOISE = 0.02
_ABSOLUTE_ROUNDING_NOISE_S = 0.001
_SLOPE_STANDARD_ERRORS = 3
_MIN_DEPENDENT_SLOPE = 0.5
_MIN_SUMMED_INTERVAL = 4
_MAX_SUMMED_SLOPE_RATIO = 1.1
_SUMMED_SLOPE_MARGIN = 1.3


class FieldMeaning(Enum):
    """What the step field and the data field contain."""

    STEP_INCLUDES_DATA = auto()
    STEP_EXCLUDES_DATA = auto()
    STEP_IS_SUM = auto()
    """The step field is a sum over the logging interval, and the data field is per step."""
    BOTH_ARE_SUMS = auto()


class FieldError(Enum):
    """Why the two fields cannot be interpreted."""

    STEP_IS_MONOTONIC = auto()
    STEP_EQUALS_DATA = auto()
    DATA_EXCEEDS_TIMESTAMPS = auto()
    POSSIBLE_LOSS_EXCEEDS_STEP = auto()
    POSSIBLE_LOSS_IS_UNCORRELATED = auto()
    STEP_IS_UNCORRELATED = auto()
    DATA_MAY_BE_SUM = auto()


class FieldInterpretation(Struct, frozen=True):
    """The meaning of the two fields, or the `error` that leaves it undetermined. `log_interval` is in steps."""

    meaning: FieldMeaning = FieldMeaning.STEP_INCLUDES_DATA
    log_interval: float = 1
    error: FieldError | None = None

    def normalize_rows(self, rows: RowArray) -> None:
        """Convert `rows` in place to per-step times in which the step time includes the data time."""
        match self.meaning:
            case FieldMeaning.STEP_EXCLUDES_DATA:
                rows["step_s"] += rows["data_s"]
            case FieldMeaning.STEP_IS_SUM:
                rows["step_s"] /= self.log_interval
            case FieldMeaning.BOTH_ARE_SUMS:
                rows["step_s"] /= self.log_interval
                rows["data_s"] /= self.log_interval
                rows["min_data_s"] /= self.log_interval


class _SlopeBounds(NamedTuple):
    lower: float
    upper: float


def infer_field_interpretation(
    rows: RowArray, steady_windows: WindowArray, elapsed_s: FloatArray, log_interval: float, log_format: Format
) -> FieldInterpretation:
    """Infer what the time fields of `rows` contain.

    Args:
        rows: The values as logged.
        steady_windows: Total times of the rows that include neither a warm-up nor an epoch start.
        elapsed_s: The duration of each of `steady_windows` according to the timestamps, or NaN.
        log_interval: The number of steps between rows.
        log_format: The inferred format of the log.
    """
    step_s = rows["step_s"]
    data_s = rows["data_s"]
    if _is_elapsed_time(step_s):
        return FieldInterpretation(error=FieldError.STEP_IS_MONOTONIC)
    if (step_s == data_s).all():
        return FieldInterpretation(error=FieldError.STEP_EQUALS_DATA)

    timestamp_meaning = _match_timestamps(steady_windows, elapsed_s, log_interval)
    if timestamp_meaning is FieldMeaning.STEP_EXCLUDES_DATA:
        return FieldInterpretation(FieldMeaning.STEP_EXCLUDES_DATA)
    if _is_often_greater(data_s, step_s):
        if log_format.data_may_be_loss:
            return FieldInterpretation(error=FieldError.POSSIBLE_LOSS_EXCEEDS_STEP)
        if timestamp_meaning is FieldMeaning.STEP_INCLUDES_DATA:
            return FieldInterpretation(error=FieldError.DATA_EXCEEDS_TIMESTAMPS)
        return FieldInterpretation(FieldMeaning.STEP_EXCLUDES_DATA)

    slope = _estimate_slope(steady_windows)
    is_uncorrelated = slope.upper < _MIN_DEPENDENT_SLOPE
    if is_uncorrelated and log_format.data_may_be_loss:
        return FieldInterpretation(error=FieldError.POSSIBLE_LOSS_IS_UNCORRELATED)
    if timestamp_meaning is FieldMeaning.STEP_INCLUDES_DATA:
        return FieldInterpretation(FieldMeaning.STEP_INCLUDES_DATA)
    if timestamp_meaning is FieldMeaning.STEP_IS_SUM or _is_slope_of_sum(slope, log_interval):
        return _interpret_summed_step(rows, log_interval, slope, log_format)
    is_significant = steady_windows["data_s"].sum() >= _MIN_SIGNIFICANT_SHARE * steady_windows["step_s"].sum()
    if is_uncorrelated and is_significant and not log_format.is_step_field_explicit:
        return FieldInterpretation(error=FieldError.STEP_IS_UNCORRELATED)
    return FieldInterpretation(FieldMeaning.STEP_INCLUDES_DATA)


def _interpret_summed_step(
    rows: RowArray, log_interval: float, slope: _SlopeBounds, log_format: Format
) -> FieldInterpretation:
    """Decide whether the data time of `rows` is a sum over `log_interval` steps, given that the step time is."""
    step_s = rows["step_s"]
    data_s = rows["data_s"]
    has_per_step_slope = slope.lower > log_interval / 2
    if _is_often_greater(data_s * log_interval, step_s):
        return FieldInterpretation(FieldMeaning.BOTH_ARE_SUMS, log_interval)
    if has_per_step_slope:
        return FieldInterpretation(FieldMeaning.STEP_IS_SUM, log_interval)
    if log_format.is_step_field_explicit:
        return FieldInterpretation(FieldMeaning.BOTH_ARE_SUMS, log_interval)
    if data_s[1:].sum() * log_interval < _NEGLIGIBLE_SHARE * step_s[1:].sum():
        return FieldInterpretation(FieldMeaning.STEP_IS_SUM, log_interval)
    return FieldInterpretation(log_interval=log_interval, error=FieldError.DATA_MAY_BE_SUM)


def _is_elapsed_time(step_s: FloatArray) -> bool:
    """Return whether `step_s` increases like an elapsed time or a Unix timestamp."""
    if len(step_s) < _MIN_MONOTONIC_ROW_COUNT or not (np.diff(step_s) > 0).all():
        return False
    return bool(step_s[-1] > _MIN_ELAPSED_GROWTH_RATIO * step_s[0] or step_s[0] > _MIN_UNIX_TIME_S)


def _is_often_greater(data_s: FloatArray, step_s: FloatArray) -> bool:
    return bool((data_s > _EXCESS_RATIO * step_s).mean() > _MAX_EXCESS_ROW_SHARE)


def _is_slope_of_sum(slope: _SlopeBounds, log_interval: float) -> bool:
    """Return whether `slope` is close to `log_interval`, as it is if only the step time is a sum."""
    if log_interval < _MIN_SUMMED_INTERVAL:
        return False
    max_slope = _MAX_SUMMED_SLOPE_RATIO * log_interval
    return log_interval / 2 < slope.lower < max_slope < _SUMMED_SLOPE_MARGIN * slope.upper


def _match_timestamps(windows: WindowArray, elapsed_s: FloatArray, log_interval: float) -> FieldMeaning | None:
    """Return the meaning of the step field under which `windows` last for `elapsed_s`, or None if none fits."""
    unlogged_s = elapsed_s - windows["step_s"]
    if np.isnan(unlogged_s).all():
        return None
    # Exclude the intervals that contain a validation pass or a checkpoint.
    is_typical = unlogged_s <= np.nanmedian(unlogged_s) + windows["data_s"] + 2 * TIMESTAMP_RESOLUTION_S
    total_elapsed_s = float(elapsed_s[is_typical].sum())
    total_step_s = float(windows["step_s"][is_typical].sum())
    total_data_s = float(windows["data_s"][is_typical].sum())
    errors_s = {
        FieldMeaning.STEP_INCLUDES_DATA: abs(total_step_s - total_elapsed_s),
        FieldMeaning.STEP_EXCLUDES_DATA: abs(total_step_s + total_data_s - total_elapsed_s),
        FieldMeaning.STEP_IS_SUM: abs(total_step_s / log_interval - total_elapsed_s),
    }
    best_meaning = min(errors_s, key=errors_s.__getitem__)
    if total_elapsed_s >= MIN_TIMESTAMP_SPAN_S and errors_s[best_meaning] < _TIMESTAMP_TOLERANCE * total_elapsed_s:
        return best_meaning
    return None


def _estimate_slope(windows: WindowArray) -> _SlopeBounds:
    """Bound the regression slope of step time on data time in `windows`. It is 1 if the step includes the data time."""
    step_s = windows["step_s"] / windows["step_count"]
    data_s = windows["data_s"] / windows["step_count"]
    if len(windows) < _MIN_REGRESSION_ROW_COUNT:
        return _SlopeBounds(-math.inf, math.inf)
    if data_s.std() <= _RELATIVE_ROUNDING_NOISE * data_s.mean() + _ABSOLUTE_ROUNDING_NOISE_S:
        return _SlopeBounds(-math.inf, math.inf)
    slope = np.cov(step_s, data_s, bias=True)[0, 1] / data_s.var()
    residuals_s = step_s - slope * data_s
    margin = _SLOPE_STANDARD_ERRORS * residuals_s.std() / data_s.std() / math.sqrt(len(windows) - 2)
    return _SlopeBounds(float(slope - margin), float(slope + margin))
