"""Parses text and JSON Lines logs into rows.

Each field's pattern is applied to a whole block, and the matches are joined by line index. Field order and line
prefixes therefore do not matter, and no Python code runs per line.
"""

import math
from collections.abc import Sequence
from functools import cache
from itertools import repeat
from typing import NamedTuple

import numpy as np

from dldoctor.sources.logs.format_spec import Format, TimeFields, compile_pattern
from dldoctor.sources.logs.rows import (
    SECONDS_PER_UNIT,
    BoolArray,
    FloatArray,
    IndexArray,
    ParsedBlock,
    RowArray,
    create_empty_rows,
    mask_invalid_values,
    parse_json_numbers,
)

_WORD_END = r"(?![\w/]|[.-]\w)"
_VALIDATION_PATTERNS = (
    r"val(?:(?<![\w/.-]val)|(?<=eval)(?<![\w/.-]eval))(?:id|idat(?:e|ion|ing)|uat(?:e|ion|ing))?" + _WORD_END,
    r"test(?<![\w/.-]test)(?:ing)?" + _WORD_END,
    r"inference done",
)
_LEARNING_RATE_PATTERN = r"lr\b"
_RESUME_PATTERN = r"resum(?<!to resum)(?:e|ed|ing) (?:from|training|checkpoint)\b"
_SUFFIX_EXPONENTS = {b"k": b"e3", b"m": b"e6", b"b": b"e9"}
_SUFFICIENT_TIMESTAMP_COUNT = 1000
"""More timestamps than this are not required to infer what the time fields contain."""
_NUMBERED_LINE_WEIGHT = 2
"""Favors formats with a step number, because summary lines have the same time fields but no step number."""


class _BlockMatches:
    """All matches of a pattern in a block: the line index and the captured groups of each."""

    def __init__(self, pattern: str, block: bytes) -> None:
        regex = compile_pattern(pattern)
        self.group_indices = regex.groupindex
        self._parts = regex.split(block)
        self._stride = regex.groups + 1
        # Blocks contain no NUL, so a NUL can replace each match. Its line index is the count of preceding newlines.
        marked_block = b"\0".join(self._parts[:: self._stride]) if len(self._parts) > 1 else b""
        characters = np.frombuffer(marked_block, np.uint8)
        delimiters = characters[np.flatnonzero((characters == 0) | (characters == ord("\n")))]
        match_offsets = np.flatnonzero(delimiters == 0)
        self.line_indices = match_offsets - np.arange(len(match_offsets))

    def parse_numbers(self, group: str) -> FloatArray:
        """Return the numeric value of `group` for each match."""
        captures = self._get_captures(group)
        numbers = parse_json_numbers(b"[%s]" % b",".join(captures), len(captures))
        if numbers is None:
            numbers_by_capture = {capture: _parse_number(capture) for capture in set(captures)}
            numbers = np.fromiter(map(numbers_by_capture.__getitem__, captures), float, len(captures))
        return mask_invalid_values(numbers)

    def parse_seconds(self, default_unit: str) -> FloatArray:
        """Return the group `value` of each match in seconds. `default_unit` applies to a match without a unit."""
        values = self.parse_numbers("value")
        default_scale = SECONDS_PER_UNIT[default_unit]
        if "unit" not in self.group_indices:
            return values * default_scale
        scales_by_unit = {unit.encode(): scale for unit, scale in SECONDS_PER_UNIT.items()}
        scales = map(scales_by_unit.get, self._get_captures("unit"), repeat(default_scale))
        return np.asarray(values * np.fromiter(scales, float, len(values)))

    def align_to_lines(self, values: FloatArray, line_indices: IndexArray) -> FloatArray:
        """Return the first of the per-match `values` on each of `line_indices`, or NaN for a line without a match."""
        match_indices = np.searchsorted(self.line_indices, line_indices)
        has_match = np.append(self.line_indices, -1)[match_indices] == line_indices
        padded_values = np.append(values, math.nan)
        line_values: FloatArray = padded_values[match_indices]
        line_values[~has_match] = math.nan
        return line_values

    def count_per_line(self, line_indices: IndexArray) -> IndexArray:
        """Return the number of matches on each of `line_indices`."""
        ends = np.searchsorted(self.line_indices, line_indices, "right")
        return ends - np.searchsorted(self.line_indices, line_indices)

    def _get_captures(self, group: str) -> list[bytes]:
        return self._parts[self.group_indices[group] :: self._stride]


