"""Generate small H.264 clips of scrolling patterns.

`python -m dldoctor.demo.clips DIRECTORY` generates the clips in sample_data.
"""

import sys
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray

_SCROLL_PIXELS_PER_FRAME = 4


def write_clips(
    output_directory: Path, clip_count: int = 4, frame_count: int = 32, height: int = 360, width: int = 640
) -> None:
    """Write `clip_count` files named clip<N>.mp4, with `frame_count` frames of `height` x `width` pixels each."""
    output_directory.mkdir(parents=True, exist_ok=True)
    scroll_width = _SCROLL_PIXELS_PER_FRAME * frame_count
    for clip_index in range(clip_count):
        pattern = _generate_pattern(height, width + scroll_width, pixels_per_radian=20 + 12 * clip_index)
        with av.open(str(output_directory / f"clip{clip_index}.mp4"), "w") as container:
            stream = container.add_stream("h264", rate=30, options={"preset": "veryfast", "crf": "32"})
            stream.codec_context.height = height
            stream.codec_context.width = width
            stream.codec_context.pix_fmt = "yuv420p"
            for offset in range(0, scroll_width, _SCROLL_PIXELS_PER_FRAME):
                pixels = np.ascontiguousarray(pattern[:, offset : offset + width])
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
            container.mux(stream.encode(None))


def _generate_pattern(height: int, width: int, pixels_per_radian: int) -> NDArray[np.uint8]:
    """Return an RGB image of sine waves, with a different phase and frequency per channel."""
    rows, columns = np.mgrid[:height, :width] / pixels_per_radian
    channels = [np.sin(columns + channel) * np.cos(rows * (1 + channel / 4)) for channel in range(3)]
    return np.asarray(127 + 120 * np.stack(channels, -1)).astype(np.uint8)


if __name__ == "__main__":
    write_clips(Path(sys.argv[1]))
