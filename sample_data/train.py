"""A short video job with a wrapped loader. The report is printed at exit."""

from pathlib import Path

import av
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import dldoctor

CLIP_PATHS = sorted(Path(__file__).parent.glob("clips/*.mp4"))


class Clips(Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, index):
        label = index % len(CLIP_PATHS)
        with av.open(str(CLIP_PATHS[label])) as container:
            frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        clip = torch.from_numpy(np.stack(frames[:4]))
        return clip[:, :224, :224].float() / 255, label


if __name__ == "__main__":
    loader = dldoctor.wrap(DataLoader(Clips(), batch_size=2, shuffle=True, num_workers=2))
    model = torch.nn.Sequential(torch.nn.Conv3d(4, 8, (7, 7, 3), stride=4), torch.nn.AdaptiveAvgPool3d(1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for clips, labels in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(clips).flatten(1), labels).backward()
        optimizer.step()
