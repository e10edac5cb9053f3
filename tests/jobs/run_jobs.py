"""Jobs for test_run.py. Usage: run_jobs.py SCENARIO [ARGS]"""

import itertools
import json
import os
import signal
import sys
import time

import torch
from common import SlowDataset, run_scenario, train
from torch.utils.data import DataLoader


def echo_invocation(*args):
    list(DataLoader(SlowDataset(12, 0.03)))
    print(json.dumps({"args": args, "stdin": sys.stdin.read(), "module": __name__, "path": sys.path}))
    sys.exit(7)


def load_batches():
    return len(list(DataLoader(SlowDataset(12))))


def import_sitecustomize():
    import sitecustomize

    load_batches()
    return sitecustomize.IS_USER_MODULE


def train_forever():
    """Make one pass without training, then alternate training and validation until dldoctor ends the job."""
    preprocessing_steps = len(list(DataLoader(SlowDataset(30, 0))))
    training_steps = 0
    model = torch.nn.Linear(2, 1)
    try:
        while True:
            for batch in DataLoader(SlowDataset(8, 0), num_workers=1):
                model(batch).sum().backward()
                training_steps += 1
            with torch.no_grad():
                list(DataLoader(SlowDataset(25, 0)))
    finally:
        print(json.dumps({"preprocessing_steps": preprocessing_steps, "training_steps": training_steps}))


class BusyDataset(SlowDataset):
    """A dataset whose samples each use `delay_s` seconds of CPU time."""

    def __getitem__(self, index):
        deadline = time.process_time() + self.delay_s
        while time.process_time() < deadline:
            pass
        return index


def train_on_growing_dataset(sample_cpu_s):
    for epoch in range(99):
        train(DataLoader(BusyDataset(5 + epoch, float(sample_cpu_s)), num_workers=1))


class PidDataset(SlowDataset):
    def __getitem__(self, index):
        return os.getpid()


def count_worker_processes():
    import dldoctor

    loader = dldoctor.wrap(DataLoader(PidDataset(12)))
    pids = {int(pid) for pid in itertools.chain(loader, loader)}
    return len(pids - {os.getpid()})


def count_signals(signal_name):
    """Print "ready", wait for the signal, print how often it arrived, and then die of it."""
    signal_number = signal.Signals[signal_name]
    received = []
    signal.signal(signal_number, lambda number, _frame: received.append(number))
    load_batches()
    print("ready", flush=True)
    while not received:
        time.sleep(0.01)
    time.sleep(0.5)  # A duplicate would arrive in this interval.
    print(len(received), flush=True)
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)


if __name__ == "__main__":
    run_scenario(globals())
