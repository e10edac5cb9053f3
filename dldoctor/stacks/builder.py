"""Build `Stack` records from the frame locations that py-spy and faulthandler report, by reading the source files."""

import ast
import os
import re
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.util import decode_source
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from dldoctor.records.redaction import redact_program_name
from dldoctor.records.source_redaction import RedactedSource
from dldoctor.records.stack import Frame, Stack, is_user_file
from dldoctor.stacks.ast_resolver import AstResolver
from dldoctor.stacks.patterns import FETCHER_FILE, is_classified_module, is_internal_module
from dldoctor.stacks.transforms import FrameDescription, find_transform, is_container_class

_WORKER_LOOP_FUNCTION = "_worker_loop"
_LIBRARY_ROOT = re.compile(r".*/(?:(?:site|dist)-packages|lib(?:64)?/python3[^/]*)/|<frozen ")
_TRANSFORM_BASE_CLASS = re.compile(r"Module|(_RandomApply|Base|Basic|Dual|ImageOnly)?Transform")
_CLASS_IN_QUALIFIED_NAME = re.compile(r"(\w+)\.\w")
_SUBPROCESS_CALL_PREFIXES = ("subprocess.", "os.system", "os.popen")
_MAX_FILE_BYTES = 2_000_000
# A process's start time is accurate only to about one second.
_START_TIME_TOLERANCE_S = 2


class FrameLocation(NamedTuple):
    function: str
    file: str
    line: int


@dataclass
class _SourceFile:
    lines: list[str]

    @cached_property
    def redacted(self) -> RedactedSource:
        return RedactedSource(self.lines)

    @cached_property
    def resolver(self) -> AstResolver:
        """The file's index, built lazily because parsing is expensive and runs on the job's cores."""
        with warnings.catch_warnings(), suppress(SyntaxError, ValueError):  # The job's Python may be newer.
            warnings.simplefilter("ignore")  # For example, a SyntaxWarning for an invalid escape sequence.
            return AstResolver(ast.parse("\n".join(self.lines)))
        return AstResolver(ast.parse(""))


