"""dldoctor.wrap() and dldoctor.report() in real jobs."""

import re
import subprocess
import sys
import time

import pytest

from dldoctor import report
from dldoctor.analysis.ranks import align_ranks
from dldoctor.records.reader import read_run
from dldoctor.results import Verdict
from tests.helpers.processes import (
    JOBS_DIRECTORY,
    create_environment,
    find_report_verdicts,
    find_warnings,
    parse_stdout_json,
    read_diagnosis,
    record_job,
)

SCRIPT = "wrap_jobs.py"
WARM_UP_STEPS = 2
MAX_DATA_LOSS_S = 1


def start_job(directory, *args):
    command = [sys.executable, JOBS_DIRECTORY / SCRIPT, *args]
    environment = create_environment(directory)
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.fixture(scope="module")
def data_bound_job(tmp_path_factory, fork_server):
    return fork_server.run_job(tmp_path_factory.mktemp("data-bound"), SCRIPT, "report_before_and_after")


def test_report_before_training(data_bound_job):
    diagnosis = parse_stdout_json(data_bound_job)["before"]

    assert diagnosis["verdict"] == Verdict.INCONCLUSIVE
    assert diagnosis["data_wait_share"] is None


def test_report_after_training(data_bound_job):
    diagnosis = parse_stdout_json(data_bound_job)["after"]

    assert diagnosis["verdict"] == Verdict.DATA_BOUND
    assert diagnosis["steps"] == 28
    assert diagnosis["gpu"] is None
    assert diagnosis["transfer"] is None
    assert diagnosis["loader"]["receive_ms_per_batch"] > 0
    assert diagnosis["loader"]["send_ms_per_batch"] > 0
    assert diagnosis["loader"]["blocked_share"] > 0.5
    assert diagnosis["loader"]["pin_ms_per_batch"] is None
    assert diagnosis["resources"]["usable_cores"] >= 1
    assert diagnosis["resources"]["peak_memory_bytes"] > 1e7


def test_report_as_string(data_bound_job):
    text = parse_stdout_json(data_bound_job)["text"]

    assert find_report_verdicts(text) == [Verdict.DATA_BOUND]
    assert "GPU" not in text


def test_report_printed_once_at_exit(data_bound_job):
    assert find_report_verdicts(data_bound_job.stderr) == [Verdict.DATA_BOUND]
    assert max(map(len, data_bound_job.stderr.splitlines())) <= 80
    assert "\x1b" not in data_bound_job.stderr


def test_mid_epoch_validation_excluded(tmp_path, fork_server):
    durations = parse_stdout_json(fork_server.run_job(tmp_path, SCRIPT, "validate_mid_epoch"))
    diagnosis = read_diagnosis(tmp_path)

    assert diagnosis.verdict == Verdict.COMPUTE_BOUND
    assert diagnosis.loader.name == "SlowDataset"
    assert diagnosis.steps == 28
    assert diagnosis.steps * diagnosis.step_s < durations["total_s"] - durations["validation_s"] / 2
    (validation,) = diagnosis.other_loaders
    assert (validation.name, validation.role, validation.steps) == ("ValidationDataset", "validation", 40)


def test_arbitrary_iterables(tmp_path, fork_server):
    result = fork_server.run_job(tmp_path, SCRIPT, "wrap_iterables")
    diagnosis = read_diagnosis(tmp_path)

    assert parse_stdout_json(result) == [[1, 2, 3], 0, [1, 2], 3, [2, 1, 0]]
    assert diagnosis.verdict == Verdict.DATA_BOUND
    assert diagnosis.loader.name == "SlowIterable"
    assert all(stage.ms_per_sample is None for stage in diagnosis.stages.values())
    assert {loader.name for loader in diagnosis.other_loaders} == {"list", "generator", "Countdown"}


def test_proxy_forwards_operators(tmp_path, fork_server):
    behavior = parse_stdout_json(fork_server.run_job(tmp_path, SCRIPT, "use_proxies"))

    assert behavior == {"equals": True, "concatenates": True, "contains": True, "generator_has_len": False}


def test_copies_keep_device(tmp_path, fork_server):
    devices = parse_stdout_json(fork_server.run_job(tmp_path, SCRIPT, "copy_loader"))

    assert devices == {"copy": "meta", "deepcopy": "meta", "pickle": "meta", "unwrapped": "cpu"}


def test_wrapped_dataset_and_generators_share_one_run(tmp_path, fork_server):
    result = fork_server.run_job(tmp_path, SCRIPT, "wrap_dataset_and_generators")

    assert len(find_report_verdicts(result.stderr)) == 1
    assert len(list((tmp_path / "runs").iterdir())) == 1
    assert read_diagnosis(tmp_path).steps == 98


def test_time_in_iter_is_wait(tmp_path, fork_server):
    fork_server.run_job(tmp_path, SCRIPT, "train_with_slow_iter")

    assert read_diagnosis(tmp_path).verdict == Verdict.DATA_BOUND


