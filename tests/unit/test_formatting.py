import pytest

from dldoctor.formatting import format_bytes, format_count, format_duration, format_percent, format_ratio


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        (0, "0 ms"),
        (16.5e-6, "16.5 us"),
        (0.0291, "29.1 ms"),
        (0.9996, "1.00 s"),
        (119, "119 s"),
        (120, "2.00 min"),
        (86400, "24.0 h"),
        (172800, "2.00 days"),
    ],
)
def test_format_duration(seconds, expected):
    assert format_duration(seconds) == expected


@pytest.mark.parametrize(("byte_count", "expected"), [(999, "999 B"), (999_600, "1.00 MB"), (16e9, "16.0 GB")])
def test_format_bytes(byte_count, expected):
    assert format_bytes(byte_count) == expected


@pytest.mark.parametrize(("share", "expected"), [(0, "0%"), (0.004, "<1%"), (0.5, "50%"), (0.996, ">99%"), (1, "100%")])
def test_format_percent(share, expected):
    assert format_percent(share) == expected


@pytest.mark.parametrize(("ratio", "expected"), [(1.061, "1.06x"), (3.24, "3.2x"), (25.4, "25x")])
def test_format_ratio(ratio, expected):
    assert format_ratio(ratio) == expected


@pytest.mark.parametrize(
    ("number", "plural", "expected"), [(1.04, "steps", "1 step"), (1870, None, "1,870 steps"), (2.5, "x", "2.5 x")]
)
def test_format_count(number, plural, expected):
    assert format_count(number, "step", plural) == expected
