"""Exceptions of the video reader. Each message names the file and the cause."""

import re
import textwrap

from dldoctor.errors import InputError

_MAX_SUMMARY_LENGTH = 120
# decord and torchcodec prefix their messages with a C++ source location.
_SOURCE_LOCATION_PREFIX = re.compile(r"^.*?\.(cc|cpp):\d+[:,] ")


class VideoError(InputError):
    """The file cannot be read as a video."""


class FrameIndexError(VideoError, IndexError):
    """A frame index is out of range."""


def create_index_error(path: str, index: int, frame_count: int) -> VideoError:
    """Return the exception for an out-of-range `index` into a video of `frame_count` frames."""
    if not frame_count:
        return VideoError(f"{path} has no decodable frame; replace it")
    return FrameIndexError(
        f"{path}: frame {index} is out of range; the video has {frame_count} frames, 0 to {frame_count - 1}"
    )


def summarize_error(error: BaseException) -> str:
    """Shorten the message of a third-party `error`, which may span many lines, to one line."""
    cause = _SOURCE_LOCATION_PREFIX.sub("", str(error))
    return textwrap.shorten(cause, _MAX_SUMMARY_LENGTH, placeholder="...") or type(error).__name__
