"""Detect `hang` in a run or an attached job: batches that hung and workers that died."""

from typing import NamedTuple

from dldoctor.analysis.hangs import Hang, find_hangs
from dldoctor.diagnosis import hang_messages
from dldoctor.diagnosis.findings import catalog
from dldoctor.formatting import format_count, format_duration
from dldoctor.records.attach import Observation, StalledProcess
from dldoctor.records.events import HangContext, WorkerFailed, WorkerState
from dldoctor.records.run import ProcessRecords, Run
from dldoctor.results import Finding, Location

_MAX_REPORTED_HANGS = 3
# Linux's numbers, because a run recorded on Linux may be read on a system that numbers signals differently.
_SIGNAL_NAMES = {4: "SIGILL", 6: "SIGABRT", 7: "SIGBUS", 8: "SIGFPE", 9: "SIGKILL", 11: "SIGSEGV"}
# Minimum sampling time in seconds before attach reports a hang: if the other workers are idle, if the process uses
# no CPU, and otherwise.
_IDLE_SIBLINGS_HANG_THRESHOLD_S = 2
_IDLE_HANG_THRESHOLD_S = 5
_BUSY_HANG_THRESHOLD_S = 15
_STARTUP_TIMEOUT_S = 120


class HangReport(NamedTuple):
    findings: list[Finding]
    notes: list[str]


def detect_hangs(run: Run) -> HangReport:
    """Detect the worker failures and hangs of `run`, which may not have delivered any batch."""
    findings = []
    notes = []
    for process in run.processes:
        for failure in process.get_events(WorkerFailed):
            finding = _create_failure_finding(process, failure)
            if failure.exit_code is None and not failure.out_of_shared_memory:
                notes.append(finding.evidence)  # The job's traceback has the details of an exception.
            else:
                findings.append(finding)
    for hang in find_hangs(run):
        finding = _create_recorded_hang_finding(hang)
        if hang.event.may_be_starting:
            notes.append(f"{finding.evidence} It may only have been a slow start.")
        else:
            findings.append(finding)
    notes = notes[:_MAX_REPORTED_HANGS]
    omitted_count = len(findings) - _MAX_REPORTED_HANGS
    if omitted_count > 0:
        omitted = format_count(omitted_count, "more hang or worker failure", "more hangs or worker failures")
        notes.append(f"Not shown: {omitted}.")
    return HangReport(findings[:_MAX_REPORTED_HANGS], notes)


def detect_attach_hang(observation: Observation) -> Finding | None:
    """Detect a process that made no progress during `observation`."""
    states = [process.state for process in observation.stalled_processes if _is_hung(process, observation.seconds)]
    if not states:
        return None
    summary = f"The loop waited for one batch for all of the {format_duration(observation.seconds)} sampled."
    return _create_hang_finding(summary, states, observation.hang_context, is_ongoing=True)


def _is_hung(process: StalledProcess, sampled_s: float) -> bool:
    """Return whether a stall of `sampled_s` seconds is long enough to report `process` as hung."""
    state = process.state
    is_deadlocked = state.on_lock and (process.is_idle or state.holds_gil)
    if process.startup_age_s is not None:
        has_startup_timed_out = process.is_idle and process.startup_age_s > _STARTUP_TIMEOUT_S
        if not is_deadlocked and not has_startup_timed_out:
            return False
    if process.siblings_idle:
        return sampled_s >= _IDLE_SIBLINGS_HANG_THRESHOLD_S
    # Without a sample index, the process may be progressing through a batch of many slow samples.
    is_same_sample = state.index is not None
    made_no_progress = not process.was_scheduled or (is_same_sample and state.is_worker)
    if (process.is_idle or is_deadlocked) and made_no_progress:
        return sampled_s >= _IDLE_HANG_THRESHOLD_S
    return is_same_sample and sampled_s >= _BUSY_HANG_THRESHOLD_S


def _create_recorded_hang_finding(hang: Hang) -> Finding:
    batch_name = hang_messages.format_batch_name(hang.event, hang.loader.info)
    if hang.process.world_size > 1:
        subject = f"Rank {hang.process.rank}'s {batch_name}"
    else:
        subject = batch_name[:1].upper() + batch_name[1:]
    duration = format_duration(hang.seconds)
    is_ongoing = hang.outcome is None and hang.process.is_running
    if hang.recovered:
        outcome = f"took {duration}"
    elif is_ongoing:
        outcome = f"has taken {duration} so far"
    else:
        outcome = f"had not been delivered after {duration}"
    summary = f"{subject} {outcome}{hang_messages.format_previous_wait(hang.event)}."
    return _create_hang_finding(summary, hang.event.blocked_processes, hang.event.context, is_ongoing=is_ongoing)


def _create_hang_finding(summary: str, states: list[WorkerState], context: HangContext, *, is_ongoing: bool) -> Finding:
    """Create the finding for the blocked processes `states`. `summary` is the first sentence of its evidence."""
    sentences = [summary, hang_messages.format_blocked_processes(states, past_tense=not is_ongoing)]
    stack = states[0].stack
    location = None
    if stack and stack.frames:
        sentences.append(hang_messages.format_stack(stack))
        user_frame = stack.get_user_frame()
        if user_frame:
            location = Location(user_frame.file, user_frame.line)
    return catalog.advise_hang(states[0], context).create_finding(" ".join(sentences), location=location)


def _create_failure_finding(process: ProcessRecords, failure: WorkerFailed) -> Finding:
    state = failure.state
    signal_name = None
    if failure.exit_code is not None and failure.exit_code < 0:
        signal_name = _SIGNAL_NAMES.get(-failure.exit_code, f"signal {-failure.exit_code}")

    advice = catalog.advise_worker_crash(is_forked=failure.context.forked)
    if failure.out_of_shared_memory:
        exit_reason = "ran out of shared memory"
        advice = catalog.advise_shared_memory_failure(failure.context, is_sigbus=False)
    elif failure.exit_code is None:
        exit_reason = f"raised {failure.error}"
    elif signal_name == "SIGKILL":
        exit_reason = "was killed by SIGKILL, which usually means that memory ran out,"
        advice = catalog.CHECK_OOM_KILLER
    elif signal_name == "SIGBUS":
        exit_reason = "was killed by SIGBUS, which usually means that shared memory was full,"
        advice = catalog.advise_shared_memory_failure(failure.context, is_sigbus=True)
    elif signal_name:
        exit_reason = f"was killed by {signal_name}"
    else:
        exit_reason = f"exited with code {failure.exit_code}"
    if not state.is_fetching and signal_name not in ("SIGKILL", "SIGBUS"):
        advice = catalog.CHECK_WORKER_INIT

    subject = hang_messages.format_process_name(state)
    if process.world_size > 1:
        subject += f" of rank {process.rank}"
    activity = f"while loading {hang_messages.format_sample(state)}" if state.is_fetching else "outside any batch"
    return advice.create_finding(f"{subject} {exit_reason} {activity}.")
