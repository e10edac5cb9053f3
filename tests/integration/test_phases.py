"""The phases of real training loops, with and without a loader."""

import msgspec
import pytest

from dldoctor.results import FindingId, Verdict
from tests.helpers.processes import JOBS_DIRECTORY, find_warnings, parse_stdout_json, read_diagnosis, record_job

SCRIPT = "phase_jobs.py"
SCRIPT_LINES = (JOBS_DIRECTORY / SCRIPT).read_text().splitlines()


def diagnose_scenario(fork_server, directory, scenario):
    result = fork_server.run_job(directory, SCRIPT, scenario, "recorded")
    assert find_warnings(result) == []
    return read_diagnosis(directory)


def get_finding(diagnosis, finding_id):
    (finding,) = [finding for finding in diagnosis.findings if finding.id == finding_id]
    return finding


def is_costly_line(location):
    return SCRIPT_LINES[location.line - 1].endswith("# costly line")


@pytest.mark.parametrize(
    "scenario", ["preprocess_in_loop", "train_without_loader", "fetch_before_backward", "accumulate_without_loader"]
)
def test_input_work_in_loop_is_prepare(fork_server, tmp_path, scenario):
    diagnosis = diagnose_scenario(fork_server, tmp_path, scenario)

    assert diagnosis.phases.prepare_s > diagnosis.phases.model_s
    assert sum(filter(None, msgspec.structs.astuple(diagnosis.phases))) == pytest.approx(diagnosis.step_s)
    assert is_costly_line(get_finding(diagnosis, FindingId.LOOP_PREPROCESSING).location)
    assert is_costly_line(diagnosis.lines[0].location)


def test_feeder_thread_is_wait_with_its_line(fork_server, tmp_path):
    diagnosis = diagnose_scenario(fork_server, tmp_path, "feed_from_thread")

    assert diagnosis.data_wait_share > 0.3
    assert is_costly_line(diagnosis.lines[0].location)


def test_feeder_process_finding_has_dataset_line(tmp_path):
    record_job(tmp_path, SCRIPT, "feed_from_process")

    diagnosis = read_diagnosis(tmp_path)

    assert diagnosis.data_wait_share > 0.3
    assert is_costly_line(get_finding(diagnosis, FindingId.LOOP_PREPROCESSING).location)


def test_slow_sampler_has_line(fork_server, tmp_path):
    diagnosis = diagnose_scenario(fork_server, tmp_path, "sample_slowly")

    assert is_costly_line(get_finding(diagnosis, FindingId.SLOW_SAMPLER).location)


@pytest.mark.parametrize("scenario", ["report_after_step", "report_before_model"])
def test_reporting_is_other_with_lines(fork_server, tmp_path, scenario):
    diagnosis = diagnose_scenario(fork_server, tmp_path, scenario)

    assert diagnosis.verdict == Verdict.COMPUTE_BOUND
    assert diagnosis.phases.other_s > diagnosis.phases.model_s
    assert any(is_costly_line(line.location) for line in diagnosis.other_lines[:2])
    assert FindingId.LOOP_PREPROCESSING not in [finding.id for finding in diagnosis.findings]


def test_cycle_is_judged_by_later_steps(fork_server, tmp_path):
    diagnosis = diagnose_scenario(fork_server, tmp_path, "cycle_over_loader")

    assert diagnosis.verdict == Verdict.COMPUTE_BOUND
    assert diagnosis.steps > 80


@pytest.mark.parametrize("args", [("preprocess_in_loop", "compiled"), ("compile_whole_step",)], ids=["model", "step"])
def test_compiled_job_is_unchanged_and_has_phases(fork_server, tmp_path, args):
    baseline = fork_server.run_job(tmp_path, SCRIPT, *args)
    recorded = fork_server.run_job(tmp_path, SCRIPT, *args, "recorded")

    assert parse_stdout_json(recorded) == parse_stdout_json(baseline)
    assert is_costly_line(get_finding(read_diagnosis(tmp_path), FindingId.LOOP_PREPROCESSING).location)
