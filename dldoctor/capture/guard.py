"""Isolate the job from dldoctor's errors and stack frames."""

import functools
import logging
import os
import threading
import traceback
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from dldoctor.capture.threads import is_background_thread
from dldoctor.system.signals import is_from_signal_handler

logger = logging.getLogger("dldoctor")

_LOG_TIMEOUT_S = 1

type AfterHook = Callable[[Any, Any, BaseException | None], object]


class WarningLog:
    """Logs one warning per topic. It avoids warnings.warn, which `-W error` would turn into an exception."""

    def __init__(self) -> None:
        self.is_silent = False
        self.topics: set[str] = set()

    def warn(self, topic: str, message: str) -> None:
        if self.is_silent or topic in self.topics:
            return
        self.topics.add(topic)
        if not is_background_thread(threading.get_ident()):
            logger.warning("dldoctor: %s", message)
            return
        is_logged = threading.Event()

        def log_message() -> None:
            logger.warning("dldoctor: %s", message)
            is_logged.set()

        # logging would register a background thread with `threading` permanently, and the job could not join it.
        threading.Thread(target=log_message, name="dldoctor", daemon=True).start()
        is_logged.wait(_LOG_TIMEOUT_S)  # The process may be exiting. Thread.join() would also register this thread.


warning_log = WarningLog()


def report_probe_error(probe_name: str, error: Exception) -> None:
    """Warn that `error` disabled `probe_name`. Re-raise `error` if the job's signal handler raised it."""
    if is_from_signal_handler(error):
        try:
            raise error
        finally:
            del error  # The traceback references this frame, and the cycle would keep the job's loader alive.
    # The message of an exception from the job's own code may contain its data, so it is not logged.
    cause = type(error).__name__
    if frames := list(traceback.walk_tb(error.__traceback__)):
        frame, line = frames[-1]
        cause += f" at {os.path.basename(frame.f_code.co_filename)}:{line}"
    warning_log.warn(probe_name, f"{probe_name} is disabled ({cause}). Training continues.")


class isolate_errors:
    """A context manager that reports an Exception as a failure of `probe_name` instead of propagating it."""

    def __init__(self, probe_name: str) -> None:
        self._probe_name = probe_name

    def __enter__(self) -> None:
        pass

    def __exit__(self, _cls: object, error: BaseException | None, _traceback: TracebackType | None) -> bool:
        if not isinstance(error, Exception) or is_from_signal_handler(error):
            return False
        report_probe_error(self._probe_name, error)
        return True


def remove_wrapper_frame(error: BaseException) -> None:
    """Remove the calling frame from the traceback of `error`. Call it in an `except` block before a bare `raise`."""
    if error.__traceback__:
        error.__traceback__ = error.__traceback__.tb_next


def instrument_function(
    probe_name: str,
    original: Callable[..., Any],
    before: Callable[..., Any],
    after: AfterHook | None = None,
    replace_arguments: Callable[..., tuple[Any, ...]] | None = None,
    cancel: Callable[..., None] | None = None,
) -> Callable[..., Any]:
    """Return a wrapper that calls `original` between two hooks. An error in a hook disables the hooks.

    Args:
        probe_name: Names the hooks in a warning.
        original: The function to wrap.
        before: Called with the positional arguments. It returns a state, or None to skip the other hooks.
        after: Called with the state, the result and the exception of `original`.
        replace_arguments: Called with the state and the positional arguments. It returns new arguments.
        cancel: Called with the positional arguments if a hook was interrupted, to reset what `before` set.
    """
    is_enabled = True

    def handle_hook_error(error: BaseException, args: tuple[Any, ...]) -> bool:
        """Return whether `error` is dldoctor's own, and so must not propagate."""
        nonlocal is_enabled
        if cancel:
            with isolate_errors(probe_name):
                cancel(*args)
        if not isinstance(error, Exception) or is_from_signal_handler(error):
            return False
        is_enabled = False
        report_probe_error(probe_name, error)
        return True

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        state = result = failure = None
        if is_enabled:
            try:
                state = before(*args)
                if replace_arguments and state is not None:
                    args = replace_arguments(state, *args)
            except BaseException as error:
                if not handle_hook_error(error, args):
                    raise
        try:
            result = original(*args, **kwargs)
            return result
        except BaseException as error:
            failure = error
            remove_wrapper_frame(error)
            raise
        finally:
            try:
                if after and state is not None:
                    after(state, result, failure)
            except BaseException as error:
                if not handle_hook_error(error, args):
                    raise
            finally:
                failure = None  # Break the cycle between the exception and this frame.

    return wrapper


_WRAPPER_CODE = instrument_function("", len, len).__code__


def is_wrapper_frame(frame: FrameType) -> bool:
    """Return whether `frame` belongs to a wrapper that `instrument_function` returned."""
    return frame.f_code is _WRAPPER_CODE


def get_wrapped_function(frame: FrameType) -> Any:
    """Return the `original` of the wrapper that runs in `frame`."""
    return frame.f_locals["original"]
