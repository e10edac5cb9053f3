"""Describe a hang and its known causes, for the live warning, the run report and attach.

Training jobs import this module, so it must not import `analysis` or `diagnosis.findings`.
"""

from pathlib import PurePath

from dldoctor.diagnosis.patterns import FRAME_CONVERSION_PATTERN
from dldoctor.formatting import escape_control_characters, format_bytes, format_count, format_duration
from dldoctor.records.events import HangContext, HangDetected, LoaderInfo, WorkerState
from dldoctor.records.stack import Stack, Stage
from dldoctor.stacks.classifier import classify_stack

_MAX_REPORT_FRAMES = 4
_MAX_WARNING_FRAMES = 12
_MAX_LISTED_WORKERS = 8
_SHARED_MEMORY_FULL_THRESHOLD = 0.9
# The watchdog polls at sub-second intervals, so shorter waits are reported only as "up to 2 s".
_MIN_MEASURABLE_WAIT_S = 1.5
_FORK_UNSAFE_LIBRARIES = ("PyAV", "decord", "OpenCV")
_QUEUE_MODULES = ("multiprocessing.queues", "queue")
_SPAWN_OPTION = "multiprocessing_context='spawn'"


def format_live_warning(hang: HangDetected, loader: LoaderInfo) -> str:
    """Format the multi-line warning that a job logs while `hang` blocks `loader`."""
    state = hang.blocked_processes[0]
    batch_name = format_batch_name(hang, loader)
    if loader.world_size > 1:
        batch_name = f"rank {loader.rank}'s {batch_name}"
    elapsed = format_duration(hang.timestamp - hang.request_time)
    lines = [
        f"hang: {batch_name} has taken {elapsed} so far{format_previous_wait(hang)}. "
        f"{format_blocked_processes(hang.blocked_processes)}"
    ]
    if state.stack:
        lines.append("  Stack (most recent call last):")
        for frame in state.stack.frames[-_MAX_WARNING_FRAMES:]:
            lines.append(f'    File "{frame.file}", line {frame.line}, in {frame.function}')
            if frame is state.stack.get_user_frame() and state.stack.source:
                lines.append(f"      {state.stack.source}")
    lines.append(f"  {format_hang_advice(state, hang.context)}")
    return "\n".join(escape_control_characters(line) for line in lines)


def format_batch_name(hang: HangDetected, loader: LoaderInfo) -> str:
    """Name the batch of `loader` that hung. In a multi-rank job the caller prepends the rank, so omit the article."""
    name = f"first batch of {loader.name}" if hang.first_batch else f"batch of {loader.name}"
    if loader.world_size > 1:
        return name
    return f"the {name}" if hang.first_batch else f"a {name}"


def format_previous_wait(hang: HangDetected) -> str:
    """Format a clause with the longest wait before `hang`, or return "" if there was none."""
    if not hang.max_previous_wait_s:
        return ""
    if hang.max_previous_wait_s < _MIN_MEASURABLE_WAIT_S:
        return "; no earlier batch took over 2 s"
    return f"; no earlier batch took over about {format_duration(round(hang.max_previous_wait_s))}"


def format_blocked_processes(states: list[WorkerState], *, past_tense: bool = False) -> str:
    """Describe the first of `states` in full, and count the others."""
    state, *other_states = states
    if state.is_fetching:
        activity = f"on {format_sample(state)}"
    elif state.is_worker:
        activity = "outside any batch, as in worker_init_fn or a garbage collection"
    else:
        activity = "outside any dataset's code"
    verb = "was" if past_tense else "is"
    text = f"{format_process_name(state)} {verb} stuck {activity}"
    if state.holds_gil:
        text += ", in native code that holds the GIL"
    if state.on_cpu:
        text += ", using the CPU"
    if not other_states:
        return f"{text}."
    text += f". {format_count(len(other_states), 'more worker')} too"
    indices = [other.index for other in other_states[:_MAX_LISTED_WORKERS] if other.index]
    if indices:
        text += f" (on {', '.join(indices)})"
    return f"{text}."


def format_process_name(state: WorkerState) -> str:
    """Name the process of `state`, such as "Worker 3 (pid 812)"."""
    if not state.is_worker:
        return f"The training process (pid {state.pid})"
    if state.worker is None:
        return f"A worker (pid {state.pid})"
    return f"Worker {state.worker} (pid {state.pid})"


