"""The names that a part of the job's code uses, as evidence of what it does. No user code runs."""

import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType

from dldoctor.records.stack import is_user_file
from dldoctor.stacks.patterns import is_internal_module


def iter_code_identifiers(code: CodeType) -> Iterator[str]:
    """Yield the names and identifier-like string constants in `code` and in the code nested in it."""
    yield from code.co_names
    yield from code.co_freevars
    yield from code.co_varnames
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iter_code_identifiers(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant


def iter_object_identifiers(instance: object) -> Iterator[str]:
    """Yield the attribute names of `instance` and the names in its methods, except those of torch's base classes."""
    yield from getattr(instance, "__dict__", {})
    for cls in type(instance).__mro__:
        if cls.__module__.startswith("torch.utils.data"):
            continue
        for member in vars(cls).values():
            if type(member) is FunctionType:
                yield from iter_code_identifiers(member.__code__)


def get_user_frames() -> list[FrameType]:
    """Return the frames of user code on the calling thread's stack, innermost first."""
    user_frames = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if is_user_file(frame.f_code.co_filename) and not is_internal_module(str(frame.f_globals.get("__name__"))):
            user_frames.append(frame)
        frame = frame.f_back
    return user_frames