class LineParser:
    """Parses consecutive blocks of a log in one format."""

    def __init__(self, log_format: Format) -> None:
        self.format = log_format
        self._training_markers = log_format.training_markers
        self._timestamp_pattern = log_format.timestamp
        self._is_marker_pending: dict[str, bool] = {}

    def parse_block(self, block: bytes) -> ParsedBlock:
        """Parse the timing lines of `block`."""
        rows, line_indices = self._parse_times(block)
        is_training = self._get_training_mask(block, line_indices)
        follows_validation = self._get_marker_mask(self.format.validation_end_marker, block, line_indices[is_training])
        is_training[is_training] = ~follows_validation
        rows = rows[is_training]
        line_indices = line_indices[is_training]

        self._fill_counters(rows, block, line_indices)
        self._fill_timestamps(rows, block, line_indices)
        if self.format.step_number:
            has_step_number = ~np.isnan(rows["step"])
            rows = rows[has_step_number]
            line_indices = line_indices[has_step_number]
        rows["is_restart"] = self._get_marker_mask(self.format.restart_marker, block, line_indices)
        rows["is_restart"] |= self._get_marker_mask(_RESUME_PATTERN, block, line_indices)
        return ParsedBlock(rows, validation_line_count=int((~is_training).sum()))

    def _parse_times(self, block: bytes) -> tuple[RowArray, IndexArray]:
        """Return a row and a line index for each line of `block` that has a step time and a data time."""
        step_matches = _BlockMatches(self.format.step_time, block)
        data_matches = _BlockMatches(self.format.data_time, block)
        if self.format.is_data_on_later_line:
            preceding_step_counts = np.searchsorted(step_matches.line_indices, data_matches.line_indices, "right")
            data_matches.line_indices = np.append(-1, step_matches.line_indices)[preceding_step_counts]
        is_first_on_line = np.diff(data_matches.line_indices, prepend=-1) > 0
        line_indices = data_matches.line_indices[is_first_on_line]
        rows = create_empty_rows(len(line_indices))
        rows["step_s"] = step_matches.align_to_lines(step_matches.parse_seconds(self.format.step_unit), line_indices)
        rows["data_s"] = data_matches.align_to_lines(data_matches.parse_seconds(self.format.data_unit), line_indices)
        total_s = rows["step_s"] + rows["data_s"]
        has_both_times = np.isfinite(total_s)
        return rows[has_both_times], line_indices[has_both_times]

    def _fill_counters(self, rows: RowArray, block: bytes, line_indices: IndexArray) -> None:
        """Set the `step`, `total` and `epoch` columns of `rows` from the regex groups with those names."""
        for pattern in (self.format.step_number, self.format.epoch):
            if pattern and np.isnan(rows["epoch"]).all():
                matches = _BlockMatches(pattern, block)
                for group in matches.group_indices:
                    rows[group] = matches.align_to_lines(matches.parse_numbers(group), line_indices)

    def _fill_timestamps(self, rows: RowArray, block: bytes, line_indices: IndexArray) -> None:
        if not self._timestamp_pattern:
            return
        matches = _BlockMatches(self._timestamp_pattern, block)
        hours = matches.parse_numbers("hour")
        minutes = matches.parse_numbers("minute")
        seconds = matches.parse_numbers("second")
        rows["timestamp_s"] = matches.align_to_lines(hours * 3600 + minutes * 60 + seconds, line_indices)
        if self.format.time_fields is TimeFields.UNKNOWN and len(line_indices) > _SUFFICIENT_TIMESTAMP_COUNT:
            self._timestamp_pattern = None

    def _get_training_mask(self, block: bytes, line_indices: IndexArray) -> BoolArray:
        """Return which of `line_indices` are training lines, as opposed to validation or summary lines."""
        has_marker = np.full(len(line_indices), not self._training_markers)
        for index, marker in enumerate(self._training_markers):
            has_marker = _BlockMatches(marker, block).count_per_line(line_indices) > 0
            if has_marker.any():
                # Later blocks must not fall back to a less reliable marker.
                self._training_markers = self._training_markers[: index + 1]
                break

        keyword_counts = np.zeros(len(line_indices), np.intp)
        for pattern in _VALIDATION_PATTERNS:
            keyword_counts += _BlockMatches(pattern, block).count_per_line(line_indices)
        baseline_count = 0
        if keyword_counts.all():
            # A job named "test" has the keyword on every line, including training lines with a learning rate.
            has_learning_rate = _BlockMatches(_LEARNING_RATE_PATTERN, block).count_per_line(line_indices) > 0
            baseline_count = min(keyword_counts[has_learning_rate], default=0)
        return np.asarray(has_marker & (keyword_counts <= baseline_count))

    def _get_marker_mask(self, marker: str | None, block: bytes, line_indices: IndexArray) -> BoolArray:
        """Return which of `line_indices` are the first after a match of `marker`, in `block` or an earlier one."""
        mask = np.zeros(len(line_indices) + 1, bool)
        if marker:
            mask[0] = self._is_marker_pending.get(marker, False)
            mask[np.searchsorted(line_indices, _BlockMatches(marker, block).line_indices)] = True
            self._is_marker_pending[marker] = bool(mask[-1])
        return mask[:-1]


class _FormatScore(NamedTuple):
    weighted_training_count: int = 0
    validation_count: int = 0


def select_line_parser(formats: Sequence[Format], block: bytes) -> LineParser | None:
    """Return a parser for the item of `formats` that matches the most training lines in `block`.

    Validation lines decide if no format matches a training line. Return None if no format matches any line.
    """

    @cache
    def occurs_in_block(pattern: str) -> bool:
        return compile_pattern(pattern).search(block) is not None

    best_format = None
    best_score = _FormatScore()
    for log_format in formats:
        patterns = (log_format.data_time, log_format.step_time, log_format.step_number, log_format.signature)
        if all(occurs_in_block(pattern) for pattern in patterns if pattern):
            score = _score_format(log_format, block)
            if score > best_score:
                best_format = log_format
                best_score = score
    return LineParser(best_format) if best_format else None


def _score_format(log_format: Format, block: bytes) -> _FormatScore:
    rows, validation_line_count = LineParser(log_format).parse_block(block)
    if not len(rows):
        return _FormatScore(validation_count=validation_line_count)
    weight = _NUMBERED_LINE_WEIGHT if log_format.step_number else 1
    return _FormatScore(weighted_training_count=weight * len(rows))


def _parse_number(text: bytes) -> float:
    """Parse a `text` that may not be a JSON number, such as 007, 12,500 or 2k."""
    suffix = text[-1:]
    return float(text[:-1].replace(b",", b"") + _SUFFIX_EXPONENTS.get(suffix, suffix))
