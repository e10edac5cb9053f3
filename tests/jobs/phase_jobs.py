"""Training loops whose input work runs in different places. Usage: phase_jobs.py SCENARIO [recorded] [compiled]

Each prints its final weights and the number of graphs that Dynamo compiled.
"""

import itertools
import json
import multiprocessing
import queue
import sys
import threading
import time

import numpy as np
import torch
from torch.utils.data import DataLoader, Sampler

import dldoctor

STEP_COUNT = 40
MODEL_S = 0.01
INPUT_S = 0.03


class SleepModel(torch.nn.Linear):
    def forward(self, inputs):
        time.sleep(MODEL_S)
        return super().forward(inputs).sum()


class Trainer:
    def __init__(self, is_compiled=False):
        torch.manual_seed(0)
        self.model = SleepModel(2, 1)
        self.forward = torch.compile(self.model, backend="eager") if is_compiled else self.model
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)

    def run_step(self, batch):
        self.optimizer.zero_grad()
        self.forward(batch).backward()
        self.optimizer.step()


def sort_values():
    """Use the CPU for INPUT_S, however loaded the machine is."""
    values = np.arange(20_000)[::-1]
    deadline = time.perf_counter() + INPUT_S
    while time.perf_counter() < deadline:
        np.sort(values, kind="heapsort")  # costly line
    return torch.ones(2)


def get_batch():
    return sort_values()


def compute_metrics():
    sort_values()


def create_loader(length=STEP_COUNT, **options):
    return DataLoader(torch.ones(length, 2), multiprocessing_context="fork", num_workers=1, **options)


def preprocess_in_loop(trainer):
    for _ in create_loader():
        batch = sort_values()
        trainer.run_step(batch)


def train_without_loader(trainer):
    for _ in range(STEP_COUNT):
        batch = get_batch()
        trainer.run_step(batch)


def fetch_before_backward(trainer):
    batch = get_batch()
    for _ in range(STEP_COUNT):
        loss = trainer.model(batch)
        batch = get_batch()
        loss.backward()
        trainer.optimizer.step()


def accumulate_without_loader(trainer):
    for _ in range(STEP_COUNT // 2):
        for _ in range(2):
            batch = get_batch()
            trainer.model(batch).backward()
        trainer.optimizer.step()


def feed_from_thread(trainer):
    batches = queue.Queue(2)

    def fill_queue():
        for _ in range(STEP_COUNT):
            batches.put(sort_values())

    threading.Thread(target=fill_queue).start()
    for _ in range(STEP_COUNT):
        batch = batches.get()
        trainer.run_step(batch)


class SlowDataset:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return sort_values()


def feed_from_process(trainer):
    context = multiprocessing.get_context("fork")
    batches = context.Queue(2)

    def fill_queue():
        for batch in DataLoader(SlowDataset(STEP_COUNT)):
            batches.put(batch.numpy())

    feeder = context.Process(target=fill_queue)
    feeder.start()
    for _ in range(STEP_COUNT):
        batch = batches.get()
        trainer.run_step(torch.from_numpy(batch))
    feeder.join()


class SlowSampler(Sampler):
    def __iter__(self):
        for index in range(STEP_COUNT):
            sort_values()
            yield [index]


def sample_slowly(trainer):
    for batch in create_loader(batch_sampler=SlowSampler()):
        trainer.run_step(batch)


def report_after_step(trainer):
    for _ in range(STEP_COUNT):
        trainer.run_step(torch.ones(2))
        sort_values()


def report_before_model(trainer):
    for batch in DataLoader(torch.ones(STEP_COUNT, 2)):
        compute_metrics()
        time.sleep(INPUT_S)
        trainer.run_step(batch)


def compile_whole_step(trainer):
    run_step = torch.compile(trainer.run_step, backend="eager")
    for _ in create_loader():
        batch = sort_values()
        run_step(batch)


def cycle_over_loader(trainer):
    for batch in itertools.islice(itertools.cycle(DataLoader(SlowDataset(8))), 100):
        trainer.run_step(batch)


if __name__ == "__main__":
    if "recorded" in sys.argv:
        dldoctor.wrap([])  # Installs the hooks, as `dldoctor run` does.
    trainer = Trainer(is_compiled="compiled" in sys.argv)
    globals()[sys.argv[1]](trainer)
    graph_count = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    print(json.dumps({"weights": trainer.model.weight.tolist(), "graph_count": graph_count}))
