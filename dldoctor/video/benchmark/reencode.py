"""Re-encode videos at a lower resolution and with short GOPs, for fast random access."""

from collections.abc import Iterable, Iterator
from itertools import islice

import av
import numpy as np
from av.video.frame import VideoFrame

from dldoctor.video.benchmark.results import Recipe, Video
from dldoctor.video.decoding.conversion import FrameConverter, Pixels
from dldoctor.video.decoding.pyav_reader import decode_sequentially

_KEYFRAME_INTERVAL = 16
_X264_OPTIONS = {"preset": "veryfast", "tune": "fastdecode", "crf": "23", "g": str(_KEYFRAME_INTERVAL)}
# The conventional sizes for a random crop: 224 pixels from a short side of 256.
_STANDARD_SHORT_SIDE = 256
_STANDARD_CROP_SIZE = 224


def create_recipe(crop_size: int | None) -> Recipe:
    """Return settings that leave a margin for a random crop of `crop_size` pixels, and never upscale.

    If `crop_size` is None, the source resolution is kept.
    """
    short_side = None
    scale_factor = ""
    if crop_size:
        even_short_side = 2 * round(crop_size * _STANDARD_SHORT_SIDE / _STANDARD_CROP_SIZE / 2)
        short_side = max(_STANDARD_SHORT_SIDE, even_short_side)
        scale_factor = f"*min(1,{short_side}/min(iw,ih))"
    encoder_options = " ".join(f"-{name} {value}" for name, value in _X264_OPTIONS.items())
    command = (
        "ffmpeg -i in.mp4 -an -fps_mode passthrough -pix_fmt yuv420p \\\n"
        f"  -vf \"scale='2*trunc(iw{scale_factor}/2+.01)':-2\" \\\n"
        f"  -c:v libx264 {encoder_options} out.mp4"
    )
    return Recipe(short_side=short_side, keyframe_interval=_KEYFRAME_INTERVAL, command=command)


def reencode_video(video: Video, recipe: Recipe, output_path: str) -> None:
    """Write the first `video.frames_used` frames to `output_path`, encoded as `recipe.command` would encode them."""
    short_side = min(recipe.short_side or video.height, video.width, video.height)
    _encode_video(_iter_scaled_frames(video, short_side), output_path, "libx264", _X264_OPTIONS)


def write_warm_up_video(output_path: str) -> None:
    """Write a minimal video, which each backend reads once to load its libraries."""
    black_frame = np.zeros((64, 64, 3), np.uint8)
    _encode_video([black_frame] * 4, output_path, "mpeg4", {})


def _iter_scaled_frames(video: Video, short_side: int) -> Iterator[Pixels]:
    converter = None
    for frame in islice(decode_sequentially(video.path), video.frames_used):
        if converter is None:
            converter = FrameConverter(frame, short_side)
        yield converter.convert_frame(frame)


def _encode_video(frames: Iterable[Pixels], output_path: str, codec: str, options: dict[str, str]) -> None:
    with av.open(output_path, "w") as container:
        stream = container.add_stream(codec, rate=30, options=options)
        assert isinstance(stream, av.VideoStream)
        encoder = stream.codec_context
        encoder.thread_type = "FRAME"  # The ffmpeg default. Slice threading would increase the file size.
        for index, pixels in enumerate(frames):
            if index == 0:
                encoder.height = _round_down_to_even(pixels.shape[0])
                encoder.width = _round_down_to_even(pixels.shape[1])
            frame = VideoFrame.from_ndarray(pixels, "rgb24")
            container.mux(stream.encode(frame.reformat(encoder.width, encoder.height, "yuv420p", threads=1)))
        container.mux(stream.encode(None))


def _round_down_to_even(length: int) -> int:
    """Round `length` to a valid dimension for 4:2:0 video, which is even and at least 2."""
    return max(length // 2 * 2, 2)
