"""Train on two gloo ranks. Usage: rank_jobs.py CASE [--wrap] [--start-method METHOD]

With --start-method the script starts both ranks itself. Otherwise it is one rank of an external launcher.
"""

import argparse
import os

import torch
import torch.distributed as dist
from common import SlowDataset, train
from torch.utils.data import DataLoader, DistributedSampler

WORLD_SIZE = 2


class NoisyDataset(SlowDataset):
    def __getitem__(self, index):
        return super().__getitem__(index) + torch.rand(2)


class SelfShardingDataset(SlowDataset):
    def __getitem__(self, index):
        return super().__getitem__(index * dist.get_world_size() + dist.get_rank())


class ListDataset(SlowDataset):
    def __init__(self, items):
        super().__init__(len(items))
        self.items = items

    def __getitem__(self, index):
        return super().__getitem__(self.items[index])


def create_loader(case, rank):
    match case:
        case "identical" | "tensor_parallel":
            return DataLoader(SlowDataset(16))
        case "shuffled":
            return DataLoader(NoisyDataset(16), shuffle=True)
        case "self_sharding":
            return DataLoader(SelfShardingDataset(16))
        case "sliced":
            return DataLoader(ListDataset(list(range(32))[rank::WORLD_SIZE]))
        case "straggler":
            dataset = SlowDataset(48, 0.06 if rank == 1 else 0.002)
            return DataLoader(dataset, sampler=DistributedSampler(dataset), num_workers=1)
    raise ValueError(f"unknown case {case!r}")


def create_model(case):
    if case != "tensor_parallel":
        return torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    return parallelize_module(torch.nn.Linear(2, 2), init_device_mesh("cpu", (WORLD_SIZE,)), ColwiseParallel())


def train_rank(rank, args):
    """Train as `rank`, or as the rank that the environment specifies if `rank` is None."""
    early_loader = None
    if args.case == "peek":
        early_loader = DataLoader(SlowDataset(16), num_workers=1, persistent_workers=True)
        next(iter(early_loader))
    if rank is None:
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=WORLD_SIZE)
    torch.manual_seed(dist.get_rank())
    loader = early_loader or create_loader(args.case, dist.get_rank())
    if args.wrap:
        import dldoctor

        dldoctor.wrap(loader)
    train(loader, 0.01, model=create_model(args.case))
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("case")
    parser.add_argument("--wrap", action="store_true")
    parser.add_argument("--start-method")
    args = parser.parse_args()
    if args.start_method:
        torch.multiprocessing.start_processes(train_rank, (args,), WORLD_SIZE, start_method=args.start_method)
    else:
        train_rank(None, args)


if __name__ == "__main__":
    main()
