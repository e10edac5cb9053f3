"""A Kinetics-style job that does not import dldoctor. `--crop-first` applies the fix."""

import itertools
import os
import sys
import time
from pathlib import Path

import av
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

CLIP_PATHS = sorted(Path(__file__).parent.glob("clips/*.mp4"))
CROP_FIRST = "--crop-first" in sys.argv


def jitter(clip: torch.Tensor) -> torch.Tensor:
    clip = (clip.float() / 255).pow(0.8 + 0.4 * torch.rand(1))
    grey = clip.mean(dim=-1, keepdim=True)
    clip = grey + (clip - grey) * (0.6 + 0.8 * torch.rand(1))
    return ((clip - clip.mean()) * 1.1 + clip.mean()).clamp(0, 1)


def crop(clip: torch.Tensor) -> torch.Tensor:
    top, left = torch.randint(200, (2,)).tolist()
    return clip[:, top : top + 112, left : left + 112]


class Kinetics(Dataset[tuple[torch.Tensor, int]]):
    def __len__(self) -> int:
        return 10_000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        label = index % len(CLIP_PATHS)
        with av.open(str(CLIP_PATHS[label])) as container:
            container.streams.video[0].thread_count = 1
            decoded_frames = itertools.islice(container.decode(video=0), 8)
            frames = np.stack([frame.to_ndarray(format="rgb24") for frame in decoded_frames])
        clip = torch.from_numpy(frames)
        if CROP_FIRST:
            return jitter(crop(clip)), label
        return crop(jitter(clip)), label


class Model(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        time.sleep(0.025)  # Simulates a real model's compute time on an accelerator.
        return super().forward(input[:, 0].mean(dim=(1, 2)))


def main() -> None:
    torch.set_num_threads(1)
    start_method = "fork" if sys.platform == "linux" else None  # A fork server would import torch again.
    num_workers = min(os.cpu_count() or 1, 2)
    loader = DataLoader(
        Kinetics(), batch_size=2, shuffle=True, num_workers=num_workers, multiprocessing_context=start_method
    )
    model = Model(3, len(CLIP_PATHS))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for clips, labels in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(clips), labels).backward()
        optimizer.step()
        print("step", flush=True)


if __name__ == "__main__":
    main()
