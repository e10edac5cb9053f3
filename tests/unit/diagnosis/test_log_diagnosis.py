"""The verdict, findings and notes for a parsed training log."""

import pytest

from dldoctor.diagnosis.findings import catalog
from dldoctor.diagnosis.log import JobParameters, diagnose_log
from dldoctor.records.log import LogRecord, LogWindow
from dldoctor.results import FindingId, Verdict

UNKNOWN_JOB = JobParameters()
SINGLE_GPU_JOB = JobParameters(gpus=1)


def make_windows(waits, **window_fields):
    """Make one window of 10 steps for each of `waits`, with 1 s of compute per step."""
    return [
        LogWindow(end_step=10 * index, step_count=10, step_s=1 + wait_s, data_s=wait_s, **window_fields)
        for index, wait_s in enumerate(waits, 1)
    ]


def diagnose_windows(windows, job=UNKNOWN_JOB, **record_fields):
    record = LogRecord(name="job", format="FORMAT", value_description="means", windows=windows, **record_fields)
    return diagnose_log(record, job)


def has_note(diagnosis, text):
    return any(text in note for note in diagnosis.notes)


def test_wait_share_is_time_weighted():
    diagnosis = diagnose_windows(make_windows([0, 0, 0, 4]), steps_per_epoch=100)

    assert diagnosis.verdict == Verdict.DATA_BOUND
    assert diagnosis.data_wait_share == 0.5
    assert diagnosis.steps == 40
    assert diagnosis.epoch_s == 200
    assert diagnosis.best_epoch_s == 100


def test_compute_bound_log():
    diagnosis = diagnose_windows(make_windows([0.01] * 20), SINGLE_GPU_JOB, caveat="A caveat.")

    assert diagnosis.verdict == Verdict.COMPUTE_BOUND
    assert diagnosis.findings == []
    (note,) = diagnosis.notes
    assert "FORMAT" in note


def test_unsharded_data():
    job = JobParameters(gpus=8, batch_size=16, dataset_size=16_000)
    (finding,) = diagnose_windows(make_windows([0.01] * 3), job, steps_per_epoch=1000).findings

    assert finding.id == FindingId.UNSHARDED_DATA
    assert finding.speedup == 8
    assert finding.fix.startswith(catalog.advise_sharding().fix)
    assert "125" in finding.fix


@pytest.mark.parametrize(
    ("steps_per_epoch", "gpu_count", "expected_note"),
    [(125, 8, "is sharded"), (400, 8, "--batch-size"), (1000, 1, "FORMAT"), (None, 8, "not checked")],
)
def test_unsharded_data_not_reported(steps_per_epoch, gpu_count, expected_note):
    job = JobParameters(gpus=gpu_count, batch_size=16, dataset_size=16_000)
    diagnosis = diagnose_windows(make_windows([0.01] * 3), job, steps_per_epoch=steps_per_epoch)

    assert diagnosis.findings == []
    assert expected_note in diagnosis.notes[-1]


def test_straggler_different_waits():
    (finding,) = diagnose_windows(make_windows([2] * 5, min_data_s=0.5), ranks_printed=2).findings

    assert finding.id == FindingId.STRAGGLER_RANK
    assert finding.speedup == 2
    assert finding.fix == catalog.BALANCE_RANKS.fix


def test_straggler_similar_waits():
    assert diagnose_windows(make_windows([2] * 5, min_data_s=1.8), ranks_printed=2).findings == []


def test_epoch_startup():
    diagnosis = diagnose_windows(make_windows([0] * 3) + make_windows([1], epoch_start_count=1, epoch_start_s=10))
    (finding,) = diagnosis.findings

    assert finding.id == FindingId.EPOCH_STARTUP
    assert finding.speedup == 1.25
    assert diagnosis.epoch_start_s == 10


def test_epoch_startup_ignores_outlier():
    windows = make_windows([0] * 3, epoch_start_count=1) + make_windows([5], epoch_start_count=1, epoch_start_s=50)

    assert diagnose_windows(windows).findings == []


@pytest.mark.parametrize(
    ("record_fields", "job", "is_lower_bound"),
    [
        ({}, UNKNOWN_JOB, False),
        ({}, JobParameters(gpus=8), True),
        ({"world_size": 8}, UNKNOWN_JOB, True),
        ({"world_size": 8, "covers_all_ranks": True}, UNKNOWN_JOB, False),
        ({"ranks_printed": 8}, JobParameters(gpus=8), False),
        ({"has_medians": True}, SINGLE_GPU_JOB, True),
        ({"has_single_steps": True}, SINGLE_GPU_JOB, True),
        ({"has_single_steps": True, "timestamp_step_s": 1.5}, SINGLE_GPU_JOB, False),
    ],
)
def test_lower_bound(record_fields, job, is_lower_bound):
    assert diagnose_windows(make_windows([0.5] * 5), job, **record_fields).lower_bound is is_lower_bound


def test_lower_bound_constant_step_time():
    windows = [LogWindow(end_step=step, step_count=1, step_s=2, data_s=step % 2 * 1.5) for step in range(20)]

    assert diagnose_windows(windows).lower_bound


def test_lower_bound_varying_step_time():
    assert not diagnose_windows(make_windows([0, 1.5] * 10)).lower_bound


@pytest.mark.parametrize(
    ("windows", "is_bursty", "has_cold_cache"),
    [
        (make_windows([0, 2] * 5), True, False),
        (make_windows([2] * 5, epoch=0) + make_windows([0] * 5, epoch=1), False, True),
        (make_windows([2] * 10), False, False),
    ],
)
def test_wait_pattern_note(windows, is_bursty, has_cold_cache):
    diagnosis = diagnose_windows(windows)

    assert has_note(diagnosis, "bursts") is is_bursty
    assert has_note(diagnosis, "cached") is has_cold_cache
