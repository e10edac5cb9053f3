"""Select and order the findings of a report."""

from collections.abc import Iterable

from dldoctor.analysis.thresholds import MIN_SPEEDUP
from dldoctor.results import Finding, FindingId


def is_reportable(finding: Finding) -> bool:
    """Return whether `finding` is a warning without a speedup, or has a speedup of at least `MIN_SPEEDUP`."""
    return finding.speedup is None or finding.speedup >= MIN_SPEEDUP


def rank_findings(findings: Iterable[Finding | None]) -> list[Finding]:
    """Return the reportable `findings` by descending speedup, followed by the warnings without a speedup.

    Two kinds come first regardless of speedup: a hang stops the job, and unsharded data also degrades the training.
    """
    reportable = [finding for finding in findings if finding and is_reportable(finding)]
    return sorted(reportable, key=_get_sort_key)


def _get_sort_key(finding: Finding) -> tuple[bool, bool, float]:
    return finding.id != FindingId.HANG, finding.id != FindingId.UNSHARDED_DATA, -(finding.speedup or 0)
