"""Attach targets that do not import dldoctor: `python loader_jobs.py`.

The script forks one job for each name on stdin, so that torch is imported once. A job prints its PID when it
reaches the state under test. All jobs are killed when stdin closes.
"""

import os
import signal
import sys
import time
from functools import partial

import cv2
import loop_jobs
import torch
from torch.utils.data import DataLoader, Dataset, Subset

HANGING_INDEX = 37


class ImageDataset(Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        path = "photo.png"
        image = cv2.imread(path)
        return torch.from_numpy(image[0, 0])


class HangingDataset(ImageDataset):
    def __getitem__(self, index):
        path = f"clips/{index}.mp4"
        if index == HANGING_INDEX:
            print_pid(os.getppid())
            time.sleep(len(path) * 1000)
        return index


class UnpicklableSample:
    def __reduce__(self):
        print_pid(os.getppid())
        raise TypeError


def load_images(worker_count, start_method=None):
    validation_loader = DataLoader(range(3), num_workers=3, persistent_workers=True)
    list(validation_loader)
    loader = DataLoader(ImageDataset(), batch_size=4, num_workers=worker_count, multiprocessing_context=start_method)
    for step, _ in enumerate(loader):
        if step == 1:
            print_pid(os.getpid())


def load_hanging_sample():
    list(DataLoader(Subset(HangingDataset(), range(99)), batch_size=4, num_workers=2))


def load_unpicklable_batch():
    list(DataLoader([UnpicklableSample()], num_workers=1, collate_fn=list))


def print_pid(pid):
    os.write(1, b"%d\n" % pid)


JOBS = {
    "images_0_workers": partial(load_images, 0),
    "images_2_workers": partial(load_images, 2),
    "images_forkserver": partial(load_images, 2, "forkserver"),
    "hanging_sample": load_hanging_sample,
    "unpicklable_batch": load_unpicklable_batch,
    "no_loader": loop_jobs.train_without_loader,
    "feeder_thread": loop_jobs.train_with_feeder_thread,
    "loop_preprocessing": loop_jobs.train_with_preprocessing,
    "slow_logging": loop_jobs.train_with_slow_logging,
}

if __name__ == "__main__":
    assert os.getpgid(0) == os.getpid(), "this script kills its process group, so start it in a new session"
    torch.multiprocessing.set_start_method("fork")
    print_pid(os.getpid())
    for job_name in sys.stdin:
        if os.fork() == 0:
            try:
                JOBS[job_name.strip()]()
            finally:
                os.killpg(0, signal.SIGKILL)  # Otherwise a test would block on the output of a failed job.
    os.killpg(0, signal.SIGKILL)
