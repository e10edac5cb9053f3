"""Jobs for test_safety.py. Usage: safety_jobs.py "SCENARIO [ARGS]" ..."""

import copy
import errno
import functools
import gc
import logging
import os
import pickle
import signal
import sys
import threading
import time
from pathlib import Path

import psutil
import torch
from common import SlowDataset, train
from concurrent_scenarios import run_scenarios, wait_until
from torch.utils.data import DataLoader

import dldoctor
from dldoctor.capture import session, writer
from dldoctor.capture.session import process_state


def create_loader(length=40, **options):
    return dldoctor.wrap(DataLoader(SlowDataset(length, 0.001), **options))


def intercept_output_access(on_access):
    """Call `on_access` before each file system call on the output directory, in this process and forked workers."""
    output_directory = os.environ["DLDOCTOR_DIR"]

    def check_path(path):
        if isinstance(path, str | os.PathLike) and str(path).startswith(output_directory):
            on_access()

    def call_checked(function, path, *args, **kwargs):
        check_path(path)
        return function(path, *args, **kwargs)

    def audit(event, args):
        if args and (event == "open" or event.startswith("os.")):
            check_path(args[0])

    sys.addaudithook(audit)
    for name in ("stat", "lstat", "access"):  # They raise no audit event.
        setattr(os, name, functools.partial(call_checked, getattr(os, name)))


def train_with_output_fault(fault):
    """Return the step count. An access by a worker or by a thread of the job creates the file "violation"."""
    trainer_pid = os.getpid()
    was_accessed = threading.Event()

    def inject_fault():
        if os.getpid() != trainer_pid or threading.get_ident() in {thread.ident for thread in threading.enumerate()}:
            Path("violation").touch()
            return
        was_accessed.set()
        if fault == "full":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        threading.Event().wait(None if fault == "hung" else 0.01)

    if fault == "hung":
        session.FLUSH_TIMEOUT_S = 0.5
    intercept_output_access(inject_fault)
    step_count = train(create_loader())
    was_accessed.wait()
    return step_count + train(create_loader(num_workers=2), epochs=2)


class FullDisk:
    """While `is_full`, a write to the output directory stores 3 bytes, and the next one fails with ENOSPC."""

    def __init__(self):
        self.is_full = False
        self.failure_count = 0
        self._free_bytes = 3
        self._write = os.write
        os.write = self.write

    def write(self, descriptor, data):
        if not self.is_full or not os.readlink(f"/proc/self/fd/{descriptor}").startswith(os.environ["DLDOCTOR_DIR"]):
            return self._write(descriptor, data)
        if not self._free_bytes:
            self.failure_count += 1
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        byte_count = self._write(descriptor, data[: self._free_bytes])
        self._free_bytes -= byte_count
        return byte_count


def train_through_full_disk(max_backlog_bytes=None):
    """Train for five epochs, with a full disk in the second and third. Return when the fifth started."""
    disk = FullDisk()
    loader = create_loader(num_workers=1)
    default_backlog_bytes = writer.MAX_BACKLOG_BYTES
    for epoch in range(5):
        disk.is_full = epoch in (1, 2)
        writer.MAX_BACKLOG_BYTES = int((disk.is_full and max_backlog_bytes) or default_backlog_bytes)
        start_time = time.perf_counter()
        train(loader)
        wait_until(process_state.session.flush)
    assert disk.failure_count
    return start_time


def join_all_threads():
    """Join every thread after a background thread of dldoctor has logged a warning. Return the remaining names."""
    was_logged = threading.Event()
    logging.getLogger("dldoctor").addFilter(lambda _record: was_logged.set() or True)
    os.environ["DLDOCTOR_DIR"] = os.path.join(__file__, "runs")
    train(create_loader())
    train(create_loader(num_workers=1))
    was_logged.wait()
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join()
    return [thread.name for thread in threading.enumerate()]


