"""Diagnose a job that was sampled by `dldoctor attach`. Steps are not observed, so all figures are shares."""

from dataclasses import replace
from itertools import compress, groupby

from dldoctor.diagnosis import attach_loop
from dldoctor.diagnosis.attach_notes import format_stage_notes, format_wait_notes
from dldoctor.diagnosis.attach_summary import compute_attach_breakdown, summarize_attach_loader
from dldoctor.diagnosis.findings.context import AttachContext
from dldoctor.diagnosis.findings.hangs import detect_attach_hang
from dldoctor.diagnosis.findings.ranking import rank_findings
from dldoctor.diagnosis.findings.runner import detect_attach_findings
from dldoctor.diagnosis.run_summary import summarize_stages
from dldoctor.diagnosis.verdict import (
    StepTiming,
    compute_share_timing,
    create_inconclusive_timing,
    reject_compute_bound,
)
from dldoctor.formatting import format_count, format_duration
from dldoctor.records.attach import LoopActivity, Observation, SampledLoop, StalledProcess
from dldoctor.results import Diagnosis, Resources

_MIN_LOOP_SAMPLES = 20
# A compute phase is a pause if it is this many times the longest of at least this many other compute phases.
_PAUSE_RATIO_THRESHOLD = 10
_MIN_COMPUTE_PHASES = 5


def diagnose_observation(observation: Observation) -> Diagnosis:
    """Diagnose the loop of `observation` that has the largest lost share."""
    sample_count = _count_loop_samples(observation)
    observation = replace(observation, loops=[_remove_pause(_remove_idle_ends(loop)) for loop in observation.loops])
    pause_sample_count = sample_count - _count_loop_samples(observation)
    pause_notes = []
    if pause_sample_count:
        pause = format_duration(pause_sample_count / sample_count * observation.seconds)
        pause_notes.append(f"A pause of about {pause}, such as for start-up or a checkpoint, is excluded.")
    exit_notes = []
    if observation.job_exited:
        exit_notes.append(f"The job ended after {format_duration(observation.seconds)} of sampling.")

    hang = detect_attach_hang(observation)
    if hang or not observation.loops:
        if hang:
            timing = create_inconclusive_timing("The job is hung, so throughput cannot be measured.")
        else:
            timing = create_inconclusive_timing(
                f"No DataLoader activity, backward pass or optimizer step was detected in {observation.name}. "
                "It may be starting up, evaluating or saving."
            )
        return Diagnosis(
            source="attach",
            name=observation.name,
            verdict=timing.verdict,
            reason=timing.reason,
            findings=[hang] if hang else [],
            notes=[*pause_notes, *exit_notes],
        )

    loop = max(observation.loops, key=lambda loop: loop.lost_share)
    timing = _compute_timing(observation, loop)
    loader_breakdown = compute_attach_breakdown(observation.worker_profiles)
    loader = summarize_attach_loader(observation, loop, loader_breakdown)
    context = AttachContext(
        # The loader's findings go by its own wait.
        timing=compute_share_timing(loop.wait_share) if timing.is_conclusive else timing,
        loader=loader,
        breakdown=loader_breakdown,
        unclaimed_costs=loader_breakdown.costs if loader_breakdown else [],
        observation=observation,
        loop=loop,
    )
    results = detect_attach_findings(context)
    loop_finding = attach_loop.detect_loop_preprocessing(loop) if timing.has_data_bottleneck else None
    breakdown = attach_loop.compute_loop_breakdown(loop) or loader_breakdown
    return Diagnosis(
        source="attach",
        name=observation.name,
        verdict=timing.verdict,
        reason=timing.reason,
        data_wait_share=timing.data_wait_share,
        lost_share=timing.lost_share,
        # Ranks may wait at different times, and each wait delays all of them.
        lower_bound=timing.is_conclusive and (len(observation.loops) > 1 or loop.has_prefetch_thread),
        max_speedup=timing.max_speedup,
        stages=summarize_stages(breakdown) if breakdown else None,
        transforms=breakdown.rank_transforms() if breakdown else [],
        lines=breakdown.rank_lines() if breakdown else [],
        other_lines=attach_loop.rank_other_lines(loop) if timing.data_wait_share is not None else [],
        loader=loader,
        resources=Resources(usable_cores=observation.cores, cores_used=observation.cores_used),
        findings=rank_findings([*results.findings, loop_finding]),
        wont_help=results.wont_help,
        notes=[
            *pause_notes,
            *([] if loop_finding else results.notes),  # They say that no cause was found.
            *format_wait_notes(observation, loop, timing),
            *format_stage_notes(observation, breakdown),
            *exit_notes,
        ],
    )


def _count_loop_samples(observation: Observation) -> int:
    return max((len(loop.waiting) for loop in observation.loops), default=0)


def _compute_timing(observation: Observation, loop: SampledLoop) -> StepTiming:
    if reason := _get_inconclusive_reason(observation, loop):
        return create_inconclusive_timing(reason)
    wait_share = loop.wait_share + loop.compute_share(LoopActivity.FEEDER_WAIT)
    timing = replace(compute_share_timing(loop.lost_share), data_wait_share=wait_share)
    if reason := attach_loop.get_undetermined_reason(loop):
        return reject_compute_bound(timing, reason)
    return timing


def _remove_idle_ends(loop: SampledLoop) -> SampledLoop:
    """Return `loop` without its stack samples outside training, unless a loader shows that it iterates there."""
    if loop.has_loader or not loop.samples:
        return loop
    return _select_samples(loop, [sample.activity is not LoopActivity.OUTSIDE_TRAINING for sample in loop.samples])


def _remove_pause(loop: SampledLoop) -> SampledLoop:
    """Return `loop` without the stack samples of its longest compute phase, if that phase is a pause."""
    lost_flags = loop.lost_flags
    indices = range(len(lost_flags))
    phases = [set(phase) for is_lost, phase in groupby(indices, lost_flags.__getitem__) if not is_lost]
    phases.sort(key=len)
    if len(phases) <= _MIN_COMPUTE_PHASES or len(phases[-1]) < _PAUSE_RATIO_THRESHOLD * len(phases[-2]):
        return loop
    return _select_samples(loop, [index not in phases[-1] for index in indices])


def _select_samples(loop: SampledLoop, mask: list[bool]) -> SampledLoop:
    return replace(loop, waiting=list(compress(loop.waiting, mask)), samples=list(compress(loop.samples, mask)))


def _get_inconclusive_reason(observation: Observation, loop: SampledLoop) -> str | None:
    for process in observation.stalled_processes:
        if not _may_have_progressed(process):
            batch = "its first batch" if process.startup_age_s else "one batch"
            return f"The loop waited for {batch} throughout. Sample for longer, with --seconds."
    if len(loop.waiting) < _MIN_LOOP_SAMPLES:
        samples = format_count(len(loop.waiting), "stack sample was", "stack samples were")
        return f"Only {samples} collected; {_MIN_LOOP_SAMPLES} are required. Sample for longer, with --seconds."
    if not loop.has_loader and not loop.samples:
        return "The job has no DataLoader, and the thread that trains was not identified. 'dldoctor run' measures it."
    if not loop.loader_was_active:
        return (
            "The loop fetched no batch during sampling. It may be evaluating, saving or waiting for another rank; "
            "attach again later."
        )
    return None


def _may_have_progressed(process: StalledProcess) -> bool:
    """Return whether `process` iterates a stream without workers, where consecutive batches are indistinguishable."""
    state = process.state
    is_batch_identified = state.is_worker or state.index or state.batch_indices
    return process.was_scheduled and state.is_fetching and not is_batch_identified
