"""Jobs for test_wrap.py. Usage: wrap_jobs.py SCENARIO [ARGS]"""

import copy
import itertools
import pickle
import queue
import random
import threading
import time
import weakref

import numpy as np
import torch
from common import SlowDataset, run_scenario, train
from torch.utils.data import DataLoader, IterableDataset

import dldoctor


def report_before_and_after():
    before = dldoctor.report().to_dict()
    loader = DataLoader(SlowDataset(30, 0.04), num_workers=1)
    train(dldoctor.wrap(dldoctor.wrap(loader)))
    return {"before": before, "after": dldoctor.report().to_dict(), "text": str(dldoctor.report())}


class ValidationDataset(SlowDataset):
    pass


def validate_mid_epoch():
    """Return the total duration of two epochs and the part of it spent in validation, in seconds."""
    validation_loader = DataLoader(ValidationDataset(20, 0.03))
    validation_durations = []

    def interleave_validation(loader):
        for step, batch in enumerate(loader):
            yield batch
            if step == 7:
                validation_start = time.perf_counter()
                with torch.no_grad():
                    list(validation_loader)
                validation_durations.append(time.perf_counter() - validation_start)

    loader = dldoctor.wrap(DataLoader(SlowDataset(15, 0)))
    start_time = time.perf_counter()
    for _ in range(2):
        train(interleave_validation(loader), 0.02)
    return {"total_s": time.perf_counter() - start_time, "validation_s": sum(validation_durations)}


class SlowIterable:
    def __len__(self):
        return 10

    def __iter__(self):
        for index in range(10):
            time.sleep(0.05)
            yield index


class Countdown:
    remaining = 4

    def __iter__(self):
        return self

    def __next__(self):
        self.remaining -= 1
        if self.remaining < 0:
            raise StopIteration
        return self.remaining


def wrap_iterables():
    iterable = SlowIterable()
    countdown = Countdown()
    assert dldoctor.wrap(iterable) is iterable
    assert dldoctor.wrap(countdown) is countdown
    assert type(iter(SlowIterable())).__name__ == "generator"
    batches = dldoctor.wrap([1, 2, 3])
    generator = dldoctor.wrap(index for index in range(3))
    assert isinstance(batches, list)
    assert len(batches) == 3
    assert batches[1] == 2
    train(iterable)
    return [list(batches), next(generator), list(generator), next(countdown), list(countdown)]


def use_proxies():
    items = dldoctor.wrap([3, 1, 2])
    random.shuffle(items)
    items.sort()
    generator = dldoctor.wrap(index for index in range(3))
    return {
        "equals": items == [1, 2, 3],
        "concatenates": items + [4] == [1, 2, 3, 4],  # noqa: RUF005  The operator is what is tested.
        "contains": 2 in items,
        "generator_has_len": hasattr(generator, "__len__"),
    }


def copy_loader():
    """Return the device of the first batch of each copy of a loader that was wrapped with device="meta"."""
    loader = dldoctor.wrap(DataLoader(SlowDataset(2, 0)), device="meta")
    loaders = {
        "copy": copy.copy(loader),
        "deepcopy": copy.deepcopy(loader),
        "pickle": pickle.loads(pickle.dumps(loader)),
        "unwrapped": DataLoader(SlowDataset(2, 0)),
    }
    return {name: next(iter(loader)).device.type for name, loader in loaders.items()}


class ShortStream(IterableDataset):
    def __iter__(self):
        return iter(range(4))


def wrap_dataset_and_generators():
    list(DataLoader(dldoctor.wrap(ShortStream()), num_workers=2))
    for _ in range(20):
        generator = dldoctor.wrap(index for index in range(99))
        train(itertools.islice(generator, 5), 0)


class SlowStartIterator:
    def __iter__(self):
        time.sleep(0.3)
        self.items = iter(range(5))
        return self

    def __next__(self):
        return next(self.items)


def train_with_slow_iter():
    train(dldoctor.wrap(SlowStartIterator()), epochs=3)


class Prefetcher:
    """An iterable that reads `loader` on a background thread."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        batches = queue.Queue(2)

        def fill_queue():
            for batch in self.loader:
                batches.put(batch)
            batches.put(None)

        threading.Thread(target=fill_queue, daemon=True).start()
        while (batch := batches.get()) is not None:
            yield batch


def train_with_unwrapped_prefetcher():
    train(Prefetcher(DataLoader(SlowDataset(30, 0.035))), 0.05)


def train_with_wrapped_prefetcher():
    train(dldoctor.wrap(Prefetcher(DataLoader(SlowDataset(20, 0.05)))))


def rebuild_loader():
    original = dldoctor.wrap(DataLoader(SlowDataset(10)))
    list(DataLoader(SlowDataset(50, 0)))
    for _ in range(3):
        list(DataLoader(original.dataset, batch_size=2))


class ChunkedStream(IterableDataset):
    def __iter__(self):
        for row in range(20_000):
            if row % 1000 == 999:
                np.sort(np.random.rand(3_000_000))
            yield row


def load_chunked_stream():
    list(dldoctor.wrap(DataLoader(ChunkedStream())))


def train_on_prebatched_samples():
    batches = [(torch.ones(64, 5), torch.ones(64))] * 20
    train(dldoctor.wrap(DataLoader(batches, batch_size=None)), 0.01)


def pin_batches():
    """Return the mean time that the job itself measured for pinning one batch, in milliseconds."""
    durations = []

    class Pinnable:
        def pin_memory(self):
            start_time = time.perf_counter()
            time.sleep(0.01)
            durations.append(time.perf_counter() - start_time)
            return self

    loader = DataLoader(SlowDataset(10, 0), collate_fn=lambda _samples: [Pinnable(), Pinnable()])
    iterator = iter(dldoctor.wrap(loader))
    # Without an accelerator, torch ignores pin_memory=True.
    iterator._pin_memory = True
    iterator._pin_memory_device = None
    step_count = train(iterator)
    return sum(durations) / step_count * 1e3


def print_step_times():
    for _ in dldoctor.wrap(DataLoader(SlowDataset(10_000, 0.02))):
        print(time.time(), flush=True)


def load_batches(batch_count):
    list(dldoctor.wrap(DataLoader(SlowDataset(int(batch_count), 0))))


def report_short_jobs():
    train(dldoctor.wrap(DataLoader(SlowDataset(0))))
    empty = dldoctor.report().to_dict()
    train(dldoctor.wrap(DataLoader(SlowDataset(3))))
    return {"empty": empty, "short": dldoctor.report().to_dict()}


class LargeDataset(SlowDataset):
    def __getitem__(self, index):
        return torch.ones(1 << 18), np.ones(1 << 17)


def free_large_batches():
    """Iterate one loader whose batches are dropped, then one whose batches are retained."""
    references = []
    for tensor, array in dldoctor.wrap(DataLoader(LargeDataset(12), batch_size=None, num_workers=1, collate_fn=tuple)):
        references += [weakref.ref(tensor), weakref.ref(array)]
        time.sleep(0.03)
    retained = list(dldoctor.wrap(DataLoader(LargeDataset(11), num_workers=1)))
    del tensor, array
    time.sleep(0.2)
    return {
        "leaked_count": sum(reference() is not None for reference in references),
        "retained_means": [float(batch[0].mean()) for batch in retained],
    }


if __name__ == "__main__":
    run_scenario(globals())
