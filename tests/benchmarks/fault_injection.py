"""Training jobs with one injected cause each. "fixed" applies the fix that the report recommends.

Usage: fault_injection.py JOB [fixed]

JOB selects the function `create_<JOB>_job`. The script prints the mean step time in seconds.
"""

import gc
import io
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, DistributedSampler

IS_FIXED = sys.argv[2:] == ["fixed"]
CLIP_PATH = "clips/clip0.mp4"
IMAGE_HEIGHTS = {"small.jpg": 256, "small.png": 256, "large.jpg": 1200, "huge.png": 2400}
leaked_arrays = []


class TrainingJob(NamedTuple):
    loader: DataLoader
    compute_s: float
    simulate_compute: Callable[[float], None] = time.sleep
    epoch_count: int = 1


class FunctionDataset(Dataset):
    def __init__(self, load_sample, length):
        self.load_sample = load_sample
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.load_sample(index)


def create_loader(load_sample, length, batch_size=1, num_workers=2, **options):
    """Return a DataLoader over `length` calls of `load_sample`. $WORKERS overrides `num_workers`."""
    num_workers = int(os.environ.get("WORKERS", num_workers))
    return DataLoader(FunctionDataset(load_sample, length), batch_size, num_workers=num_workers, **options)


def load_image(_index, file="small.jpg"):
    return torch.from_numpy(np.array(Image.open(file).convert("RGB").resize((224, 224))))


def load_clip_from_all_frames(_index):
    with av.open(CLIP_PATH) as container:
        container.streams.video[0].thread_count = 1
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    return torch.from_numpy(np.stack(frames[8:12]))


def consume_cpu(seconds):
    deadline = time.thread_time() + seconds
    while time.thread_time() < deadline:
        pass


def create_healthy_images_job():
    return TrainingJob(create_loader(load_image, 400, batch_size=8), compute_s=0.05)


def create_healthy_video_job():
    return TrainingJob(create_loader(load_clip_from_all_frames, 30), compute_s=0.1)


def create_healthy_oversubscribed_job():
    """Use more workers than cores. They are mostly idle, so the training process still gets a full core."""
    loader = create_loader(load_image, 1200, batch_size=8, num_workers=8)
    return TrainingJob(loader, compute_s=0.03, simulate_compute=consume_cpu)


def create_too_few_workers_job():
    loader = create_loader(load_image, 1600, batch_size=32, num_workers=2 if IS_FIXED else 0)
    return TrainingJob(loader, compute_s=0.04)


def create_torch_threads_job():
    def load_sample(_index):
        image = torch.rand(3, 256, 256)
        for _ in range(30):
            image = (image * 1.01).sin()
        return image[:, :200, :200].to(torch.uint8)

    def initialize_worker(_worker_id):
        torch.set_num_threads(1 if IS_FIXED else 2)

    return TrainingJob(create_loader(load_sample, 400, batch_size=4, worker_init_fn=initialize_worker), compute_s=0.005)


def create_cores_hidden_job():
    def initialize_worker(_worker_id):
        if not IS_FIXED:
            os.sched_setaffinity(0, [0])

    return TrainingJob(create_loader(load_image, 1600, batch_size=32, worker_init_fn=initialize_worker), compute_s=0.01)


def create_slow_storage_job():
    def load_sample(index):
        if not IS_FIXED:
            receiver, sender = socket.socketpair()
            with receiver, sender:
                threading.Timer(0.02, sender.send, [b"x"]).start()
                receiver.recv(1)
        return load_image(index, io.BytesIO(Path("small.jpg").read_bytes()))

    return TrainingJob(create_loader(load_sample, 300, batch_size=4), compute_s=0.02)


def create_wasted_decode_job():
    from dldoctor.video import read_frames

    def load_clip(_index):
        return torch.from_numpy(read_frames(CLIP_PATH, range(8, 12)))

    return TrainingJob(create_loader(load_clip if IS_FIXED else load_clip_from_all_frames, 160), compute_s=0.004)


def create_oversized_source_job():
    file = "small.jpg" if IS_FIXED else "large.jpg"
    return TrainingJob(create_loader(lambda index: load_image(index, file), 400, batch_size=4), compute_s=0.01)


def create_slow_decode_job():
    file = "small.jpg" if IS_FIXED else "small.png"
    return TrainingJob(create_loader(lambda index: load_image(index, file), 1600, batch_size=16), compute_s=0.01)


