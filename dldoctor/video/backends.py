"""One adapter per decoding library. An adapter imports its library on the first read."""

from collections import defaultdict
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import av
import numpy as np

from dldoctor.video.decoding import pyav_reader
from dldoctor.video.decoding.container import METADATA_OPTIONS
from dldoctor.video.decoding.conversion import FrameConverter, Pixels


class FrameSize(NamedTuple):
    width: int
    height: int


class Backend:
    name: str  # Value of the `backend` argument and of `--only`.
    label: str  # Name in reports.
    module: str  # Import name of the library.
    package: str  # Distribution name for `pip install`.
    # A baseline reproduces typical untuned code. In a tie, any other backend is preferred.
    is_baseline = False
    decodes_whole_video = False

    def read_clip(self, path: str, indices: list[int], size: FrameSize | None) -> Pixels:
        """Return the RGB frames at non-negative `indices`, in display orientation and resized to `size` if given."""
        raise NotImplementedError

    def is_installed(self) -> bool:
        return find_spec(self.module) is not None


class PyAV(Backend):
    name = "pyav"
    label = "PyAV dldoctor"
    module = "av"
    package = "av"

    def read_clip(self, path: str, indices: list[int], size: FrameSize | None) -> Pixels:
        return self.read_scaled_clip(path, indices, min(size) if size else None)

    def read_scaled_clip(self, path: str, indices: list[int], short_side: int | None) -> Pixels:
        """Return the frames at `indices`, scaled so that the shorter side has `short_side` pixels."""
        clip_indices = defaultdict(list)
        for clip_index, frame_index in enumerate(indices):
            clip_indices[frame_index].append(clip_index)
        converter = None
        for frame_index, frame in pyav_reader.decode_frames(path, sorted(clip_indices)):
            if converter is None:
                converter = FrameConverter(frame, short_side)
                clip = np.empty((len(indices), *converter.shape), np.uint8)
            first_index, *duplicate_indices = clip_indices[frame_index]
            converter.convert_frame(frame, out=clip[first_index])
            for clip_index in duplicate_indices:
                clip[clip_index] = clip[first_index]
        return clip


class NaivePyAV(Backend):
    name = "pyav-naive"
    label = "PyAV naive"
    module = "av"
    package = "av"
    is_baseline = True
    decodes_whole_video = True

    def read_clip(self, path: str, indices: list[int], size: FrameSize | None) -> Pixels:
        with av.open(path, **METADATA_OPTIONS) as container:
            frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        return _resize_frames([np.asarray(frames[index], np.uint8) for index in indices], size)


class Decord(Backend):
    name = "decord"
    label = "decord tuned"
    module = "decord"
    package = "decord"

    def read_clip(self, path: str, indices: list[int], size: FrameSize | None) -> Pixels:
        width, height = size or (-1, -1)
        reader = import_module("decord").VideoReader(path, width=width, height=height, num_threads=1)
        batch = reader.get_batch(indices)
        del reader  # Its thread decodes ahead until the reader is destroyed.
        return _convert_decord_batch(batch)


class DefaultDecord(Backend):
    name = "decord-default"
    label = "decord default"
    module = "decord"
    package = "decord"
    is_baseline = True

    def read_clip(self, path: str, indices: list[int], size: FrameSize | None) -> Pixels:
        reader = import_module("decord").VideoReader(path)
        clip = _convert_decord_batch(reader.get_batch(indices))
        return _resize_frames(list(clip), size) if size else clip


class TorchCodec(Backend):
    name = "torchcodec"
    label = "torchcodec"
    module = "torchcodec"
    package = "torchcodec"

    def read_clip(self, path: str, indices: list[int], size: FrameSize | None) -> Pixels:
        decoder = import_module("torchcodec.decoders").VideoDecoder(path, dimension_order="NHWC")
        clip: Pixels = decoder.get_frames_at(indices).data.numpy()
        return _resize_frames(list(clip), size) if size else clip


class OpenCV(Backend):
    name = "opencv"
    label = "OpenCV"
    module = "cv2"
    package = "opencv-python-headless"
    # OpenCV seeks to the keyframe before (target - 16), so a short seek is slower than decoding forward.
    _SEEK_THRESHOLD_FRAMES = 64

    def read_clip(self, path: str, indices: list[int], size: FrameSize | None) -> Pixels:
        cv2 = import_module("cv2")
        capture = cv2.VideoCapture(path, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
        frames = {}
        next_index = 0
        try:
            for index in sorted(set(indices)):
                if index - next_index > self._SEEK_THRESHOLD_FRAMES:
                    capture.set(cv2.CAP_PROP_POS_FRAMES, index)
                    next_index = index
                while next_index <= index:
                    if not capture.grab():
                        raise RuntimeError(f"cannot grab frame {next_index}")
                    next_index += 1
                _, frame = capture.retrieve()
                if size:
                    frame = cv2.resize(frame, size)
                frames[index] = cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
        finally:
            capture.release()
        return np.stack([frames[index] for index in indices])


BACKENDS = {
    backend.name: backend for backend in (NaivePyAV(), PyAV(), DefaultDecord(), Decord(), TorchCodec(), OpenCV())
}


def _convert_decord_batch(batch: Any) -> Pixels:
    """Convert `batch` to a NumPy array. It is a framework tensor if the job has called `decord.bridge.set_bridge`."""
    return np.asarray(batch.asnumpy() if hasattr(batch, "asnumpy") else batch)


def _resize_frames(frames: list[Pixels], size: FrameSize | None) -> Pixels:
    """Stack `frames`, resized to `size` if given.

    Uses the fastest installed resize, so that the benchmark does not penalize a library that has no scaler.
    """
    if size is None:
        return np.stack(frames)
    if find_spec("cv2"):
        resize = import_module("cv2").resize
        return np.stack([resize(frame, size) for frame in frames])
    torch = import_module("torch")
    channels_last = torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(channels_last, (size.height, size.width), mode="bilinear")
    return np.ascontiguousarray(resized.permute(0, 2, 3, 1).numpy())
