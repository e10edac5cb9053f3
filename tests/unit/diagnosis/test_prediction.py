"""Step time predictions of `dldoctor whatif`."""

import numpy as np
import pytest

from dldoctor.cli import main
from dldoctor.results import FindingId
from tests.helpers.factories import (
    AUGMENT,
    DECODE,
    READ,
    START_TIME,
    make_calls,
    make_loader,
    make_process,
    make_run,
    save_run,
)
from tests.helpers.synthetic_runs import run_json_command, run_text_command, save_steady_run


@pytest.mark.parametrize(
    ("options", "expected_step_s"),
    [
        ([], 0.2),
        (["--workers", 0], 0.42),
        (["--workers", 4], 0.1),
        (["--workers", 16], 0.05),
        (["--workers", 16, "--cores", 32], 0.025),
        (["--faster", "decode=3"], 0.1),
        (["--faster", "decode=1000", "--faster", "augment=1000"], 0.02),
        (["--faster", "compute=2"], 0.2),
        (["--gpus", 8], 0.4),
        (["--batch-size", 3], 0.6),
    ],
)
def test_step_time(tmp_path, options, expected_step_s):
    run_directory = save_steady_run(tmp_path, {DECODE: 0.3, AUGMENT: 0.1}, compute_s=0.02)

    prediction = run_json_command("whatif", run_directory, *options)

    assert prediction["step_s"] == pytest.approx(expected_step_s, rel=0.05)


def test_blocked_workers_scale_beyond_cores(tmp_path):
    run_directory = save_steady_run(tmp_path, {READ: 0.38, DECODE: 0.02}, cores=2, compute_s=0.02)

    assert run_json_command("whatif", run_directory, "--workers", 10)["step_s"] == pytest.approx(0.04, rel=0.03)
    assert "num_workers=20" in run_text_command("whatif", run_directory)


def test_best_workers_compute_bound(tmp_path):
    run_directory = save_steady_run(tmp_path, {DECODE: 0.002}, compute_s=0.1, workers=8)

    assert run_json_command("whatif", run_directory)["best_workers"] == 8
    assert "num_workers=8" in run_text_command("whatif", run_directory)


def test_short_first_epoch_ignored(tmp_path):
    loader = make_loader({DECODE: 0.4}, iter_s=1)
    short_epoch = make_calls([0.2] * 2, 0.01, start=START_TIME - 50)
    loader.tables["calls"] = np.concatenate([short_epoch, loader.tables["calls"]])
    run_directory = save_run(make_run(make_process(loader, cores=16)), tmp_path)

    prediction = run_json_command("whatif", run_directory, "--workers", 2)
    findings = run_json_command("report", run_directory)["findings"]

    assert prediction["speedup"] == pytest.approx(1, rel=0.01)
    assert FindingId.EPOCH_STARTUP not in [finding["id"] for finding in findings]


def test_too_few_steps(tmp_path, capsys):
    run_directory = save_steady_run(tmp_path, {DECODE: 0.1}, steps=3)

    assert main(["whatif", str(run_directory)]) == 2
    assert "dldoctor report" in capsys.readouterr().err
