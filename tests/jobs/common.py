"""Provide the dataset, the training loop and the command line that the job scripts share.

Importing this module selects the "fork" start method, so that DataLoader workers do not import torch again.
"""

import json
import multiprocessing
import sys
import time

import torch
from torch.utils.data import Dataset

multiprocessing.set_start_method("fork", force=True)


class SlowDataset(Dataset):
    """A dataset of `length` samples, each of which sleeps for `delay_s` seconds and contains its index."""

    def __init__(self, length=40, delay_s=0.01):
        self.length = length
        self.delay_s = delay_s

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.delay_s)
        return torch.full((2,), float(index))


def train(loader, compute_s=0.002, epochs=1, model=None):
    """Run one optimizer step and sleep `compute_s` seconds for each batch of `loader`. Return the step count."""
    if model is None:
        model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.0001)
    step_count = 0
    for _ in range(epochs):
        for _batch in loader:
            optimizer.zero_grad()
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            time.sleep(compute_s)
            step_count += 1
    return step_count


def run_scenario(namespace):
    """Call the function in `namespace` that sys.argv[1] names, passing the remaining arguments.

    A result other than None is printed as one line of JSON.
    """
    name, *args = sys.argv[1:]
    result = namespace[name](*args)
    if result is not None:
        print(json.dumps(result), flush=True)
