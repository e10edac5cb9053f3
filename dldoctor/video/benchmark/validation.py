"""Validate a backend's frames against a sequential reference decode."""

import os
import time
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dldoctor.video.backends import FrameSize
from dldoctor.video.benchmark.results import Fault, FaultKind, Video
from dldoctor.video.decoding.container import open_video
from dldoctor.video.decoding.conversion import CHANNEL_COUNT, FrameConverter, Pixels
from dldoctor.video.decoding.pyav_reader import count_frames, decode_sequentially
from dldoctor.video.errors import create_index_error

Thumbnails = NDArray[np.float32]

_THUMBNAIL_SIZE = 24
_COARSE_THUMBNAIL_SIZE = 4
# The rows of a larger frame are subsampled to about this size before averaging.
_SUBSAMPLED_SIZE = 224
_MAX_REFERENCE_FRAMES = 3000
_MAX_PRELOAD_BYTES = 1 << 30
_PRELOAD_CHUNK_BYTES = 1 << 20
_MIN_FRAMES_FOR_BIAS = 5
# A frame is incorrect if its error against the requested frame exceeds this multiple of that against the nearest.
_MAX_ERROR_RATIO = 2
# Tolerances in 8-bit levels. Libraries differ in scaling and color rounding, which is not a fault.
_BRIGHTNESS_TOLERANCE = 2.0
_RMS_TOLERANCE = 0.5
_RMS_TOLERANCE_WITHOUT_BIAS = 0.25
_PIXEL_ERROR_TOLERANCE = 5.0


@dataclass
class ReferenceDecode:
    video: Video
    output_size: FrameSize
    has_variable_size: bool
    thumbnails: Thumbnails
    decode_s: float


def decode_reference(path: str, short_side: int | None, time_limit_s: float, min_frames: int) -> ReferenceDecode:
    """Decode `path` sequentially to thumbnails. Stop after `time_limit_s`, but not before `min_frames` frames."""
    start_time = time.perf_counter()
    converter = None
    thumbnails = []
    frame_sizes = set()
    keyframe_count = 0
    is_partial = False
    for frame in decode_sequentially(path):
        if converter is None:
            converter = FrameConverter(frame, short_side)
            height, width, _ = FrameConverter(frame, None).shape
        thumbnails.append(compute_thumbnail(converter.convert_frame(frame)))
        frame_sizes.add((frame.width, frame.height))
        if frame.key_frame:
            keyframe_count += 1
        is_over_limit = time.perf_counter() - start_time > time_limit_s or len(thumbnails) >= _MAX_REFERENCE_FRAMES
        if is_over_limit and len(thumbnails) >= min_frames:
            is_partial = True
            break
    if converter is None:
        raise create_index_error(path, index=0, frame_count=0)
    decode_s = time.perf_counter() - start_time

    with open_video(path, headers_only=True) as (_, stream):
        codec = stream.codec_context.codec.canonical_name
    frame_count = len(thumbnails)
    if is_partial:
        _preload_page_cache(path)
        frame_count = count_frames(path)
    video = Video(
        path=path,
        codec=codec,
        width=width,
        height=height,
        bytes=os.path.getsize(path),
        frames=frame_count,
        frames_used=len(thumbnails),
        keyframe_interval=len(thumbnails) / max(keyframe_count, 1),
    )
    return ReferenceDecode(
        video=video,
        output_size=FrameSize(width=converter.shape[1], height=converter.shape[0]),
        has_variable_size=len(frame_sizes) > 1,
        thumbnails=np.stack(thumbnails),
        decode_s=decode_s,
    )


