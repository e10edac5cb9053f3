"""Detect `slow-transfer` and choose its advice."""

import pytest

from dldoctor.diagnosis.findings.transfer import detect_slow_transfer
from dldoctor.diagnosis.verdict import compute_step_timing
from dldoctor.results import FindingId, Transfer


def detect_finding(wait_s=0.0, has_workers=True, exposed_ms=20, **fields):
    """Return the finding for a 20 ms copy in a 100 ms step. `fields` are those of Transfer."""
    transfer = Transfer(ms_per_step=20, exposed_ms_per_step=exposed_ms, **fields)
    timing = compute_step_timing(0.1, wait_s, transfer)
    return detect_slow_transfer(timing, transfer, has_workers=has_workers, on_gpu=True)


@pytest.mark.parametrize(
    ("fields", "expected_term", "unexpected_term"),
    [
        ({"pinned": False, "blocking": True}, "pin_memory=True", "uint8"),
        ({"pinned": True, "blocking": True, "dtype": "uint8"}, "non_blocking=True", "uint8"),
        ({"pinned": True, "blocking": False, "dtype": "float32"}, "uint8", "pin_memory"),
        ({"pinned": True, "blocking": False}, "stream", "non_blocking"),
    ],
)
def test_advice_matches_copy(fields, expected_term, unexpected_term):
    finding = detect_finding(**fields)
    assert expected_term in finding.fix
    assert unexpected_term not in finding.fix
    assert finding.speedup == pytest.approx(1.25)


def test_hidden_copy_has_no_finding():
    assert detect_finding(exposed_ms=0) is None


def test_long_wait_suppresses_finding_only_with_workers():
    assert detect_finding(wait_s=0.05) is None
    assert detect_finding(wait_s=0.05, has_workers=False).id == FindingId.SLOW_TRANSFER
