"""Jobs for test_run_options.py. They install the hooks as the sitecustomize of `dldoctor run` does."""

import itertools
import json
from collections import Counter

import torch
from common import SlowDataset, run_scenario
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from dldoctor.capture.install import install_hooks

MAX_BATCH_COUNT = 200


def create_loader(length=7):
    return DataLoader(SlowDataset(length, 0))


def repeat_epochs(create_batches):
    while True:
        yield from create_batches()


def count_steps(pattern):
    """Train with the loop that `pattern` names, and print the counts of backward passes and optimizer steps."""
    model = torch.nn.Linear(2, 1)
    generator = torch.nn.Linear(2, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    generator_optimizer = torch.optim.SGD(generator.parameters(), 0.1)
    counts = Counter()
    generator_optimizer.register_step_pre_hook(lambda *_: counts.update(["generator"]))
    loader = create_loader()

    def run_epoch_with_graph():
        for batch in create_loader(30):
            model(batch)
        yield from loader

    batches_by_pattern = {
        "cycle": itertools.cycle(loader),
        "shards": itertools.chain.from_iterable(create_loader(3 + index) for index in range(20)),
        "zip": repeat_epochs(lambda: zip(loader, create_loader(9), strict=False)),
        "validation": repeat_epochs(run_epoch_with_graph),
        "no-loader": itertools.count(),
        "gan-no-loader": itertools.count(),
    }
    batches = batches_by_pattern.get(pattern, repeat_epochs(lambda: loader))
    try:
        for _ in itertools.islice(batches, MAX_BATCH_COUNT):
            model(generator(torch.ones(2)).expand(2)).sum().backward()
            counts["backward"] += 1
            if pattern != "accumulation" or counts["backward"] % 4 == 0:
                optimizer.step()
                if pattern == "gan":
                    optimizer.step()
                optimizer.zero_grad()
            if pattern.startswith("gan"):
                generator_optimizer.step()
    finally:
        print(json.dumps(counts))


class WorkerCountDataset(SlowDataset):
    def __init__(self):
        super().__init__(4, 0)

    def __getitem__(self, index):
        worker_info = get_worker_info()
        return worker_info.num_workers if worker_info else 0


class EagerLoader(DataLoader):
    """Builds its iterator in __init__, as Ultralytics' InfiniteDataLoader does."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.iterator = super().__iter__()

    def __iter__(self):
        yield from self.iterator


class NestedDataset(WorkerCountDataset):
    def __getitem__(self, index):
        return torch.tensor([super().__getitem__(index), next(iter(DataLoader(WorkerCountDataset()))).item()])


class NestedWorkersDataset(WorkerCountDataset):
    def __getitem__(self, index):
        inner_loader = DataLoader(WorkerCountDataset(), num_workers=1)
        return torch.tensor([super().__getitem__(index), next(iter(inner_loader)).item()])


class SeededStream(IterableDataset):
    def __iter__(self):
        if worker_info := get_worker_info():
            torch.manual_seed(worker_info.seed)
        return iter(range(6))


class ShardedStream(IterableDataset):
    def __iter__(self):
        worker_info = get_worker_info()
        return iter(range(worker_info.id, 6, worker_info.num_workers))


def get_first_sample(loader):
    return next(iter(loader))[0].tolist()


def use_eager_loaders():
    training_loader = EagerLoader(WorkerCountDataset(), shuffle=True)
    validation_loader = EagerLoader(WorkerCountDataset())
    return [get_first_sample(training_loader), get_first_sample(validation_loader)]


def use_nested_loaders():
    return [get_first_sample(DataLoader(cls(), shuffle=True)) for cls in (NestedDataset, NestedWorkersDataset)]


def use_streams():
    return [len(list(DataLoader(cls()))) for cls in (SeededStream, ShardedStream)]


def use_zipped_loaders():
    batches = zip(DataLoader(WorkerCountDataset(), shuffle=True), DataLoader(WorkerCountDataset()), strict=True)
    return [batch.item() for batch in next(batches)]


def use_shuffled_loader_in_eval_mode():
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in DataLoader(WorkerCountDataset(), shuffle=True):
        optimizer.step()
    model.eval()
    return get_first_sample(DataLoader(WorkerCountDataset(), shuffle=True))


def use_loader_without_grad():
    with torch.no_grad():
        return get_first_sample(DataLoader(WorkerCountDataset()))


if __name__ == "__main__":
    install_hooks()
    run_scenario(globals())
