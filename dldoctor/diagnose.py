"""Read a recorded run or torch.profiler traces from disk, and diagnose them."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dldoctor.analysis.ranks import align_ranks, require_aligned_ranks
from dldoctor.analysis.run import RunAnalysis
from dldoctor.analysis.step_range import StepRange, get_measured_range, select_steps
from dldoctor.diagnosis.run import diagnose_analysis
from dldoctor.diagnosis.trace import diagnose_traces
from dldoctor.errors import InputError
from dldoctor.formatting import format_count
from dldoctor.records.reader import is_run, read_run
from dldoctor.records.run import Run
from dldoctor.results import Diagnosis
from dldoctor.sources.profiler_trace import find_trace_files, read_trace


def diagnose_paths(
    paths: Sequence[str | os.PathLike[str]], step_range: StepRange | None = None
) -> tuple[Diagnosis, RunAnalysis | None]:
    """Diagnose `paths`, which are either all run directories or all profiler traces, or only a run's `step_range`.

    Return the diagnosis and the analysis that charts are built from. The analysis is None for traces, and for a run
    without steps.
    """
    trace_files = _collect_trace_files(paths)
    if trace_files and step_range:
        raise InputError("--step-range needs a recorded run, not a profiler trace")
    if trace_files:
        return diagnose_traces([read_trace(file) for file in trace_files]), None
    run = read_run(paths)
    aligned_ranks = align_ranks(run)
    analysis = RunAnalysis(aligned_ranks) if aligned_ranks else None
    if step_range:
        return _diagnose_step_range(run, analysis, step_range)
    return diagnose_analysis(run, analysis), analysis


def diagnose_measured_run(paths: Sequence[str | os.PathLike[str]]) -> tuple[Diagnosis, RunAnalysis]:
    """Return the diagnosis and analysis of the run in `paths`. Raise InputError if it has no steps."""
    run = read_run(paths)
    analysis = RunAnalysis(require_aligned_ranks(run))
    return diagnose_analysis(run, analysis), analysis


def _diagnose_step_range(
    run: Run, analysis: RunAnalysis | None, step_range: StepRange
) -> tuple[Diagnosis, RunAnalysis]:
    """Diagnose `step_range` of `run`. Raise InputError if it has too few measured steps for a verdict."""
    if analysis is None or not analysis.job.step_count:
        raise InputError(f"--step-range: {run.name} has no measured steps")
    job = analysis.job
    measured = get_measured_range(job)
    step_count = select_steps(job, step_range).step_count
    if step_count < job.required_step_count:
        raise InputError(
            f"--step-range selects {format_count(step_count, 'measured step')}, and a verdict needs "
            f"{job.required_step_count}; the run has steps {measured.first} to {measured.last} after its warm-up"
        )
    restricted = analysis.restrict(step_range)
    selected = get_measured_range(restricted.job)
    note = f"Only steps {selected.first:,} to {selected.last:,} of {measured.last:,} are diagnosed."
    processes = [rank.process for rank in restricted.job.ranks]
    return diagnose_analysis(replace(run, processes=processes, notes=[note, *run.notes]), restricted), restricted


def _collect_trace_files(paths: Sequence[str | os.PathLike[str]]) -> list[Path]:
    """Return the distinct trace files in `paths`. Raise InputError if only some of `paths` are traces."""
    files_by_real_path = {}
    non_trace_paths = []
    for path in paths:
        files = [] if is_run(Path(path)) else find_trace_files(Path(path))
        if not files:
            non_trace_paths.append(path)
        for file in files:
            files_by_real_path[file.resolve()] = file
    if files_by_real_path and non_trace_paths:
        raise InputError(f"{non_trace_paths[0]} is not a profiler trace; report traces and runs separately")
    return list(files_by_real_path.values())
