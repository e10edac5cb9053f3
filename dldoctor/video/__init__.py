"""Read selected frames from a video without decoding the whole file."""

import operator
import os
from collections.abc import Iterable
from typing import SupportsIndex

from dldoctor.errors import InputError
from dldoctor.video.backends import BACKENDS, Backend, FrameSize, PyAV
from dldoctor.video.decoding import pyav_reader
from dldoctor.video.decoding.container import open_video
from dldoctor.video.decoding.conversion import Pixels
from dldoctor.video.errors import FrameIndexError, VideoError, create_index_error, summarize_error

__all__ = ["FrameIndexError", "VideoError", "count_frames", "read_frames"]


def read_frames(
    path: str | os.PathLike[str],
    indices: Iterable[SupportsIndex],
    backend: str = "pyav",
    short_side: int | None = None,
) -> Pixels:
    """Return the frames at `indices` as a uint8 RGB array of shape [T, H, W, 3], with the display rotation applied.

    Args:
        path: A local video file.
        indices: Frame indices in a sequential decode. They may be unordered, repeated or negative.
        backend: The decoder. "pyav" is frame-exact. "decord", "torchcodec" and "opencv" return incorrect frames
            for some files, which `dldoctor backends` detects.
        short_side: Length of the output's shorter side in pixels, or None for the source size.
            The aspect ratio is preserved.

    Raises:
        FrameIndexError: An index is out of range.
        VideoError: The file is missing, empty, truncated or corrupt, or has no video stream.
    """
    path = os.fsdecode(path)
    if backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}; choose from {', '.join(BACKENDS)}")
    if short_side is not None:
        short_side = operator.index(short_side)
        if short_side < 1:
            raise ValueError(f"short_side must be at least 1, or None, not {short_side}")
    frame_indices = _normalize_indices(path, list(indices))
    if not frame_indices:
        return read_frames(path, [0], backend, short_side)[:0]
    reader = BACKENDS[backend]
    if isinstance(reader, PyAV):
        return reader.read_scaled_clip(path, frame_indices, short_side)
    return _read_with_backend(reader, path, frame_indices, short_side)


def count_frames(path: str | os.PathLike[str]) -> int:
    """Return the number of frames in a sequential decode of `path`, which often differs from the header's count."""
    return pyav_reader.count_frames(os.fsdecode(path))


def _normalize_indices(path: str, indices: list[SupportsIndex]) -> list[int]:
    """Convert `indices` to non-negative integers. Negative values count from the end of the video at `path`."""
    if not indices:
        return []
    index_type = getattr(indices[0], "dtype", type(indices[0]))
    if "bool" in str(index_type):  # Booleans would be accepted as the indices 0 and 1.
        raise TypeError("indices must be integers, not a boolean mask; pass numpy.flatnonzero(mask)")
    int_indices = [operator.index(index) for index in indices]
    min_index = min(int_indices)
    if min_index >= 0:
        return int_indices
    frame_count = count_frames(path)
    if min_index < -frame_count:
        raise create_index_error(path, min_index, frame_count)
    return [index + frame_count if index < 0 else index for index in int_indices]


def _read_with_backend(backend: Backend, path: str, indices: list[int], short_side: int | None) -> Pixels:
    """Read `indices` with a third-party `backend`, and convert its exceptions to `VideoError`."""
    with open_video(path, headers_only=True):  # These libraries read a truncated file as a shorter video.
        pass
    if not backend.is_installed():
        raise InputError(f"the {backend.name} backend is not installed; pip install {backend.package}")
    size = None
    if short_side:
        height, width = PyAV().read_scaled_clip(path, [0], short_side).shape[1:3]
        size = FrameSize(width, height)
    try:
        return backend.read_clip(os.path.abspath(path), indices, size)
    except Exception as error:
        frame_count = count_frames(path)
        if max(indices) >= frame_count:
            raise create_index_error(path, max(indices), frame_count) from error
        cause = summarize_error(error)
        raise VideoError(f"{path}: {backend.name} cannot read it ({cause}); use the pyav backend") from error