def format_sample(state: WorkerState) -> str:
    """Name the sample or batch that `state` was loading, and its file if known."""
    if state.index is not None:
        text = f"sample {state.index}"
    elif state.batch_indices:
        text = f"the batch of samples {', '.join(state.batch_indices)}"
        omitted_count = state.batch_size - len(state.batch_indices)
        if omitted_count > 0:
            text += f" and {omitted_count} more"
    else:
        text = "a sample with no index"
    return f"{text} ({state.file})" if state.file else text


def format_stack(stack: Stack) -> str:
    """Format the innermost frames of `stack` as one sentence that always includes the innermost user frame."""
    frames = list(stack.frames[-_MAX_REPORT_FRAMES:])
    user_frame = stack.get_user_frame()
    if user_frame and user_frame not in frames:
        frames[0] = user_frame
    entries = []
    for frame in frames:
        entry = f"{frame.function} ({PurePath(frame.file).name}:{frame.line})"
        if frame is user_frame and stack.source:
            entry += f" `{stack.source}`"
        entries.append(entry)
    return f"Stack, innermost last: {' > '.join(entries)}."


def format_shared_memory_advice(context: HangContext) -> str:
    """Return the advice for a full /dev/shm, with its size if `context` has it."""
    size_clause = ""
    if context.shared_memory:
        _, total_bytes = context.shared_memory
        size_clause = f" beyond {format_bytes(total_bytes)}"
    return f"Enlarge /dev/shm{size_clause} (docker run --shm-size), or lower num_workers or prefetch_factor."


def format_hang_advice(state: WorkerState, context: HangContext) -> str:
    """Return the advice for the blocked process `state`, naming a known deadlock if its stack matches one."""
    stack = state.stack or Stack(frames=())
    stage, library = classify_stack(stack)
    is_forked_on_lock = context.forked and state.is_worker and state.on_lock
    if is_forked_on_lock:
        advice = _match_known_deadlock(state, stack, library, context)
        if advice:
            return advice
    if not state.is_worker and not state.is_fetching:
        return _format_training_process_advice(stack, context)

    if stage == Stage.READ or (stage == Stage.DECODE and not state.on_cpu and not state.on_lock):
        advice = "Check that the storage responds, and give network reads a timeout and a retry."
    elif is_forked_on_lock:
        advice = (
            "It waits on a lock or another thread. If the parent held that lock when it forked, nothing will "
            f"release it: create it in the worker, or set {_SPAWN_OPTION}."
        )
    elif state.is_fetching:
        advice = "Load that sample alone to see if it hangs again; if so, fix or remove it."
    else:
        advice = "Run that line alone, outside a worker, to see what it waits for."
    if state.is_worker:
        advice += " DataLoader(timeout=...) turns a hang into an error."
    return advice


def _match_known_deadlock(state: WorkerState, stack: Stack, library: str | None, context: HangContext) -> str | None:
    """Return the advice for the known deadlock that matches a forked worker blocked on a lock, or None."""
    if library == "PyAV" and FRAME_CONVERSION_PATTERN.search(" ".join(stack.referenced_names)):
        return (
            "This matches a known PyAV deadlock: forked workers hang once the parent has converted a frame "
            f"to RGB. Convert with threads=1 in the parent, or set {_SPAWN_OPTION}."
        )
    if state.holds_gil and context.pyav_in_parent and library in (None, "PyAV"):
        return (
            "This matches a known PyAV deadlock: a container left open in the parent hangs the worker that "
            f"frees it. Close every container before the loader starts, or set {_SPAWN_OPTION}."
        )
    if library in _FORK_UNSAFE_LIBRARIES:
        return (
            f"This matches a known deadlock: a reader that {library} opened in the parent hangs in forked "
            f"workers. Open readers inside __getitem__, or set {_SPAWN_OPTION}."
        )
    return None


def _format_training_process_advice(stack: Stack, context: HangContext) -> str:
    """Return the advice for a training process that is blocked at `stack`, outside the dataset."""
    if not any(frame.module in _QUEUE_MODULES for frame in stack.frames):
        return "Check the innermost line of the stack: it is in the sampler or in the iterable itself."
    if context.workers_unmonitored:
        return (
            "It waits for a worker, and workers cannot be monitored on this system. Try num_workers=0 to see the line."
        )
    if context.shared_memory:
        used_bytes, total_bytes = context.shared_memory
        if used_bytes > _SHARED_MEMORY_FULL_THRESHOLD * total_bytes:
            return f"No worker is building it, and shared memory is full. {format_shared_memory_advice(context)}"
    return (
        "No worker is building it, so it may have been dropped by the worker's result queue. Check stderr for a "
        "worker's traceback: a batch is dropped if it cannot be pickled or if /dev/shm is full."
    )
