"""Capture the stack of a thread that may be blocked, and the sample and file that its variables name."""

from itertools import chain

from msgspec import Struct

from dldoctor.capture.sampling.bytecode_resolver import get_line_values
from dldoctor.capture.sampling.frames import FrameSnapshot, StackCapture, snapshot_frame
from dldoctor.capture.shared_memory.status_slot import format_index
from dldoctor.records.path_redaction import find_file_path
from dldoctor.stacks.builder import FrameLocation, find_last_frame_in_file, find_worker_loop_frame
from dldoctor.stacks.patterns import FETCHER_FILE


class ThreadSnapshot(Struct, omit_defaults=True):
    locations: list[FrameLocation] = []
    """Outermost first."""
    index: str | None = None
    batch_indices: list[str] = []
    line_file: str | None = None
    """A path that the current line, or a line that called it, uses."""
    variable_file: str | None = None
    """A path in any other variable of the dataset's code."""


def capture_thread_snapshot(thread_id: int | None) -> ThreadSnapshot:
    (stack,) = StackCapture([lambda: thread_id]).run(0)
    frames = [snapshot_frame(frame, offset) for frame, offset in reversed(stack)]
    snapshot = ThreadSnapshot(
        [FrameLocation(frame.code.co_name, frame.code.co_filename, frame.line) for frame in frames]
    )
    fetch_depth = find_last_frame_in_file(snapshot.locations, FETCHER_FILE)
    start_depth = find_worker_loop_frame(snapshot.locations) if fetch_depth is None else fetch_depth
    if start_depth is None:
        return snapshot
    job_frames = [frame for frame in reversed(frames[start_depth + 1 :]) if not frame.module.startswith("dldoctor.")]
    snapshot.line_file = find_file_path(chain.from_iterable(map(get_line_values, job_frames)))
    snapshot.variable_file = find_file_path(chain.from_iterable(frame.namespaces[0].values() for frame in job_frames))
    if fetch_depth is not None:
        _add_indices(snapshot, frames[max(fetch_depth - 1, 0) :])
    return snapshot


def _add_indices(snapshot: ThreadSnapshot, frames: list[FrameSnapshot]) -> None:
    """Read the batch's indices from the fetcher's argument, and the sample's from the outermost __getitem__'s."""
    for frame in frames:
        code = frame.code
        if code.co_name not in ("fetch", "__getitem__") or code.co_argcount != 2:
            continue
        argument = frame.namespaces[0].get(code.co_varnames[1])
        if isinstance(argument, list):
            # The slice is a plain list: iterating InstrumentedIndices would restart the sample timer.
            snapshot.batch_indices = list(filter(None, map(format_index, argument[:])))
        elif code.co_name == "__getitem__":
            snapshot.index = format_index(argument)
            return
