"""Test that the trace follows the viewer's rules for nesting slices and binding flows."""

import json
from collections import defaultdict
from itertools import pairwise

import pytest

from dldoctor.records import tables
from dldoctor.render import perfetto
from dldoctor.render.charts.trace import build_run_trace
from tests.helpers.factories import START_TIME, make_rows
from tests.helpers.html_runs import STALL_S, generate_processes, make_random_waits, make_report

STEP_COUNT = 90


@pytest.fixture(scope="module")
def trace():
    return build_run_trace(make_report(*generate_processes(STEP_COUNT)).analysis)


def render_events(trace):
    return json.loads(perfetto.render_trace(trace))["traceEvents"]


def group_slices_by_thread(events):
    slices_by_thread = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            slices_by_thread[event["tid"]].append(event)
    return slices_by_thread


def get_wait_durations(events):
    """Return the duration of each wait slice in seconds."""
    return [event["dur"] / 1e6 for event in events if event["name"] == "wait for data"]


def test_process_and_thread_names(trace):
    names = [event["args"]["name"] for event in render_events(trace) if event["ph"] == "M"]

    thread_names = ["training loop", "worker 0", "worker 1"]
    assert names == ["rank 0", *thread_names, "rank 1", *thread_names]


def test_slices_do_not_overlap(trace):
    slices_by_thread = group_slices_by_thread(render_events(trace))

    assert len(slices_by_thread) == 6
    for slices in slices_by_thread.values():
        assert all(earlier["ts"] + earlier["dur"] <= later["ts"] for earlier, later in pairwise(slices))


def test_wait_slices_match_recorded_waits(trace):
    waits = get_wait_durations(render_events(trace))

    assert waits[:STEP_COUNT] == pytest.approx(make_random_waits(STEP_COUNT), abs=2e-6)


def test_epoch_markers(trace):
    names = [event["name"] for event in render_events(trace) if event["ph"] == "i"]

    assert names == ["epoch 1", "epoch 2", "epoch 3"] * 2


def test_complete_trace_has_no_coverage_note(trace):
    assert perfetto.describe_coverage(trace) == ""


def test_flows_link_batches_to_steps(trace):
    events = render_events(trace)
    slices_by_thread = group_slices_by_thread(events)

    slices_by_flow = defaultdict(list)
    flow_events = [event for event in events if event["ph"] in ("s", "f")]
    for event in flow_events:
        for candidate in slices_by_thread[event["tid"]]:
            if candidate["ts"] <= event["ts"] < candidate["ts"] + candidate["dur"]:
                slices_by_flow[event["id"]].append(candidate)

    assert len(slices_by_flow) == 2 * STEP_COUNT
    for batch_slice, step_slice in slices_by_flow.values():
        assert batch_slice["name"] == "build batch"
        assert step_slice["name"] == "compute"
        assert batch_slice["pid"] == step_slice["pid"]
        assert batch_slice["args"]["step"] == step_slice["args"]["step"]


def test_phase_slices_only_for_single_steps():
    (process,) = generate_processes(STEP_COUNT, ranks=1)
    process.tables[tables.PHASES.name] = make_rows(
        tables.PHASES, 2, timestamp=[START_TIME + 1, START_TIME + 2], step_count=[1, 4], prepare=0.25, model=0.5
    )

    events = render_events(build_run_trace(make_report(process).analysis))

    slices = [(event["name"], event["dur"]) for event in events if event["name"] in ("before model", "model")]
    assert slices == [("before model", 250_000), ("model", 500_000)]
    assert [event["args"] for event in events if event["name"] == "ms per step"] == [
        {"before model": 250, "model": 500},
        {"before model": 62.5, "model": 125},
    ]


def test_truncated_trace_includes_stall():
    report = make_report(*generate_processes(9_000, ranks=1, stall_index=7_777))

    trace = build_run_trace(report.analysis, max_steps=400)

    waits = get_wait_durations(render_events(trace))
    assert len(waits) == 400
    assert max(waits) == STALL_S
    for number in ("400", "9,000", "7,778"):
        assert number in perfetto.describe_coverage(trace)
