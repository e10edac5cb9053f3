"""Recording never blocks the job, is invisible to it, and uses bounded resources."""

import errno
import os
import sys

import pytest

from dldoctor.records.events import ProcessExited, RecordsDropped
from dldoctor.records.tables import CALLS, CallKind
from tests.helpers.processes import read_diagnosis
from tests.helpers.scenarios import ScenarioResults

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the jobs read /proc")

OUTPUT_FAULTS = [f"train_with_output_fault {fault}" for fault in ("hung", "slow", "full")]
SIGNALS = [f"raise_signal_at_every_call {source_type}" for source_type in ("dataloader", "iterable")]
SHORT_EPOCHS = ["run_short_epochs fork 12", "run_short_epochs spawn 2", "run_short_epochs forkserver 4"]
FULL_DISK = "train_through_full_disk"
BACKLOG_OVERFLOW = "train_through_full_disk 100"
SCENARIOS = [
    *OUTPUT_FAULTS,
    *SIGNALS,
    *SHORT_EPOCHS,
    FULL_DISK,
    BACKLOG_OVERFLOW,
    "join_all_threads",
    "warn_during_exit",
    "compare_wrapped_state",
    "copy_iterables_with_device",
    "train_on_many_loaders",
]
# The SharedBuffer of the latest iterator has one descriptor, and its mmap has a duplicate.
DESCRIPTORS_PER_BUFFER = 2


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, fork_server):
    return ScenarioResults(fork_server, tmp_path_factory.mktemp("safety"), "safety_jobs.py", SCENARIOS)


def get_delivered_rows(loader):
    rows = loader.get_rows(CALLS)
    return rows[rows["kind"] == CallKind.DELIVERED]


@pytest.mark.parametrize("scenario", OUTPUT_FAULTS)
def test_job_threads_never_access_output_directory(jobs, scenario):
    assert jobs.read_return_value(scenario) == 120
    assert not (jobs.get_directory(scenario) / "violation").exists()


def test_exit_abandons_hung_output_directory(jobs):
    scenario = "train_with_output_fault hung"
    (warning,) = jobs.read_warnings(scenario)

    assert str(jobs.get_directory(scenario) / "runs") in warning


def test_full_disk_loses_nothing_within_backlog(jobs):
    process = jobs.read_records(FULL_DISK)
    (loader,) = process.loaders

    assert len(get_delivered_rows(loader)) == 200
    assert process.get_events(RecordsDropped) == []
    assert process.get_last_event(ProcessExited).error is None
    assert sum(os.strerror(errno.ENOSPC) in warning for warning in jobs.read_warnings(FULL_DISK)) == 1


def test_backlog_overflow_marks_gap_and_resumes(jobs):
    last_epoch_start_time = jobs.read_return_value(BACKLOG_OVERFLOW)
    process = jobs.read_records(BACKLOG_OVERFLOW)
    rows = get_delivered_rows(process.loaders[0])
    (gap,) = process.get_events(RecordsDropped)

    assert 120 <= len(rows) < 200
    assert gap.timestamp < gap.end_time < last_epoch_start_time
    assert (rows["timestamp"] > last_epoch_start_time).sum() == 40
    assert process.get_last_event(ProcessExited).error is None


def test_job_can_join_all_threads_after_warning(jobs):
    assert jobs.read_return_value("join_all_threads") == ["MainThread"]


def test_warning_during_exit_is_logged(jobs):
    (warning,) = jobs.read_warnings("warn_during_exit")

    assert os.strerror(errno.ENOTDIR) in warning


@pytest.mark.parametrize("scenario", SIGNALS)
def test_signal_handler_exception_propagates_from_every_call(jobs, scenario):
    result = jobs.read_return_value(scenario)

    assert result["signal_count"] > 50
    assert result["lost_locations"] == []
    assert jobs.read_warnings(scenario) == []


def test_wrap_stores_nothing_on_object(jobs):
    assert jobs.read_return_value("compare_wrapped_state") == {"DataLoader": True, "TensorStream": True, "list": True}


@pytest.mark.parametrize("source", ["wrapped_twice", "dataloader", "list"])
def test_copies_still_move_batches(jobs, source):
    assert jobs.read_return_value("copy_iterables_with_device")[source] == ["meta"] * 3


def test_many_loaders_share_resources_and_report(jobs):
    growth = jobs.read_return_value("train_on_many_loaders")

    assert growth["threads"] <= 3
    assert growth["descriptors"] <= 10
    assert len(jobs.read_records("train_on_many_loaders").loaders) == 1
    assert read_diagnosis(jobs.get_directory("train_on_many_loaders")).steps > 350


@pytest.mark.parametrize("scenario", SHORT_EPOCHS)
def test_short_epochs_leak_no_descriptors(jobs, scenario):
    assert max(jobs.read_return_value(scenario)) <= DESCRIPTORS_PER_BUFFER
    assert len(jobs.read_records(scenario).loaders[0].workers) == 1
