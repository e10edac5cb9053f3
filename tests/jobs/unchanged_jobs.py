"""Jobs for test_job_unchanged.py. Usage: unchanged_jobs.py SCENARIO [ARGS]

dldoctor is imported inside the scenarios, because some run without it and others inject a fault before the import.
"""

import gc
import itertools
import os
import random
import resource
import signal
import sys
import time
import warnings
import weakref
from contextlib import suppress

import numpy as np
import psutil
import torch
from common import SlowDataset, run_scenario, train
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

# The sampler thread may hold a frame briefly. It exits after 5 s without a batch, which would hide a leak.
RELEASE_TIMEOUT_S = 2


def wrap(loader):
    import dldoctor

    return dldoctor.wrap(loader)


def wait_until(condition):
    deadline = time.monotonic() + RELEASE_TIMEOUT_S
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)


def draw_random_numbers():
    return [random.random(), float(np.random.rand()), float(torch.rand(1))]


class MapDataset(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        time.sleep(0.001)
        return torch.tensor([index, *draw_random_numbers()])


class BatchedDataset(MapDataset):
    def __getitems__(self, indices):
        assert type(indices) is list
        return [self[index] for index in indices]


class StreamDataset(IterableDataset):
    def __iter__(self):
        return (torch.tensor([index, *draw_random_numbers()]) for index in range(7))


def observe_loader(dataset, options, mode):
    """Return everything that a job can observe in two full epochs and one partial epoch over `dataset`."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    is_stream = isinstance(dataset, StreamDataset)
    loader = DataLoader(dataset, batch_size=2, shuffle=not is_stream, **options)
    if mode == "wrap":
        assert wrap(loader) is loader
    assert type(loader) is DataLoader
    assert loader.dataset is dataset
    assert loader.collate_fn is torch.utils.data.default_collate
    assert loader.worker_init_fn is None
    batches = [*loader, *loader]
    switch_interval_s = sys.getswitchinterval()
    batches.append(next(iter(loader)))
    return {
        "batches": [batch.tolist() for batch in batches],
        "length": None if is_stream else len(loader),
        "random_numbers": draw_random_numbers(),
        "switch_interval": switch_interval_s,
    }


def observe_all_loaders(mode):
    datasets = [MapDataset(), BatchedDataset(), StreamDataset(), Subset(MapDataset(), range(9))]
    worker_options = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
    cases = list(itertools.product(datasets, worker_options))
    for method in ("spawn", "forkserver"):
        cases.append((MapDataset(), {"num_workers": 1, "multiprocessing_context": method, "persistent_workers": True}))
    return {f"{type(dataset).__name__} {options}": observe_loader(dataset, options, mode) for dataset, options in cases}


class FailingDataset(SlowDataset):
    def __getitem__(self, index):
        if index == 3:
            raise KeyError("no such sample")
        return index


def raise_in_dataset(num_workers, mode):
    loader = DataLoader(FailingDataset(), num_workers=int(num_workers))
    if mode == "wrap":
        wrap(loader)
    train(loader)


class DeletingDataset(SlowDataset):
    def __getitem__(self, index):
        array = np.zeros(8)
        reference = weakref.ref(array)
        time.sleep(0.02)
        del array
        return reference() is None


def delete_sampled_locals():
    """Return the share of local variables that `del` freed immediately."""
    freed = [bool(batch) for batch in wrap(DataLoader(DeletingDataset(30)))]
    return sum(freed) / len(freed)


class ClosableStream(IterableDataset):
    is_closed = False

    def __iter__(self):
        try:
            yield from range(100)
        finally:
            self.is_closed = True


def abandon_stream():
    """Return whether breaking out of a loop closes the dataset's generator without a garbage collection."""
    gc.disable()
    stream = ClosableStream()
    for _ in wrap(DataLoader(stream)):
        break
    wait_until(lambda: stream.is_closed)
    return stream.is_closed


def is_iterator_freed(dataset, num_workers, max_steps):
    iterator = iter(wrap(DataLoader(dataset, num_workers=num_workers)))
    reference = weakref.ref(iterator)
    with suppress(KeyError):
        list(itertools.islice(iterator, max_steps))
    del iterator
    wait_until(lambda: reference() is None)
    return reference() is None


def delete_iterators():
    gc.disable()
    return {
        "exhausted": is_iterator_freed(SlowDataset(4), num_workers=1, max_steps=9),
        "abandoned": is_iterator_freed(SlowDataset(4), num_workers=1, max_steps=2),
        "abandoned_without_workers": is_iterator_freed(SlowDataset(4), num_workers=0, max_steps=2),
        "failed": is_iterator_freed(FailingDataset(4), num_workers=0, max_steps=9),
    }


def raise_in_signal_handler():
    """Deliver a signal inside dldoctor's next() hook. Return whether the handler's exception reached the job."""
    pending_signals = []

    def raise_timeout(_number, _frame):
        raise TimeoutError

    def get_sequence_number():
        if pending_signals:
            signal.raise_signal(pending_signals.pop())
        return 0

    signal.signal(signal.SIGUSR1, raise_timeout)
    torch.autograd._get_sequence_nr = get_sequence_number  # The hook calls it; torch's own iterator does not.
    iterator = iter(wrap(DataLoader(SlowDataset())))
    pending_signals.append(signal.SIGUSR1)
    try:
        next(iterator)
    except TimeoutError:
        return True
    return False


def raise_injected_fault(*_args, **_kwargs):
    raise RuntimeError("injected fault")


def inject_fault(fault):
    match fault:
        case "unwritable_directory":
            os.environ["DLDOCTOR_DIR"] = os.path.join(__file__, "runs")
        case "full_disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (900, 900))
        case "unknown_torch_layout":
            del torch.utils.data._utils.fetch._IterableDatasetFetcher
        case "stack_sampling":
            sys._current_frames = raise_injected_fault
        case "resource_polling":
            psutil.cpu_times = raise_injected_fault


def train_with_fault(fault):
    warnings.simplefilter("error", UserWarning)
    inject_fault(fault)
    loader = wrap(DataLoader(SlowDataset(60, 0.003), num_workers=1, collate_fn=len))
    return train(loader, epochs=2)


def train_with_unknown_torch_layout():
    inject_fault("unknown_torch_layout")
    train(wrap(DataLoader(SlowDataset(20, 0.05))))


def train_wrapped():
    return train(wrap(DataLoader(SlowDataset(12))))


def list_imported_modules():
    list(wrap(DataLoader(SlowDataset(12))))
    return sorted(sys.modules)


class SecretDataset(SlowDataset):
    def __getitem__(self, index):
        text = os.environ["TOKEN"][::-1]
        time.sleep(0.1 if index == 9 else 0.005)
        return text


def load_secrets(_secret_argument):
    list(DataLoader(SecretDataset(12), num_workers=1))


class CollectionCountDataset(SlowDataset):
    def __getitem__(self, index):
        super().__getitem__(index)
        return gc.get_stats()[2]["collections"]


def prime_full_collection(_worker_id):
    """Advance the collector's counters so that the next automatic collection is a full one."""
    gc.disable()
    gc.collect()
    CollectionCountDataset.long_lived_objects = [[] for _ in range(500_000)]
    for _ in range(12):
        gc.collect(1)
    gc.enable()
    gc.set_threshold(400)


def count_full_collections():
    # The samples are not tensors: in some releases of torch, sending the first tensor triggers a collection.
    loader = DataLoader(CollectionCountDataset(), None, num_workers=1, worker_init_fn=prime_full_collection)
    counts = list(loader)
    return counts[-1] - counts[0]


if __name__ == "__main__":
    run_scenario(globals())
