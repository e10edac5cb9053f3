"""The job of the attach benchmark: `python video_job.py pyav|decord`, in a directory that holds clip.mp4.

It appends its decode and augment times to stage_times.txt, and the end time of each step to step_times.txt.
"""

import os
import sys
import time

import av
import numpy as np
import torch
from decord import VideoReader
from torchvision.transforms import v2


def append_row(path, *values):
    with open(path, "a") as file:
        print(time.time(), *values, file=file)


class ClipDataset(torch.utils.data.Dataset):
    transform = v2.Compose(
        [v2.ToDtype(torch.float32, scale=True), v2.ColorJitter(0.4, 0.4, 0.4, 0.1), v2.RandomCrop(112)]
    )

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        start_time = time.perf_counter()
        if sys.argv[1] == "pyav":
            with av.open("clip.mp4") as container:
                frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
            decode_end_time = time.perf_counter()
            clip = torch.from_numpy(np.stack(frames[:8])).float() / 255
            clip = clip[:, :112, :112].clone()
        else:
            frames = VideoReader("clip.mp4", num_threads=1).get_batch(range(8)).asnumpy()
            decode_end_time = time.perf_counter()
            clip = self.transform(torch.from_numpy(frames).permute(0, 3, 1, 2))
        append_row("stage_times.txt", decode_end_time - start_time, time.perf_counter() - decode_end_time)
        return clip


if __name__ == "__main__":
    for _ in torch.utils.data.DataLoader(ClipDataset(), num_workers=os.cpu_count(), multiprocessing_context="fork"):
        time.sleep(0.002)
        append_row("step_times.txt")
