"""Test the links from batches to steps against real loaders whose batches contain their creation time."""

import pytest

from dldoctor.analysis.loops import Loop, Rank
from dldoctor.analysis.steps import compute_steps
from dldoctor.records.reader import read_run
from dldoctor.render.charts.links import UNLINKED, link_batches
from tests.helpers.processes import parse_stdout_json, run_job

SCENARIOS = ("epochs", "no_workers", "break", "persistent_break", "uneven_streams", "failed_batch")


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """Return the job's process records and the batch timestamps of each scenario."""
    directory = tmp_path_factory.mktemp("links")
    result = run_job(directory, "timestamped_batches.py")
    [process] = read_run([directory / "runs"]).processes
    return process, parse_stdout_json(result)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_step_links_to_delivered_batch(recording, scenario):
    process, timestamps_by_scenario = recording
    timestamps = timestamps_by_scenario[scenario]
    loader = process.loaders[SCENARIOS.index(scenario)]
    loop = Loop(loader, compute_steps(loader), True)
    expected_indices = list(range(len(timestamps)))
    if scenario == "failed_batch":  # In each epoch, the batches after the failed one cannot be linked.
        expected_indices = [*range(5), *range(13, 18)]

    batches = link_batches(Rank(process, loop, loop, [], [], []))

    assert sorted(batches.step_index[batches.step_index != UNLINKED]) == expected_indices
    for step_index in expected_indices:
        [batch] = batches.rows[batches.step_index == step_index]
        assert batch["timestamp"] < timestamps[step_index] < batch["timestamp"] + batch["wall"] + 1e-6
