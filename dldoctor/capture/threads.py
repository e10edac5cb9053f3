"""Background threads that the job cannot observe."""

import _thread
import os
import signal
import threading
from collections.abc import Callable, Iterable

_background_thread_ids: set[int] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_background_thread_ids.clear)


def start_background_thread(function: Callable[[], None], unblocked_signals: Iterable[int] = ()) -> None:
    """Run `function` in a daemon thread that threading.enumerate() omits, so that a job can join all threads.

    The thread blocks every signal except `unblocked_signals`, so that it never takes one from the job.
    `function` must not call threading.current_thread(), which would register the thread.
    """

    def run() -> None:
        _background_thread_ids.add(threading.get_ident())
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - set(unblocked_signals))
        try:
            function()
        finally:
            _background_thread_ids.discard(threading.get_ident())

    _thread.start_new_thread(run, ())


def is_background_thread(thread_id: int) -> bool:
    """Return whether `thread_id` was started by `start_background_thread`."""
    return thread_id in _background_thread_ids


def get_native_id(thread_id: int | None) -> int | None:
    """Return the kernel's id of the job's thread whose threading.get_ident() is `thread_id`."""
    for thread in threading.enumerate():
        if thread.ident == thread_id:
            return thread.native_id
    return None
