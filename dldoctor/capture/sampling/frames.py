"""Read other threads' frames without modifying them."""

import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain, compress, repeat, takewhile, tee
from operator import attrgetter, call
from types import CodeType, FrameType, NoneType
from typing import Any, NamedTuple

from dldoctor.stacks.patterns import is_internal_module

type FrameOffsets = list[tuple[FrameType, int]]
"""Frames, innermost first, each with the bytecode offset of its current instruction."""
type ThreadSelector = Callable[[], int | None]


class FrameSnapshot(NamedTuple):
    """A frame at one instant."""

    code: CodeType
    offset: int
    line: int
    module: str
    namespaces: tuple[dict[str, Any], ...]
    """Locals, globals and built-ins."""


class StackCapture:
    """A single-use operation that sleeps, and then captures the stack of each selected thread.

    It is one chain of lazy built-ins, so no bytecode runs between waking and capturing. At any bytecode the job
    could take the GIL back and advance, and a long native call would be attributed to the line after it.

    Args:
        selectors: Native callables that return the id of a thread to capture, or None to capture nothing.
        on_capture: A native callable that runs just before the first stack is captured.
    """

    def __init__(self, selectors: Sequence[ThreadSelector], on_capture: Callable[[], None] = NoneType) -> None:
        self.innermost_frames: dict[int, FrameType] = {}
        """The innermost frame of every other thread. It stays empty if no thread was selected."""
        self._delays: list[float] = []
        sleep = map(time.sleep, filter(None, self._delays))
        read_frames = chain(
            map(call, [on_capture]), map(self.innermost_frames.update, map(call, [sys._current_frames]))
        )
        stacks = [self._chain_stack(selector, read_frames) for selector in selectors]
        # Each `filter(None, ...)` runs its iterator for the side effect and yields nothing.
        self._steps: Iterator[Any] = chain(filter(None, sleep), map(list, stacks))

    def run(self, delay_s: float) -> list[FrameOffsets]:
        """Sleep for `delay_s`, then return one stack per selector. It is empty where the selector gave None."""
        self._delays.append(max(delay_s, 0))
        stacks = list(self._steps)
        self.innermost_frames.pop(threading.get_ident(), None)  # This frame would form a cycle with the dict.
        return stacks

    def _chain_stack(self, selector: ThreadSelector, read_frames: Iterator[None]) -> Iterator[Any]:
        innermost = map(self.innermost_frames.get, map(call, [selector]))  # type: ignore[arg-type]
        frames, frames_again = tee(takewhile(bool, accumulate(chain[Any](innermost, repeat("f_back")), getattr)))
        offsets = map(attrgetter("f_lasti"), frames_again)
        stack = chain(filter(None, read_frames), zip(frames, offsets, strict=True))
        return chain.from_iterable(compress([stack], map(call, [selector])))


def get_frame_offsets(frame: FrameType) -> FrameOffsets:
    return [(outer_frame, outer_frame.f_lasti) for outer_frame, _ in traceback.walk_stack(frame)]


def get_module_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def is_internal_frame(frame: FrameType) -> bool:
    return is_internal_module(get_module_name(frame))


def get_line_number(code: CodeType, offset: int) -> int:
    """Return the source line of the instruction at `offset` in `code`."""
    for start, end, line in code.co_lines():
        if start <= offset < end:
            return line or code.co_firstlineno
    return code.co_firstlineno


def snapshot_frame(frame: FrameType, offset: int) -> FrameSnapshot:
    """Copy the state of `frame`, whose current instruction was at `offset`."""
    namespaces = (dict(frame.f_locals), frame.f_globals, frame.f_builtins)
    line = get_line_number(frame.f_code, offset)
    return FrameSnapshot(frame.f_code, offset, line, get_module_name(frame), namespaces)
