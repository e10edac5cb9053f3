"""Record a job that decodes a whole video per sample and keeps six frames. Usage: naive_pyav.py VIDEO"""

import sys

import av
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import dldoctor


class ClipDataset(Dataset):
    def __init__(self, video_path):
        self.video_path = video_path

    def __len__(self):
        return 24

    def __getitem__(self, index):
        with av.open(self.video_path) as container:
            frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        return torch.from_numpy(np.stack(frames[:6]))


if __name__ == "__main__":
    for _ in dldoctor.wrap(DataLoader(ClipDataset(sys.argv[1]))):
        pass
