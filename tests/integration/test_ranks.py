"""Distributed jobs with two gloo ranks on the loopback interface."""

import re
import shlex
import sys

import pytest

from dldoctor.results import FindingId, Verdict
from tests.helpers.processes import (
    DLDOCTOR,
    JOBS_DIRECTORY,
    find_free_port,
    find_report_verdicts,
    get_torchrun_command,
    read_diagnosis,
    record_job,
    run_command,
)

SCRIPT = "rank_jobs.py"


def get_finding_ids(diagnosis):
    return [finding.id for finding in diagnosis.findings]


def assert_one_report_of_both_ranks(result, diagnosis):
    """Check that the job printed one report, which contains the finding that needs the records of both ranks."""
    assert find_report_verdicts(result.stderr) == [diagnosis.verdict]
    assert [summary.rank for summary in diagnosis.ranks] == [0, 1]
    finding = diagnosis.findings[0]
    assert finding.id == FindingId.UNSHARDED_DATA
    assert finding.speedup == 2
    # The report wraps lines and puts the gain beside the first line, so compare only the start of the evidence.
    assert result.stderr.count(finding.evidence[:30]) == 1


def test_straggler_rank(tmp_path):
    result = run_command(tmp_path, *get_torchrun_command(), JOBS_DIRECTORY / SCRIPT, "straggler", "--wrap")
    diagnosis = read_diagnosis(tmp_path)
    fast_rank, slow_rank = diagnosis.ranks

    assert find_report_verdicts(result.stderr) == [Verdict.DATA_BOUND]
    assert len(list((tmp_path / "runs").iterdir())) == 1
    assert diagnosis.findings[0].id == FindingId.STRAGGLER_RANK
    assert re.search(r"\brank 1\b", diagnosis.findings[0].evidence, re.IGNORECASE)
    assert FindingId.UNSHARDED_DATA not in get_finding_ids(diagnosis)
    assert fast_rank.peer_wait_s > 3 * fast_rank.wait_s
    assert diagnosis.wait_s == pytest.approx(slow_rank.wait_s, rel=0.2)


@pytest.mark.parametrize("start_method", ["spawn", "fork"])
def test_ranks_started_by_script(tmp_path, fork_server, start_method):
    result = fork_server.run_job(tmp_path, SCRIPT, "identical", "--wrap", "--start-method", start_method)

    assert_one_report_of_both_ranks(result, read_diagnosis(tmp_path))


def test_ranks_with_separate_parents(tmp_path):
    """Each rank has its own parent process, as under srun."""
    job_command = shlex.join([sys.executable, str(JOBS_DIRECTORY / SCRIPT), "identical", "--wrap"])
    task_command = shlex.join(["sh", "-c", f"{job_command}; true"])
    result = run_command(
        tmp_path,
        "sh",
        "-c",
        f"RANK=0 SLURM_PROCID=0 {task_command} & RANK=1 SLURM_PROCID=1 {task_command}; wait",
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=find_free_port(),
        WORLD_SIZE="2",
        SLURM_JOB_ID="7",
    )

    assert_one_report_of_both_ranks(result, read_diagnosis(tmp_path))


def test_batch_read_before_process_group(tmp_path):
    record_job(tmp_path, SCRIPT, "peek", "--start-method", "fork")
    diagnosis = read_diagnosis(tmp_path)

    assert [summary.rank for summary in diagnosis.ranks] == [0, 1]
    assert FindingId.UNSHARDED_DATA in get_finding_ids(diagnosis)


def test_shuffled_unsharded_data(tmp_path):
    run_command(tmp_path, *DLDOCTOR, "run", "--", *get_torchrun_command(), JOBS_DIRECTORY / SCRIPT, "shuffled")

    assert read_diagnosis(tmp_path).findings[0].id == FindingId.UNSHARDED_DATA


@pytest.mark.parametrize(("case", "mode"), [("self_sharding", "run"), ("sliced", "wrap"), ("tensor_parallel", "wrap")])
def test_equal_indices_not_unsharded(tmp_path, fork_server, case, mode):
    if mode == "run":
        record_job(tmp_path, SCRIPT, case, "--start-method", "fork")
    else:
        fork_server.run_job(tmp_path, SCRIPT, case, "--start-method", "fork", "--wrap")
    diagnosis = read_diagnosis(tmp_path)

    assert len(diagnosis.ranks) == 2
    assert FindingId.UNSHARDED_DATA not in get_finding_ids(diagnosis)
