"""Stacks built from file names and line numbers only."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from dldoctor.records.stack import Stage
from dldoctor.stacks import patterns
from dldoctor.stacks.builder import FrameLocation, StackBuilder
from dldoctor.stacks.classifier import classify_stack

FETCHER = FrameLocation("fetch", f"/env/site-packages/{patterns.FETCHER_FILE}", 1)
SOURCE_LINES = (Path(__file__).parents[2] / "jobs/attach/annotated_dataset.py").read_text().splitlines()
ANNOTATED_LINES = [line.strip() for line in SOURCE_LINES if "  # " in line]
TRANSFORM_CLASSES = ("Compose", "Module", "Transform", "Blur")


def find_line_number(text):
    return next(number for number, line in enumerate(SOURCE_LINES, 1) if text in line)


IMREAD_LINE = find_line_number("cv.imread")


@pytest.fixture
def dataset_path(tmp_path):
    path = tmp_path / "datasets.py"  # The name of a library that the classifier matches.
    path.write_text("\n".join(SOURCE_LINES))
    return path


def build_stack(path, line, builder=None):
    builder = builder or StackBuilder()
    return builder.build_stack([FETCHER, FrameLocation("Clips.__getitem__", str(path), line)])


@pytest.mark.parametrize("line", ANNOTATED_LINES)
def test_line_stage(dataset_path, line):
    stack = build_stack(dataset_path, find_line_number(line))

    assert classify_stack(stack).stage is Stage(line.rpartition("# ")[2]), stack.referenced_names
    assert stack.source == line
    assert stack.frames[0].function == "__getitem__"


@pytest.mark.parametrize(("encoding", "header"), [("utf-8-sig", "#"), ("latin-1", "# coding: latin-1")])
def test_source_encoding_crlf(dataset_path, encoding, header):
    dataset_path.write_bytes("\r\n".join([header, *SOURCE_LINES, "# é"]).encode(encoding))
    assert classify_stack(build_stack(dataset_path, IMREAD_LINE + 1)) == (Stage.DECODE, "OpenCV")


def test_source_modified_after_start(dataset_path):
    builder = StackBuilder(os.getpid(), process_start_time=dataset_path.stat().st_mtime - 60)

    stack = build_stack(dataset_path, IMREAD_LINE, builder)

    assert stack.referenced_names == ()
    assert stack.source is None
    assert str(dataset_path) in builder.unreadable_files


@pytest.mark.skipif(sys.platform != "linux", reason="files are read through /proc")
def test_source_of_exited_process(dataset_path):
    with subprocess.Popen(["true"]) as job:
        os.waitid(os.P_PID, job.pid, os.WEXITED | os.WNOWAIT)
        stack = build_stack(dataset_path, IMREAD_LINE, StackBuilder(job.pid))
    assert classify_stack(stack) == (Stage.DECODE, "OpenCV")


def test_missing_file(tmp_path):
    assert build_stack(tmp_path / "missing.py", 3).get_user_frame().line == 3


def test_line_out_of_range(dataset_path):
    assert build_stack(dataset_path, 10_000).source is None


@pytest.mark.parametrize("file", ["/env/site-packages/dldoctor/capture/guard.py", patterns.__file__])
def test_internal_frames_removed(dataset_path, file):
    locations = [FETCHER, FrameLocation("wrapper", file, 1), FrameLocation("__getitem__", str(dataset_path), 1)]
    assert [frame.module for frame in StackBuilder().build_stack(locations).frames] == ["datasets"]


def test_transform_unqualified_names(tmp_path):
    path = tmp_path / "steps.py"
    path.write_text("".join(f"class {name}:\n    def forward(self): pass\n" for name in TRANSFORM_CLASSES))
    locations = [FrameLocation("forward", str(path), line) for line in (2, 4, 6, 8)]
    assert StackBuilder().build_stack([FETCHER, *locations]).transform == "Blur"


def test_transform_qualified_names():
    locations = [FrameLocation(f"{name}.forward.<locals>.<listcomp>", "missing.py", 1) for name in TRANSFORM_CLASSES]
    assert StackBuilder().build_stack([FETCHER, *locations]).transform == "Blur"


def test_transform_decorated_function():
    locations = [
        FrameLocation("Compose.__call__", "/env/site-packages/torchvision/transforms/transforms.py", 1),
        FrameLocation("decorate_context", "/env/site-packages/torch/utils/_contextlib.py", 1),
        FrameLocation("add_noise", "train.py", 1),
    ]
    assert StackBuilder().build_stack([FETCHER, *locations]).transform == "add_noise"


def test_transform_timm():
    locations = [
        FrameLocation("ImageDataset.__getitem__", "/env/site-packages/timm/data/dataset.py", 1),
        FrameLocation("RandAugment.__call__", "/env/site-packages/timm/data/auto_augment.py", 1),
    ]
    assert StackBuilder().build_stack([FETCHER, *locations]).transform == "RandAugment"


@pytest.mark.parametrize("directory", ["lib", "lib64"])
def test_standard_library_is_not_user_code(directory):
    location = FrameLocation("read", f"/usr/{directory}/python3.14/http/client.py", 1)
    stack = StackBuilder().build_stack([FETCHER, location])
    assert stack.frames[0].module == "http.client"
    assert stack.get_user_frame() is None


def test_source_is_redacted(tmp_path):
    path = tmp_path / "train.py"
    path.write_text('body = fetch(url, "Bearer FAKE0TOKEN")\n')
    assert build_stack(path, 1).source == 'body = fetch(url, "***")'
