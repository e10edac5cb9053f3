"""Test the aggregation of stack samples into a flame graph."""

import numpy as np
import pytest

from dldoctor.analysis.breakdown import Breakdown, StackCost
from dldoctor.records.stack import Frame, Stack, Stage
from dldoctor.render.charts.flame import build_flame_graph
from tests.helpers.factories import DECODE, make_process
from tests.helpers.html_runs import make_charts, make_saturated_loader


def iter_depths(nodes, depth=1):
    for node in nodes:
        yield depth
        yield from iter_depths(node.children, depth + 1)


def test_nodes_group_by_stage_then_frame():
    roots = make_charts(make_process(make_saturated_loader(np.full(100, 0.04)))).flame

    shares = {root.label.name: root.share for root in roots}
    assert shares == pytest.approx({Stage.READ: 0.1, Stage.DECODE: 0.3, Stage.AUGMENT: 0.6})
    [user_node] = roots[1].children
    assert user_node.label.location.line == 11
    assert user_node.label.detail == DECODE.source
    assert [node.label.name for node in user_node.children] == ["decode"]


def test_node_count_and_depth_are_bounded():
    costs = []
    for index in range(60):
        frames = tuple(Frame("m", f"f{index}", "/project/m.py", line) for line in range(900))
        costs.append(StackCost(Stack(frames=frames), Stage.OTHER, 1))

    depths = list(iter_depths(build_flame_graph(Breakdown(costs, 10, 10, 0))))

    assert 60 < len(depths) <= 2_000
    assert max(depths) <= 42
