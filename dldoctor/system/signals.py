"""Recognize exceptions that the job's signal handlers raise.

A handler runs wherever the main thread happens to be, including inside dldoctor. What it raises belongs to the job.
"""

import functools
import signal
import traceback
from types import CodeType, TracebackType

_replaced_handler_codes: set[CodeType | None] = set()


def remember_signal_handler(signal_number: object = None, *_: object) -> None:
    """Remember the handler of `signal_number` before it is replaced: a handler may replace itself and then raise."""
    if isinstance(signal_number, int) and signal_number in signal.valid_signals():
        _replaced_handler_codes.add(_get_handler_code(signal.getsignal(signal_number)))


def is_from_signal_handler(error: BaseException) -> bool:
    """Return whether the traceback of `error` passes through a current or former signal handler."""
    codes = {_get_handler_code(signal.getsignal(number)) for number in signal.valid_signals()}
    codes |= _replaced_handler_codes
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


class suppress_errors:
    """Like contextlib.suppress, but propagates what a signal handler raises. TimeoutError is an OSError."""

    def __init__(self, *error_types: type[Exception]) -> None:
        self._error_types = error_types

    def __enter__(self) -> None:
        pass

    def __exit__(self, _cls: object, error: BaseException | None, _traceback: TracebackType | None) -> bool:
        return isinstance(error, self._error_types) and not is_from_signal_handler(error)


def _get_handler_code(handler: object) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if not callable(handler):
        return None
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)
