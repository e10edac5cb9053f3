"""Real frameworks train identically under dldoctor, and their slow stage is identified. Needs the `stacks` extra."""

import importlib.util
import json
import shutil
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image

import dldoctor
from dldoctor.analysis.ranks import align_ranks
from dldoctor.records.reader import read_run
from dldoctor.records.stack import Stage
from dldoctor.results import FindingId, Verdict
from tests.helpers.processes import DLDOCTOR, JOBS_DIRECTORY, ROOT, find_warnings, get_torchrun_command, run_command

SCRIPT = "framework_jobs.py"
PHOTO_COUNT = 40


@dataclass(frozen=True)
class Framework:
    """A job in framework_jobs.py, the module that it requires, and its expected diagnosis."""

    name: str
    module: str
    dataset: str = "PhotoDataset"
    slow_stage: Stage = Stage.DECODE
    slow_transform: str | None = None
    rank_count: int = 1
    needs_torchrun: bool = False
    has_validation: bool = False
    needs_wrap_test: bool = False
    """False if the job iterates a plain DataLoader itself, where wrap() records the same as `dldoctor run`."""


FRAMEWORKS = [
    Framework("lightning", "lightning", rank_count=2, has_validation=True, needs_wrap_test=True),
    Framework("accelerate", "accelerate", rank_count=2, needs_torchrun=True, needs_wrap_test=True),
    Framework("hf_trainer", "transformers", rank_count=2, needs_torchrun=True, has_validation=True),
    Framework("hf_with_transform", "datasets", "Dataset", Stage.AUGMENT),
    Framework("hf_streaming", "datasets", "IterableDataset"),
    Framework("webdataset", "webdataset", "WebDataset", needs_wrap_test=True),
    Framework("timm", "timm", "ImageDataset", needs_wrap_test=True),
    Framework("torchdata_resume", "torchdata", needs_wrap_test=True),
    Framework("image_folder", "torchvision", "ImageFolder", Stage.AUGMENT, "GaussianBlur"),
    Framework("kinetics", "torchcodec", "Kinetics"),
    Framework("albumentations", "albumentations", "AugmentedDataset", Stage.AUGMENT, "ElasticTransform"),
    Framework("soundfile", "soundfile", "AudioDataset"),
    Framework("prefetch_generator", "prefetch_generator", needs_wrap_test=True),
    Framework("torch_compile", "torch"),
]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("frameworks")
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (96, 128, 3), np.uint8))
    noise.resize((640, 480)).save(directory / "photo.png")
    for index in range(PHOTO_COUNT):
        class_directory = directory / "photos" / str(index % 2)
        class_directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(directory / "photo.png", class_directory / f"{index}.png")
    shutil.copytree(ROOT / "sample_data" / "clips", directory / "videos" / "train" / "waves")
    return directory


@pytest.fixture
def run_training(data_directory, fork_server, tmp_path):
    """Return a function that runs a framework's job and returns the history of each rank.

    Its `mode` is "bare", "run" or "wrap". The job records into `tmp_path`/`mode`.
    """

    def run_framework_job(framework, mode):
        variables = {
            "DLDOCTOR_DIR": str(tmp_path / mode),
            "HF_HOME": str(data_directory / "hf"),
            "HF_HUB_OFFLINE": "1",
            "NO_ALBUMENTATIONS_UPDATE": "1",
        }
        args = [framework.name, "wrap"] if mode == "wrap" else [framework.name]
        if mode == "run" or framework.needs_torchrun:
            launcher = get_torchrun_command() if framework.needs_torchrun else [sys.executable]
            if mode == "run":
                launcher = [*DLDOCTOR, "run", "--", *launcher]
            result = run_command(data_directory, *launcher, JOBS_DIRECTORY / SCRIPT, *args, **variables)
        else:
            result = fork_server.run_job(data_directory, SCRIPT, *args, **variables)
        histories = []
        for path in sorted(data_directory.glob("history-*.json")):
            histories.append(json.loads(path.read_text()))
            path.unlink()
        assert [warning for warning in find_warnings(result) if Verdict.DATA_BOUND not in warning] == []
        return histories

    return run_framework_job


def assert_expected_diagnosis(framework, run_directory):
    diagnosis = dldoctor.report(run_directory).diagnosis

    assert diagnosis.verdict != Verdict.INCONCLUSIVE
    assert diagnosis.loader.name == framework.dataset
    assert max(len(diagnosis.ranks), 1) == framework.rank_count
    assert align_ranks(read_run([run_directory])).slowest_rank.loop.is_training
    assert max(diagnosis.stages, key=lambda stage: diagnosis.stages[stage].share) == framework.slow_stage
    assert FindingId.UNSHARDED_DATA not in [finding.id for finding in diagnosis.findings]
    if framework.slow_transform:
        assert diagnosis.transforms[0].name == framework.slow_transform
    if framework.has_validation:
        (validation,) = diagnosis.other_loaders
        assert (validation.name, validation.role) == ("ValidationDataset", "validation")


@pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda framework: framework.name)
def test_framework(run_training, tmp_path, framework):
    if not importlib.util.find_spec(framework.module):
        pytest.skip(f"needs {framework.module}")
    if framework.module == "torchcodec" and not shutil.which("ffmpeg"):
        pytest.skip("needs FFmpeg")

    expected_histories = run_training(framework, "bare")
    assert len(expected_histories) == framework.rank_count
    assert all(expected_histories)

    modes = ["run", "wrap"] if framework.needs_wrap_test else ["run"]
    for mode in modes:
        assert run_training(framework, mode) == expected_histories
        assert_expected_diagnosis(framework, tmp_path / mode)


def test_notebook_report(tmp_path, monkeypatch):
    nbformat = pytest.importorskip("nbformat")
    nbclient = pytest.importorskip("nbclient")
    monkeypatch.setenv("DLDOCTOR_DIR", str(tmp_path))
    _docstring, *cells = (JOBS_DIRECTORY / "notebook_cells.py").read_text().split("# %%\n")
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])

    nbclient.NotebookClient(notebook).execute()

    output = notebook.cells[-1].outputs[0].data
    assert "np.sin(np.arange(1e6))" in output["text/plain"]
    assert Verdict.DATA_BOUND in output["text/html"].lower()
