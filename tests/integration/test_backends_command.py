import json
import os
import shutil
import signal
import subprocess
import threading
import time
from contextlib import contextmanager
from importlib.util import find_spec

import numpy as np
import pytest

from dldoctor.cli import main
from dldoctor.render.backends import format_table_cells, render_backend_comparison
from dldoctor.video import count_frames, read_frames
from dldoctor.video.backends import FrameSize, PyAV
from dldoctor.video.benchmark.backend_process import BackendError, BackendProcess, ReadRequest
from dldoctor.video.benchmark.file_discovery import find_videos
from dldoctor.video.benchmark.ranking import BackendStatus, rank_backends
from dldoctor.video.benchmark.reencode import create_recipe
from dldoctor.video.benchmark.results import FaultKind, Sampling, SamplingPattern
from dldoctor.video.benchmark.runner import run_benchmark
from tests.helpers.processes import run_job
from tests.helpers.videos import (
    compute_brightness_error,
    copy_stream,
    decode_all_frames,
    set_display_matrix,
    write_video,
)

THREAD_CPU_S = 0.1
MEMORY_LIMIT_BYTES = 100 << 20


class FaultyBackend(PyAV):
    """A backend that reads the warm-up video correctly, and injects the fault `name` into every other read."""

    def __init__(self, name):
        self.name = name
        self.label = name

    def read_clip(self, path, indices, size):
        if os.path.basename(path) == "warm-up.mp4":
            return super().read_clip(path, indices, size)
        match self.name:
            case "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            case "hang":
                time.sleep(600)
            case "offset":
                indices = [index - 2 if index > 2 else index for index in indices]
            case "allocate":
                self.buffer = np.ones(3 * MEMORY_LIMIT_BYTES, np.uint8)
                time.sleep(600)
            case "thread":
                thread = threading.Thread(target=consume_cpu)
                thread.start()
                thread.join()
        return super().read_clip(path, indices, size)


class MissingBackend(PyAV):
    name = "missing"
    label = "missing"
    module = "no_such_decoder"
    package = "some-decoder"


def consume_cpu():
    while time.thread_time() < THREAD_CPU_S:
        pass


def snapshot_directory(directory):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.iterdir()}


def create_request(path):
    return ReadRequest(str(write_video(path, 4)), [0], FrameSize(64, 48))


@contextmanager
def start_faulty_process(name, directory):
    process = BackendProcess(FaultyBackend(name), create_request(directory / "warm-up.mp4"), MEMORY_LIMIT_BYTES)
    try:
        process.wait_until_ready()
        yield process
    finally:
        process.stop()


def test_directory_input(tmp_path, capsys):
    video_path = write_video(tmp_path / "whole.mp4", 80, (128, 96), gop=40)
    copy_stream(video_path, tmp_path / "cut.mp4", discarded_frames=5)
    (tmp_path / "empty.mp4").touch()
    initial_snapshot = snapshot_directory(tmp_path)
    backend_options = ["--only", "decord", "--only", "pyav-naive"]
    clip_options = ["--frames", "8", "--short-side", "48"]

    assert main(["backends", str(tmp_path), "--json", "--seconds", "600", *backend_options, *clip_options]) == 0

    stdout, stderr = capsys.readouterr()
    output = json.loads(stdout)
    summaries = {summary["name"]: summary for summary in output["backends"]}
    statuses = {name: summary["status"] for name, summary in summaries.items()}
    assert statuses == {"pyav": "right", "pyav-naive": "right", "decord": "wrong"}
    decord_faults = {(os.path.basename(fault["path"]), fault["offset"]) for fault in summaries["decord"]["faults"]}
    assert decord_faults == {("cut.mp4", -5)}
    for summary in summaries.values():
        assert summary["cpu_ms_per_clip"] > 0
        assert summary["spread"] is not None
    assert sorted(video["frames"] for video in output["videos"]) == [75, 80]
    assert "empty.mp4" in output["unreadable"][0]
    assert output["reencoding"]["files"] == 2
    assert "cut.mp4" in stderr
    assert snapshot_directory(tmp_path) == initial_snapshot
    assert output["recommendation"]["backend"] != "decord"
    namespace = {"path": video_path}
    exec(output["recommendation"]["code"], namespace)
    assert namespace["clip"].shape == (8, 48, 64, 3)


