"""Read a fetching process's progress and current input from the local variables of a py-spy dump."""

import re
from typing import NamedTuple

from dldoctor.records.events import MAX_BATCH_INDICES, WorkerState
from dldoctor.records.path_redaction import find_file_path
from dldoctor.records.tables import ThreadState
from dldoctor.sources.attach.py_spy import ThreadDump, parse_literal
from dldoctor.stacks.builder import (
    StackBuilder,
    find_last_frame_in_file,
    find_worker_loop_frame,
    is_waiting_for_indices,
)
from dldoctor.stacks.patterns import FETCHER_FILE

# An integer, or a tuple that starts with one.
_LEADING_INTEGER = re.compile(r"\(?(-?\d+)(?:,|$)")
_TRUNCATED_STRING_SUFFIX = '..."'


class FetchProgress(NamedTuple):
    """The batch and the sample that a process is fetching, as py-spy prints them. Equal values mean no progress."""

    batch_number: str | None = None
    batch_indices: str | None = None
    sample_index: str | None = None


def get_fetch_progress(dump: ThreadDump) -> FetchProgress | None:
    """Return the progress of the process in `dump`, or None if it has no batch to fetch."""
    fetch_index = find_last_frame_in_file(dump.frames, FETCHER_FILE)
    is_worker = find_worker_loop_frame(dump.frames) is not None
    if (fetch_index is None and not is_worker) or is_waiting_for_indices(dump.frames):
        return None
    # `idx` is the batch number in the worker loop, and the sample index in the fetcher.
    batch_number = _get_worker_loop_variables(dump).get("idx")
    if fetch_index is None:
        return FetchProgress(batch_number)
    variables = dump.variables[fetch_index]
    if dump.frames[fetch_index - 1].file.endswith(FETCHER_FILE):  # Before Python 3.12, a comprehension has a frame.
        variables = dump.variables[fetch_index - 1] | variables
    match = _LEADING_INTEGER.match(variables.get("idx") or _get_getitem_argument(dump, fetch_index))
    return FetchProgress(batch_number, variables.get("possibly_batched_index"), match[1] if match else None)


def is_worker_starting(dump: ThreadDump) -> bool:
    """Return whether `dump` is of a worker that has not finished its first batch of the epoch."""
    variables = _get_worker_loop_variables(dump)
    batch_number = parse_literal(variables.get("idx"))
    worker_count = parse_literal(variables.get("num_workers"))
    if not isinstance(worker_count, int):
        return False
    return not isinstance(batch_number, int) or batch_number < worker_count


def get_worker_id(dump: ThreadDump) -> int | None:
    worker_id = parse_literal(_get_worker_loop_variables(dump).get("worker_id"))
    return worker_id if isinstance(worker_id, int) else None


def build_worker_state(dump: ThreadDump, pid: int, thread_state: ThreadState, builder: StackBuilder) -> WorkerState:
    """Return the state of process `pid` from its `dump` and the `thread_state` of its main thread."""
    fetch_index = find_last_frame_in_file(dump.frames, FETCHER_FILE)
    progress = get_fetch_progress(dump) or FetchProgress()
    batch_indices = _parse_batch_indices(progress.batch_indices)
    stack = builder.build_stack(dump.frames)
    return WorkerState(
        pid=pid,
        worker=get_worker_id(dump),
        is_worker=find_worker_loop_frame(dump.frames) is not None,
        is_fetching=fetch_index is not None,
        index=progress.sample_index,
        batch_indices=batch_indices[:MAX_BATCH_INDICES],
        batch_size=len(batch_indices),
        file=None if fetch_index is None else _find_input_file(dump, fetch_index, stack.source or ""),
        stack=stack,
        holds_gil=dump.holds_gil and thread_state != ThreadState.RUNNING,
        on_lock=thread_state == ThreadState.WAITING,
        on_cpu=thread_state == ThreadState.RUNNING,
    )


def _get_worker_loop_variables(dump: ThreadDump) -> dict[str, str]:
    loop_index = find_worker_loop_frame(dump.frames)
    return {} if loop_index is None else dump.variables[loop_index]


def _get_getitem_argument(dump: ThreadDump, fetch_index: int) -> str:
    """Return the repr of the argument of the outermost `__getitem__` inside frame `fetch_index`, or ""."""
    for frame, variables in zip(dump.frames[fetch_index:], dump.variables[fetch_index:], strict=True):
        if frame.function.endswith("__getitem__") and len(variables) > 1:
            return list(variables.values())[1]  # The first variable is `self`.
    return ""


def _parse_batch_indices(text: str | None) -> list[str]:
    indices = parse_literal(text)
    if not isinstance(indices, list):
        return []
    return [str(index) for index in indices if isinstance(index, int)]


def _find_input_file(dump: ThreadDump, fetch_index: int, source_line: str) -> str | None:
    """Return a path from the variables inside frame `fetch_index`: first those on `source_line`, innermost first."""
    variables: list[tuple[str, str]] = []
    for frame_variables in reversed(dump.variables[fetch_index + 1 :]):
        variables += frame_variables.items()
    names_on_line = set(re.findall(r"\w+", source_line))
    variables.sort(key=lambda variable: variable[0] not in names_on_line)
    # A truncated URL may end inside its password, before the "@" that identifies it.
    return find_file_path(parse_literal(text) for _, text in variables if not text.endswith(_TRUNCATED_STRING_SUFFIX))