def create_slow_augment_job():
    full_image = torch.ones(720, 960, 3, dtype=torch.uint8)

    def load_sample(_index):
        image = full_image[:160, :160] if IS_FIXED else full_image
        return (image.float() / 255).pow(1.2).sin()[:160, :160]

    return TrainingJob(create_loader(load_sample, 600, batch_size=8), compute_s=0.01)


def create_slow_collate_job():
    def collate_samples(samples):
        if IS_FIXED:
            return torch.nn.utils.rnn.pad_sequence(samples, batch_first=True)
        batch = torch.zeros(len(samples), 400)
        for row, sample in enumerate(samples):
            for column, token in enumerate(sample):
                batch[row, column] = token
        return batch

    loader = create_loader(lambda index: torch.ones(300 + index % 100), 2000, batch_size=32, collate_fn=collate_samples)
    return TrainingJob(loader, compute_s=0.006)


def create_slow_line_job():
    def load_sample(index):
        if not IS_FIXED:
            gc.collect()
        return load_image(index)

    return TrainingJob(create_loader(load_sample, 60), compute_s=0.02)


def create_slow_handoff_job():
    def collate_samples(samples):
        return torch.stack(samples) if IS_FIXED else samples

    loader = create_loader(lambda _: torch.ones(64), 128 * 50, batch_size=128, collate_fn=collate_samples)
    return TrainingJob(loader, compute_s=0.01)


def create_slow_samples_job():
    def load_sample(index):
        is_outlier = index % 37 == 9 and not IS_FIXED
        return load_image(index, "huge.png" if is_outlier else "small.jpg")

    return TrainingJob(create_loader(load_sample, 600, batch_size=4), compute_s=0.01)


def create_epoch_startup_job():
    loader = create_loader(load_image, 40, batch_size=4, multiprocessing_context="spawn", persistent_workers=IS_FIXED)
    return TrainingJob(loader, compute_s=0.02, epoch_count=3)


def create_memory_growth_job():
    def load_sample(index):
        array = np.ones(10**7, np.uint8)
        if not IS_FIXED:
            leaked_arrays.append(array)
        return load_image(index)

    return TrainingJob(create_loader(load_sample, 150), compute_s=0.04)


def create_hang_job():
    def load_sample(index):
        if index == 40 and not IS_FIXED:
            threading.Event().wait(float(os.environ["HANG_S"]))
        return load_image(index)

    return TrainingJob(create_loader(load_sample, 60), compute_s=0.02)


def create_unsharded_data_job():
    dataset = FunctionDataset(load_image, 640)
    sampler = DistributedSampler(dataset) if IS_FIXED else None
    return TrainingJob(DataLoader(dataset, batch_size=8, sampler=sampler, num_workers=1), compute_s=0.04)


def create_straggler_rank_job():
    def load_sample(index):
        is_straggler = torch.distributed.get_rank() == 1 and not IS_FIXED
        time.sleep(0.02 if is_straggler else 0)
        return load_image(index)

    dataset = FunctionDataset(load_sample, 400)
    loader = DataLoader(dataset, batch_size=4, sampler=DistributedSampler(dataset), num_workers=1)
    return TrainingJob(loader, compute_s=0.03)


def write_media(directory):
    """Write the clip and the images that the jobs read to `directory`."""
    from dldoctor.demo.clips import write_clips

    write_clips(directory / "clips", clip_count=1, frame_count=120, height=256, width=340)
    texture = Image.fromarray(np.random.default_rng(0).integers(0, 255, (128, 170, 3), np.uint8))
    for name, height in IMAGE_HEIGHTS.items():
        texture.resize((height * 4 // 3, height)).save(directory / name, compress_level=1)


def main():
    torch.multiprocessing.set_start_method("fork")  # The jobs' closures cannot be pickled.
    torch.set_num_threads(1)
    model = torch.nn.Linear(4, 1)
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    job = globals()[f"create_{sys.argv[1]}_job"]()
    step_end_times = []
    for _ in range(job.epoch_count):
        for _batch in job.loader:
            job.simulate_compute(job.compute_s)
            model(torch.ones(4)).sum().backward()
            optimizer.step()
            step_end_times.append(time.perf_counter())
    warmup_step_count = max(2, 2 * job.loader.num_workers)
    print(np.diff(step_end_times[warmup_step_count - 1 :]).mean())


if __name__ == "__main__":
    main()
