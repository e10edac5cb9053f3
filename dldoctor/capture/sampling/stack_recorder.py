"""Convert live frames to Stack records. Each distinct stack is resolved only once."""

import functools
import linecache
import os
import shlex
import subprocess
import zlib
from collections import deque
from collections.abc import Callable, Iterable
from itertools import chain, islice
from pathlib import PurePath
from time import perf_counter
from types import FrameType
from typing import NamedTuple

import msgspec

from dldoctor.capture import guard
from dldoctor.capture.labels import label_stacks
from dldoctor.capture.metadata import arrays
from dldoctor.capture.sampling import bytecode_resolver
from dldoctor.capture.sampling.frames import (
    FrameOffsets,
    FrameSnapshot,
    get_frame_offsets,
    get_line_number,
    get_module_name,
    is_internal_frame,
    snapshot_frame,
)
from dldoctor.records.events import Event, StackDefinition
from dldoctor.records.path_redaction import MAX_PATH_LENGTH
from dldoctor.records.redaction import redact_label, redact_program_name
from dldoctor.records.source_redaction import RedactedSource
from dldoctor.records.stack import Frame, Operand, Stack, is_user_file
from dldoctor.stacks import patterns
from dldoctor.stacks.transforms import FrameDescription, find_transform, is_container_class

_MAX_CACHED_STACKS = 5000
# A deeper stack keeps this many frames at each end.
_MAX_FRAMES_PER_END = 32
# Environment assignments may precede the program in a shell command.
_MAX_COMMAND_TOKENS = 4


class _StackTags(NamedTuple):
    """The fields of a Stack that can differ between two samples of the same instructions."""

    label: str | None
    custom_label: str | None
    transform: str | None
    in_collate: bool


class StackRecorder:
    """Assigns ids to stacks, and passes each new definition to `write_event`."""

    def __init__(self, write_event: Callable[[Event], None]) -> None:
        self._write_event = write_event
        self._ids_by_key: dict[int, int] = {}
        self._defined_ids: set[int] = set()
        self._pending_definitions: deque[tuple[int, Stack]] = deque()

    def identify_stack(self, stack: FrameOffsets, thread_id: int, helper: tuple[int, FrameType] | None) -> int:
        """Return the id of `stack`, which runs on `thread_id`.

        `helper` is the id and innermost frame of a thread that `stack` is waiting for. Its frames are appended.
        """
        outermost_frame = stack[-1][0]
        in_collate = outermost_frame.f_code.co_name == "__call__" and is_internal_frame(outermost_frame)
        labels = label_stacks.get(thread_id)
        if helper:
            helper_id, helper_frame = helper
            stack = [entry for entry in get_frame_offsets(helper_frame) + stack if not is_waiting_for_thread(entry[0])]
            if not (labels and labels.names):
                labels = label_stacks.get(helper_id)
        offsets = dict(reversed(stack))
        transform = find_transform(map(_describe_frame, offsets))
        tags = _StackTags(
            label=labels.get_stage() if labels else None,
            custom_label=labels.get_custom_label() if labels else None,
            transform=transform.name if transform else None,
            in_collate=in_collate,
        )
        # Code objects hash by content, which is slow, so their ids are used.
        key = hash((*[id(frame.f_code) for frame in offsets], *offsets.values(), tags))
        stack_id = self._ids_by_key.get(key)
        if stack_id is None:
            transform_caller = list(offsets)[transform.caller_index] if transform else None
            stack_id = self._register_stack(key, _build_stack(offsets, tags, transform_caller, helper is not None))
        return stack_id

    def write_definitions(self) -> None:
        """Write the stacks that are new. Call it while the job runs: reading a source line may block on the disk."""
        while self._pending_definitions:
            stack_id, stack = self._pending_definitions.popleft()
            if frame := stack.get_user_frame():
                stack = msgspec.structs.replace(stack, source=_read_source(frame.file).get_line(frame.line))
            self._write_event(StackDefinition(timestamp=perf_counter(), id=stack_id, stack=stack))

    def _register_stack(self, key: int, stack: Stack) -> int:
        stack_id = zlib.crc32(ascii(stack).encode())  # Derived from the content, so that all workers agree.
        if len(self._ids_by_key) + len(self._defined_ids) >= _MAX_CACHED_STACKS:
            self._ids_by_key.clear()
            self._defined_ids.clear()
        # If no name resolved, the line's variables may not be bound yet, so the next sample tries again.
        if stack.referenced_names or stack_id in self._defined_ids:
            self._ids_by_key[key] = stack_id
        if stack_id not in self._defined_ids:
            self._defined_ids.add(stack_id)
            self._pending_definitions.append((stack_id, stack))
        return stack_id


def get_fetch_frames(stack: FrameOffsets) -> FrameOffsets:
    """Return the part of `stack` inside torch's fetcher, or nothing if `stack` is not in a fetch."""
    for depth, (frame, _) in enumerate(stack):
        if frame.f_globals.get("__name__") == patterns.FETCHER_MODULE:
            return stack[: depth or 1]  # For a native dataset the fetcher's own frame is all there is.
    return []


def build_frames(stack: FrameOffsets) -> tuple[Frame, ...]:
    """Return the records of the job's frames in `stack`, outermost first."""
    entries = [entry for entry in reversed(stack) if not is_internal_frame(entry[0])]
    entries = entries[:_MAX_FRAMES_PER_END] + entries[_MAX_FRAMES_PER_END:][-_MAX_FRAMES_PER_END:]
    return tuple(_build_frame(frame, offset) for frame, offset in entries)


def is_waiting_for_thread(frame: FrameType) -> bool:
    return patterns.is_thread_wait(get_module_name(frame))