def warn_during_exit():
    """Make the first write fail while the process exits, with a log handler that is slower than the exit."""
    logging.getLogger("dldoctor").addFilter(lambda _record: time.sleep(0.3) or True)
    os.environ["DLDOCTOR_DIR"] = os.path.join(__file__, "runs")
    session.Session._monitor = lambda _session: None
    list(create_loader(2))
    process_state.session.close()
    os._exit(0)


def raise_signal_at_every_call(source_type):
    """Deliver a signal at each call and native return in a running session. Return where it was lost."""
    visited_locations = []
    lost_locations = []

    def raise_timeout(_number, _frame):
        raise TimeoutError

    def raise_signal_once(frame, event, function):
        if event not in ("call", "c_return") or not frame.f_globals.get("__name__", "").startswith("dldoctor"):
            return
        location = f"{frame.f_code.co_filename}:{frame.f_lineno} {event}"
        if location not in visited_locations and getattr(function, "__name__", "") != "__enter__":
            visited_locations.append(location)
            signal.raise_signal(signal.SIGUSR1)

    signal.signal(signal.SIGUSR1, raise_timeout)
    while True:
        source = create_loader(3) if source_type == "dataloader" else dldoctor.wrap(TensorStream())
        previous_count = len(visited_locations)
        try:
            sys.setprofile(raise_signal_once)
            list(source)
        except TimeoutError:
            continue
        finally:
            sys.setprofile(None)
        if len(visited_locations) == previous_count:
            return {"signal_count": previous_count, "lost_locations": lost_locations}
        lost_locations.append(visited_locations[-1])


class TensorStream:
    def __init__(self):
        self.length = 2

    def __iter__(self):
        return (torch.ones(2) for _ in range(self.length))


def compare_wrapped_state():
    """Return, by type name, whether wrapping and iterating left an object's attributes and pickle unchanged."""
    is_unchanged = {}
    for source in (DataLoader(SlowDataset(4, 0), num_workers=1), TensorStream()):
        expected = (set(vars(source)), pickle.dumps(source))
        list(dldoctor.wrap(source))
        is_unchanged[type(source).__name__] = (set(vars(source)), pickle.dumps(source)) == expected
    is_unchanged["list"] = b"dldoctor" not in pickle.dumps(dldoctor.wrap([1, 2]))
    return is_unchanged


def copy_iterables_with_device():
    """Return, by source, the devices of the batches from its shallow copy, deep copy and unpickled copy."""
    sources = {
        "wrapped_twice": dldoctor.wrap(TensorStream()),
        "dataloader": DataLoader(SlowDataset(2, 0)),
        "list": [torch.ones(2)],
    }
    devices = {}
    for name, source in sources.items():
        wrapped = dldoctor.wrap(source, device="meta")
        copies = [copy.copy(wrapped), copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped))]
        devices[name] = [next(iter(duplicate)).device.type for duplicate in copies]
    return devices


def count_resources():
    process = psutil.Process()
    return {"threads": process.num_threads(), "descriptors": process.num_fds()}


def train_on_many_loaders():
    """Return the growth in threads and descriptors over 200 loaders that all stay alive."""
    train([0])  # torch starts its own threads.
    initial_counts = count_resources()
    loaders = [create_loader(2) for _ in range(200)]
    train((batch for loader in loaders for batch in loader), compute_s=0)
    return {name: count - initial_counts[name] for name, count in count_resources().items()}


def run_short_epochs(start_method, epoch_count):
    """Return how many descriptors of dldoctor's shared memory are open after each epoch."""
    gc.disable()
    loader = create_loader(2, num_workers=1, multiprocessing_context=start_method, collate_fn=len)
    counts = []
    for _ in range(int(epoch_count)):
        list(loader)
        targets = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
        counts.append(sum("memfd:dldoctor" in target for target in targets))
    return counts


if __name__ == "__main__":
    run_scenarios(globals())
