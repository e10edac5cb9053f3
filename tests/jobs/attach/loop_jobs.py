"""Training loops that do work of their own, for loader_jobs.py to run. Each prints its PID after its first step."""

import itertools
import json
import os
import queue
import threading

import cv2
import torch
from torch.utils.data import DataLoader

WIDTH = 512


def run_training_loop(batches, before_model=lambda batch: batch):
    torch.set_num_threads(1)
    model = torch.nn.Linear(WIDTH, WIDTH)
    for step, batch in enumerate(batches):
        inputs = before_model(batch)
        loss = model(inputs).sum()
        loss.backward()
        if step == 0:
            os.write(1, b"%d\n" % os.getpid())


def build_inputs(_=None):
    path = "photo.png"
    for _ in range(2):
        image = cv2.imread(path)
    return torch.from_numpy(image[:, :WIDTH, 0]).float()


def generate_batches():
    while True:
        yield build_inputs()


def fill_queue(batch_queue):
    for batch in generate_batches():
        batch_queue.put(batch)


def write_history(batch):
    with open(os.devnull, "w") as file:
        json.dump(list(range(50_000)), file)
    return batch


def train_without_loader():
    run_training_loop(generate_batches())


def train_with_feeder_thread():
    batch_queue = queue.Queue(2)
    threading.Thread(target=fill_queue, args=(batch_queue,), daemon=True).start()
    run_training_loop(iter(batch_queue.get, None))


def train_with_preprocessing():
    run_training_loop(DataLoader(range(10**6), num_workers=1), build_inputs)


def train_with_slow_logging():
    run_training_loop(itertools.repeat(torch.ones(900, WIDTH)), write_history)
