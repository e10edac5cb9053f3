"""Iterate loaders whose batches contain their creation time, and print the times that each loader delivered.

The output is a JSON object that maps scenario names to lists of times, in the order in which the loaders ran.
"""

import itertools
import json
import time

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import dldoctor

SAMPLES_PER_WORKER = [5, 1, 3]


def load_timestamp(index):
    time.sleep(0.002 * (1 + index * 7 % 5))
    return time.perf_counter()


class TimestampDataset:
    def __init__(self, failing_index):
        self.failing_index = failing_index

    def __len__(self):
        return 14

    def __getitem__(self, index):
        if index == self.failing_index:
            raise ValueError(f"sample {index} is corrupt")
        return load_timestamp(index)


class UnevenStreams(IterableDataset):
    def __iter__(self):
        return map(load_timestamp, range(SAMPLES_PER_WORKER[get_worker_info().id]))


def create_dataset(class_name, failing_index=None):
    """Return a dataset of a new class, because loaders with equal class names and settings are recorded as one."""
    return type(class_name, (TimestampDataset,), {})(failing_index)


def create_worker_loader(dataset, persistent_workers=False):
    return DataLoader(dataset, num_workers=3, multiprocessing_context="fork", persistent_workers=persistent_workers)


def collect_timestamps(loader, step_limits):
    """Run one epoch of `loader` for each of `step_limits`, where None means no limit, and skip failed batches."""
    timestamps = []
    for step_limit in step_limits:
        iterator = iter(dldoctor.wrap(loader))
        for _ in itertools.islice(itertools.count(), step_limit):
            try:
                timestamps.append(next(iterator).item())
            except StopIteration:
                break
            except ValueError:
                continue
        del iterator
    return timestamps


def main():
    timestamps = {
        "epochs": collect_timestamps(create_worker_loader(create_dataset("Epochs")), [None, None]),
        "no_workers": collect_timestamps(DataLoader(create_dataset("NoWorkers")), [None, 3, None]),
        "break": collect_timestamps(create_worker_loader(create_dataset("Break")), [4, 2, None]),
        "persistent_break": collect_timestamps(
            create_worker_loader(create_dataset("Persistent"), persistent_workers=True), [4, 1, 11, None, None]
        ),
        "uneven_streams": collect_timestamps(create_worker_loader(UnevenStreams()), [None, None]),
        "failed_batch": collect_timestamps(create_worker_loader(create_dataset("Failing", 5)), [None, None]),
    }
    print(json.dumps(timestamps))


if __name__ == "__main__":
    main()