def test_background_thread_wait_excluded(tmp_path):
    """The prefetch thread spends most of its time in next(), but the training loop never waits."""
    record_job(tmp_path, SCRIPT, "train_with_unwrapped_prefetcher")
    diagnosis = read_diagnosis(tmp_path)

    assert diagnosis.verdict == Verdict.COMPUTE_BOUND
    assert diagnosis.stages["other"].share > 0.8


def test_wrapped_prefetcher_uses_inner_loader(tmp_path, fork_server):
    fork_server.run_job(tmp_path, SCRIPT, "train_with_wrapped_prefetcher")
    diagnosis = read_diagnosis(tmp_path)

    assert diagnosis.verdict == Verdict.DATA_BOUND
    assert diagnosis.loader.name == "SlowDataset"
    assert diagnosis.other_loaders == []
    assert diagnosis.lines[0].name == "time.sleep(self.delay_s)"


def test_rebuilt_loader_stays_wrapped(tmp_path, fork_server):
    fork_server.run_job(tmp_path, SCRIPT, "rebuild_loader")
    diagnosis = read_diagnosis(tmp_path)

    assert diagnosis.loader.batch_size == 2
    assert diagnosis.steps == 13
    assert len(diagnosis.other_loaders) == 1


def test_rare_slow_batches_sampled(tmp_path, fork_server):
    fork_server.run_job(tmp_path, SCRIPT, "load_chunked_stream")
    diagnosis = read_diagnosis(tmp_path)

    assert diagnosis.steps == 19_998
    assert diagnosis.stages["augment"].share > 0.5
    assert "np.sort" in diagnosis.lines[0].name


def test_prebatched_samples_counted(tmp_path, fork_server):
    fork_server.run_job(tmp_path, SCRIPT, "train_on_prebatched_samples")
    diagnosis = read_diagnosis(tmp_path)

    assert round(diagnosis.loader.samples_per_s * diagnosis.step_s) == 64


def test_pinning_timed(tmp_path, fork_server):
    expected_ms = parse_stdout_json(fork_server.run_job(tmp_path, SCRIPT, "pin_batches"))

    # pin_memory() is recursive, so counting the inner calls too would double the time.
    assert 20 <= read_diagnosis(tmp_path).loader.pin_ms_per_batch < 1.8 * expected_ms


def test_running_job_survives_sigkill(tmp_path):
    runs_directory = tmp_path / "runs"
    with start_job(tmp_path, "print_step_times") as job:
        try:
            warning = job.stderr.readline()
            live_exits = align_ranks(read_run([runs_directory])).abnormal_exits
            live_diagnosis = read_diagnosis(tmp_path)
            time.sleep(MAX_DATA_LOSS_S)
        finally:
            job.kill()
        kill_time = time.time()
        stdout, remaining_stderr = job.communicate()
    (abnormal_exit,) = align_ranks(read_run([runs_directory])).abnormal_exits
    killed_diagnosis = read_diagnosis(tmp_path)
    flushed_step_count = sum(float(timestamp) < kill_time - MAX_DATA_LOSS_S for timestamp in stdout.split())

    assert Verdict.DATA_BOUND in warning
    assert f"dldoctor report {runs_directory}" in warning
    assert remaining_stderr == ""
    assert live_exits == []
    assert live_diagnosis.verdict == Verdict.DATA_BOUND
    assert abnormal_exit.error is None
    assert killed_diagnosis.steps + WARM_UP_STEPS >= flushed_step_count
    assert any(re.search(rf"\b{abnormal_exit.step_count}\b", note) for note in killed_diagnosis.notes)


def test_concurrent_jobs_get_separate_runs(tmp_path):
    jobs = [start_job(tmp_path, "load_batches", batch_count) for batch_count in ("10", "20")]
    for job in jobs:
        job.communicate()
    runs = list((tmp_path / "runs").iterdir())

    assert [job.returncode for job in jobs] == [0, 0]
    assert sorted(report(run).diagnosis.steps for run in runs) == [8, 18]
    selection_note = read_diagnosis(tmp_path).notes[0]
    assert any(run.name in selection_note for run in runs)


def test_short_jobs_inconclusive(tmp_path, fork_server):
    result = fork_server.run_job(tmp_path, SCRIPT, "report_short_jobs")
    empty = parse_stdout_json(result)["empty"]
    short = parse_stdout_json(result)["short"]

    assert empty["verdict"] == short["verdict"] == Verdict.INCONCLUSIVE
    assert empty["steps"] is None
    assert empty["reason"]
    assert re.search(r"\b3\b", short["reason"])
    assert short["data_wait_share"] is None
    assert short["step_s"] is None
    assert short["findings"] == []
    assert find_warnings(result) == []


def test_recording_keeps_no_batch_alive(tmp_path, fork_server):
    output = parse_stdout_json(fork_server.run_job(tmp_path, SCRIPT, "free_large_batches"))

    assert output == {"leaked_count": 0, "retained_means": [1] * 11}
