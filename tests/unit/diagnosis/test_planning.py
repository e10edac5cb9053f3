"""Full-run plans and batch size advice of `dldoctor whatif`."""

import numpy as np
import pytest
from msgspec.structs import replace

from dldoctor.diagnose import diagnose_measured_run
from dldoctor.diagnosis.prediction import Scenario, predict_scenario
from dldoctor.results import Gpu
from tests.helpers.factories import DECODE, make_loader, make_process, make_run, save_run
from tests.helpers.synthetic_runs import run_json_command, run_text_command, save_steady_run


def test_plan_hours_and_cost(tmp_path):
    run_directory = save_steady_run(tmp_path, {DECODE: 7.2}, compute_s=0.9, ranks=2, cores=32, sampler_shards=True)

    recorded, fixed = run_json_command("whatif", run_directory, "--epochs", 10, "--gpu-hour-cost", 2)["plans"]

    assert recorded["wall_s"] == pytest.approx(36_000, rel=0.01)
    assert recorded["gpu_hours"] == pytest.approx(20, rel=0.01)
    assert recorded["gpu_hours_waiting"] == pytest.approx(15, rel=0.01)
    assert recorded["cost"] == pytest.approx(40, rel=0.01)
    assert fixed["gpu_hours"] == pytest.approx(5, rel=0.03)


def test_plan_without_gpu(tmp_path):
    arguments = ["whatif", save_steady_run(tmp_path, {DECODE: 0.4}), "--samples", 1000]

    plan = run_json_command(*arguments)["plans"][0]

    assert plan["wall_s"] == pytest.approx(200, rel=0.01)
    assert plan["gpu_hours"] is None
    assert "GPU" not in run_text_command(*arguments)


def test_fewer_gpus(tmp_path):
    run_directory = save_steady_run(tmp_path, {DECODE: 0.1}, ranks=4, batch_size=32, sampler_shards=True)

    prediction = run_json_command("whatif", run_directory, "--gpus", 2)

    assert prediction["extrapolated"]
    assert run_text_command("whatif", run_directory, "--gpus", 2).startswith("EXTRAPOLATED")
    assert prediction["epoch_s"] == pytest.approx(2 * prediction["recorded"]["epoch_s"], rel=0.02)
    batch = prediction["batch"]
    assert batch["recorded_global_batch"] == 128
    assert batch["batch_size_to_keep"] == 64
    assert batch["accumulation_to_keep"] == 2
    assert batch["learning_rate_factor"] == 0.5
    assert "64 per GPU" in batch["advice"][1]


def test_batch_advice_with_accumulation(tmp_path):
    loader = make_loader({DECODE: 0.1}, batch_size=8)
    calls = loader.tables["calls"]
    calls["optimizer_steps"] = np.arange(len(calls)) % 4 == 0
    run_directory = save_run(make_run(make_process(loader)), tmp_path)

    batch = run_json_command("whatif", run_directory, "--batch-size", 16)["batch"]

    assert batch["recorded_global_batch"] == 32
    assert batch["global_batch"] == 64
    assert batch["accumulation_to_keep"] == 2


@pytest.mark.parametrize(("batch_size", "peak_gb", "fits"), [(16, 20, True), (32, 40, False)])
def test_batch_advice_memory(tmp_path, batch_size, peak_gb, fits):
    diagnosis, analysis = diagnose_measured_run([save_steady_run(tmp_path, {DECODE: 0.1}, batch_size=8)])
    diagnosis = replace(diagnosis, gpu=Gpu(peak_memory_bytes=10 * 10**9, total_memory_bytes=24 * 10**9))

    batch = predict_scenario(analysis, diagnosis, Scenario(batch_size=batch_size)).batch

    assert batch.peak_memory_bytes == peak_gb * 10**9
    assert batch.fits is fits
