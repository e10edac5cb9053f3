"""Convert decoded frames to RGB arrays in display orientation."""

import math
import struct
from typing import NamedTuple

import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.video.frame import VideoFrame
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
CHANNEL_COUNT = 3


class _Orientation(NamedTuple):
    """A transpose followed by flips. A step of -1 reverses the axis."""

    is_transposed: bool = False
    row_step: int = 1
    column_step: int = 1


class FrameConverter:
    """Converter that gives every frame the orientation of `first_frame`, and its size scaled to `short_side`."""

    def __init__(self, first_frame: VideoFrame, short_side: int | None) -> None:
        self._orientation = _read_orientation(first_frame)
        self._width, self._height = _compute_scaled_size(first_frame.width, first_frame.height, short_side)
        if self._orientation.is_transposed:
            self.shape = (self._width, self._height, CHANNEL_COUNT)
        else:
            self.shape = (self._height, self._width, CHANNEL_COUNT)
        # One reformatter per operation, because each caches its lookup tables between frames.
        self._scaler = VideoReformatter()
        self._color_converter = VideoReformatter()

    def convert_frame(self, frame: VideoFrame, out: Pixels | None = None) -> Pixels:
        """Return `frame` as an RGB array of shape `self.shape`, written to `out` if given."""
        # Scaling the planes and then converting takes a third of the time of a combined call, because only a
        # conversion at equal size is vectorized. Scaler threads would deadlock a forked worker.
        if (frame.width, frame.height) != (self._width, self._height):
            is_planar = frame.format.is_planar or frame.format.name == "gray"
            pixel_format = None if is_planar else "rgb24"
            frame = self._scaler.reformat(frame, self._width, self._height, pixel_format, threads=1)
        pixels = self._color_converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
        if self._orientation.is_transposed:
            pixels = pixels.swapaxes(0, 1)
        pixels = pixels[:: self._orientation.row_step, :: self._orientation.column_step]
        if out is None:
            out = np.empty(self.shape, np.uint8)
        if pixels.strides[1] == CHANNEL_COUNT:
            out[...] = pixels
        else:  # With non-contiguous rows, a single assignment would copy three bytes per inner loop.
            for channel in range(CHANNEL_COUNT):
                out[..., channel] = pixels[..., channel]
        return out


def _compute_scaled_size(width: int, height: int, short_side: int | None) -> tuple[int, int]:
    """Return `width` and `height`, scaled so that the smaller equals `short_side`."""
    if short_side is None:
        return width, height
    source_short_side = min(width, height)
    return round(width * short_side / source_short_side), round(height * short_side / source_short_side)


def _read_orientation(frame: VideoFrame) -> _Orientation:
    """Return the orientation in the display matrix of `frame`, rounded to a multiple of 90 degrees."""
    # frame.side_data creates a reference cycle, which keeps the pixel buffer alive until garbage collection.
    matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if matrix is None:
        return _Orientation()
    x_from_x, y_from_x, _, x_from_y, y_from_y = struct.unpack_from("5i", bytes(matrix))
    if abs(y_from_x) > abs(x_from_x):
        return _Orientation(is_transposed=True, row_step=_get_sign(y_from_x), column_step=_get_sign(x_from_y))
    return _Orientation(is_transposed=False, row_step=_get_sign(y_from_y), column_step=_get_sign(x_from_x))


def _get_sign(value: int) -> int:
    return int(math.copysign(1, value))
