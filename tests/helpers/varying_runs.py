"""Factories for synthetic runs whose costs vary from step to step."""

import numpy as np

from dldoctor.records import tables
from dldoctor.records.events import ModelCallSite, StackDefinition
from dldoctor.records.run import Records
from dldoctor.records.stack import Frame, Stack
from dldoctor.records.tables import CallKind, Phase, ThreadState
from tests.helpers.factories import READ, START_TIME, make_calls, make_loop, make_process, make_rows

LOOP_RESIZE = Stack(frames=(Frame("train", "train", "/project/train.py", 11),), referenced_names=("cv2.resize",))
LOOP_PRINT = Stack(frames=(Frame("train", "train", "/project/train.py", 30),), referenced_names=("builtins.print",))
_MODEL_CALL = (Frame("train", "train", "/project/train.py", 20),)


def make_levels(*levels):
    """Return one value per step from `levels`, which are (step count, value) pairs."""
    return np.concatenate([np.full(step_count, value, float) for step_count, value in levels])


def make_varying_loader(costs, *, compute_s=0.01, queued_s=0.0, tail_s=0.0, events=(), **info):
    """Return a loader without workers. `costs` maps stacks to each step's seconds, to which `queued_s` is added."""
    seconds = np.column_stack(np.broadcast_arrays(*costs.values()))
    wall = seconds.sum(axis=1) + queued_s
    calls = make_calls(wall, compute_s)
    loader = make_loop(calls, **info)
    start_times = calls["timestamp"][calls["kind"] == CallKind.DELIVERED]
    batches = make_rows(
        tables.BATCHES,
        len(wall),
        timestamp=start_times,
        wall=wall,
        cpu=seconds.sum(axis=1) - costs.get(READ, 0),
        queued=queued_s,
        tail=tail_s,
        samples=1,
    )
    stack_samples = make_rows(
        tables.STACK_SAMPLES,
        seconds.size,
        timestamp=np.repeat(start_times + wall / 2, len(costs)),
        weight=seconds.ravel(),
        stack=np.tile(np.arange(len(costs)), len(wall)),
        state=np.tile([ThreadState.IN_IO if stack is READ else ThreadState.RUNNING for stack in costs], len(wall)),
    )
    definitions = [StackDefinition(timestamp=START_TIME, id=index, stack=stack) for index, stack in enumerate(costs)]
    loader.workers[0] = Records(
        events=[*definitions, *events], tables={tables.BATCHES.name: batches, tables.STACK_SAMPLES.name: stack_samples}
    )
    return loader


def get_request_times(loader):
    """Return the time at which each step of `loader` requested its batch."""
    calls = loader.get_rows(tables.CALLS)
    return calls["timestamp"][calls["kind"] == CallKind.DELIVERED]


def make_phase_process(seconds_by_phase):
    """Return a process that never waits, with each step's seconds in PREPARE, MODEL and OTHER."""
    compute_s = sum(seconds_by_phase.values())
    loader = make_loop(make_calls(np.zeros(len(compute_s)), compute_s))
    times = get_request_times(loader)
    events = [ModelCallSite(timestamp=START_TIME, frames=_MODEL_CALL)]
    samples = []
    for phase, stack in ((Phase.PREPARE, LOOP_RESIZE), (Phase.OTHER, LOOP_PRINT)):
        events.append(StackDefinition(timestamp=START_TIME, id=phase.value, stack=stack))
        columns = {"weight": seconds_by_phase[phase], "stack": phase, "phase": phase, "state": ThreadState.RUNNING}
        samples.append(make_rows(tables.LOOP_SAMPLES, len(times), timestamp=times, **columns))
    process = make_process(loader, events=events)
    process.tables[tables.LOOP_SAMPLES.name] = np.sort(np.concatenate(samples), order="timestamp")
    columns = {phase.name.lower(): seconds for phase, seconds in seconds_by_phase.items()}
    process.tables[tables.PHASES.name] = make_rows(
        tables.PHASES, len(times), timestamp=times, step_count=1, device_prepare=np.nan, device_other=np.nan, **columns
    )
    return process
