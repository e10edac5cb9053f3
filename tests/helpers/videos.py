"""Generate small videos with PyAV, in which every frame is distinct."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter

OPEN_GOP_H264 = {"x264-params": "open-gop=1:keyint=12:bframes=3:b-adapt=0:scenecut=0:repeat-headers=1"}
OPEN_GOP_HEVC = {"preset": "ultrafast", "x265-params": "log-level=none:keyint=12:open-gop=1:pools=none"}
_FRAME_RATE = 25
_MP4_TICKS_PER_FRAME = 512  # At _FRAME_RATE.
_MP4_EDIT_BYTES = 12
_FIXED_POINT_ONE = 1 << 16
_LUMA_WEIGHTS = [0.299, 0.587, 0.114]


def generate_frames(frame_count, width, height):
    """Yield RGB frames that pan over a smooth texture, with a white block that moves in the opposite direction."""
    rng = np.random.default_rng(0)
    texture_width = width + 2 * frame_count
    noise = rng.integers(0, 256, (height // 8 + 2, texture_width // 8 + 2, 3), np.uint8)
    texture = av.VideoFrame.from_ndarray(noise, "rgb24").reformat(texture_width, height, threads=1).to_ndarray()
    for index in range(frame_count):
        pixels = texture[:, 2 * index : 2 * index + width].copy()
        block_left = 3 * index % width
        pixels[height // 4 : height // 2, block_left : block_left + width // 8] = 255
        yield pixels


def write_video(
    path,
    frames=60,
    size=(64, 48),
    codec="libx264",
    gop=12,
    options=None,
    pix_fmt="yuv420p",
    variable_rate=False,
    muxer_options=None,
):
    """Encode `frames` frames of `size` (width, height) to `path`, with the encoder `options`. Return the path."""
    durations = np.random.default_rng(1).integers(1, 6, frames) if variable_rate else np.ones(frames, int)
    timestamps = np.cumsum(durations) - durations
    reformatter = VideoReformatter()
    with av.open(str(path), "w", options=muxer_options or {}) as container:
        stream = container.add_stream(codec, rate=_FRAME_RATE, options={"g": str(gop), **(options or {})})
        stream.codec_context.width, stream.codec_context.height = size
        stream.codec_context.pix_fmt = pix_fmt
        stream.codec_context.thread_count = 1
        for pixels, timestamp in zip(generate_frames(frames, *size), timestamps, strict=True):
            frame = reformatter.reformat(av.VideoFrame.from_ndarray(pixels, "rgb24"), format=pix_fmt, threads=1)
            frame.pts = int(timestamp)
            frame.time_base = Fraction(1, _FRAME_RATE)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return Path(path)


def copy_stream(input_path, output_path, skipped_packets=0, discarded_frames=0, loop_count=1, pts_from_dts=False):
    """Remux `input_path` `loop_count` times, as `ffmpeg -c copy` does.

    `discarded_frames` reproduces `-ss` on an MP4: that many initial frames stay in the file, with negative timestamps.
    `pts_from_dts` numbers the packets in decoding order, as in a copy from a raw stream.
    """
    with av.open(str(input_path)) as reader, av.open(str(output_path), "w") as writer:
        input_stream = reader.streams.video[0]
        output_stream = writer.add_stream_from_template(input_stream)
        packets = [packet for packet in reader.demux(input_stream) if packet.size]
        frame_duration = round(1 / (_FRAME_RATE * input_stream.time_base))
        for loop_index in range(loop_count):
            time_offset = (loop_index * len(packets) - discarded_frames) * frame_duration
            for index, packet in enumerate(packets[skipped_packets:]):
                output_packet = _copy_packet(packet, output_stream)
                output_packet.duration = frame_duration
                if pts_from_dts:
                    output_packet.dts = index * frame_duration + time_offset
                    output_packet.pts = output_packet.dts
                else:
                    output_packet.dts = packet.dts + time_offset
                    output_packet.pts = packet.pts + time_offset
                writer.mux(output_packet)
    return Path(output_path)


def concatenate_videos(input_path, output_path, overlap_frames):
    """Write `input_path` twice, as `ffmpeg -f concat -c copy` does if the second copy starts `overlap_frames` early."""
    with av.open(str(input_path)) as reader, av.open(str(output_path), "w") as writer:
        input_stream = reader.streams.video[0]
        output_stream = writer.add_stream_from_template(input_stream)
        packets = [packet for packet in reader.demux(input_stream) if packet.size]
        min_timestamp = packets[0].dts
        for time_offset in (0, (len(packets) - overlap_frames) * packets[0].duration):
            for packet in packets:
                output_packet = _copy_packet(packet, output_stream)
                output_packet.pts = max(packet.pts + time_offset, min_timestamp)
                output_packet.dts = max(packet.dts + time_offset, min_timestamp)
                min_timestamp = output_packet.dts + 1
                writer.mux(output_packet)
    return Path(output_path)


def _copy_packet(packet, output_stream):
    """Return a copy of `packet` for `output_stream`, without timestamps."""
    output_packet = av.Packet(bytes(packet))
    output_packet.stream = output_stream
    output_packet.time_base = packet.time_base
    output_packet.is_keyframe = packet.is_keyframe
    return output_packet


def set_edit_list(path, edits):
    """Replace the edit list of an MP4 with `edits`, pairs of start frame and frame count. `moov` must end the file."""
    data = bytearray(Path(path).read_bytes())
    entries = []
    for start_frame, frame_count in edits:
        entries.append((frame_count * 1000 // _FRAME_RATE, start_frame * _MP4_TICKS_PER_FRAME, _FIXED_POINT_ONE))
    entry_bytes = np.array(entries, ">i4").tobytes()
    count_offset = data.rindex(b"elst") + 8
    data[count_offset : count_offset + 4 + _MP4_EDIT_BYTES] = len(edits).to_bytes(4, "big") + entry_bytes
    for box_type in (b"moov", b"trak", b"edts", b"elst"):
        size_offset = data.rindex(box_type) - 4
        box_size = int.from_bytes(data[size_offset : size_offset + 4], "big") + len(entry_bytes) - _MP4_EDIT_BYTES
        data[size_offset : size_offset + 4] = box_size.to_bytes(4, "big")
    Path(path).write_bytes(data)
    return Path(path)


def set_display_matrix(path, a, b, c, d):
    """Write the matrix [[a, b], [c, d]] to the track header of an MP4, where phones record their orientation."""
    data = bytearray(Path(path).read_bytes())
    matrix_offset = data.rindex(b"tkhd") + 44
    coefficients = [value * _FIXED_POINT_ONE for value in (a, b, 0, c, d)]
    data[matrix_offset : matrix_offset + 20] = np.array(coefficients, ">i4").tobytes()
    Path(path).write_bytes(data)
    return Path(path)


def write_audio(path):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("aac", rate=16000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
        frame.sample_rate = 16000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return Path(path)


def compute_brightness_error(actual, expected):
    """Return the mean absolute luma difference in 8-bit levels. Scalers differ in chroma, but little in luma."""
    return np.abs((actual.astype(int) - expected) @ _LUMA_WEIGHTS).mean()


def decode_all_frames(path):
    """Decode `path` sequentially with plain PyAV. Like FFmpeg, skip the packets that fail to decode."""
    frames = []
    with av.open(str(path)) as container:
        stream = container.streams.best("video")
        stream.codec_context.thread_count = 1
        for packet in container.demux(stream):
            try:
                frames += [frame.to_ndarray(format="rgb24", threads=1) for frame in packet.decode()]
            except av.InvalidDataError:
                continue
    return np.stack(frames)
