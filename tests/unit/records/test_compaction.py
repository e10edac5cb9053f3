"""Test that a compacted run, whether the writer or the reader compacts it, has the figures of its complete rows."""

import json
from pathlib import Path

import numpy as np
import pytest

import dldoctor
from dldoctor.analysis.ranks import align_ranks
from dldoctor.analysis.run import RunAnalysis
from dldoctor.capture import compactor
from dldoctor.capture.writer import FileWriter
from dldoctor.diagnosis.planning import get_recorded_config
from dldoctor.diagnosis.run import diagnose_run
from dldoctor.records import table_reader, tables
from dldoctor.records.reader import read_run
from dldoctor.records.row_compaction import EventFilter
from dldoctor.records.tables import CallFlags, CallKind
from dldoctor.render.charts.step_times import build_run_step_times
from dldoctor.render.charts.timeline import build_timeline
from tests.helpers.factories import (
    AUGMENT,
    DECODE,
    make_calls,
    make_loader,
    make_loop,
    make_process,
    make_rows,
    make_run,
    save_run,
)
from tests.helpers.long_runs import save_compacted_run
from tests.helpers.synthetic_runs import run_json_command

STEP_COUNT = 40_000
FORMAT_2_DIRECTORY = Path(__file__).parents[2] / "runs" / "format-2"


@pytest.fixture(params=["writer", "reader"])
def compact(request, tmp_path, monkeypatch):
    """Return a function that saves a run in `tmp_path` and reads it back compacted."""
    monkeypatch.setattr(compactor, "UNCOMPACTED_BYTES", 10_000)
    monkeypatch.setattr(table_reader, "MAX_UNCOMPACTED_CALLS", 1_000)
    monkeypatch.setattr(table_reader, "_CHUNK_ROWS", 3_001)

    def compact_run(run):
        if request.param == "writer":
            save_compacted_run(run, tmp_path, interval_s=100)
        else:
            save_run(run, tmp_path)
        return read_run([tmp_path])

    return compact_run


def make_synchronized_run(waits_by_rank, compute_s=0.01):
    """Return a run whose ranks end each step together."""
    longest_waits = np.max(waits_by_rank, axis=0)
    loaders = [
        make_loop(make_calls(waits, compute_s + longest_waits - waits), rank=rank, world_size=len(waits_by_rank))
        for rank, waits in enumerate(waits_by_rank)
    ]
    return make_run(*map(make_process, loaders))


