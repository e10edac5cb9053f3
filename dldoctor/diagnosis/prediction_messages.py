"""Format the assumptions, batch size advice and plan names of a prediction."""

from dataclasses import dataclass

from dldoctor.diagnosis.planning import BatchScaling, FixEstimate, MemoryEstimate
from dldoctor.formatting import format_bytes, format_count

# Plan names are JSON values.
RECORDED_PLAN_NAME = "now"
REQUESTED_PLAN_NAME = "as asked"


@dataclass(frozen=True, kw_only=True)
class HostLayout:
    """The assumed placement of a job's ranks on hosts."""

    rank_count: int
    ranks_per_host: int
    cores_per_host: float


@dataclass(frozen=True, kw_only=True)
class Assumptions:
    """The ways in which a prediction goes beyond what was recorded."""

    speeds_up_stages: bool
    scales_batch: bool
    new_layout: HostLayout | None
    sets_cores: bool
    estimates_ipc: bool
    depends_on_storage: bool
    plans_full_run: bool


def format_assumptions(assumptions: Assumptions) -> list[str]:
    """Return a sentence for each of `assumptions` that applies."""
    sentences = []
    if assumptions.speeds_up_stages:
        sentences.append("A faster stage changes nothing else, such as the size of a batch.")
    if assumptions.scales_batch:
        sentences.append(
            "Compute and loading scale linearly with the batch size. Small batches often have lower GPU utilization."
        )
    if layout := assumptions.new_layout:
        hosts = "one host" if layout.ranks_per_host == layout.rank_count else f"hosts of {layout.ranks_per_host} ranks"
        sentences.append(
            f"The ranks run on {hosts} with {layout.cores_per_host:g} cores, "
            "and gradient synchronization takes as long as recorded."
        )
    if assumptions.sets_cores:
        sentences.append("Each core is as fast as the recorded ones.")
    if assumptions.estimates_ipc:
        sentences.append(
            "The run had no workers, so the worker-to-main-process transfer is estimated from the batch's size."
        )
    if assumptions.depends_on_storage:
        sentences.append("Storage latency does not increase with load. It will if bandwidth is the limit.")
    if assumptions.plans_full_run:
        sentences.append("Validation, checkpoints and restarts are not counted.")
    return sentences


def format_fixed_plan_name(fixes: FixEstimate) -> str:
    """Return the name of the plan that includes `fixes`."""
    name = f"once fixed ({', '.join(fixes.finding_ids)})"
    return f"{name}, at best" if fixes.is_upper_bound else name


def format_batch_advice(scaling: BatchScaling) -> list[str]:
    """Return sentences on the global batch size, the learning rate and the GPU memory that `scaling` implies."""
    recorded_size = scaling.recorded.global_batch_size
    requested_size = scaling.requested.global_batch_size
    accumulation_steps = scaling.requested.accumulation_steps
    suffix = f", with {accumulation_steps} accumulation steps as recorded" if accumulation_steps > 1 else ""
    if requested_size == recorded_size:
        sentences = [f"The global batch stays {recorded_size:,}{suffix}."]
    else:
        sentences = [
            f"The global batch goes from {recorded_size:,} to {requested_size:,}{suffix}.",
            _format_scaling_options(scaling),
        ]
    return sentences + [_format_memory_estimate(estimate) for estimate in scaling.larger_batch_memory]


def _format_scaling_options(scaling: BatchScaling) -> str:
    recorded_size = scaling.recorded.global_batch_size
    learning_rate_advice = f"{_format_learning_rate_change(scaling.learning_rate_factor)}, by the linear scaling rule"
    options = []
    if scaling.batch_size_to_keep:
        options.append(f"use {scaling.batch_size_to_keep:,} per GPU")
    if scaling.accumulation_to_keep:
        options.append(f"accumulate {format_count(scaling.accumulation_to_keep, 'step')}")
    if not options:
        return f"No integer batch size keeps {recorded_size:,}, so {learning_rate_advice}."
    return f"To keep {recorded_size:,}, {', or '.join(options)}. Otherwise {learning_rate_advice}."


def _format_learning_rate_change(factor: float) -> str:
    if factor == 0.5:
        return "halve the learning rate"
    if factor == 2:
        return "double the learning rate"
    return f"multiply the learning rate by {factor:.3g}"


def _format_memory_estimate(estimate: MemoryEstimate) -> str:
    if estimate.peak_bytes is None or estimate.fits is None:
        return f"Whether a batch of {estimate.batch_size:,} fits in memory was not measured."
    conclusion = "should fit" if estimate.fits else "may not fit; gradient accumulation needs no extra memory"
    return f"A batch of {estimate.batch_size:,} needs up to {format_bytes(estimate.peak_bytes)}, and {conclusion}."
