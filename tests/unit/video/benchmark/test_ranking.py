"""Tests of the backend ranking, and of the values that its terminal report shows."""

import pytest

from dldoctor.render.backends import describe_recommendation, describe_reencoding, get_notes, render_backend_comparison
from dldoctor.video.backends import BACKENDS
from dldoctor.video.benchmark.ranking import BackendStatus, DecodeProfile, rank_backends
from dldoctor.video.benchmark.reencode import create_recipe
from dldoctor.video.benchmark.results import (
    BackendInfo,
    BenchmarkResult,
    Fault,
    FaultKind,
    ReadMeasurement,
    ReencodeMeasurement,
    Sampling,
    Video,
)

VIDEO = Video(
    path="/data/a.mp4",
    codec="h264",
    width=340,
    height=256,
    bytes=10**6,
    frames=300,
    frames_used=300,
    keyframe_interval=250,
)


def create_result(cpu_ms_by_backend, faults=(), reencoded_cpu_s=None):
    """Build a benchmark result from each backend's CPU time per clip in ms, or None for a failed read.

    `reencoded_cpu_s` is the cost per clip of a re-encoded copy, whose original costs 0.1 s.
    """
    result = BenchmarkResult(sampling=Sampling(), videos_found=1, videos=[VIDEO], backend_infos=[], faults=list(faults))
    for name, cpu_times_ms in cpu_ms_by_backend.items():
        backend = BACKENDS[name]
        result.backend_infos.append(BackendInfo(name=name, label=backend.label, is_baseline=backend.is_baseline))
        for clip_index, cpu_ms in enumerate(cpu_times_ms):
            if cpu_ms is not None:
                result.measurements.append(create_measurement(name, clip_index, cpu_ms))
    if reencoded_cpu_s:
        result.recipe = create_recipe(224)
        result.reencode_measurements.append(
            ReencodeMeasurement(
                path=VIDEO.path, cpu_s_before=0.1, cpu_s_after=reencoded_cpu_s, bytes_before=100, bytes_after=50
            )
        )
    return result


def create_measurement(backend_name, clip_index, cpu_ms, repeat=0):
    cpu_s = cpu_ms / 1e3
    return ReadMeasurement(
        backend=backend_name,
        clip=clip_index,
        repeat=repeat,
        cpu_s=cpu_s,
        wall_s=cpu_s / 2,
        peak_memory_bytes=clip_index,
    )


def create_profile(library, decode_share=0.2, decode_ms=1000, frames_decoded=None):
    def predict_training_speedup(decode_speedup):
        return 1 / (1 - decode_share + decode_share / decode_speedup)

    return DecodeProfile(library, frames_decoded, decode_share, decode_ms, predict_training_speedup)


def render_unwrapped(comparison):
    """Return the terminal report on one line, after asserting that it fits in 80 columns."""
    text = render_backend_comparison(comparison).plain
    assert max(len(line) for line in text.splitlines()) <= 80
    return " ".join(text.split())


def test_fastest_backend_recommended():
    comparison = rank_backends(create_result({"pyav": [150, 300, 450], "decord": [100, 200, 300]}))

    best, other = comparison.backends
    assert best.name == "decord"
    assert best.cpu_ms_per_clip == pytest.approx(200)
    assert best.clips_per_s == pytest.approx(10)
    assert best.peak_memory_bytes == 2
    assert best.spread is None
    assert other.relative_cost == pytest.approx(1.5)
    assert comparison.recommendation.backend == "decord"
    assert comparison.recommendation.speedups == pytest.approx({"PyAV dldoctor": 1.5})
    assert "1.5x" in describe_recommendation(comparison)[0]
    assert render_unwrapped(comparison).endswith('read_frames(path, indices, backend="decord", short_side=224)')


@pytest.mark.parametrize("decord_cpu_ms", [[97, 97, 97, 97], [60, 120, 70, 110]], ids=["small", "noisy"])
def test_tie_prefers_exact_backend(decord_cpu_ms):
    comparison = rank_backends(create_result({"pyav": [100] * 4, "decord": decord_cpu_ms}))

    assert comparison.recommendation.backend == "pyav"
    assert comparison.recommendation.ties == ["decord tuned"]
    assert comparison.recommendation.speedups == {}
    assert "decord tuned" in describe_recommendation(comparison)[0]


def test_repeats_weighted_per_clip():
    result = create_result({"pyav": [90, 300]})
    result.measurements.append(create_measurement("pyav", clip_index=0, cpu_ms=110, repeat=1))

    [summary] = rank_backends(result).backends

    assert summary.cpu_ms_per_clip == pytest.approx(200)
    assert summary.spread == pytest.approx(0.1414, rel=1e-3)


