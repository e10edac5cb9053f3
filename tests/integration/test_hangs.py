"""Real workers that hang or die under wrap()."""

import signal
import sys

import pytest

from dldoctor.records.events import HangDetected, WorkerFailed
from tests.helpers.processes import JOBS_DIRECTORY, read_diagnosis
from tests.helpers.scenarios import ScenarioResults

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are monitored only on Linux")

SCRIPT = "hang_jobs.py"
WORKER_HANG = "block_on_fifo read_fifo 2"
TRAINER_HANG = "block_on_fifo read_fifo 0"
GIL_HANG = "block_on_fifo open_fifo_holding_gil 1 spawn"
SEGFAULT = "fail_in_worker segfault_in_decoder"
KILL = "fail_in_worker kill_worker"
SHARED_MEMORY_ERROR = "fail_in_worker exhaust_shared_memory"
VALUE_ERROR = "fail_in_worker raise_value_error"
SAMPLE_DEADLOCK = "deadlock_at_start DeadlockInSample 2"
ITER_DEADLOCK = "deadlock_at_start DeadlockInIter 1"
GIL_DEADLOCK = "deadlock_at_start DeadlockHoldingGil 1"
SLOW_START = "start_slowly_and_pause"
HANGS = [WORKER_HANG, TRAINER_HANG, GIL_HANG]
FATAL_FAILURES = [SEGFAULT, KILL, SHARED_MEMORY_ERROR]
DEADLOCKS = [SAMPLE_DEADLOCK, ITER_DEADLOCK, GIL_DEADLOCK]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, fork_server):
    scenarios = [*HANGS, *FATAL_FAILURES, VALUE_ERROR, *DEADLOCKS, SLOW_START]
    return ScenarioResults(fork_server, tmp_path_factory.mktemp("hangs"), SCRIPT, scenarios)


def read_events(jobs, scenario, event_type):
    process = jobs.read_records(scenario)
    return [event for records in (process, *process.loaders) for event in records.get_events(event_type)]


def read_confirmed_hang(jobs, scenario):
    return [hang for hang in read_events(jobs, scenario, HangDetected) if not hang.may_be_starting][-1]


def read_hang_findings(jobs, scenario):
    return [finding for finding in read_diagnosis(jobs.get_directory(scenario)).findings if finding.id == "hang"]


@pytest.mark.parametrize(
    ("scenario", "expected_worker", "expected_function"),
    [(WORKER_HANG, 1, "read_fifo"), (TRAINER_HANG, None, "read_fifo"), (GIL_HANG, 0, "open_fifo_holding_gil")],
)
def test_hang_records_sample_file_and_stack(jobs, scenario, expected_worker, expected_function):
    (state,) = read_confirmed_hang(jobs, scenario).blocked_processes

    assert (state.worker, state.index) == (expected_worker, "37")
    assert state.is_worker == (expected_worker is not None)
    assert state.holds_gil == (scenario == GIL_HANG)
    assert state.stack.frames[-1].function.endswith(expected_function)
    if not state.holds_gil:  # faulthandler dumps no variables.
        assert state.file.endswith("clip 37.mp4")


@pytest.mark.parametrize("scenario", HANGS)
def test_inspection_changes_no_batch(jobs, scenario):
    assert jobs.read_return_value(scenario) == list(range(64))


@pytest.mark.parametrize("scenario", [*HANGS, *DEADLOCKS])
def test_hang_logged_and_reported(jobs, scenario):
    (finding,) = read_hang_findings(jobs, scenario)

    assert finding.location.file == str(JOBS_DIRECTORY / SCRIPT)
    assert any(warning.startswith("dldoctor: hang:") for warning in jobs.read_warnings(scenario))


@pytest.mark.parametrize(
    ("scenario", "expected_exit_code", "expected_error"),
    [
        (SEGFAULT, -signal.SIGSEGV, None),
        (KILL, -signal.SIGKILL, None),
        (SHARED_MEMORY_ERROR, None, "RuntimeError"),
        (VALUE_ERROR, None, "ValueError"),
    ],
)
def test_worker_failure_records_sample(jobs, scenario, expected_exit_code, expected_error):
    (failure,) = read_events(jobs, scenario, WorkerFailed)

    assert (failure.state.worker, failure.state.index) == (1, "37")
    assert (failure.exit_code, failure.error) == (expected_exit_code, expected_error)
    assert failure.out_of_shared_memory == (scenario == SHARED_MEMORY_ERROR)
    assert jobs.read_return_value(scenario) == (expected_error or "RuntimeError")
    assert len(read_hang_findings(jobs, scenario)) == (scenario in FATAL_FAILURES)


def test_crash_records_decoder_file(jobs):
    (failure,) = read_events(jobs, SEGFAULT, WorkerFailed)

    assert failure.state.file.endswith("broken.avi")


def test_exception_message_not_stored(jobs):
    paths = (jobs.get_directory(VALUE_ERROR) / "runs").rglob("*")
    contents = b"".join(path.read_bytes() for path in paths if path.is_file())

    assert b"ValueError" in contents
    assert b"a secret" not in contents


def test_slow_start_and_pause_are_not_hangs(jobs):
    (hang,) = read_events(jobs, SLOW_START, HangDetected)

    assert hang.may_be_starting
    assert jobs.read_return_value(SLOW_START) == list(range(24))
    assert jobs.read_warnings(SLOW_START) == []
    assert read_hang_findings(jobs, SLOW_START) == []


def test_fork_deadlock_records_every_worker(jobs):
    hang = read_confirmed_hang(jobs, SAMPLE_DEADLOCK)

    assert hang.first_batch
    assert hang.context.forked
    assert [(state.index, state.on_lock) for state in hang.blocked_processes] == [("0", True), ("4", True)]


def test_deadlock_before_first_batch_records_stack(jobs):
    (state,) = read_confirmed_hang(jobs, ITER_DEADLOCK).blocked_processes

    assert not state.is_fetching
    assert state.stack.frames[-1].function.endswith("__iter__")


def test_deadlock_holding_gil_is_not_busy(jobs):
    (state,) = read_confirmed_hang(jobs, GIL_DEADLOCK).blocked_processes

    assert (state.index, state.holds_gil, state.on_lock) == ("0", True, True)
