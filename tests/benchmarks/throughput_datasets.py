"""The CPU-bound datasets of the throughput benchmark. Each stresses the stack sampler in a different way."""

from concurrent.futures import ThreadPoolExecutor

import av
import h5py
import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

from tests.helpers.processes import ROOT

CLIP_PATH = ROOT / "sample_data/clips/clip0.mp4"


class BenchmarkDataset(Dataset):
    """`directory` holds the files that `write_files` created."""

    batch_size = 16

    def __init__(self, directory):
        self.directory = directory

    def __len__(self):
        return 10_000_000


class VideoDataset(BenchmarkDataset):
    batch_size = 2

    def __getitem__(self, index):
        with av.open(CLIP_PATH) as container:
            container.streams.video[0].thread_count = 1
            frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        return torch.from_numpy(np.stack(frames[::8]))[:, :112, :112].float() / 255


class ImageDataset(BenchmarkDataset):
    def __getitem__(self, index):
        image = Image.open(self.directory / "image.jpg").convert("RGB").resize((224, 224), Image.BILINEAR)
        return torch.from_numpy(np.array(image)).permute(2, 0, 1).float() / 255


class PythonDataset(BenchmarkDataset):
    def __getitem__(self, index):
        words = [f"word{(index + offset) % 997}" for offset in range(8000)]
        token_ids = [sum(map(ord, word)) for word in words]
        return torch.tensor(token_ids[:128])


class H5pyDataset(BenchmarkDataset):
    batch_size = 8

    def __getitem__(self, index):
        with h5py.File(self.directory / "features.h5") as file:
            return torch.tensor(file["features"])


class ThreadPoolDataset(ImageDataset):
    pool = None

    def __getitems__(self, indices):
        self.pool = self.pool or ThreadPoolExecutor(4)
        return list(self.pool.map(self.__getitem__, indices))


DATASETS = {
    "video": VideoDataset,
    "image": ImageDataset,
    "python": PythonDataset,
    "h5py": H5pyDataset,
    "thread-pool": ThreadPoolDataset,
}


def write_files(directory):
    generator = np.random.default_rng(0)
    pixels = generator.integers(0, 256, (48, 64, 3), np.uint8)
    Image.fromarray(pixels).resize((640, 480), Image.BICUBIC).save(directory / "image.jpg", quality=90)
    with h5py.File(directory / "features.h5", "w") as file:
        file["features"] = generator.random((256, 256), np.float32)
