"""Summarize the input and output of a sample: frames, pixels and bytes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

from dldoctor.analysis.loops import Loop
from dldoctor.records.events import ArrayInfo, BatchStatistics

_MIN_IMAGE_SIDE = 16
_CHANNEL_COUNTS = (1, 3, 4)


@dataclass(frozen=True)
class ImageShape:
    height: int
    width: int
    frames: float


@dataclass(frozen=True, kw_only=True)
class WorkloadSummary:
    """Frame counts are per sample, and None if no library reported them. Byte and tensor counts are per batch."""

    library: str | None
    files: list[str]
    frames_decoded: float | None
    frames_returned: float | None
    keyframes: float | None
    uses_seeking: bool
    source_size: tuple[int, int] | None
    """The mean height and width of the source images or video."""
    delivered: ImageShape | None
    """The images or frames of one sample in the collated batch."""
    largest_array: ArrayInfo | None
    batch_bytes: float
    tensor_count: float
    numpy_bytes: float
    thread_count: int
    torch_thread_count: int


def infer_image_shape(shape: Sequence[int]) -> ImageShape | None:
    """Interpret `shape` as images or frames with channels first or last. Return None if it is neither."""
    if len(shape) >= 3 and shape[-1] in _CHANNEL_COUNTS:
        height, width, channels = shape[-3:]
    elif 3 in shape[:-2]:
        height, width = shape[-2:]
        channels = 3
    elif 1 in shape[1:-2]:  # A leading 1 is more likely a batch dimension than a grayscale channel.
        height, width = shape[-2:]
        channels = 1
    else:
        return None
    if min(height, width) < _MIN_IMAGE_SIDE or min(shape) < 1:
        return None
    return ImageShape(height, width, frames=math.prod(shape) / (height * width * channels))


def summarize_workload(sources: Sequence[Loop]) -> WorkloadSummary | None:
    """Summarize the BatchStatistics events of `sources`. Return None if there are none."""
    all_events = chain.from_iterable(source.loader.get_worker_events(BatchStatistics) for source in sources)
    events = [event for event in all_events if event.sample_count > 0 and event.batch_size > 0]
    if not events:
        return None
    median_event = sorted(events, key=lambda event: event.batch_bytes)[len(events) // 2]
    return WorkloadSummary(
        library=next((event.library for event in reversed(events) if event.library), None),
        files=list(dict.fromkeys(chain.from_iterable(event.files for event in events))),
        frames_decoded=_compute_mean_per_sample(events, lambda event: event.frames_decoded),
        frames_returned=_compute_mean_per_sample(events, lambda event: event.frames_returned),
        keyframes=_compute_mean_per_sample(events, lambda event: event.keyframes),
        uses_seeking=any(event.seeks for event in events),
        source_size=_compute_mean_source_size(events),
        delivered=_infer_delivered_shape(median_event),
        largest_array=next(iter(median_event.largest_arrays), None),
        batch_bytes=median_event.batch_bytes,
        tensor_count=median_event.tensor_count,
        numpy_bytes=sum(array.bytes for array in median_event.largest_arrays if not array.is_tensor),
        thread_count=max(event.thread_count or 1 for event in events),
        torch_thread_count=max(event.torch_thread_count for event in events),
    )


def _compute_mean_per_sample(
    events: list[BatchStatistics], get_count: Callable[[BatchStatistics], float]
) -> float | None:
    """Return the mean of a counter per sample, over the `events` in which `get_count` is positive."""
    events = [event for event in events if get_count(event) > 0]
    if not events:
        return None
    return sum(map(get_count, events)) / sum(event.sample_count for event in events)


def _compute_mean_source_size(events: list[BatchStatistics]) -> tuple[int, int] | None:
    """Return the source height and width of `events`, weighted by sample count."""
    height_sum = 0
    width_sum = 0
    sample_count = 0
    for event in events:
        if event.source_size:
            height_sum += event.source_size[0] * event.sample_count
            width_sum += event.source_size[1] * event.sample_count
            sample_count += event.sample_count
    if not sample_count:
        return None
    height = height_sum // sample_count
    width = width_sum // sample_count
    return (height, width) if height > 0 and width > 0 else None


def _infer_delivered_shape(event: BatchStatistics) -> ImageShape | None:
    """Return the image shape of one sample, or None if images are not most of the bytes that `event` lists."""
    shapes = []
    image_bytes = 0
    for array in event.largest_arrays:
        if shape := infer_image_shape(array.shape):
            shapes.append(shape)
            image_bytes += array.bytes
    listed_bytes = sum(array.bytes for array in event.largest_arrays)
    if not shapes or image_bytes * 2 <= listed_bytes:
        return None
    # Only the largest arrays are listed, and a batch may be a long list of frames, so extrapolate by size.
    batch_frames = sum(shape.frames for shape in shapes) * max(event.batch_bytes / (listed_bytes or 1), 1)
    return ImageShape(shapes[0].height, shapes[0].width, frames=max(round(batch_frames / event.batch_size), 1))
