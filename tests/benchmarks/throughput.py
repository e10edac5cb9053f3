"""Measure how much recording reduces the throughput of CPU-bound training jobs with one worker.

python -m tests.benchmarks.throughput [DATASET...] [--seconds N] [--pairs N]

Runs of one job differ by 3% from minute to minute, so a baseline job and a recorded job are forked from one process and
run as a pair (see paired_benchmark.py). The "noise" row pairs two baseline jobs.
"""

import argparse
import ctypes
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

import dldoctor
from tests.benchmarks.paired_benchmark import swap_cores_while
from tests.benchmarks.throughput_datasets import DATASETS, write_files

NOISE_NAME = "noise"
STEADY_START_S = 30
# glibc's mallopt() parameters.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
FORK_CONTEXT = multiprocessing.get_context("fork")


class MeasurementWindow(NamedTuple):
    start_s: int
    end_s: int


EARLY_WINDOW = MeasurementWindow(0, 10)


def run_job(is_recorded, dataset, windows, start_barrier, connection):
    """Train on `dataset`, then send the interpolated number of batches in each of `windows` through `connection`."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    loader = DataLoader(dataset, dataset.batch_size, num_workers=1, multiprocessing_context=FORK_CONTEXT)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    if is_recorded:
        dldoctor.wrap(loader)
    start_barrier.wait()
    start_time = time.perf_counter()
    arrival_times_s = [0.0]
    for _ in loader:
        optimizer.zero_grad()
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
        arrival_times_s.append(time.perf_counter() - start_time)
        if arrival_times_s[-1] > windows[-1].end_s:
            break
    start_counts, end_counts = np.interp(windows, arrival_times_s, np.arange(len(arrival_times_s))).T
    connection.send(end_counts - start_counts)


def run_pair(recording_flags, dataset, windows):
    """Run one job for each of the two `recording_flags`, and return each job's batch counts for `windows`."""
    start_barrier = FORK_CONTEXT.Barrier(3)
    processes = []
    receivers = []
    for is_recorded in recording_flags:
        receiver, sender = FORK_CONTEXT.Pipe()
        process = FORK_CONTEXT.Process(target=run_job, args=(is_recorded, dataset, windows, start_barrier, sender))
        process.start()
        processes.append(process)
        receivers.append(receiver)
    start_barrier.wait()
    swap_cores_while([process.pid for process in processes], lambda: any(process.is_alive() for process in processes))
    exit_codes = [process.exitcode for process in processes]
    assert not any(exit_codes), f"a job failed: exit codes {exit_codes}"
    return [receiver.recv() for receiver in receivers]


def measure_throughput_change(name, dataset, is_recorded, args):
    """Print the throughput of a job on `dataset`, recorded if `is_recorded`, relative to a baseline job."""
    windows = [EARLY_WINDOW]
    if args.seconds > STEADY_START_S:
        windows.append(MeasurementWindow(STEADY_START_S, args.seconds))
    baseline_counts = np.empty((args.pairs, len(windows)))
    job_counts = np.empty_like(baseline_counts)
    for index in range(args.pairs):
        # Alternate the start order, so that it cannot bias the result.
        if index % 2 == 0:
            baseline_counts[index], job_counts[index] = run_pair([False, is_recorded], dataset, windows)
        else:
            job_counts[index], baseline_counts[index] = run_pair([is_recorded, False], dataset, windows)

    row = f"{name:<12}{EARLY_WINDOW.end_s / baseline_counts[:, 0].mean() * 1e3:4.0f} ms per batch"
    for window, changes in zip(windows, (job_counts / baseline_counts - 1).T, strict=True):
        standard_error = statistics.stdev(changes) / args.pairs**0.5
        row += f"; {window.start_s} to {window.end_s} s: {changes.mean():+.2%} (standard error {standard_error:.2%})"
    print(row, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=[*DATASETS, NOISE_NAME])
    parser.add_argument("--seconds", type=int, default=60, help="duration of each job")
    parser.add_argument("--pairs", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()  # The first step imports modules for seconds.
    # Make malloc retain freed memory. How often it trims the heap is random, and changes throughput by up to 5%.
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 1 << 28)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 25)
    with tempfile.TemporaryDirectory() as directory:
        os.environ["DLDOCTOR_DIR"] = directory
        write_files(Path(directory))
        for name in args.names or [*DATASETS, NOISE_NAME]:
            dataset = DATASETS.get(name, DATASETS["video"])(Path(directory))
            measure_throughput_change(name, dataset, name != NOISE_NAME, args)
    print("Targets: within 2% in the first 10 s, and within 0.5% after 30 s")


if __name__ == "__main__":
    main()
