"""Format the report notes on the precision and the limits of an attach observation."""

import math
from itertools import groupby
from pathlib import PurePath

from dldoctor.analysis.breakdown import Breakdown
from dldoctor.diagnosis.verdict import StepTiming
from dldoctor.formatting import format_count, format_duration, format_percent
from dldoctor.records.attach import Observation, SampledLoop
from dldoctor.records.stack import Stack, Stage, is_user_file
from dldoctor.stacks.classifier import classify_stack

# One wait longer than this share of the observation makes it unrepresentative, unless the loop nearly always waits.
_LONG_WAIT_THRESHOLD = 0.25
_CONSTANT_WAIT_THRESHOLD = 0.9
# Stack samples outside the loader that are needed to conclude that the loop does not train.
_MIN_COMPUTE_SAMPLES = 20
_MIN_MIXED_STAGE_SHARE = 0.1
_MAX_LISTED_FILES = 4


def format_wait_notes(observation: Observation, loop: SampledLoop, timing: StepTiming) -> list[str]:
    """Return notes on the wait share of `loop`, the loop of `observation` that `timing` describes."""
    notes = _format_precision_notes(observation, loop) if timing.is_conclusive else []
    if loop.has_prefetch_thread:
        notes.append("A background thread fetches the batches, so only the loop's waits on a queue count.")
    if len(observation.loops) > 1:
        loops = sorted(observation.loops, key=lambda loop: (loop.rank or 0, loop.pid))
        lost_shares = ", ".join(_format_lost_share(loop) for loop in loops)
        notes.append(f"The verdict uses the process with the largest lost share: {lost_shares}.")
    return notes


def _format_precision_notes(observation: Observation, loop: SampledLoop) -> list[str]:
    sample_count = len(loop.waiting)
    notes = [
        f"Sampled externally for {format_duration(observation.seconds)}: the lost share has a margin of error of "
        f"about {_format_margin(sample_count)}. Step times need 'dldoctor run' or wrap()."
    ]
    if not loop.has_loader:
        notes.append("No stack sample was in a DataLoader, so the figures are those of the training loop's own lines.")
    if loop.on_gpu:
        notes.append(
            "This is the host's time. Kernels already queued may keep the GPU busy through part of it, "
            "so the GPU's wait, and the gains, may be smaller."
        )
    wait_lengths = [len(list(samples)) for is_waiting, samples in groupby(loop.lost_flags) if is_waiting]
    longest_wait_share = max(wait_lengths, default=0) / sample_count
    if longest_wait_share > _LONG_WAIT_THRESHOLD and loop.lost_share < _CONSTANT_WAIT_THRESHOLD:
        notes.append(
            f"One wait took about {format_duration(longest_wait_share * observation.seconds)}, so another "
            "interval may give a different result. Sample for longer, with --seconds."
        )
    if observation.stalled_processes:
        notes.append("Every stack sample was in the loader, so all of them may belong to one batch.")
    if not loop.is_training and loop.waiting.count(False) >= _MIN_COMPUTE_SAMPLES:
        notes.append("No stack sample was in a backward pass or an optimizer step, so this may be evaluation.")
    return notes


def _format_lost_share(loop: SampledLoop) -> str:
    name = f"pid {loop.pid}" if loop.rank is None else f"rank {loop.rank}"
    return f"{name} {format_percent(loop.lost_share)}"


def format_stage_notes(observation: Observation, breakdown: Breakdown | None) -> list[str]:
    """Return notes on the stage shares of `breakdown`, or on its absence."""
    if breakdown is None:
        return ["The stages were not measured: too few stack samples were in batch building."]
    margin = _format_margin(breakdown.stack_sample_count)
    notes = [f"Stage shares are sampled, with a margin of error of about {margin}."]
    mixed_share = breakdown.compute_share(cost for cost in breakdown.costs if _mixes_stages(cost.stack))
    if mixed_share >= _MIN_MIXED_STAGE_SHARE:
        notes.append(
            f"{format_percent(mixed_share)} of the time is on lines that both load and transform. "
            "Attach cannot split a line, so it all counts as read or decode."
        )
    file_names = [PurePath(file).name for file in observation.unreadable_files if is_user_file(file)]
    if file_names:
        notes.append(
            f"{', '.join(file_names[:_MAX_LISTED_FILES])}: changed since the job started, or unreadable. "
            "Native calls there cannot be resolved, and count as other."
        )
    return notes


def _mixes_stages(stack: Stack) -> bool:
    """Return whether the innermost line of `stack` both augments and reads or decodes."""
    stages = set()
    for name in stack.referenced_names:
        stage, _ = classify_stack(Stack(frames=(), referenced_names=(name,)))
        stages.add(stage)
    return Stage.AUGMENT in stages and (Stage.READ in stages or Stage.DECODE in stages)


def _format_margin(sample_count: int) -> str:
    """Format two standard errors of a share near 0.5 that is estimated from `sample_count` stack samples."""
    return format_count(math.ceil(100 / math.sqrt(sample_count)), "percentage point")
