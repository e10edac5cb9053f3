import numpy as np
import pytest

from dldoctor.video import read_frames
from dldoctor.video.benchmark.results import FaultKind
from dldoctor.video.benchmark.validation import compute_thumbnail, decode_reference, find_fault
from tests.helpers.videos import write_video

INDICES = [10, 12, 14, 16, 18, 20, 20]


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("validation") / "a.mp4"
    return str(write_video(path, 60, (128, 96), options={"sc_threshold": "0"}))


def validate_clip(video_path, clip, indices=INDICES):
    reference = decode_reference(video_path, None, time_limit_s=60, min_frames=1)
    return find_fault("other", reference, indices, np.stack([compute_thumbnail(frame) for frame in clip]))


@pytest.mark.parametrize("indices", [INDICES, [7]])
def test_rounding_noise_accepted(video_path, indices):
    clip = read_frames(video_path, indices)
    noise = np.random.default_rng(0).normal(1.5, 2, clip.shape)

    assert validate_clip(video_path, clip + noise, indices) is None


@pytest.mark.parametrize("offset", [-5, 1, 13])
def test_shifted_clip_offset(video_path, offset):
    fault = validate_clip(video_path, read_frames(video_path, np.add(INDICES, offset)))

    assert fault.kind == FaultKind.WRONG_FRAMES
    assert fault.offset == offset
    assert fault.wrong_frames == 6
    assert fault.checked_frames == 6


def test_single_incorrect_frame(video_path):
    fault = validate_clip(video_path, read_frames(video_path, [10, 12, 17, 16, 18, 20, 20]))

    assert fault.index == 14
    assert fault.offset == 3
    assert fault.wrong_frames == 1


@pytest.mark.parametrize(
    "transform", [lambda clip: clip[:, ::-1, ::-1], lambda clip: clip[..., ::-1]], ids=["rotated", "bgr"]
)
def test_incorrect_pixels(video_path, transform):
    fault = validate_clip(video_path, transform(read_frames(video_path, INDICES)))

    assert fault.kind == FaultKind.WRONG_PIXELS


def test_reference_partial_after_time_limit(video_path):
    video = decode_reference(video_path, 48, time_limit_s=0, min_frames=24).video

    assert video.codec == "h264"
    assert (video.width, video.height) == (128, 96)
    assert video.frames == 60
    assert video.frames_used == 24
    assert video.keyframe_interval == 12
