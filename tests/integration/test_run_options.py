"""The effect of `dldoctor run --steps` and `--set` on training loops of different shapes."""

import pytest

from dldoctor.capture.config import RUN_CONFIG_VARIABLE, RunConfig
from tests.helpers.processes import find_warnings, parse_stdout_json

MAX_STEPS = 18


def run_with_options(fork_server, directory, *args, **options):
    config = RunConfig(str(directory / "run"), **options)
    return fork_server.run_job(directory, "run_option_jobs.py", *args, **{RUN_CONFIG_VARIABLE: config.to_json()})


@pytest.mark.parametrize("pattern", ["cycle", "shards", "zip", "accumulation", "validation", "no-loader"])
def test_steps_counts_trained_batches(fork_server, tmp_path, pattern):
    result = run_with_options(fork_server, tmp_path, "count_steps", pattern, max_steps=MAX_STEPS)

    assert parse_stdout_json(result) == {"backward": MAX_STEPS}


@pytest.mark.parametrize("pattern", ["gan", "gan-no-loader"])
def test_steps_ends_after_last_optimizer(fork_server, tmp_path, pattern):
    result = run_with_options(fork_server, tmp_path, "count_steps", pattern, max_steps=MAX_STEPS)

    assert parse_stdout_json(result) == {"backward": MAX_STEPS, "generator": MAX_STEPS}


@pytest.mark.parametrize(
    ("scenario", "expected_result", "warning_count"),
    [
        ("use_eager_loaders", [2, 0], 0),
        ("use_nested_loaders", [[2, 2], [0, 1]], 1),  # A nested loader without workers sees the outer worker.
        ("use_streams", [6, 6], 1),
        ("use_zipped_loaders", [2, 2], 0),
        ("use_shuffled_loader_in_eval_mode", 0, 0),
        ("use_loader_without_grad", 0, 1),
    ],
)
def test_set_changes_training_loaders_only(fork_server, tmp_path, scenario, expected_result, warning_count):
    result = run_with_options(fork_server, tmp_path, scenario, loader_overrides={"num_workers": 2})

    assert parse_stdout_json(result) == expected_result
    assert len(find_warnings(result)) == warning_count
