"""Decide the verdict and compute its figures, for every source."""

from dataclasses import dataclass, replace

from dldoctor.results import Phases, Transfer, Verdict

DATA_BOUND_THRESHOLD = 0.5
PARTLY_DATA_BOUND_THRESHOLD = 0.1
# Above this share of the step, the time that is neither input nor model is listed by source line.
LARGE_OTHER_SHARE = 0.15


@dataclass(frozen=True, kw_only=True)
class StepTiming:
    """A verdict and its figures. Each field has the meaning of the `Diagnosis` field of the same name."""

    verdict: Verdict
    reason: str | None = None
    step_s: float | None = None
    wait_s: float | None = None
    compute_s: float | None = None
    data_wait_share: float | None = None
    lost_share: float | None = None
    max_speedup: float | None = None

    @property
    def is_conclusive(self) -> bool:
        return self.verdict != Verdict.INCONCLUSIVE

    @property
    def has_data_bottleneck(self) -> bool:
        return self.verdict in (Verdict.DATA_BOUND, Verdict.PARTLY_DATA_BOUND)


def compute_verdict(lost_share: float) -> Verdict:
    """Return the verdict for a job that loses `lost_share` (0 to 1) of its step time to data loading."""
    if lost_share >= DATA_BOUND_THRESHOLD:
        return Verdict.DATA_BOUND
    if lost_share >= PARTLY_DATA_BOUND_THRESHOLD:
        return Verdict.PARTLY_DATA_BOUND
    return Verdict.COMPUTE_BOUND


def compute_step_timing(step_s: float, wait_s: float, transfer: Transfer | None = None) -> StepTiming:
    """Compute the timing from the mean step time `step_s` and the mean data wait `wait_s`, in seconds.

    The exposed part of `transfer` also counts as lost to data loading.
    """
    exposed_s = 0.0
    if transfer and transfer.exposed_ms_per_step:
        exposed_s = transfer.exposed_ms_per_step / 1e3
    return _create_step_timing(step_s, wait_s, exposed_s)


def compute_phase_timing(step_s: float, phases: Phases) -> StepTiming:
    """Compute the timing of a mean step of `step_s` seconds from its `phases`."""
    return _create_step_timing(step_s, phases.wait_s, (phases.prepare_s or 0) + (phases.transfer_s or 0))


def _create_step_timing(step_s: float, wait_s: float, exposed_s: float) -> StepTiming:
    wait_s = min(wait_s, step_s)
    lost_s = min(wait_s + exposed_s, step_s)
    compute_s = step_s - lost_s
    return StepTiming(
        verdict=compute_verdict(lost_s / step_s),
        step_s=step_s,
        wait_s=wait_s,
        compute_s=compute_s,
        data_wait_share=wait_s / step_s,
        lost_share=lost_s / step_s,
        max_speedup=step_s / compute_s if compute_s > 0 else None,
    )


def compute_share_timing(wait_share: float) -> StepTiming:
    """Compute the timing for a source that measures only `wait_share` (0 to 1) and no step times."""
    return StepTiming(
        verdict=compute_verdict(wait_share),
        data_wait_share=wait_share,
        lost_share=wait_share,
        max_speedup=1 / (1 - wait_share) if wait_share < 1 else None,
    )


def create_inconclusive_timing(reason: str) -> StepTiming:
    """Return a timing without figures. `reason` is the sentence that explains what is missing."""
    return StepTiming(verdict=Verdict.INCONCLUSIVE, reason=reason)


def reject_compute_bound(timing: StepTiming, reason: str) -> StepTiming:
    """Return `timing`, made inconclusive for `reason` if it is compute-bound.

    A source that can hide waits proves a data bottleneck, but not its absence.
    """
    if timing.verdict != Verdict.COMPUTE_BOUND:
        return timing
    return replace(timing, verdict=Verdict.INCONCLUSIVE, reason=reason, lost_share=None, max_speedup=None)
