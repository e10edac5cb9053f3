"""The structured array that parsers produce, with one row per timing line, and array helpers."""

import math
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
BoolArray = NDArray[np.bool_]
IndexArray = NDArray[np.intp]
RowArray = NDArray[np.void]
"""An array of `ROW_DTYPE`. A value that the line does not contain is NaN."""

_FLOAT_COLUMNS = (
    "step_s",
    "data_s",
    "min_data_s",  # The minimum over ranks, if several ranks log the step.
    "epoch",
    "step",  # The logged step number.
    "total",  # The logged epoch length, in the same unit as `step`.
    "timestamp_s",  # Seconds since midnight.
)
ROW_DTYPE = np.dtype([*((name, float) for name in _FLOAT_COLUMNS), ("is_restart", bool)])
TIME_COLUMNS = ("step_s", "data_s", "min_data_s")

MAX_VALID_VALUE = 1e15
SECONDS_PER_UNIT = {"s": 1.0, "ms": 1e-3, "us": 1e-6}

_EMPTY_ROW = np.array((*[math.nan] * len(_FLOAT_COLUMNS), False), ROW_DTYPE)
_FLOAT_LIST_DECODER = msgspec.json.Decoder(list[float])


class ParsedBlock(NamedTuple):
    """The training rows of one block, and the number of timing lines that were excluded as validation."""

    rows: RowArray
    validation_line_count: int


def create_empty_rows(row_count: int) -> RowArray:
    """Return `row_count` rows whose numeric columns are NaN."""
    return np.full(row_count, _EMPTY_ROW)


def parse_json_numbers(json_array: bytes | str, expected_count: int) -> FloatArray | None:
    """Parse a `json_array` such as `[1, 2.5]`, which is several times faster than calling `float` per item.

    Return None unless it contains exactly `expected_count` JSON numbers.
    """
    try:
        numbers = _FLOAT_LIST_DECODER.decode(json_array)
    except msgspec.DecodeError:
        return None
    if len(numbers) != expected_count:
        return None
    return np.fromiter(numbers, float, expected_count)


def mask_invalid_values(values: FloatArray) -> FloatArray:
    """Replace with NaN the `values` that are negative, or large enough to overflow a sum."""
    return np.where((values >= 0) & (values < MAX_VALID_VALUE), values, math.nan)


def get_change_mask(values: NDArray[np.generic]) -> BoolArray:
    """Return a mask that is True at index 0 and where an item of `values` differs from its predecessor."""
    return np.append(True, values[1:] != values[:-1])