@pytest.mark.parametrize(
    ("fault", "expected_status", "expected_values"),
    [
        (
            Fault(
                backend="decord",
                path=VIDEO.path,
                kind=FaultKind.WRONG_FRAMES,
                index=20,
                offset=-13,
                wrong_frames=4,
                checked_frames=32,
            ),
            BackendStatus.INCORRECT,
            ["13 frames", "4 of 32", "requested 20", "returned 7"],
        ),
        (
            Fault(backend="decord", path=VIDEO.path, kind=FaultKind.CRASH, detail="Aborted"),
            BackendStatus.FAILED,
            ["Aborted"],
        ),
        (
            Fault(backend="decord", path=VIDEO.path, kind=FaultKind.ERROR, detail="\x1b[2J"),
            BackendStatus.FAILED,
            [r"\x1b[2J"],
        ),
    ],
)
def test_faulty_backend_not_recommended(fault, expected_status, expected_values):
    comparison = rank_backends(create_result({"pyav": [100] * 3, "decord": [10] * 3}, faults=[fault]))

    assert comparison.backends[0].status == expected_status
    assert comparison.recommendation.backend == "pyav"
    for value in ["a.mp4", *expected_values]:
        assert value in render_unwrapped(comparison)


def test_no_correct_backend():
    fault = Fault(backend="pyav", path=VIDEO.path, kind=FaultKind.TIMEOUT, detail="timed out after 10 s")

    comparison = rank_backends(create_result({"pyav": []}, faults=[fault]))

    assert comparison.recommendation is None
    assert fault.detail in render_unwrapped(comparison)


def test_timings_use_common_clips():
    cpu_ms_by_backend = {"pyav": [10, 10, 10, 900], "decord": [20, 20, 20, None], "opencv": [1, None, None, None]}

    comparison = rank_backends(create_result(cpu_ms_by_backend))

    assert [summary.cpu_ms_per_clip for summary in comparison.backends] == [10, 20, None]
    assert comparison.clips == 4
    assert comparison.clips_timed == 3
    assert "1 clip" in get_notes(comparison)[0]


def test_job_training_speedup():
    comparison = rank_backends(create_result({"pyav-naive": [150] * 3, "decord": [100] * 3}), create_profile("PyAV"))

    assert comparison.backends[0].decode_speedup == pytest.approx(1.5)
    assert comparison.backends[0].training_speedup == pytest.approx(1.071, rel=1e-3)
    _, job_sentence = describe_recommendation(comparison)
    for value in ("decord tuned", "1.5x", "1.07x", "20%"):
        assert value in job_sentence


@pytest.mark.parametrize(
    "profile",
    [create_profile("PyAV", frames_decoded=60), create_profile("PyAV", decode_ms=200)],
    ids=["frames", "time"],
)
def test_job_faster_than_proxy(profile):
    comparison = rank_backends(create_result({"pyav-naive": [1000] * 3, "pyav": [100] * 3}), profile)

    assert comparison.backends[0].decode_speedup == pytest.approx(2)


@pytest.mark.parametrize("is_decoder_correct", [True, False])
def test_small_gain_keeps_correct_decoder(is_decoder_correct):
    result = create_result({"decord-default": [200] * 3, "pyav": [100] * 3})
    if not is_decoder_correct:
        result.faults.append(Fault(backend="decord-default", path=VIDEO.path, kind=FaultKind.WRONG_PIXELS, detail="9"))

    comparison = rank_backends(result, create_profile("decord", decode_share=0.04))

    assert comparison.recommendation.backend == "pyav"
    assert comparison.recommendation.keep_current == is_decoder_correct
    assert ("read_frames(" in render_unwrapped(comparison)) != is_decoder_correct


def test_job_library_not_timed():
    comparison = rank_backends(create_result({"pyav": [100] * 3}), create_profile("torchcodec"))

    assert comparison.job.stand_in is None
    assert comparison.backends[0].training_speedup is None
    assert "torchcodec" in render_unwrapped(comparison)


def test_reencoding_speedup_names_exact_backend():
    comparison = rank_backends(create_result({"pyav": [100] * 3, "decord": [50] * 3}, reencoded_cpu_s=0.02))

    [headline] = describe_recommendation(comparison)

    assert comparison.recommendation.backend == "decord"
    assert "PyAV dldoctor" in headline.partition("5.0x")[2]


@pytest.mark.parametrize(
    ("reencoded_cpu_s", "speedup_text", "has_gain", "is_worthwhile"),
    [(0.01, "10.0x", True, True), (0.1 / 1.4, "1.4x", True, False), (0.11, "0.9", False, False)],
)
def test_reencoding_thresholds(reencoded_cpu_s, speedup_text, has_gain, is_worthwhile):
    comparison = rank_backends(create_result({"pyav": [100] * 3}, reencoded_cpu_s=reencoded_cpu_s))

    assert comparison.reencoding.has_gain == has_gain
    assert comparison.reencoding.worthwhile == is_worthwhile
    assert (speedup_text in describe_reencoding(comparison.reencoding)) == has_gain
    assert (speedup_text in describe_recommendation(comparison)[0]) == is_worthwhile
    assert "ffmpeg -i" in render_unwrapped(comparison)