def compute_thumbnail(frame: Pixels) -> Thumbnails:
    """Return the mean color of each cell of a grid over `frame`, which is insensitive to the scaling algorithm."""
    row_step = max(min(frame.shape[:2]) // _SUBSAMPLED_SIZE, 1)
    cells: NDArray[np.number] = frame[::row_step]
    for axis in (0, 1):
        cell_starts = np.arange(_THUMBNAIL_SIZE) * cells.shape[axis] // _THUMBNAIL_SIZE
        cell_sizes = np.maximum(np.diff(cell_starts, append=cells.shape[axis]), 1).astype(np.float32)
        cell_sums = np.add.reduceat(cells, cell_starts, axis, np.float32)
        cells = cell_sums / np.expand_dims(cell_sizes, (1 - axis, 2))
    return np.asarray(cells, np.float32)


def find_fault(
    backend_name: str, reference: ReferenceDecode, indices: list[int], thumbnails: Thumbnails
) -> Fault | None:
    """Compare the `thumbnails` that a backend returned for `indices` with `reference`. Return None if they match.

    A frame is incorrect if it is much closer to another reference frame than to the requested one.
    """
    path = reference.video.path
    expected = reference.thumbnails
    requested_indices, first_occurrences = np.unique(indices, return_index=True)
    actual = thumbnails[first_occurrences]
    nearest_indices = _find_nearest_indices(actual, expected)
    residuals = actual - expected[nearest_indices]
    pixel_error = float(np.abs(_downsample_thumbnails(residuals)).mean())
    if pixel_error > _PIXEL_ERROR_TOLERANCE:
        detail = f"mean error of {pixel_error:.0f} levels"
        return Fault(backend=backend_name, path=path, kind=FaultKind.WRONG_PIXELS, detail=detail)

    rms_tolerance = _RMS_TOLERANCE
    if len(requested_indices) >= _MIN_FRAMES_FOR_BIAS:
        # An error that is common to all frames comes from the scaler or the color conversion.
        actual = actual - np.median(residuals, axis=0)
        nearest_indices = _find_nearest_indices(actual, expected)
        residuals = actual - expected[nearest_indices]
        rms_tolerance = _RMS_TOLERANCE_WITHOUT_BIAS
    errors = actual - expected[requested_indices]
    brightness_errors = errors.mean(axis=(1, 2), keepdims=True)
    errors -= brightness_errors.clip(-_BRIGHTNESS_TOLERANCE, _BRIGHTNESS_TOLERANCE)
    is_incorrect = _compute_rms(errors) > np.maximum(_MAX_ERROR_RATIO * _compute_rms(residuals), rms_tolerance)
    if not is_incorrect.any():
        return None

    offsets = np.where(is_incorrect, nearest_indices - requested_indices, 0)
    worst_index = np.abs(offsets).argmax()
    return Fault(
        backend=backend_name,
        path=path,
        kind=FaultKind.WRONG_FRAMES,
        wrong_frames=int(is_incorrect.sum()),
        checked_frames=len(requested_indices),
        index=int(requested_indices[worst_index]),
        offset=int(offsets[worst_index]),
    )


def _find_nearest_indices(queries: Thumbnails, candidates: Thumbnails) -> NDArray[np.intp]:
    """Return, for each of `queries`, the index of the nearest of `candidates` by Euclidean distance."""
    query_vectors = queries.reshape(len(queries), -1).astype(np.float64)
    candidate_vectors = candidates.reshape(len(candidates), -1).astype(np.float64)
    # Unlike matmul, einsum starts no BLAS threads, which would busy-wait while the next backend is timed.
    squared_norms = np.einsum("nd,nd->n", candidate_vectors, candidate_vectors)
    dot_products = np.einsum("td,nd->tn", query_vectors, candidate_vectors)
    return np.asarray((squared_norms - 2 * dot_products).argmin(axis=1))


def _downsample_thumbnails(thumbnails: Thumbnails) -> Thumbnails:
    block_size = _THUMBNAIL_SIZE // _COARSE_THUMBNAIL_SIZE
    shape = (-1, _COARSE_THUMBNAIL_SIZE, block_size, _COARSE_THUMBNAIL_SIZE, block_size, CHANNEL_COUNT)
    return np.asarray(thumbnails.reshape(shape).mean(axis=(2, 4)))


def _compute_rms(errors: Thumbnails) -> Thumbnails:
    """Return the root mean square of each thumbnail in `errors`."""
    return np.asarray(np.sqrt(np.square(errors).mean(axis=(1, 2, 3))))


def _preload_page_cache(path: str) -> None:
    """Read `path` into the page cache. Otherwise only the first backend to scan it would incur disk I/O."""
    with open(path, "rb") as file:
        while file.tell() < _MAX_PRELOAD_BYTES and file.read(_PRELOAD_CHUNK_BYTES):
            pass
