"""A Session that is never started does its file I/O on the calling thread."""

import sys
from unittest.mock import Mock

import pytest

from dldoctor.capture import record_buffer
from dldoctor.capture.probes.step import end_next_call
from dldoctor.capture.session import ProcessState, Session
from dldoctor.records.events import LoaderInfo, ProcessExited, RecordsDropped
from dldoctor.records.reader import read_run
from dldoctor.records.tables import CALLS


@pytest.fixture
def process_state():
    return ProcessState()


@pytest.fixture
def session(tmp_path, process_state):
    process_state.session = Session(tmp_path / "run", process_state)
    return process_state.session


def record_steps(session, step_count):
    probe = session.registry.get_or_create_probe(session, lambda: LoaderInfo(timestamp=0, loader_id=0, name="Data"))
    for _ in range(step_count):
        end_next_call(probe.begin_call(), None, None)


def read_process(session):
    (process,) = read_run([session.run_directory]).processes
    return process


def test_nothing_written_before_flush(session):
    record_steps(session, 5)
    assert not session.run_directory.exists()

    assert session.flush()

    assert len(read_process(session).loaders[0].get_rows(CALLS)) == 5


def test_close_runs_once_despite_failing_task(session):
    session.exit_tasks += [Mock(side_effect=RuntimeError), Mock()]

    session.close()
    session.close()

    assert [task.call_count for task in session.exit_tasks] == [1, 1]
    assert len(read_process(session).get_events(ProcessExited)) == 1


def test_forked_child_has_job_switch_interval(session, process_state):
    expected_interval_s = sys.getswitchinterval()
    session.sampler.switch_interval.begin_sampling()

    process_state.reset_after_fork()

    assert sys.getswitchinterval() == expected_interval_s


def test_forked_child_does_not_close_inherited_session(session, process_state):
    process_state.reset_after_fork()

    session.close()

    assert not session.run_directory.exists()


def test_buffer_overflow_records_gap(session, monkeypatch, warning_topics):
    monkeypatch.setattr(record_buffer, "_MAX_PENDING_RECORDS", 10)
    record_steps(session, 25)

    session.close()

    process = read_process(session)
    rows = process.loaders[0].get_rows(CALLS)
    (gap,) = process.get_events(RecordsDropped)
    assert len(rows) == 10
    assert gap.timestamp < rows["timestamp"][0] < gap.end_time
    assert warning_topics == {"dropped"}
