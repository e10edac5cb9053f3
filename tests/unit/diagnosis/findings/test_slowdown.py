"""`slowdown` and `segments` on constructed records in which one cost changes at a known step."""

import numpy as np
import pytest

from dldoctor.diagnose import diagnose_paths
from dldoctor.diagnosis.findings.catalog import SlowdownCause
from dldoctor.diagnosis.run import diagnose_run
from dldoctor.records import tables
from dldoctor.records.events import SlowSampleDetected
from dldoctor.records.tables import Phase
from dldoctor.results import FindingId
from tests.helpers.factories import AUGMENT, COLLECT, DECODE, READ, make_process, make_rows, make_run, save_run
from tests.helpers.synthetic_runs import diagnose_loaders
from tests.helpers.varying_runs import (
    LOOP_PRINT,
    LOOP_RESIZE,
    get_request_times,
    make_levels,
    make_phase_process,
    make_varying_loader,
)

STEADY = make_levels((400, 0.01))
RISING = make_levels((300, 0.01), (100, 0.09))


def get_slowdown(diagnosis):
    return next((finding for finding in diagnosis.findings if finding.id == FindingId.SLOWDOWN), None)


def get_cause(finding):
    return next(cause for cause in SlowdownCause if finding.fix.startswith(cause.value))


def make_slow_sample_events(seconds_by_step):
    """Return an event for each zero-based step in `seconds_by_step`, for a loader with RISING costs."""
    times = get_request_times(make_varying_loader({DECODE: RISING}))
    return [
        SlowSampleDetected(timestamp=times[step], seconds=seconds, baseline_s=0.01, index=str(step))
        for step, seconds in seconds_by_step.items()
    ]


def test_steady_run_is_one_segment_with_the_figures_of_the_run():
    diagnosis = diagnose_loaders(make_varying_loader({DECODE: STEADY}))
    (segment,) = diagnosis.segments
    assert (segment.first_step, segment.last_step) == (3, 400)
    assert (segment.step_s, segment.lost_share) == (diagnosis.step_s, diagnosis.lost_share)
    assert get_slowdown(diagnosis) is None


def test_run_without_a_verdict_has_no_segments():
    assert diagnose_loaders(make_varying_loader({DECODE: STEADY[:4]})).segments == []


@pytest.mark.parametrize(
    ("stack", "cause"),
    [(READ, SlowdownCause.STORAGE), (AUGMENT, SlowdownCause.INPUT), (COLLECT, SlowdownCause.INPUT)],
)
def test_names_the_line_that_changed_instead_of_the_costliest(stack, cause):
    diagnosis = diagnose_loaders(make_varying_loader({DECODE: 0.1, stack: make_levels((300, 0.01), (100, 0.1))}))
    figures = [(segment.first_step, segment.last_step, segment.step_s) for segment in diagnosis.segments]
    assert figures == [(3, 300, pytest.approx(0.12)), (301, 400, pytest.approx(0.21))]
    assert [segment.lost_share for segment in diagnosis.segments] == pytest.approx([11 / 12, 20 / 21])
    finding = get_slowdown(diagnosis)
    assert (finding.location.line, get_cause(finding)) == (stack.frames[0].line, cause)
    assert "301" in finding.evidence
    assert finding.speedup == pytest.approx(diagnosis.step_s / 0.12)


def test_few_stack_samples_blame_no_line():
    loader = make_varying_loader({DECODE: 0.1, READ: make_levels((300, 0.1), (200, 0.15))})
    worker = loader.workers[0]
    # By chance, the earlier samples are mostly in READ and the later ones in DECODE.
    indices = [100, 103, 105, 107, 108, 700, 702, 704, 707, 709]
    worker.tables[tables.STACK_SAMPLES.name] = worker.get_rows(tables.STACK_SAMPLES)[indices]
    finding = get_slowdown(diagnose_loaders(loader))
    assert finding.location is None
    assert "decode" not in finding.evidence


def test_run_queue_delay_is_not_blamed_on_a_line():
    finding = get_slowdown(diagnose_loaders(make_varying_loader({DECODE: STEADY}, queued_s=RISING - STEADY)))
    assert (get_cause(finding), finding.location) == (SlowdownCause.CORES, None)


def test_slower_compute_without_phases_has_no_known_cause_and_no_gain():
    finding = get_slowdown(diagnose_loaders(make_varying_loader({DECODE: STEADY}, compute_s=RISING)))
    assert (get_cause(finding), finding.location, finding.speedup) == (SlowdownCause.UNKNOWN, None, None)


