"""Attribute a sample of a waiting thread to the thread that it waits for, and read either's scheduler state."""

import random
import threading
from types import FrameType

from dldoctor.capture.sampling.sampler import SampledThread
from dldoctor.capture.sampling.stack_recorder import is_idle_thread
from dldoctor.capture.threads import get_native_id, is_background_thread
from dldoctor.records.tables import ThreadState
from dldoctor.system import procfs

# A later sample waited for a native call that held the GIL, so the thread's current state says nothing of that call.
_MAX_STATE_DELAY_S = 0.02


def choose_helper_thread(threads: dict[int, FrameType], generator: random.Random) -> tuple[int, FrameType] | None:
    """Return the id and innermost frame of a random one of `threads` that is working, other than the main thread."""
    main_id = threading.main_thread().ident
    candidates = []
    for thread_id, frame in threads.items():
        if thread_id != main_id and not is_background_thread(thread_id) and not is_idle_thread(frame):
            candidates.append((thread_id, frame))
    return generator.choice(candidates) if candidates else None


def read_sampled_state(
    thread: SampledThread, helper_id: int | None, missed_s: float, page_fault_state: ThreadState = ThreadState.IN_IO
) -> ThreadState:
    """Return the state of `thread`, or of the thread `helper_id`, for a sample that was `missed_s` late."""
    if missed_s >= _MAX_STATE_DELAY_S:
        return ThreadState.UNKNOWN
    syscall_file = procfs.ThreadFile(get_native_id(helper_id), "syscall") if helper_id else thread.clocks.syscall_file
    return procfs.read_thread_state(syscall_file, page_fault_state)
