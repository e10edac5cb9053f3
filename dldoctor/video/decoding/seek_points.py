"""Cache the keyframe positions of long videos, and plan the seeks of a read."""

import os
from collections import deque
from functools import lru_cache
from typing import NamedTuple

# Demuxing this many packets takes about 1 ms, so a shorter seek saves no time.
SEEK_POINT_INTERVAL = 256
# An open GOP displays up to this many frames before its keyframe. Decoding them requires the previous keyframe.
MAX_LEADING_FRAMES = 64
_MAX_CACHED_FILES = 256


class SeekPoint(NamedTuple):
    """A keyframe packet to seek to."""

    preceding_frames: int  # Number of frames that all earlier packets decode to.
    timestamp: int
    byte_offset: int
    packet_size: int


class ReadRange(NamedTuple):
    """Frame indices that are read by demuxing forward from `seek_point`, or from the start of the file if None."""

    seek_point: SeekPoint | None
    indices: list[int]


def plan_read_ranges(seek_points: list[SeekPoint], indices: list[int]) -> list[ReadRange]:
    """Split sorted `indices` wherever seeking to one of the sorted `seek_points` is faster than demuxing forward."""
    remaining_points = deque(seek_points)
    read_ranges = [ReadRange(None, [])]
    previous_index = 0
    for index in indices:
        seek_point = None
        while remaining_points and remaining_points[0].preceding_frames + MAX_LEADING_FRAMES <= index:
            seek_point = remaining_points.popleft()
        if seek_point and seek_point.preceding_frames > previous_index + MAX_LEADING_FRAMES:
            read_ranges.append(ReadRange(seek_point, []))
        read_ranges[-1].indices.append(index)
        previous_index = index
    return [read_range for read_range in read_ranges if read_range.indices]


def get_cached_seek_points(path: str) -> dict[int, SeekPoint]:
    """Return the mutable table that all reads of `path` share, keyed by `preceding_frames // SEEK_POINT_INTERVAL`."""
    stat_result = os.stat(path)
    return _get_or_create_table(os.path.abspath(path), stat_result.st_size, stat_result.st_mtime_ns)


def clear_seek_point_cache() -> None:
    _get_or_create_table.cache_clear()


@lru_cache(maxsize=_MAX_CACHED_FILES)
def _get_or_create_table(path: str, file_size: int, mtime_ns: int) -> dict[int, SeekPoint]:
    """Return one table per version of a file. The parameters are only the cache key."""
    return {}
