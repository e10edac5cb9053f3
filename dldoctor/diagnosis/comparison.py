"""Compare two runs, and test each change against measurement noise."""

import math
from typing import Literal

from msgspec import Struct

from dldoctor.analysis.breakdown import Breakdown
from dldoctor.analysis.noise import estimate_step_noise
from dldoctor.analysis.run import RunAnalysis
from dldoctor.diagnosis.planning import get_duplication_factor, get_recorded_config
from dldoctor.results import Diagnosis

# A smaller change in one stage, as a share of the total time per sample, is not significant.
_MIN_STAGE_CHANGE_SHARE = 0.01


class Change(Struct, frozen=True, kw_only=True):
    before: float
    after: float
    beyond_noise: bool


class RunComparison(Struct, frozen=True, kw_only=True):
    """The result of `dldoctor compare`. Its fields are the JSON contract."""

    outcome: Literal["faster", "slower", "same"]
    speedup: float
    """The ratio of samples per second."""
    noise: float
    """The relative change that chance can explain."""
    beyond_noise: bool
    samples_per_s: Change
    step_s: Change
    epoch_s: Change | None
    stages: dict[str, Change]
    """Milliseconds per sample. Empty unless both runs have a stage breakdown."""
    findings_gone: list[str]
    findings_new: list[str]
    notes: list[str]
    before: Diagnosis
    after: Diagnosis


def compare_runs(before: tuple[Diagnosis, RunAnalysis], after: tuple[Diagnosis, RunAnalysis]) -> RunComparison:
    """Compare `before` with `after`, each a result of diagnose_measured_run()."""
    old_diagnosis, old_analysis = before
    new_diagnosis, new_analysis = after
    noise = estimate_step_noise(old_analysis, new_analysis)
    throughput = _compare_values(_compute_throughput(*before), _compute_throughput(*after), noise)
    old_ids = [finding.id for finding in old_diagnosis.findings]
    new_ids = [finding.id for finding in new_diagnosis.findings]
    return RunComparison(
        outcome=_classify_outcome(throughput),
        speedup=throughput.after / throughput.before,
        noise=noise,
        beyond_noise=throughput.beyond_noise,
        samples_per_s=throughput,
        step_s=_compare_values(old_analysis.job.step_s, new_analysis.job.step_s, noise),
        epoch_s=_compare_epochs(old_analysis, new_analysis, noise),
        stages=_compare_stages(old_analysis.breakdown, new_analysis.breakdown, noise),
        findings_gone=[finding_id for finding_id in old_ids if finding_id not in new_ids],
        findings_new=[finding_id for finding_id in new_ids if finding_id not in old_ids],
        notes=_format_setting_notes(_get_settings(old_analysis), _get_settings(new_analysis)),
        before=old_diagnosis,
        after=new_diagnosis,
    )


def _compute_throughput(diagnosis: Diagnosis, analysis: RunAnalysis) -> float:
    """Return distinct samples per second: a sample that every rank trains on counts once."""
    config = get_recorded_config(analysis)
    samples_per_step = config.batch_size * config.rank_count / (get_duplication_factor(diagnosis) or 1)
    return samples_per_step / analysis.job.step_s


def _compare_values(before: float, after: float, noise: float, min_difference: float = 0) -> Change:
    """Return a change that is significant if it exceeds the relative `noise` and the absolute `min_difference`."""
    beyond_noise = max(before, after) > min(before, after) * (1 + noise) and abs(after - before) > min_difference
    return Change(before=before, after=after, beyond_noise=beyond_noise)


def _classify_outcome(throughput: Change) -> Literal["faster", "slower", "same"]:
    if not throughput.beyond_noise:
        return "same"
    return "faster" if throughput.after > throughput.before else "slower"


def _compare_epochs(before: RunAnalysis, after: RunAnalysis, noise: float) -> Change | None:
    """Compare the seconds per epoch, or return None if either epoch length is unknown."""
    old_steps = get_recorded_config(before).epoch_steps
    new_steps = get_recorded_config(after).epoch_steps
    if not old_steps or not new_steps:
        return None
    return _compare_values(old_steps * before.job.step_s, new_steps * after.job.step_s, noise)


def _compare_stages(before: Breakdown | None, after: Breakdown | None, noise: float) -> dict[str, Change]:
    """Compare each stage's milliseconds per sample, allowing for the error of stack sampling as well as `noise`."""
    if not before or not after:
        return {}
    old_ms = _get_ms_per_sample_by_stage(before)
    new_ms = _get_ms_per_sample_by_stage(after)
    old_total_ms = sum(old_ms.values())
    sampling_error_ms = math.hypot(old_total_ms * before.margin, sum(new_ms.values()) * after.margin)
    min_difference_ms = max(sampling_error_ms, _MIN_STAGE_CHANGE_SHARE * old_total_ms)
    return {stage: _compare_values(old_ms[stage], new_ms[stage], noise, min_difference_ms) for stage in old_ms}


def _get_ms_per_sample_by_stage(breakdown: Breakdown) -> dict[str, float]:
    return {stage: cost.ms_per_sample or 0 for stage, cost in breakdown.summarize_stages().items()}


def _get_settings(analysis: RunAnalysis) -> dict[str, object]:
    """Return the settings of a run by display name. None means not recorded."""
    info = (analysis.source or analysis.job.slowest_rank.loop).loader.info
    return {
        "dataset": info.name,
        "ranks": analysis.job.world_size,
        "batch_size": info.batch_size,
        "num_workers": info.num_workers,
        "prefetch_factor": info.prefetch_factor,
        "pin_memory": info.pin_memory,
        "persistent_workers": info.persistent_workers,
        "cores": analysis.cpu_usage.cores,
    }


def _format_setting_notes(before: dict[str, object], after: dict[str, object]) -> list[str]:
    """Return a note that lists the settings that differ between `before` and `after`, if any do."""
    changes = []
    for name, old_value in before.items():
        new_value = after[name]
        if old_value is not None and new_value is not None and old_value != new_value:
            changes.append(f"{name} {old_value} to {new_value}")
    return [f"Changed: {', '.join(changes)}."] if changes else []
