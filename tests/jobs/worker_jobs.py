"""Jobs for test_worker_probes.py. Usage: worker_jobs.py SCENARIO [ARGS]"""

import asyncio
import gc
import multiprocessing.context
import multiprocessing.queues
import queue
import socket
import threading
import time

import torch
from common import SlowDataset, run_scenario, train
from torch.utils.data import DataLoader, IterableDataset

import dldoctor
from dldoctor.capture.guard import warning_log
from dldoctor.capture.session import process_state

HANG_REPORTED = threading.Event()


class EagerStream(IterableDataset):
    def __iter__(self):
        time.sleep(0.25)  # eager
        return iter(torch.ones(8, 2))


class StatefulStream(IterableDataset):
    def __iter__(self):
        yield from torch.ones(40, 2)

    def state_dict(self):
        time.sleep(0.02)  # snapshot
        return {}

    def load_state_dict(self, state):
        pass


class AsyncDataset(SlowDataset):
    async def receive(self):
        client, server = socket.socketpair()
        with client, server:
            client.setblocking(False)
            threading.Timer(self.delay_s, server.send, [b"x"]).start()
            return await asyncio.get_running_loop().sock_recv(client, 1)

    def __getitem__(self, index):
        return len(asyncio.run(self.receive()))


class PythonDataset(SlowDataset):
    def __getitem__(self, index):
        return sum(value % 7 for value in range(200_000))


class BlockingDataset(SlowDataset):
    def __getitem__(self, index):
        if index == 11:
            HANG_REPORTED.wait()
        return index


class WorkerThread(threading.Thread):
    @property
    def pid(self):
        return self.native_id


class WorkerQueue(queue.Queue):
    def close(self):
        pass

    def cancel_join_thread(self):
        pass


class ThreadContext(multiprocessing.context.BaseContext):
    """Runs workers as threads, as MONAI's ThreadDataLoader does."""

    _name = "thread"
    Process, Queue, Event = WorkerThread, WorkerQueue, threading.Event


def load_eager_stream(worker_count, persistence):
    loader = DataLoader(EagerStream(), num_workers=int(worker_count), persistent_workers=persistence == "persistent")
    train(dldoctor.wrap(loader), epochs=4)


def load_with_snapshots():
    from torchdata.stateful_dataloader import StatefulDataLoader

    train(dldoctor.wrap(StatefulDataLoader(StatefulStream(), num_workers=1)))


def load_with_asyncio():
    train(dldoctor.wrap(DataLoader(AsyncDataset(40, 0.02), num_workers=1)))


def load_in_threads():
    """Train with worker threads, then with another loader. Return whether the process's globals are unchanged."""

    def get_globals():
        queues = multiprocessing.queues
        return queues._ForkingPickler, queues.Queue.put, gc.get_freeze_count(), warning_log.is_silent

    initial_globals = get_globals()
    loader = DataLoader(SlowDataset(40, 0.02), num_workers=2, multiprocessing_context=ThreadContext())
    train(dldoctor.wrap(loader), epochs=2)
    train(dldoctor.wrap(DataLoader(SlowDataset(5, 0))))
    return get_globals() == initial_globals


def compute_in_threads():
    train(dldoctor.wrap(DataLoader(PythonDataset(80), num_workers=2, multiprocessing_context=ThreadContext())))


def hang_in_thread():
    """Block one sample of a worker thread until the hang is reported."""
    dataset = BlockingDataset(16, 0)
    loader = dldoctor.wrap(DataLoader(dataset, num_workers=2, multiprocessing_context=ThreadContext()))
    supervisor = process_state.get_or_create_session().supervisor
    supervisor.timeouts.batch_s = 1.5
    supervisor.hang_listeners.append(lambda *_: HANG_REPORTED.set())
    train(loader)


if __name__ == "__main__":
    run_scenario(globals())