@pytest.mark.parametrize(
    ("phase", "cause", "stack"),
    [
        (Phase.PREPARE, SlowdownCause.INPUT, LOOP_RESIZE),
        (Phase.MODEL, SlowdownCause.NOT_INPUT, None),
        (Phase.OTHER, SlowdownCause.NOT_INPUT, LOOP_PRINT),
    ],
)
def test_names_the_phase_of_the_loop_that_changed(phase, cause, stack):
    seconds = dict.fromkeys([Phase.PREPARE, Phase.MODEL, Phase.OTHER], STEADY) | {phase: RISING}
    diagnosis = diagnose_run(make_run(make_phase_process(seconds)))
    finding = get_slowdown(diagnosis)
    assert get_cause(finding) == cause
    assert (finding.location and finding.location.line) == (stack and stack.frames[0].line)
    assert (finding.speedup is None) == (cause == SlowdownCause.NOT_INPUT)
    assert diagnosis.segments[1].lost_share == pytest.approx((9 if phase == Phase.PREPARE else 1) / 11, rel=0.01)


def test_names_the_one_rank_that_changed():
    processes = []
    for rank in range(4):
        read_s = RISING if rank == 2 else STEADY
        loader = make_varying_loader({READ: read_s}, compute_s=0.01 + RISING - read_s, rank=rank, world_size=4)
        processes.append(make_process(loader))
    finding = get_slowdown(diagnose_run(make_run(*processes)))
    assert "rank 2" in finding.evidence
    assert (get_cause(finding), finding.location.line) == (SlowdownCause.STORAGE, READ.frames[0].line)


@pytest.mark.parametrize("has_grown", [False, True])
def test_mentions_memory_only_if_it_changed(has_grown):
    loader = make_varying_loader({READ: RISING})
    memory = make_levels((300, 2e9), (100, 30e9 if has_grown else 2.1e9))
    usage = make_rows(tables.USAGE, 400, timestamp=get_request_times(loader), trainer_memory=memory)
    finding = get_slowdown(diagnose_run(make_run(make_process(loader, usage=usage))))
    assert ("GB" in finding.evidence) == has_grown


def test_healthy_samples_are_not_blamed():
    events = make_slow_sample_events(dict.fromkeys(range(300, 330), 0.09))
    tail_s = make_levels((300, 0), (30, 0.08), (70, 0))
    diagnosis = diagnose_loaders(make_varying_loader({DECODE: RISING}, tail_s=tail_s, events=events))
    assert diagnosis.slow_samples == []
    assert FindingId.SLOW_SAMPLES not in {finding.id for finding in diagnosis.findings}
    assert get_slowdown(diagnosis)


def test_true_outlier_is_reported_beside_a_slowdown_with_only_its_own_gain():
    events = make_slow_sample_events(dict.fromkeys(range(300, 330), 0.09) | {390: 2.09})
    tail_s = make_levels((300, 0), (30, 0.08), (60, 0), (1, 2), (9, 0))
    decode_s = RISING + np.where(tail_s > 1, tail_s, 0)
    diagnosis = diagnose_loaders(make_varying_loader({DECODE: decode_s}, tail_s=tail_s, events=events))
    assert [sample.index for sample in diagnosis.slow_samples] == ["390"]
    speedups = {finding.id: finding.speedup for finding in diagnosis.findings}
    assert speedups[FindingId.SLOW_SAMPLES] == pytest.approx(18 / 16, rel=0.08)
    assert FindingId.SLOWDOWN in speedups


def test_compacted_run(tmp_path, monkeypatch):
    monkeypatch.setattr("dldoctor.records.table_reader.MAX_UNCOMPACTED_CALLS", 0)
    loader = make_varying_loader({DECODE: 0.01, READ: make_levels((30_000, 0.001), (10_000, 0.04))})
    diagnosis, analysis = diagnose_paths([save_run(make_run(make_process(loader)), tmp_path / "run")])
    assert analysis.job.is_summary.any()
    assert [segment.last_step for segment in diagnosis.segments] == [pytest.approx(30_000, abs=128), 40_000]
    assert [segment.step_s for segment in diagnosis.segments] == pytest.approx([0.021, 0.06], rel=0.01)
    finding = get_slowdown(diagnosis)
    assert (get_cause(finding), finding.location.line) == (SlowdownCause.STORAGE, READ.frames[0].line)