@pytest.mark.parametrize("epoch_steps", [STEP_COUNT, 5_000, 10])
def test_totals_are_exact(compact, epoch_steps):
    waits = np.random.default_rng(0).exponential(0.01, epoch_steps)
    calls = make_calls(waits, 0.02, epochs=STEP_COUNT // epoch_steps, iter_s=0.1, gap_s=0.05)
    run = make_run(make_process(make_loop(calls)))
    expected = align_ranks(run)

    job = align_ranks(compact(run))

    assert len(job.wait) < STEP_COUNT / 5
    assert job.step_count == expected.step_count
    assert job.steps[0].epoch_count == expected.steps[0].epoch_count
    assert job.wait_s == pytest.approx(expected.wait_s, rel=1e-6)
    assert job.step_s == pytest.approx(expected.step_s, rel=1e-6)
    assert get_recorded_config(RunAnalysis(job)) == get_recorded_config(RunAnalysis(expected))


def test_stages_and_findings_are_unchanged(compact, tmp_path):
    run = make_run(make_process(make_loader({DECODE: 0.03, AUGMENT: 0.02}, steps=4_000, epochs=10), cores=8))
    expected = diagnose_run(run)

    compacted = compact(run)

    diagnosis = diagnose_run(compacted)
    breakdown = RunAnalysis(align_ranks(compacted)).breakdown
    assert breakdown.sample_count == STEP_COUNT
    assert breakdown.total_s == pytest.approx(STEP_COUNT * 0.05, rel=1e-6)
    assert diagnosis.stages["decode"].share == pytest.approx(0.6, abs=0.06)
    assert diagnosis.loader.busy_share == pytest.approx(expected.loader.busy_share, rel=0.01)
    assert {finding.id for finding in diagnosis.findings} == {finding.id for finding in expected.findings}
    assert run_json_command("compare", tmp_path, tmp_path)["speedup"] == pytest.approx(1)
    assert run_json_command("whatif", tmp_path, "--workers", 8)["speedup"] == pytest.approx(2.5, rel=0.05)
    assert "timeline" in dldoctor.report(tmp_path).to_html()


def test_stall_keeps_its_step_and_time(compact):
    waits = np.full((2, STEP_COUNT), 0.001)
    waits[1, 23_456] = 3
    run = make_synchronized_run(waits)

    job = align_ranks(compact(run))

    index = job.wait.argmax()
    assert (job.steps[1].number[index], job.steps[1].count[index], job.wait[index]) == (23_456, 1, 3)
    assert job.steps[1].delivery_time[index] == align_ranks(run).ranks[1].loop.steps.delivery_time[23_456]
    assert build_run_step_times(job).levels[-1].max_wait_s.max() == 3
    timeline = build_timeline(job, job.slowest_rank)
    assert timeline.step_count == STEP_COUNT
    assert 23_457 in [bookmark.step for bookmark in timeline.bookmarks]
    assert any(segment.wait_s.max() == 3 for segment in timeline.segments)


@pytest.mark.parametrize("stall_at_same_steps", [False, True])
def test_longest_wait_over_ranks(compact, stall_at_same_steps):
    is_stalled = np.random.default_rng(0).random((4, STEP_COUNT)) < 0.1
    run = make_synchronized_run(0.02 * (is_stalled[[0] * 4] if stall_at_same_steps else is_stalled))
    expected = align_ranks(run)

    job = align_ranks(compact(run))

    assert job.wait_s == pytest.approx(expected.wait_s, rel=0.03)
    assert [rank.wait_s for rank in job.summarize_ranks()] == pytest.approx(
        [rank.wait_s for rank in expected.summarize_ranks()]
    )


def test_validation_on_the_training_loader_stays_separate(compact):
    calls = make_calls(np.full(50, 0.01), 0.02, epochs=STEP_COUNT // 50)
    is_validation = np.cumsum(calls["kind"] == CallKind.OPENED) % 2 == 0
    calls["flags"][is_validation] = CallFlags.GRAD_OFF
    calls["optimizer_steps"][is_validation] = 0

    rank = align_ranks(compact(make_run(make_process(make_loop(calls))))).slowest_rank

    assert rank.loop.steps.step_count == STEP_COUNT // 2
    assert [(loader.role, loader.steps) for loader in rank.other_loaders] == [("validation", STEP_COUNT // 2)]


@pytest.mark.parametrize("second_loader", ["training", "validation", "mid-epoch validation"])
def test_second_loader(compact, second_loader):
    if second_loader == "training":
        first_calls = make_calls(np.full(STEP_COUNT, 0.01), 0.025)
        second_calls = make_calls(np.full(STEP_COUNT, 0.005), 0.03, start=1000.011)
    elif second_loader == "mid-epoch validation":
        first_calls = make_calls(np.full(STEP_COUNT, 0.01), np.where(np.arange(STEP_COUNT) % 20 == 19, 0.22, 0.02))
        second_calls = make_calls(
            np.full(10, 0.01), 0.01, epochs=2_000, gap_s=0.6, flags=CallFlags.GRAD_OFF, start=1000.591
        )
    else:
        first_calls = make_calls(np.full(100, 0.01), 0.02, epochs=400, gap_s=1)
        second_calls = make_calls(
            np.full(45, 0.01), 0.01, epochs=400, gap_s=3.1, flags=CallFlags.GRAD_OFF, start=1003.05
        )
    run = make_run(make_process(make_loop(first_calls), make_loop(second_calls, loader_id=1)))
    expected = align_ranks(run)

    job = align_ranks(compact(run))

    assert (job.wait_s, job.step_s) == pytest.approx((expected.wait_s, expected.step_s), rel=0.01)


def test_short_run_is_written_unchanged():
    chunks = {"loader0.calls": make_calls(np.zeros(100_000), 0.01).tobytes()}

    assert compactor.RecordCompactor().process(chunks, now=0) == chunks


def test_flush_writes_pending_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(compactor, "UNCOMPACTED_BYTES", 0)
    writer = FileWriter(tmp_path / "process")
    writer.append({"loader0.calls": make_calls(np.zeros(5_000), 0.01).tobytes()})

    assert writer.flush(timeout_s=0)

    calls = np.fromfile(writer.directory / "loader0.calls", tables.CALLS.dtype)
    summaries = np.fromfile(writer.directory / "loader0.step_summaries", tables.STEP_SUMMARIES.dtype)
    assert len(calls) < 1_000
    assert np.count_nonzero(calls["kind"] == CallKind.DELIVERED) + summaries["step_count"].sum() == 5_000


def test_process_tables_keep_their_totals(monkeypatch):
    monkeypatch.setattr(compactor, "UNCOMPACTED_BYTES", 0)
    record_compactor = compactor.RecordCompactor()
    phases = make_rows(tables.PHASES, 100, step_count=2, model=0.5)
    samples = make_rows(tables.LOOP_SAMPLES, 1_600, weight=0.01)
    record_compactor.process({"phases": phases.tobytes(), "loop_samples": samples.tobytes()}, now=0)

    output = record_compactor.drain()

    assert np.frombuffer(output["phases"], tables.PHASES.dtype)[["step_count", "model"]].tolist() == [(200, 50)]
    assert np.frombuffer(output["loop_samples"], tables.LOOP_SAMPLES.dtype)["weight"] == pytest.approx(1)


@pytest.mark.parametrize("max_uncompacted_calls", [10, 1_000])
def test_every_process_table_is_read(tmp_path, monkeypatch, max_uncompacted_calls):
    monkeypatch.setattr(table_reader, "MAX_UNCOMPACTED_CALLS", max_uncompacted_calls)
    process = make_process(make_loop(make_calls(np.zeros(100), 0.01)))
    process.tables = {table.name: make_rows(table, 3, timestamp=1000.1) for table in tables.PROCESS_TABLES}

    run = read_run([save_run(make_run(process), tmp_path)])

    assert [len(run.processes[0].get_rows(table)) for table in tables.PROCESS_TABLES] == [3] * len(process.tables)


def test_repeated_events_are_bounded():
    events = [
        {"type": "StackSeen", "id": 7},
        {"type": "WorkerStarted"},
        {"type": "SlowSampleSeen", "seconds": 1.5},
    ] * 20_000
    events.append({"type": "SlowSampleSeen", "seconds": 9.0})
    event_filter = EventFilter()

    retained = [event for event in events if event_filter.should_retain(json.dumps(event).encode())]

    assert len(retained) < 2_000
    assert retained.count(events[0]) == 1
    assert retained[-1] == events[-1]


def test_format_2_figures_unchanged():
    analysis = RunAnalysis(align_ranks(read_run([FORMAT_2_DIRECTORY])))

    assert analysis.job.is_summary.any()
    assert analysis.job.slowest_rank.loop.steps.step_count == 3_000
    assert (analysis.job.wait_s, analysis.job.step_s) == pytest.approx((0.04, 0.05))
    assert analysis.breakdown.sample_count == 3_000
    assert analysis.breakdown.summarize_stages()["read"].ms_per_sample == pytest.approx(20)
