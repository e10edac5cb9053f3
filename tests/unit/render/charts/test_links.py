"""Test the links from batches to steps on synthetic runs."""

import numpy as np
import pytest

from dldoctor.records import tables
from dldoctor.records.events import BatchFreed
from dldoctor.records.tables import CallFlags
from dldoctor.render.charts.links import UNLINKED, link_batches
from tests.helpers.factories import make_loop, make_process
from tests.helpers.html_runs import make_report, make_saturated_loader


def link_loader_batches(*loaders):
    return link_batches(make_report(make_process(*loaders)).analysis.job.slowest_rank)


def test_round_robin_restarts_each_epoch():
    batches = link_loader_batches(make_saturated_loader(np.full(14, 0.04), epochs=2, workers=3))

    assert batches.worker_id[np.argsort(batches.step_index)].tolist() == [0, 1, 2, 0, 1, 2, 0] * 2
    assert sorted(batches.step_index) == list(range(14))


def test_out_of_order_loader_uses_completion_time():
    loader = make_saturated_loader(np.full(10, 0.04), in_order=False)
    loader.workers = {0: loader.workers[1], 1: loader.workers[0]}

    batches = link_loader_batches(loader)

    assert batches.worker_id[np.argsort(batches.step_index)].tolist() == [1, 0] * 5
    assert sorted(batches.step_index) == list(range(10))


def test_inconsistent_epoch_is_unlinked():
    loader = make_saturated_loader(np.full(20, 0.04), epochs=2)
    loader.workers[0].tables[tables.BATCHES.name]["wall"][1] += 0.05

    batches = link_loader_batches(loader)

    assert sorted(batches.step_index) == [UNLINKED] * 10 + list(range(10, 20))


@pytest.mark.parametrize(("batches_per_step", "expected_link_count"), [(1, 40), (2, 0)])
def test_wrapper_must_be_one_to_one(batches_per_step, expected_link_count):
    source_loader = make_saturated_loader(np.full(40, 0.04))
    source_calls = source_loader.tables[tables.CALLS.name]
    wrapper_calls = source_calls[::batches_per_step].copy()
    wrapper_calls["seconds"] += 1e-3
    source_calls["flags"] = CallFlags.INSIDE_OTHER_LOADER
    source_calls["optimizer_steps"] = 0

    batches = link_loader_batches(source_loader, make_loop(wrapper_calls, 1, workers=None))

    assert np.count_nonzero(batches.step_index != UNLINKED) == expected_link_count


def test_links_survive_deallocation_time():
    loader = make_saturated_loader(np.full(14, 0.04), workers=2)
    loader.events.append(BatchFreed(timestamp=loader.get_rows(tables.CALLS)["timestamp"][5], seconds=0.001, cpu=0.001))

    assert sorted(link_loader_batches(loader).step_index) == list(range(14))
