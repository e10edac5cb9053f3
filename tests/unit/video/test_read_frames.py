import multiprocessing
import pickle
import tracemalloc

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dldoctor.errors import InputError
from dldoctor.video import FrameIndexError, VideoError, count_frames, read_frames
from dldoctor.video.decoding import packet_index, pyav_reader
from dldoctor.video.decoding.seek_points import clear_seek_point_cache
from tests.helpers.videos import (
    OPEN_GOP_H264,
    OPEN_GOP_HEVC,
    compute_brightness_error,
    concatenate_videos,
    copy_stream,
    decode_all_frames,
    set_display_matrix,
    set_edit_list,
    write_audio,
    write_video,
)

LONG_FRAME_COUNT = 700  # Long enough for the reader to seek.
TS_PACKET_BYTES = 188


def write_long_video(path, **options):
    return write_video(path, LONG_FRAME_COUNT, (32, 32), **options)


def write_open_gop(path):
    return write_long_video(path, options=OPEN_GOP_H264)


def write_with_discarded_frames(path):
    return copy_stream(write_long_video(path.with_stem("source")), path, discarded_frames=17)


def write_with_repeated_edit(path):
    write_video(path, 400, (32, 32), options={"bf": "0"})
    return set_edit_list(path, [(2, 360), (2, 360)])


def write_cut_between_keyframes(path):
    path.write_bytes(write_open_gop(path).read_bytes()[23 * TS_PACKET_BYTES :])
    return path


def write_open_gop_copy(path, **options):
    return copy_stream(write_open_gop(path.with_stem("source")), path, **options)


def write_two_streams(path):
    """Write a 32x32 stream followed by a 128x128 default stream."""
    source_paths = [write_video(path.with_stem(str(side)), 30, (side, side)) for side in (32, 128)]
    with av.open(str(path), "w") as writer:
        readers = [av.open(str(source_path)) for source_path in source_paths]
        streams = [writer.add_stream_from_template(reader.streams.video[0]) for reader in readers]
        streams[1].disposition = av.stream.Disposition.default.value
        for reader, stream in zip(readers, streams, strict=True):
            with reader:
                for packet in reader.demux():
                    if packet.size:
                        packet.stream = stream
                        writer.mux(packet)
    return path


# File name -> function that writes it. These files must be read without the sequential fallback.
INDEXABLE_VIDEOS = {
    "closed-gop.mp4": write_long_video,
    "open-gop.mp4": write_open_gop,
    "open-gop.mkv": write_open_gop,
    "open-gop.ts": write_open_gop,
    "open-gop.avi": write_open_gop,
    "hevc.mp4": lambda path: write_video(path, 60, (64, 64), "libx265", options=OPEN_GOP_HEVC),
    "variable-rate.mp4": lambda path: write_long_video(path, variable_rate=True),
    "no-b-frames.mp4": lambda path: write_video(path, options={"bf": "0"}),
    "fragmented.mp4": lambda path: write_long_video(path, muxer_options={"movflags": "frag_keyframe"}),
    "discarded-frames.mp4": write_with_discarded_frames,
    "repeated-edit.mp4": write_with_repeated_edit,
    "10-bit.mp4": lambda path: write_video(path, pix_fmt="yuv420p10le"),
    "yuv444.mp4": lambda path: write_video(path, pix_fmt="yuv444p"),
    "mpeg4-b-frames.avi": lambda path: write_video(path, codec="mpeg4", options={"bf": "2"}),
    "mpeg2.ts": lambda path: write_video(path, codec="mpeg2video", options={"bf": "2"}),
    "vp8.webm": lambda path: write_video(path, codec="libvpx"),
    "vp9-odd-size.webm": lambda path: write_video(path, 30, (67, 45), "libvpx-vp9"),
    "mjpeg.avi": lambda path: write_video(path, codec="mjpeg", pix_fmt="yuvj420p"),
    "two-streams.mp4": write_two_streams,
}
# These files may use the sequential fallback.
FALLBACK_VIDEOS = {
    "cut-between-keyframes.ts": write_cut_between_keyframes,
    "cut-at-open-gop.mp4": lambda path: write_open_gop_copy(path, skipped_packets=9),
    "pts-from-dts.mp4": lambda path: write_open_gop_copy(path, pts_from_dts=True),
    "intra-refresh.mp4": lambda path: write_video(path, options={"x264-params": "intra-refresh=1"}),
    "interlaced.ts": lambda path: write_video(path, options={"x264-params": "tff=1"}),
    "program-stream.mpg": lambda path: write_long_video(path, codec="mpeg1video"),
    "ffv1.mkv": lambda path: write_video(path, codec="ffv1"),
}
ALL_VIDEOS = INDEXABLE_VIDEOS | FALLBACK_VIDEOS


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "a.mp4")


