"""Work outside the fetch, reads through asyncio, and workers that are threads."""

import linecache

import pytest

from dldoctor.analysis.breakdown import compute_breakdown
from dldoctor.analysis.loops import Loop
from dldoctor.analysis.steps import compute_steps
from dldoctor.diagnosis.findings import catalog
from dldoctor.records import tables
from dldoctor.records.events import HangDetected
from dldoctor.records.reader import read_run
from dldoctor.results import FindingId
from tests.helpers.processes import find_warnings, parse_stdout_json, read_diagnosis

SCRIPT = "worker_jobs.py"


def get_findings(directory):
    return {finding.id: finding for finding in read_diagnosis(directory).findings}


def get_source_line(location):
    return linecache.getline(location.file, location.line)


@pytest.mark.parametrize(("worker_count", "persistence"), [(0, "none"), (1, "restarted"), (1, "persistent")])
def test_eager_iter_is_located(tmp_path, fork_server, worker_count, persistence):
    result = fork_server.run_job(tmp_path, SCRIPT, "load_eager_stream", worker_count, persistence)

    finding = get_findings(tmp_path)[FindingId.EPOCH_STARTUP]
    assert finding.fix == catalog.CACHE_STREAM_SETUP.fix
    assert "# eager" in get_source_line(finding.location)
    assert find_warnings(result) == []


def test_snapshots_are_located(tmp_path, fork_server):
    pytest.importorskip("torchdata")
    fork_server.run_job(tmp_path, SCRIPT, "load_with_snapshots")

    finding = get_findings(tmp_path)[FindingId.SLOW_HANDOFF]
    assert finding.fix == catalog.SNAPSHOT_LESS_OFTEN.fix
    assert "# snapshot" in get_source_line(finding.location)


def test_asyncio_wait_is_a_read(tmp_path, fork_server):
    fork_server.run_job(tmp_path, SCRIPT, "load_with_asyncio")

    assert "asyncio.run" in get_source_line(get_findings(tmp_path)[FindingId.SLOW_STORAGE].location)


def test_worker_threads_are_sampled(tmp_path, fork_server):
    result = fork_server.run_job(tmp_path, SCRIPT, "load_in_threads")

    (process,) = read_run([tmp_path / "runs"]).processes
    loader, later_loader = process.loaders
    assert [len(worker.get_rows(tables.BATCHES)) for worker in loader.workers.values()] == [40, 40]
    assert all(len(worker.get_rows(tables.STACK_SAMPLES)) for worker in loader.workers.values())
    top_line = compute_breakdown([Loop(loader, compute_steps(loader), False)]).rank_lines()[0]
    assert top_line.name == "time.sleep(self.delay_s)"
    assert len(later_loader.get_worker_rows(tables.BATCHES)) == 5
    assert parse_stdout_json(result) is True
    assert find_warnings(result) == []


def test_hang_names_worker_thread(tmp_path, fork_server):
    result = fork_server.run_job(tmp_path, SCRIPT, "hang_in_thread")

    (process,) = read_run([tmp_path / "runs"]).processes
    hangs = [event for records in (process, *process.loaders) for event in records.get_events(HangDetected)]
    (state,) = hangs[-1].blocked_processes
    assert (state.worker, state.index) == (1, "11")
    assert len(find_warnings(result)) == 1


def test_gil_bound_threads_are_counted_once(tmp_path, fork_server):
    fork_server.run_job(tmp_path, SCRIPT, "compute_in_threads")

    assert (read_diagnosis(tmp_path).resources.cores_used or 0) < 1.3
    assert FindingId.TOO_FEW_WORKERS not in get_findings(tmp_path)
