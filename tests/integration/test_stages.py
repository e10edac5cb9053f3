"""The time spent in each library is attributed to the correct stage, with an unmodified dataset."""

import re
import shutil

import pytest

from dldoctor.analysis.breakdown import compute_breakdown
from dldoctor.analysis.loops import Loop
from dldoctor.analysis.steps import compute_steps
from dldoctor.analysis.workload import summarize_workload
from dldoctor.records.reader import read_run
from dldoctor.records.stack import Stage
from tests.helpers.processes import find_warnings, read_diagnosis, record_job

SCRIPT = "stage_jobs.py"
CLIP_FRAME_COUNT = 32
EXPECTED_STAGES = {
    "use_pyav_container": Stage.DECODE,
    "use_pyav_packets": Stage.DECODE,
    "use_pyav_codec": Stage.DECODE,
    "use_decord": Stage.DECODE,
    "use_opencv_image": Stage.DECODE,
    "use_opencv_video": Stage.DECODE,
    "use_lazy_pil": Stage.DECODE,
    "use_torchvision_io": Stage.DECODE,
    "use_soundfile": Stage.DECODE,
    "use_opencv_in_threads": Stage.DECODE,
    "resize_opened_image": Stage.AUGMENT,
    "compose_class": Stage.AUGMENT,
    "compose_function": Stage.AUGMENT,
    "use_inline_numpy": Stage.AUGMENT,
    "use_inline_torch": Stage.AUGMENT,
    "fetch_with_backoff": Stage.READ,
    "wait_for_socket": Stage.READ,
    "wait_for_file_in_pyav": Stage.READ,
    "use_nested_labels": Stage.READ,
    "copy_lists": Stage.OTHER,
    "use_custom_label": Stage.OTHER,
    "use_slow_collate": Stage.COLLATE,
}
if shutil.which("ffmpeg"):
    EXPECTED_STAGES["run_ffmpeg"] = Stage.DECODE


@pytest.fixture(scope="module")
def loops_by_workload(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stages")
    result = record_job(directory, SCRIPT, "load_workloads", *EXPECTED_STAGES)
    assert find_warnings(result) == []
    (process,) = read_run([directory / "runs"]).processes
    return {loader.info.name: [Loop(loader, compute_steps(loader), False)] for loader in process.loaders}


@pytest.mark.parametrize(("workload", "expected_stage"), EXPECTED_STAGES.items())
def test_stage_attribution(loops_by_workload, workload, expected_stage):
    stages = compute_breakdown(loops_by_workload[workload]).summarize_stages()

    assert set(stages) == set(Stage)
    assert stages[expected_stage].share > 0.6, stages


@pytest.mark.parametrize(
    ("workload", "expected_name"),
    [("compose_class", "Blur"), ("compose_function", "hash_words"), ("use_custom_label", "tokenise")],
)
def test_transform_name(loops_by_workload, workload, expected_name):
    assert compute_breakdown(loops_by_workload[workload]).rank_transforms()[0].name == expected_name


def test_inline_line_and_operand(loops_by_workload):
    line = compute_breakdown(loops_by_workload["use_inline_numpy"]).rank_lines()[0]

    assert line.name == "return (PIXELS / 255 - 0.5) * 2"
    assert line.operand == "600x800x3 uint8"
    assert line.location.file.endswith(SCRIPT)


def test_decord_workload(loops_by_workload):
    summary = summarize_workload(loops_by_workload["use_decord"])

    assert summary.library == "decord"
    assert summary.frames_returned == 8
    assert summary.source_size == (360, 640)
    assert summary.files[0].endswith("clip0.mp4")


def test_pil_workload(loops_by_workload):
    summary = summarize_workload(loops_by_workload["use_lazy_pil"])

    assert summary.library == "PIL"
    assert summary.source_size == (600, 800)


@pytest.mark.parametrize(
    ("workload", "expected_returned"),
    [("use_pyav_container", None), ("use_pyav_packets", CLIP_FRAME_COUNT), ("use_pyav_codec", None)],
)
def test_pyav_frames_counted_once(loops_by_workload, workload, expected_returned):
    summary = summarize_workload(loops_by_workload[workload])

    assert summary.frames_decoded == CLIP_FRAME_COUNT
    assert summary.frames_returned == expected_returned


def test_long_run_keeps_decode_figures(tmp_path):
    """In a long run the decoder hooks stop counting every frame, which must not change the share or the count."""
    record_job(tmp_path, SCRIPT, "train_on_clips")
    decode = read_diagnosis(tmp_path).stages[Stage.DECODE]

    assert decode.share == pytest.approx(0.5, abs=0.12)
    assert re.search(rf"\b{CLIP_FRAME_COUNT}\b", decode.detail)