@pytest.fixture(scope="module")
def video_frames(video_path):
    return decode_all_frames(video_path)


@pytest.mark.parametrize("file_name", ALL_VIDEOS)
def test_frames_match_sequential_decode(file_name, tmp_path, monkeypatch):
    path = ALL_VIDEOS[file_name](tmp_path / file_name)
    expected = decode_all_frames(path)
    frame_count = len(expected)
    if file_name in INDEXABLE_VIDEOS:
        monkeypatch.setattr(pyav_reader, "decode_sequentially", lambda path: pytest.fail("used the fallback"))

    assert count_frames(path) == frame_count
    np.testing.assert_array_equal(read_frames(path, range(frame_count)), expected)
    for index in {*range(14), *range(frame_count - 14, frame_count)}:
        np.testing.assert_array_equal(read_frames(path, [index])[0], expected[index], f"frame {index}")
    for indices in np.random.default_rng(0).integers(0, frame_count, (6, 5)):
        clear_seek_point_cache()
        np.testing.assert_array_equal(read_frames(path, indices), expected[indices], f"frames {indices}")
    with pytest.raises(FrameIndexError, match=f"frame {frame_count} .* {frame_count} frames"):
        read_frames(path, [0, frame_count])


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_frame_order_overlapping_concatenation(tmp_path, suffix):
    options = {"x264-params": "keyint=40:bframes=7:b-adapt=0:scenecut=0"}
    source_path = write_video(tmp_path / "a.mp4", 40, (32, 32), options=options)
    path = concatenate_videos(source_path, tmp_path / f"b.{suffix}", overlap_frames=20)
    expected = decode_all_frames(path)

    for index in range(36, 64):
        np.testing.assert_array_equal(read_frames(path, [index])[0], expected[index], f"frame {index}")


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.lists(st.integers(-60, 59), max_size=12))
def test_indices_match_array_indexing(video_path, video_frames, indices):
    clip = read_frames(video_path, indices)

    np.testing.assert_array_equal(clip, video_frames[indices])
    assert clip.dtype == np.uint8
    assert clip.flags.c_contiguous
    assert clip.flags.writeable


def test_best_stream_selected(tmp_path):
    assert read_frames(write_two_streams(tmp_path / "a.mp4"), [0]).shape == (1, 128, 128, 3)


