"""The diagnosis of constructed phase records, whose figures are exact."""

import math

import numpy as np
import pytest

from dldoctor.diagnosis.run import diagnose_run
from dldoctor.records import tables
from dldoctor.records.events import ModelCallSite, StackDefinition
from dldoctor.records.stack import Frame, Stack
from dldoctor.records.tables import CallKind, Phase, ThreadState
from dldoctor.results import FindingId, GainKind, Verdict
from tests.helpers.factories import START_TIME, make_calls, make_loop, make_process, make_rows, make_run

STEP_COUNT = 50
MODEL_S = 0.02


def make_loop_stack(name, line):
    return Stack(frames=(Frame("train", "train", "/project/train.py", line),), referenced_names=(name,), source=name)


RESIZE = make_loop_stack("cv2.resize", 11)
PRINT = make_loop_stack("builtins.print", 12)
MODEL_CALL = make_loop_stack("", 20).frames
AVERAGE_WEIGHTS = make_loop_stack("torch.Tensor.lerp_", 30)


def diagnose_loop(prepare_costs, *, wait_s=0.0, has_samples=True, has_model_call=True, **loader_info):
    """Diagnose a loop whose interval before the model has `prepare_costs`, in seconds per step by stack."""
    prepare_s = sum(prepare_costs.values())
    calls = make_calls(np.full(STEP_COUNT, wait_s), prepare_s + MODEL_S)
    timestamps = calls["timestamp"][calls["kind"] == CallKind.DELIVERED]
    events = [StackDefinition(timestamp=START_TIME, id=index, stack=stack) for index, stack in enumerate(prepare_costs)]
    if has_model_call:
        events.append(ModelCallSite(timestamp=START_TIME, frames=MODEL_CALL))
    process = make_process(make_loop(calls, **loader_info), events=events)
    process.tables[tables.PHASES.name] = make_rows(
        tables.PHASES,
        STEP_COUNT,
        timestamp=timestamps,
        step_count=1,
        wait=wait_s,
        prepare=prepare_s,
        model=MODEL_S,
        device_prepare=math.nan,
        device_other=math.nan,
    )
    if has_samples:
        process.tables[tables.LOOP_SAMPLES.name] = make_rows(
            tables.LOOP_SAMPLES,
            STEP_COUNT * len(prepare_costs),
            timestamp=np.repeat(timestamps, len(prepare_costs)),
            weight=np.tile(list(prepare_costs.values()), STEP_COUNT),
            stack=np.tile(range(len(prepare_costs)), STEP_COUNT),
            state=ThreadState.RUNNING,
            phase=Phase.PREPARE,
        )
    return diagnose_run(make_run(process))


def test_samples_divide_prepare_interval():
    diagnosis = diagnose_loop({RESIZE: 0.05, PRINT: 0.02}, wait_s=0.01)

    phases = diagnosis.phases
    expected = pytest.approx((0.01, 0.05, MODEL_S, 0.02), rel=1e-3)
    assert (phases.wait_s, phases.prepare_s, phases.model_s, phases.other_s) == expected
    assert phases.transfer_s is None
    assert diagnosis.data_wait_share == pytest.approx(0.1, rel=1e-3)
    assert diagnosis.lost_share == pytest.approx(0.6, rel=1e-3)
    assert [line.location.line for line in diagnosis.other_lines] == [12]


def test_loop_preprocessing_gain_is_upper_bound():
    (finding,) = diagnose_loop({RESIZE: 0.06, PRINT: 0.02}).findings

    assert (finding.id, finding.gain, finding.location.line) == (FindingId.LOOP_PREPROCESSING, GainKind.AT_MOST, 11)
    assert finding.speedup == pytest.approx(2.5, rel=1e-3)


def test_array_work_after_model_is_not_input_without_loader():
    diagnosis = diagnose_loop({AVERAGE_WEIGHTS: 0.08}, workers=None, is_implicit=True)

    assert diagnosis.verdict == Verdict.COMPUTE_BOUND
    assert diagnosis.findings == []


def test_unsampled_interval_is_inconclusive():
    assert diagnose_loop({RESIZE: 0.08}, has_samples=False).verdict == Verdict.INCONCLUSIVE


def test_loop_without_loader_or_model_call_is_inconclusive():
    diagnosis = diagnose_loop({RESIZE: 0.08}, has_model_call=False, workers=None, is_implicit=True)

    assert diagnosis.verdict == Verdict.INCONCLUSIVE
    assert diagnosis.phases.prepare_s is None
