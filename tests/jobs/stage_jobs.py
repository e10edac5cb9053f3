"""Jobs for test_stages.py. Usage: stage_jobs.py SCENARIO [ARGS]

Each workload is the body of one sample. `load_workloads` gives each its own loader, named after the workload.
"""

import copy
import gc
import itertools
import os
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import av
import cv2
import decord
import numpy as np
import soundfile
import torch
import torchvision
from common import SlowDataset, run_scenario, train
from cv2 import imread
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset
from torchvision import transforms

import dldoctor

CLIP = str(Path(__file__).parents[2] / "sample_data" / "clips" / "clip0.mp4")
PIXELS = np.random.default_rng(0).integers(0, 255, (600, 800, 3), np.uint8)
MIN_SAMPLE_COUNT = 4
MIN_WORKLOAD_S = 0.5

Image.fromarray(PIXELS).save("photo.png")
Image.fromarray(PIXELS).save("photo.jpg")
soundfile.write("sound.flac", np.random.default_rng(0).uniform(-1, 1, 400_000), 16000)
LOADED_IMAGE = Image.open("photo.jpg")
LOADED_IMAGE.load()


class Blur:
    def __call__(self, pixels):
        return cv2.medianBlur(pixels, 9)


def hash_words(_sample):
    return sum(hash(str(word)) % 7 for word in range(40_000))


CROP_TRANSFORM = transforms.Compose([transforms.CenterCrop(8), transforms.ToTensor()])
CLASS_TRANSFORM = transforms.Compose([Blur(), lambda pixels: pixels[:8, :8]])
FUNCTION_TRANSFORM = transforms.Compose([hash_words])


# The classifier also considers the names of the user's functions. Keep words such as "read" and "blur" out of a
# workload's name unless the name is what it tests.
def use_pyav_container():
    with av.open(CLIP) as container:
        for _frame in container.decode(video=0):
            pass


def use_pyav_packets():
    frames = []
    with av.open(CLIP) as container:
        for packet in container.demux(video=0):
            frames += [frame.to_ndarray(format="rgb24") for frame in packet.decode()]
    return frames[0]


def use_pyav_codec():
    with av.open(CLIP) as container:
        codec = container.streams.video[0].codec_context
        for packet in container.demux(video=0):
            codec.decode(packet)


def use_decord():
    return decord.VideoReader(CLIP, num_threads=1).get_batch(range(8)).asnumpy()


def use_opencv_image():
    return imread("photo.jpg")


def use_opencv_video():
    capture = cv2.VideoCapture(CLIP)
    while capture.read()[0]:
        pass


def use_lazy_pil():
    return CROP_TRANSFORM(Image.open("photo.png"))


def use_torchvision_io():
    return torchvision.io.decode_image(torchvision.io.read_file("photo.jpg"))


def use_soundfile():
    return soundfile.read("sound.flac")[0]


def run_ffmpeg():
    subprocess.run(["ffmpeg", "-v", "quiet", "-i", CLIP, "-f", "null", "-"], capture_output=True)


def use_opencv_in_threads():
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(imread, ["photo.png"] * 2))


def resize_opened_image():
    return LOADED_IMAGE.resize((300, 300))


def compose_class():
    return CLASS_TRANSFORM(PIXELS)


def compose_function():
    return FUNCTION_TRANSFORM(None)


def use_inline_numpy():
    return (PIXELS / 255 - 0.5) * 2


def use_inline_torch():
    return torch.from_numpy(PIXELS).float().sin()


def fetch_with_backoff():
    """Sleep. Here the function's name is the only evidence of the stage."""
    time.sleep(0.01)


def wait_for_socket():
    receiver, sender = socket.socketpair()
    with receiver, sender:
        threading.Timer(0.02, sender.send, [b"x"]).start()
        return receiver.recv(1)


def wait_for_file_in_pyav():
    if not os.path.exists("pipe.wav"):
        os.mkfifo("pipe.wav")
    threading.Timer(0.05, Path("pipe.wav").write_bytes, [b""]).start()
    with suppress(av.FFmpegError):
        av.open("pipe.wav")


def copy_lists():
    copy.deepcopy([[index] for index in range(3000)])


@dldoctor.stage("read")
def use_nested_labels():
    with dldoctor.stage("decode"):
        time.sleep(0.001)
    return np.sort(PIXELS / 255, axis=0)


def use_custom_label():
    with dldoctor.stage("tokenise"):
        hash_words(None)


def use_slow_collate():
    """Do nothing. `load_workloads` pairs this workload with `collate_slowly`."""


def collate_slowly(_samples):
    return len((PIXELS / 255 - 0.5) * 2)


class WorkloadStream(IterableDataset):
    def __init__(self, workload):
        self.workload = workload

    def __iter__(self):
        deadline = time.monotonic() + MIN_WORKLOAD_S
        for sample_count in itertools.count():
            if sample_count >= MIN_SAMPLE_COUNT and time.monotonic() > deadline:
                return
            self.workload()
            yield 0


def load_workloads(*names):
    use_pyav_container()  # The interpreter now has cached lookups of the methods that the workers will hook.
    gc.collect()  # A forked worker that freed this decoder would wait forever for its threads.
    for name in names:
        dataset_class = type(name, (WorkloadStream,), {})
        collate_fn = collate_slowly if name == "use_slow_collate" else len
        list(DataLoader(dataset_class(globals()[name]), num_workers=1, collate_fn=collate_fn))


class HalfDecodeDataset(SlowDataset):
    """A dataset that decodes a clip and then computes for the same duration."""

    def __getitem__(self, index):
        start_time = time.perf_counter()
        use_pyav_container()
        decode_s = time.perf_counter() - start_time
        while time.perf_counter() < start_time + 2 * decode_s:
            np.sort(np.ones(10_000))
        return torch.zeros(4, 3, 16, 16)


def train_on_clips():
    train(DataLoader(HalfDecodeDataset(150), num_workers=1), compute_s=0)


if __name__ == "__main__":
    run_scenario(globals())