@pytest.mark.parametrize(
    ("matrix", "transform"),
    [
        ((0, 1, -1, 0), lambda clip: np.rot90(clip, -1, (1, 2))),
        ((0, -1, 1, 0), lambda clip: np.rot90(clip, 1, (1, 2))),
        ((-1, 0, 0, -1), lambda clip: np.rot90(clip, 2, (1, 2))),
        ((-1, 0, 0, 1), lambda clip: clip[:, :, ::-1]),
        ((1, 0, 0, -1), lambda clip: clip[:, ::-1]),
    ],
)
def test_display_matrix_applied(tmp_path, matrix, transform):
    path = set_display_matrix(write_video(tmp_path / "a.mp4", 6), *matrix)
    expected = transform(decode_all_frames(path)[[4, 1]])
    height, width = expected.shape[1:3]

    np.testing.assert_array_equal(read_frames(path, [4, 1]), expected)
    assert read_frames(path, [0], short_side=24).shape[1:3] == (height // 2, width // 2)


@pytest.mark.parametrize(("height", "width"), [(24, 32), (35, 47), (96, 128)])
def test_scaling_preserves_aspect_ratio(video_path, video_frames, height, width):
    [frame] = read_frames(video_path, [7], short_side=height)

    expected = av.VideoFrame.from_ndarray(video_frames[7], "rgb24").reformat(width, height, threads=1).to_ndarray()
    assert frame.shape == (height, width, 3)
    assert compute_brightness_error(frame, expected) < 2


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_long_video_bounded_memory(tmp_path, suffix):
    short_path = write_video(tmp_path / "short.mp4", 120, (32, 32))
    long_path = copy_stream(short_path, tmp_path / f"long.{suffix}", loop_count=50)

    tracemalloc.start()
    clip = read_frames(long_path, [5950, 5990])
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    np.testing.assert_array_equal(clip, decode_all_frames(short_path)[[70, 110]])
    assert peak_bytes < 200_000


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_long_video_second_read_seeks(tmp_path, suffix, monkeypatch):
    short_path = write_video(tmp_path / "short.mp4", 120, (32, 32))
    long_path = copy_stream(short_path, tmp_path / f"long.{suffix}", loop_count=50)
    first_clip = read_frames(long_path, [5950, 5990])
    packet_count = 0
    indexed_packet_class = packet_index.IndexedPacket

    def create_counted_packet(*args):
        nonlocal packet_count
        packet_count += 1
        return indexed_packet_class(*args)

    monkeypatch.setattr(packet_index, "IndexedPacket", create_counted_packet)

    np.testing.assert_array_equal(read_frames(long_path, [5950, 5990]), first_clip)
    assert 0 < packet_count < 500


def test_seek_points_invalidated_by_overwrite(tmp_path):
    path = write_long_video(tmp_path / "a.mkv")
    read_frames(path, [LONG_FRAME_COUNT - 1])
    write_long_video(path, gop=50, options={"crf": "35"})

    np.testing.assert_array_equal(read_frames(path, [LONG_FRAME_COUNT - 1])[0], decode_all_frames(path)[-1])


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="requires fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_read_after_fork(tmp_path):
    path = write_video(tmp_path / "a.mp4", 12, (320, 240))
    expected = read_frames(path, [3, 9], short_side=128)

    def assert_same_clip():
        np.testing.assert_array_equal(read_frames(path, [3, 9], short_side=128), expected)

    child = multiprocessing.get_context("fork").Process(target=assert_same_clip, daemon=True)
    child.start()
    child.join(60)

    assert child.exitcode == 0


@pytest.mark.parametrize(
    ("file_name", "muxer_options"),
    [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {}), ("a.ts", {})],
)
@pytest.mark.parametrize("backend", ["pyav", "decord"])
def test_truncated_file_rejected(tmp_path, file_name, muxer_options, backend):
    path = write_video(tmp_path / file_name, muxer_options=muxer_options)
    data = path.read_bytes()
    odd_size = (len(data) * 3 // 4) | 1  # Never a whole number of MPEG-TS packets.
    path.write_bytes(data[:odd_size])

    with pytest.raises(VideoError, match=f"{file_name} .*truncated"):
        read_frames(path, [0], backend)


def test_trailing_data_ignored(tmp_path, video_path, video_frames):
    path = tmp_path / "12:30 café.mp4"
    path.write_bytes(video_path.read_bytes() + b"written by a camera")

    np.testing.assert_array_equal(read_frames(path, [59])[0], video_frames[59])


@pytest.mark.parametrize(
    ("create_file", "cause"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "cannot be read"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.write_text("<html>404</html>"), "corrupt"),
        (write_audio, "audio"),
    ],
)
def test_unreadable_file_error(tmp_path, create_file, cause):
    create_file(tmp_path / "bad.mp4")

    with pytest.raises(VideoError, match=f"bad.mp4 .*{cause}"):
        read_frames(tmp_path / "bad.mp4", [0])


def test_index_error_picklable(video_path):
    with pytest.raises(IndexError, match=r"a\.mp4: frame -61") as error_info:
        read_frames(video_path, [-61])

    assert isinstance(error_info.value, InputError)
    assert str(pickle.loads(pickle.dumps(error_info.value))) == str(error_info.value)


def test_unknown_backend_rejected(video_path):
    with pytest.raises(ValueError, match=r"'dali'.*decord"):
        read_frames(video_path, [0], "dali")


def test_zero_short_side_rejected(video_path):
    with pytest.raises(ValueError, match="short_side"):
        read_frames(video_path, [0], short_side=0)


def test_float_index_rejected(video_path):
    with pytest.raises(TypeError):
        read_frames(video_path, [1.5])


@pytest.mark.parametrize("mask", [[True, False], np.ones(2, bool)])
def test_boolean_mask_rejected(video_path, mask):
    with pytest.raises(TypeError, match="mask"):
        read_frames(video_path, mask)