class StackBuilder:
    """Convert frame locations to `Stack` records.

    Paths are resolved in the mount namespace of process `pid`, which may be a container's. Files modified after
    `process_start_time` (seconds since the epoch) may differ from the running code and are not read.
    """

    def __init__(self, pid: int | None = None, process_start_time: float | None = None) -> None:
        self.unreadable_files: set[str] = set()
        self._proc_directory = Path(f"/proc/{pid}") if pid else None
        self._process_start_time = process_start_time
        self._source_files: dict[str, _SourceFile] = {}
        self._module_names: dict[str, str] = {}

    def build_stack(self, locations: Sequence[FrameLocation], command: str | None = None) -> Stack:
        """Return the data-loading part of a thread's `locations`, which are ordered outermost first.

        `command` is the name of the job's subprocess. It is recorded only if the stack runs a subprocess.
        """
        fetch_index = find_last_frame_in_file(locations, FETCHER_FILE)
        in_collate = fetch_index is not None and "collate_fn(" in self._get_line_text(locations[fetch_index])
        entry_index = find_worker_loop_frame(locations) if fetch_index is None else fetch_index
        if entry_index is not None:
            # The entry frame is retained only if it is innermost, where it represents a native call.
            locations = locations[entry_index + 1 :] or locations[entry_index:]
        locations = [location for location in locations if not is_internal_module(self._get_module_name(location.file))]
        if not locations:
            return Stack(frames=(), in_collate=in_collate)
        frames = tuple(map(self._build_frame, locations))
        referenced_names = self._resolve_referenced_names(frames[-1])
        return Stack(
            frames=frames,
            referenced_names=referenced_names,
            source=self._get_user_source(locations),
            command=redact_program_name(command)
            if command and _is_running_subprocess(frames, referenced_names)
            else None,
            transform=self._find_transform_name(locations),
            in_collate=in_collate,
        )

    def build_frames(self, locations: Sequence[FrameLocation]) -> tuple[Frame, ...]:
        """Return the frames of `locations`, without those of dldoctor's instrumentation."""
        return tuple(frame for frame in map(self._build_frame, locations) if not is_internal_module(frame.module))

    def _build_frame(self, location: FrameLocation) -> Frame:
        self._get_source_file(location.file)  # Record an unreadable file even if this stack needs none of its text.
        function = location.function.rpartition(".")[2]
        return Frame(self._get_module_name(location.file), function, location.file, location.line)

    def _resolve_referenced_names(self, frame: Frame) -> tuple[str, ...]:
        if is_classified_module(frame.module):
            return ()
        return self._get_source_file(frame.file).resolver.resolve_referenced_names(frame.line)

    def _get_user_source(self, locations: Sequence[FrameLocation]) -> str | None:
        """Return the redacted text of the innermost line of user code in `locations`."""
        for location in reversed(locations):
            if is_user_file(location.file):
                return self._get_source_file(location.file).redacted.get_line(location.line)
        return None

    def _find_transform_name(self, locations: Sequence[FrameLocation]) -> str | None:
        # Since Python 3.11, function names are qualified with their class.
        has_qualified_names = any("." in location.function for location in locations)
        descriptions = []
        for location in locations:
            class_name = self._get_class_name(location, has_qualified_names)
            # A location gives the class that defines a method, not the instance's. Base classes are skipped, as are
            # library functions, so that the frame after a container is its child.
            if class_name is None:
                if is_user_file(location.file):
                    descriptions.append(FrameDescription(location.function, is_user_code=True))
            elif not _TRANSFORM_BASE_CLASS.fullmatch(class_name):
                description = FrameDescription(
                    function=location.function.rpartition(".")[2],
                    owner_name=class_name,
                    owner_module=self._get_module_name(location.file),
                    is_container=is_container_class(class_name),
                )
                descriptions.append(description)
        transform = find_transform(descriptions)
        return transform.name if transform else None

    def _get_class_name(self, location: FrameLocation, has_qualified_name: bool) -> str | None:
        if not has_qualified_name:
            return self._get_source_file(location.file).resolver.get_class_name(location.line)
        match = _CLASS_IN_QUALIFIED_NAME.search(location.function)
        return match[1] if match else None

    def _get_line_text(self, location: FrameLocation) -> str:
        lines = self._get_source_file(location.file).lines
        return lines[location.line - 1].strip() if 1 <= location.line <= len(lines) else ""

    def _get_source_file(self, file: str) -> _SourceFile:
        if file not in self._source_files:
            self._source_files[file] = _SourceFile(self._read_source(file).split("\n"))
        return self._source_files[file]

    def _read_source(self, file: str) -> str:
        """Return the text of `file`. If it cannot be used, add it to `unreadable_files` and return ""."""
        path = self._resolve_path(file)
        with suppress(OSError, SyntaxError, ValueError):
            status = path.stat()
            start_time = self._process_start_time
            is_modified = start_time and status.st_mtime > start_time + _START_TIME_TOLERANCE_S
            if path.is_file() and status.st_size < _MAX_FILE_BYTES and not is_modified:
                return decode_source(path.read_bytes())
        if not file.startswith("<"):
            self.unreadable_files.add(file)
        return ""

    def _resolve_path(self, file: str) -> Path:
        # An exited process has no root link.
        if self._proc_directory is None or not os.path.exists(self._proc_directory / "root"):
            return Path(file)
        if os.path.isabs(file):
            return self._proc_directory / "root" / file.lstrip("/")
        return self._proc_directory / "cwd" / file

    def _get_module_name(self, file: str) -> str:
        if file not in self._module_names:
            self._module_names[file] = self._infer_module_name(file)
        return self._module_names[file]

    def _infer_module_name(self, file: str) -> str:
        """Derive the module name of `file` from its library root, or else from the enclosing package directories."""
        if library_root := _LIBRARY_ROOT.match(file):
            parts = file[library_root.end() :].removesuffix(">").removesuffix(".py").split("/")
        else:
            parts = [PurePosixPath(file).stem]
            for directory in PurePosixPath(file).parents:
                if not directory.name or not os.path.isfile(self._resolve_path(f"{directory}/__init__.py")):
                    break
                parts.insert(0, directory.name)
        return ".".join(parts).removesuffix(".__init__")


def find_last_frame_in_file(locations: Sequence[FrameLocation], file: str) -> int | None:
    """Return the index of the innermost of `locations` whose path ends with `file`, or None."""
    for index in reversed(range(len(locations))):
        if locations[index].file.endswith(file):
            return index
    return None


def find_worker_loop_frame(locations: Sequence[FrameLocation]) -> int | None:
    """Return the index of torch's worker loop in `locations`, or None.

    In a forked worker, the frames before that index are those of the training loop that started it.
    """
    for index in reversed(range(len(locations))):
        if locations[index].function == _WORKER_LOOP_FUNCTION:
            return index
    return None


def is_waiting_for_indices(locations: Sequence[FrameLocation]) -> bool:
    """Return whether `locations` is the stack of an idle worker that is blocked on its index queue."""
    loop_index = find_worker_loop_frame(locations)
    if loop_index is None or loop_index + 1 == len(locations):
        return False
    return locations[loop_index + 1].file.endswith(("multiprocessing/queues.py", "/queue.py"))


def _is_running_subprocess(frames: Iterable[Frame], referenced_names: Iterable[str]) -> bool:
    if any(frame.module == "subprocess" for frame in frames):
        return True
    return any(name.startswith(_SUBPROCESS_CALL_PREFIXES) for name in referenced_names)
