"""The stack record that both the in-process sampler and py-spy produce."""

import re
from enum import StrEnum
from functools import lru_cache

from msgspec import Struct, field

_LIBRARY_FILE = re.compile(
    r"[/\\](site|dist)-packages[/\\]|[/\\]lib(64)?[/\\]python3[^/\\]*[/\\]"
    r"|\\Lib\\|^<(frozen |__array_function__)|[/\\]dldoctor[/\\]video[/\\]"
)


class Stage(StrEnum):
    """The part of a sample's pipeline that a stack belongs to, in the column order of the `labels` table."""

    READ = "read"
    DECODE = "decode"
    AUGMENT = "augment"
    COLLATE = "collate"
    OTHER = "other"


class Frame(Struct, frozen=True, array_like=True):
    module: str
    function: str
    file: str
    line: int


class Operand(Struct, frozen=True, array_like=True):
    """The largest array or image that a source line references."""

    shape: tuple[int, ...]
    dtype: str


class Stack(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One thread's data-loading frames at one instant, with the context that classifies them."""

    frames: tuple[Frame, ...] = field(name="frames")
    """Outermost first, from the dataset or collate_fn inwards."""
    referenced_names: tuple[str, ...] = field(name="subjects", default=())
    """Dotted names of the innermost frame's callees and operands. Native code has no Python frame."""
    source: str | None = field(name="source", default=None)
    """Text of the innermost line of user code."""
    command: str | None = field(name="command", default=None)
    """Name of the subprocess that the thread runs or reads from."""
    label: str | None = field(name="label", default=None)
    """The stage that dldoctor.stage() set."""
    custom_label: str | None = field(name="own_name", default=None)
    """A name passed to dldoctor.stage() that is not a `Stage` value."""
    transform: str | None = field(name="transform", default=None)
    operand: Operand | None = field(name="operand", default=None)
    on_device: bool = field(name="on_device", default=False)
    """`operand` is a tensor in an accelerator's memory."""
    in_collate: bool = field(name="in_collate", default=False)
    hooked: bool = field(name="hooked", default=False)
    """The fetching thread is inside an instrumented decoder call, which is timed exactly."""

    def get_user_frame(self) -> Frame | None:
        """Return the innermost frame of user code, or None."""
        return next((frame for frame in reversed(self.frames) if is_user_file(frame.file)), None)


@lru_cache(maxsize=4096)
def is_user_file(path: str) -> bool:
    """Return whether `path` is outside installed packages, the standard library and dldoctor.video."""
    return not _LIBRARY_FILE.search(path)
