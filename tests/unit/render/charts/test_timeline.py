"""Test the timeline's bookmarks, segments and clock alignment."""

import numpy as np
import pytest

from dldoctor.render.charts.timeline import compute_time_origin
from tests.helpers.factories import make_calls, make_loop, make_process
from tests.helpers.html_runs import STALL_S, generate_processes, make_charts, make_report


def test_initial_view_excludes_gap_between_epochs():
    calls = make_calls(np.full(30, 0.04), 0.01, epochs=4, gap_s=5)

    timeline = make_charts(make_process(make_loop(calls))).timeline

    [segment] = timeline.segments
    first_index = timeline.bookmarks[0].step - 1 - timeline.viewport_step_count // 2
    last_index = first_index + timeline.viewport_step_count - 1
    assert segment.end_time[last_index] - segment.request_time[first_index] < 1


def test_long_run_includes_longest_wait():
    stall_step = 17_002

    timeline = make_charts(*generate_processes(30_000, ranks=1, stall_index=stall_step - 1, cores=2)).timeline

    assert timeline.bookmarks[1].step == stall_step
    assert timeline.included_step_count <= 4_000
    [segment] = [segment for segment in timeline.segments if stall_step in segment.batch_step]
    index = stall_step - segment.first_step
    assert segment.delivery_time[index] - segment.request_time[index] == pytest.approx(STALL_S)
    assert segment.batch_worker_id[segment.batch_step == stall_step].tolist() == [1]


def test_time_origin_aligns_host_clocks():
    start_times = [1000, 77_000]
    processes = []
    for rank, start_time in enumerate(start_times):
        calls = make_calls(np.full(50, 0.04), 0.01, start=start_time)
        processes.append(make_process(make_loop(calls, rank=rank, world_size=2), host=f"node{rank}"))

    job = make_report(*processes).analysis.job

    assert [compute_time_origin(job, rank) for rank in job.ranks] == pytest.approx(start_times)