def is_idle_thread(innermost_frame: FrameType) -> bool:
    """Return whether the thread at `innermost_frame` is doing no work for the job."""
    if is_internal_frame(innermost_frame):
        return not guard.is_wrapper_frame(innermost_frame)
    return patterns.is_idle_frame(get_module_name(innermost_frame), innermost_frame.f_code.co_name)


def collect_path_candidates(stack: FrameOffsets) -> list[str]:
    """Return the strings and paths among the variables of `stack`, innermost frame first."""
    candidates = []
    for frame, _ in stack:
        for value in frame.f_locals.values():
            if issubclass(type(value), str | PurePath) and len(str(value)) < MAX_PATH_LENGTH:
                candidates.append(str(value))
    return candidates


@functools.lru_cache(maxsize=64)
def _read_source(file: str) -> RedactedSource:
    return RedactedSource(linecache.getlines(file))


def _describe_frame(frame: FrameType) -> FrameDescription:
    code = frame.f_code
    if code.co_name not in patterns.TRANSFORM_CALL_METHODS or not code.co_argcount:
        return FrameDescription(code.co_name, is_user_code=is_user_file(code.co_filename))
    owner = frame.f_locals.get(code.co_varnames[0])
    cls = type(owner)
    is_container = "transforms" in getattr(owner, "__dict__", ()) or is_container_class(cls.__name__)
    return FrameDescription(code.co_name, cls.__name__, cls.__module__, is_container)


def _build_stack(
    offsets: dict[FrameType, int], tags: _StackTags, transform_caller: FrameType | None, has_helper: bool
) -> Stack:
    """Build the record of the frames in `offsets`, which is ordered outermost first."""
    job_frames = [frame for frame in offsets if not is_internal_frame(frame)]
    # Inside a fetch the only wrappers are decoder hooks. Each represents the native function that it calls.
    hook_frames = list(filter(guard.is_wrapper_frame, offsets))
    names = [bytecode_resolver.get_dotted_name(guard.get_wrapped_function(frame)) for frame in hook_frames]
    command = None
    if job_frames:
        innermost = snapshot_frame(job_frames[-1], offsets[job_frames[-1]])
        if not (hook_frames and is_internal_frame(next(reversed(offsets)))):
            names += _resolve_names(innermost)
        command = _find_program_name(job_frames, innermost)
    operand_frames = [frame for frame in reversed(job_frames) if is_user_file(frame.f_code.co_filename)]
    if transform_caller:
        operand_frames.insert(0, transform_caller)
    operand, on_device = _find_operand(snapshot_frame(frame, offsets[frame]) for frame in operand_frames)
    return Stack(
        frames=build_frames(list(offsets.items())[::-1]),
        referenced_names=tuple(names),
        command=command,
        operand=operand,
        on_device=on_device,
        hooked=bool(hook_frames) and not has_helper,
        label=tags.label,
        custom_label=tags.custom_label and redact_label(tags.custom_label),
        transform=tags.transform,
        in_collate=tags.in_collate,
    )


def _resolve_names(snapshot: FrameSnapshot) -> list[str]:
    """Return the names that `snapshot` references. Disassembling a library's long function takes milliseconds."""
    if patterns.is_classified_module(snapshot.module):
        return [f"{snapshot.module}.{snapshot.code.co_name}"]
    return bytecode_resolver.resolve_referenced_names(snapshot)


def _build_frame(frame: FrameType, offset: int) -> Frame:
    code = frame.f_code
    return Frame(get_module_name(frame), code.co_name, code.co_filename, get_line_number(code, offset))


def _find_operand(snapshots: Iterable[FrameSnapshot]) -> tuple[Operand | None, bool]:
    """Return the largest array on the first line of `snapshots` that names any, and whether it is on a device."""
    for snapshot in snapshots:
        values = bytecode_resolver.get_line_values(snapshot)
        line_arrays = list(chain.from_iterable(map(arrays.iter_shallow_arrays, values)))
        if line_arrays:
            largest = max(line_arrays, key=lambda array: arrays.describe_array(array).bytes)
            info = arrays.describe_array(largest)
            return Operand(info.shape, info.dtype), info.is_tensor and not largest.is_cpu
    return None, False


def _find_program_name(frames: list[FrameType], innermost: FrameSnapshot) -> str | None:
    """Return the name of the subprocess that `frames` run or read from. Its arguments may contain secrets."""
    values = [frame.f_locals.get("self") for frame in frames if get_module_name(frame) == "subprocess"]
    if {"stdout", "system"} & set(innermost.code.co_names):
        values += bytecode_resolver.get_line_values(innermost)
    commands = [getattr(value, "args", "") for value in values if issubclass(type(value), subprocess.Popen)]
    if any(value is os.system for value in values):
        # A constant may be any fragment of the command, so its first word is not the program.
        texts = [text for text in (*values, *innermost.code.co_consts) if type(text) is str]
        commands += ["ffmpeg" for text in texts if "ffmpeg" in text]
    for command in commands:
        argv = _split_command(os.fsdecode(command)) if isinstance(command, str | bytes) else command
        if not isinstance(argv, list | tuple):
            argv = [argv]
        for token in map(os.fsdecode, argv[:_MAX_COMMAND_TOKENS]):
            if "=" not in token:
                return redact_program_name(os.path.basename(token))
    return None


def _split_command(command: str) -> list[str]:
    """Return the first words of the shell `command`. A quoted value, as in AUTH="Bearer x", stays in its word."""
    lexer = shlex.shlex(command, posix=True)
    lexer.whitespace_split = True
    try:
        return list(islice(lexer, _MAX_COMMAND_TOKENS))
    except ValueError:
        return []
