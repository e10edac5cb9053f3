"""Jobs for test_hangs.py, which hang or lose a worker. Usage: hang_jobs.py "SCENARIO [ARGS]" ...

A hang lasts until it is reported, so no result depends on the speed of the machine.
"""

import ctypes
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import torch
from concurrent_scenarios import run_scenarios, wait_until
from torch.utils.data import DataLoader, Dataset, IterableDataset

import dldoctor
from dldoctor.capture.session import process_state
from dldoctor.records.events import HangDetected

FAULTY_INDEX = 37
FIFO_NAME = "clip 37.mp4"
LOCK_HELD_AT_FORK = threading.Lock()


class FaultyDataset(Dataset):
    """Calls `fault` with a path when it loads sample FAULTY_INDEX."""

    def __init__(self, fault):
        self.fault = fault
        self.path = os.path.abspath(FIFO_NAME)

    def __len__(self):
        return 64

    def __getitem__(self, index):
        if index == FAULTY_INDEX:
            self.fault(self.path)
        return index


def read_fifo(path):
    with open(path) as fifo:
        fifo.read()


def open_fifo_holding_gil(path):
    os.close(ctypes.PyDLL(None).open(path.encode(), os.O_RDONLY))  # If a signal interrupts open(), close(-1) raises.


def segfault_in_decoder(_path):
    import cv2

    cv2.VideoCapture(os.path.abspath("broken.avi"))
    ctypes.string_at(0)


def kill_worker(_path):
    os.kill(os.getpid(), signal.SIGKILL)


def raise_value_error(_path):
    raise ValueError("a secret")


def exhaust_shared_memory(_path):
    raise RuntimeError("unable to allocate shared memory(shm) for file </torch_1_2_0>")


class DeadlockInSample(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        with LOCK_HELD_AT_FORK:
            return index


class DeadlockHoldingGil(DeadlockInSample):
    def __getitem__(self, index):
        ctypes.PyDLL(None).sem_wait(ctypes.create_string_buffer(64))


class DeadlockInIter(IterableDataset):
    def __iter__(self):
        LOCK_HELD_AT_FORK.acquire()
        return iter(())


class SlowStartStream(IterableDataset):
    """Yields its first sample once the file "start" exists."""

    def __iter__(self):
        wait_until(Path("start").exists)
        yield from range(24)


def create_loader(dataset, num_workers, start_method=None):
    """Return a wrapped loader and the session's Supervisor, with short timeouts."""
    # A tensor is fetched from its worker, so torch would raise ConnectionResetError if that worker died first.
    loader = DataLoader(dataset, 4, num_workers=num_workers, collate_fn=np.array, multiprocessing_context=start_method)
    dldoctor.wrap(loader)
    supervisor = process_state.get_or_create_session().supervisor
    supervisor.timeouts.batch_s = 1.5
    return loader, supervisor


def block_on_fifo(fault_name, num_workers, start_method=None):
    def unblock_reader(hang, _info):
        if hang.blocked_processes[0].index == str(FAULTY_INDEX):
            Path(FIFO_NAME).write_text("")

    os.mkfifo(FIFO_NAME)
    loader, supervisor = create_loader(FaultyDataset(globals()[fault_name]), int(num_workers), start_method)
    supervisor.hang_listeners.append(unblock_reader)
    return np.concatenate(list(loader)).tolist()


def fail_in_worker(fault_name):
    """Return the type name of the exception that the training loop receives."""
    if fault_name == "segfault_in_decoder":
        import cv2  # noqa: F401  The decoder hooks apply to libraries that are imported before a batch starts.
    loader, _ = create_loader(FaultyDataset(globals()[fault_name]), 2)
    try:
        list(loader)
    except (RuntimeError, ValueError) as error:
        return type(error).__name__
    return None


def deadlock_at_start(dataset_name, num_workers):
    def raise_timeout(_number, _frame):
        raise TimeoutError

    loader, supervisor = create_loader(globals()[dataset_name](), int(num_workers))
    supervisor.timeouts.first_batch_on_lock_s = 1
    supervisor.hang_listeners.append(lambda *_: os.kill(os.getpid(), signal.SIGUSR1))
    signal.signal(signal.SIGUSR1, raise_timeout)
    with LOCK_HELD_AT_FORK:
        iterator = iter(loader)
    try:
        next(iterator)
    except TimeoutError:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler would raise for the terminated workers.
        for worker in torch.multiprocessing.active_children():
            worker.terminate()


def start_slowly_and_pause():
    """Delay the first batch until it is recorded as a possible hang, then pause the loop beyond the timeout."""
    loader, supervisor = create_loader(SlowStartStream(), 1)
    buffer = process_state.session.buffer
    write_event = buffer.write_event

    def start_stream_on_hang(event, *owner):
        write_event(event, *owner)
        if isinstance(event, HangDetected):
            Path("start").touch()

    buffer.write_event = start_stream_on_hang
    samples = []
    for batch in loader:
        samples += batch.tolist()
        if len(samples) == 16:
            time.sleep(2 * supervisor.timeouts.batch_s)
    return samples


if __name__ == "__main__":
    run_scenarios(globals())