def test_faulty_backends_isolated(tmp_path):
    entries = find_videos([str(write_video(tmp_path / "a.mp4"))])
    backends = [PyAV(), FaultyBackend("crash"), FaultyBackend("hang"), FaultyBackend("offset"), MissingBackend()]
    sampling = Sampling(pattern=SamplingPattern.UNIFORM, frames=8, short_side=None)

    comparison = rank_backends(run_benchmark(entries, backends, sampling, time_budget_s=0.1, read_timeout_s=3))

    summaries = {summary.name: summary for summary in comparison.backends}
    assert summaries["pyav"].status == BackendStatus.CORRECT
    assert summaries["crash"].faults[0].kind == FaultKind.CRASH
    assert summaries["hang"].faults[0].kind == FaultKind.TIMEOUT
    assert summaries["offset"].status == BackendStatus.INCORRECT
    assert summaries["missing"].status == BackendStatus.UNAVAILABLE
    assert comparison.recommendation.backend == "pyav"
    status_cells = [format_table_cells(summaries[name])[-1] for name in ("pyav", "crash", "hang", "offset")]
    assert status_cells == ["right", "crashes", "hangs", "WRONG"]
    assert "pip install some-decoder" in render_backend_comparison(comparison).plain


def test_resolution_change_not_a_fault(tmp_path):
    first_segment = write_video(tmp_path / "first.ts", 2, (64, 48)).read_bytes()
    second_segment = write_video(tmp_path / "second.ts", 60, (128, 64)).read_bytes()
    (tmp_path / "a.ts").write_bytes(first_segment + second_segment)
    entries = find_videos([str(tmp_path / "a.ts")])

    result = run_benchmark(entries, [PyAV()], Sampling(frames=8, short_side=48), time_budget_s=0.1)

    assert result.measurements
    assert result.faults == []


def test_process_cpu_time_includes_threads(tmp_path):
    with start_faulty_process("thread", tmp_path) as process:
        result = process.read_clip(create_request(tmp_path / "a.mp4"), timeout_s=60)

    assert result.cpu_s >= THREAD_CPU_S


def test_process_memory_limit(tmp_path):
    with start_faulty_process("allocate", tmp_path) as process, pytest.raises(BackendError) as error_info:
        process.read_clip(create_request(tmp_path / "a.mp4"), timeout_s=60)

    assert error_info.value.kind == FaultKind.MEMORY


def test_recorded_run_input(tmp_path, capsys):
    video_path = write_video(tmp_path / "a.mp4", 100, (128, 96))
    run_job(tmp_path, "video/naive_pyav.py", video_path)

    assert main(["backends", str(tmp_path / "runs"), "--json", "--only", "pyav-naive", "--seconds", "0.1"]) == 0

    output = json.loads(capsys.readouterr().out)
    assert [video["path"] for video in output["videos"]] == [str(video_path)]
    assert output["sampling"]["frames"] == 6
    assert output["sampling"]["short_side"] == 96
    assert output["job"]["library"] == "PyAV"
    assert output["job"]["stand_in"] == "pyav-naive"
    [pyav_summary] = [summary for summary in output["backends"] if summary["name"] == "pyav"]
    assert 1 < pyav_summary["training_speedup"] <= pyav_summary["decode_speedup"]


@pytest.mark.parametrize(("arguments", "expected_text"), [([], "a.mp4"), (["--frames", "9999"], "--frames 4096")])
def test_invalid_input_error(tmp_path, capsys, arguments, expected_text):
    (tmp_path / "a.mp4").touch()

    assert main(["backends", str(tmp_path), *arguments]) == 2

    [message] = capsys.readouterr().err.splitlines()
    assert expected_text in message


@pytest.mark.parametrize(("backend", "module"), [("decord", "decord"), ("opencv", "cv2"), ("torchcodec", "torchcodec")])
def test_third_party_backend_matches_pyav(tmp_path, backend, module):
    if not find_spec(module):
        pytest.skip(f"{module} is not installed")
    video_path = set_display_matrix(write_video(tmp_path / "a.mp4", 30, (128, 96)), 0, 1, -1, 0)
    indices = [20, 3, 20]

    # A subprocess keeps these libraries out of the other tests' sys.modules.
    run_job(tmp_path, "video/save_clip.py", video_path, backend, tmp_path / "clip.npy", *indices)

    clip = np.load(tmp_path / "clip.npy")
    expected = read_frames(video_path, indices, short_side=64)
    assert clip.shape == (3, 85, 64, 3)
    assert expected.shape == clip.shape
    assert compute_brightness_error(clip, expected) < 3


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="requires the ffmpeg executable")
@pytest.mark.parametrize(("size", "expected_shape"), [((640, 360), (256, 454)), ((96, 128), (128, 96))])
def test_ffmpeg_command_preserves_frames(tmp_path, size, expected_shape):
    write_video(tmp_path / "in.mp4", 10, size, variable_rate=True)

    subprocess.run(create_recipe(224).command, shell=True, cwd=tmp_path, check=True, capture_output=True)

    assert count_frames(tmp_path / "out.mp4") == 10
    assert decode_all_frames(tmp_path / "out.mp4").shape[1:3] == expected_shape
