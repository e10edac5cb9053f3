"""Format numbers and untrusted text for display."""

import re
from typing import NamedTuple

# The smallest value that rounds to 1.00 at three significant digits.
_ROUND_UP_THRESHOLD = 0.9995
_MICROSECONDS_THRESHOLD_S = 1e-4
# C0 and C1 controls, bidirectional overrides and isolates, and surrogates.
_CONTROL_CHARACTER_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class _DurationUnit(NamedTuple):
    symbol: str
    length_s: int
    min_duration_s: float


_DURATION_UNITS = (
    _DurationUnit("days", length_s=86400, min_duration_s=2 * 86400),
    _DurationUnit("h", length_s=3600, min_duration_s=3600),
    _DurationUnit("min", length_s=60, min_duration_s=2 * 60),
    _DurationUnit("s", length_s=1, min_duration_s=_ROUND_UP_THRESHOLD),
)
_BYTES_PER_UNIT = {"GB": 1e9, "MB": 1e6, "kB": 1e3}


def format_duration(seconds: float) -> str:
    """Format `seconds` in a unit from microseconds to days, such as "29.1 ms"."""
    for unit in _DURATION_UNITS:
        if seconds >= unit.min_duration_s:
            return f"{_format_three_digits(seconds / unit.length_s)} {unit.symbol}"
    if 0 < seconds < _MICROSECONDS_THRESHOLD_S:
        return f"{_format_three_digits(seconds * 1e6)} us"
    return f"{_format_three_digits(seconds * 1e3)} ms"


def format_bytes(byte_count: float) -> str:
    """Format `byte_count` in decimal units, such as "1.50 MB"."""
    for symbol, unit_bytes in _BYTES_PER_UNIT.items():
        if byte_count >= unit_bytes * _ROUND_UP_THRESHOLD:
            return f"{_format_three_digits(byte_count / unit_bytes)} {symbol}"
    return f"{byte_count:.0f} B"


def format_percent(share: float) -> str:
    """Format `share` as a whole percentage. A value strictly between 0 and 1 is never rounded to 0% or 100%."""
    if 0 < share < 0.005:
        return "<1%"
    if 0.995 <= share < 1:
        return ">99%"
    return f"{share:.0%}"


def format_ratio(ratio: float) -> str:
    """Format `ratio` as a multiplier, with fewer decimals for larger values: "1.06x", "3.2x", "25x"."""
    if ratio < 1.2:
        return f"{ratio:.2f}x"
    if ratio < 20:
        return f"{ratio:.1f}x"
    return f"{ratio:.0f}x"


def format_count(number: float, noun: str, plural: str | None = None) -> str:
    """Format `number`, rounded to one decimal, followed by `noun` or its `plural` (default: `noun` + "s")."""
    number = round(number, 1)
    if number != 1:
        noun = plural or f"{noun}s"
    return f"{number:,.12g} {noun}"


def escape_control_characters(text: str) -> str:
    """Backslash-escape the control characters in `text`, so that a path or log line cannot control the terminal."""
    return _CONTROL_CHARACTER_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def _format_three_digits(value: float) -> str:
    """Format `value` with the number of decimals, at most two, that gives three significant digits."""
    if value >= 99.95 or value == 0:
        return f"{value:.0f}"
    if value >= 9.995:
        return f"{value:.1f}"
    return f"{value:.2f}"
