"""Aggregate stack samples into a flame graph whose levels are the stage, the transform (if any) and the frames."""

from collections import defaultdict
from typing import NamedTuple

from msgspec import Struct

from dldoctor.analysis.breakdown import Breakdown
from dldoctor.records.stack import Stack, Stage, is_user_file
from dldoctor.results import Location

_MIN_NODE_SHARE = 0.001
_MAX_NODES = 2_000
_MAX_OUTER_FRAMES = 16
_MAX_INNER_FRAMES = 24
_MODULE_CALL_WRAPPERS = ("_wrapped_call_impl", "_call_impl")  # torch calls every nn.Module.forward through these.


class FlameLabel(NamedTuple):
    """The stage, transform or function that a node represents."""

    name: str
    location: Location | None = None
    """Set only for user code."""
    detail: str | None = None
    """The source line for user code, or the module name for library code."""


class FlameNode(Struct, kw_only=True):
    """A node of the flame graph. Its cost includes that of its children."""

    label: FlameLabel
    share: float
    """Share of the total time spent building batches."""
    ms_per_sample: float | None
    children: list[FlameNode]


def build_flame_graph(breakdown: Breakdown) -> list[FlameNode]:
    """Return one root node per stage, in pipeline order, or no nodes if `breakdown` has no stack samples."""
    if not any(cost.stack.frames or cost.stack.referenced_names for cost in breakdown.costs):
        return []
    seconds_by_path: dict[tuple[FlameLabel, ...], float] = defaultdict(float)
    for cost in breakdown.costs:
        path = (FlameLabel(cost.stage), *_truncate_labels(_label_stack(cost.stack)))
        for depth in range(len(path)):
            seconds_by_path[path[: depth + 1]] += cost.seconds

    # A parent costs at least as much as its child, so it sorts first and every retained node has its parent.
    paths = sorted(seconds_by_path, key=lambda path: (-seconds_by_path[path], len(path)))
    total_s = breakdown.total_s or 1
    roots: list[FlameNode] = []
    children_by_path: dict[tuple[FlameLabel, ...], list[FlameNode]] = {(): roots}
    for path in paths[:_MAX_NODES]:
        seconds = seconds_by_path[path]
        share = seconds / total_s
        if share >= _MIN_NODE_SHARE:
            ms_per_sample = seconds / breakdown.sample_count * 1e3 if breakdown.sample_count else None
            node = FlameNode(label=path[-1], share=share, ms_per_sample=ms_per_sample, children=[])
            children_by_path[path[:-1]].append(node)
            children_by_path[path] = node.children

    stage_order: dict[str, int] = {stage: index for index, stage in enumerate(Stage)}
    return sorted(roots, key=lambda root: stage_order.get(root.label.name, len(stage_order)))


def _label_stack(stack: Stack) -> list[FlameLabel]:
    """Return the labels of `stack`, outermost first, ending with its subprocess or native callee."""
    labels = []
    if stack.transform:  # Transforms share the frames of their base class, which would otherwise merge them.
        labels.append(FlameLabel(stack.transform))

    innermost_user_frame = stack.get_user_frame()
    for frame in stack.frames:
        if is_user_file(frame.file):
            source = stack.source if frame == innermost_user_frame else None
            labels.append(FlameLabel(frame.function, Location(frame.file, frame.line), source))
        elif frame.function not in _MODULE_CALL_WRAPPERS:
            labels.append(FlameLabel(frame.function, detail=frame.module))

    native_callee = next((name for name in stack.referenced_names if "<" not in name), None)
    if stack.command:
        labels.append(FlameLabel(stack.command))
    elif native_callee:
        qualifier, _, name = native_callee.rpartition(".")
        labels.append(FlameLabel(name, detail=qualifier))
    return labels


def _truncate_labels(labels: list[FlameLabel]) -> list[FlameLabel]:
    """Replace the middle of a deep stack's `labels` with one placeholder."""
    if len(labels) <= _MAX_OUTER_FRAMES + _MAX_INNER_FRAMES + 1:
        return labels
    return [*labels[:_MAX_OUTER_FRAMES], FlameLabel("(more calls)"), *labels[-_MAX_INNER_FRAMES:]]
