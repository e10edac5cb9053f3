"""Outcomes and exit codes of `dldoctor compare`."""

import pytest

from tests.helpers.factories import AUGMENT, DECODE
from tests.helpers.synthetic_runs import run_json_command, save_steady_run


@pytest.fixture
def slow_run(tmp_path):
    return save_steady_run(tmp_path / "slow", {DECODE: 0.3, AUGMENT: 0.1})


@pytest.fixture
def fast_run(tmp_path):
    return save_steady_run(tmp_path / "fast", {DECODE: 0.1, AUGMENT: 0.1})


def test_compare_faster(slow_run, fast_run):
    comparison = run_json_command("compare", slow_run, fast_run, "--fail-over", 0.05)

    assert comparison["outcome"] == "faster"
    assert comparison["speedup"] == pytest.approx(2)
    assert [stage for stage, change in comparison["stages"].items() if change["beyond_noise"]] == ["decode"]


def test_compare_regression(slow_run, fast_run):
    comparison = run_json_command("compare", fast_run, slow_run, "--fail-over", 0.05, exit_code=1)

    assert comparison["outcome"] == "slower"


def test_compare_within_noise(tmp_path, slow_run):
    rerun = save_steady_run(tmp_path / "rerun", {DECODE: 0.304, AUGMENT: 0.1})

    assert run_json_command("compare", slow_run, rerun, "--fail-over", 0)["outcome"] == "same"


def test_compare_different_batch_sizes(tmp_path):
    before = save_steady_run(tmp_path / "before", {DECODE: 0.2}, batch_size=1)
    after = save_steady_run(tmp_path / "after", {DECODE: 0.4}, batch_size=2)

    comparison = run_json_command("compare", before, after)

    assert comparison["outcome"] == "same"
    assert "batch_size" in comparison["notes"][0]


def test_compare_after_sharding(tmp_path):
    before = save_steady_run(tmp_path / "before", {DECODE: 0.1}, ranks=4, sampler="RandomSampler", dataset_length=1000)
    after = save_steady_run(tmp_path / "after", {DECODE: 0.1}, ranks=4, sampler_shards=True, epoch_steps=250)
    for events_path in before.glob("*/events.jsonl"):
        events_path.write_text(events_path.read_text() + '{"type": "ModelSeen", "at": 1, "replicas": 4}\n')

    assert run_json_command("compare", before, after)["speedup"] == pytest.approx(4)
