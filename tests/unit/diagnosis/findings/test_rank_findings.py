"""Findings that compare the ranks of a recorded run."""

import numpy as np
import pytest

from dldoctor.diagnosis.run import diagnose_run
from dldoctor.records import tables
from dldoctor.records.events import ModelInfo, SlowSampleDetected
from dldoctor.results import FindingId, GainKind
from tests.helpers.factories import (
    DECODE,
    READ,
    START_TIME,
    approx_speedup,
    get_speedups,
    make_calls,
    make_loader,
    make_process,
    make_run,
)

WORLD_SIZE = 4
UNSHARDED_LOADER = {"sampler": "RandomSampler", "dataset_length": 100, "epoch_steps": 100, "dataset_digest": 1}
DDP_MODEL = ModelInfo(timestamp=START_TIME, replica_count=WORLD_SIZE)
PLAIN_MODEL = ModelInfo(timestamp=START_TIME)


def make_rank(rank, *, decode_s=0.4, model=PLAIN_MODEL, **loader_options):
    """Make the process of `rank`, in a job with two ranks per host."""
    loader = make_loader({DECODE: decode_s}, rank=rank, world_size=WORLD_SIZE, compute_s=0.05, **loader_options)
    return make_process(loader, cores=4, events=[model], host=f"node{rank // 2}")


def diagnose_identical_ranks(model, loader_options):
    return diagnose_run(make_run(*(make_rank(rank, model=model, **loader_options) for rank in range(WORLD_SIZE))))


def diagnose_decode_times(decode_times):
    return diagnose_run(make_run(*(make_rank(rank, decode_s=decode_s) for rank, decode_s in enumerate(decode_times))))


def test_unsharded_data_with_ddp():
    finding = diagnose_identical_ranks(DDP_MODEL, UNSHARDED_LOADER).findings[0]

    assert finding.id == FindingId.UNSHARDED_DATA
    assert finding.speedup == WORLD_SIZE
    assert finding.gain == GainKind.PER_EPOCH


def test_unsharded_data_without_ddp():
    assert "DistributedDataParallel" in diagnose_identical_ranks(PLAIN_MODEL, UNSHARDED_LOADER).findings[0].fix


@pytest.mark.parametrize(
    ("model", "loader_overrides"),
    [
        (DDP_MODEL, {"sampler_shards": True}),
        (DDP_MODEL, {"epoch_steps": 25}),
        (DDP_MODEL, {"dataset_references_rank": True}),
        (ModelInfo(timestamp=START_TIME, is_model_parallel=True), {}),
        (ModelInfo(timestamp=START_TIME, process_group_count=3), {}),
    ],
)
def test_unsharded_data_not_reported(model, loader_overrides):
    diagnosis = diagnose_identical_ranks(model, UNSHARDED_LOADER | loader_overrides)

    assert FindingId.UNSHARDED_DATA not in get_speedups(diagnosis)


def test_unsharded_data_different_datasets():
    processes = [
        make_rank(rank, model=DDP_MODEL, **UNSHARDED_LOADER | {"dataset_digest": rank}) for rank in range(WORLD_SIZE)
    ]

    assert FindingId.UNSHARDED_DATA not in get_speedups(diagnose_run(make_run(*processes)))


def test_straggler_slow_host():
    diagnosis = diagnose_decode_times([0.2, 0.2, 0.8, 0.8])

    assert get_speedups(diagnosis) == {FindingId.STRAGGLER_RANK: approx_speedup(4)}
    assert "node1 (ranks 2-3)" in diagnosis.findings[0].evidence


def test_straggler_nearly_equal_ranks():
    assert list(get_speedups(diagnose_decode_times([0.4, 0.42, 0.4, 0.4]))) == [FindingId.SLOW_DECODE]


@pytest.mark.parametrize(
    ("peer_read_s", "expected_ids"),
    [(0.02, [FindingId.STRAGGLER_RANK]), (0.3, [FindingId.TOO_FEW_WORKERS, FindingId.STRAGGLER_RANK])],
)
def test_too_few_workers_with_straggler(peer_read_s, expected_ids):
    processes = []
    for rank, read_s in enumerate((peer_read_s, 0.8)):
        processes.append(make_process(make_loader({READ: read_s}, rank=rank, world_size=2, compute_s=0.05), cores=8))
    findings = diagnose_run(make_run(*processes)).findings

    assert [finding.id for finding in findings if finding.id != FindingId.SLOW_STORAGE] == expected_ids


def test_slow_samples_on_every_rank():
    """Each rank's slow sample stalls all four ranks, so the job loses four times what one rank records."""
    step_indices = np.arange(400)
    job_stalls = np.where(step_indices % 10 == 5, 4.0, 0)
    processes = []
    for rank in range(WORLD_SIZE):
        rank_stalls = np.where(step_indices % 40 == 10 * rank + 5, 4.0, 0)
        loader = make_loader({DECODE: 0.05}, workers=0, steps=400, compute_s=0.2, rank=rank, world_size=WORLD_SIZE)
        loader.tables[tables.CALLS.name] = make_calls(0.05 + rank_stalls, 0.2 + job_stalls - rank_stalls)
        worker = loader.workers[0]
        batches = worker.tables[tables.BATCHES.name]
        batches["wall"] = 0.05 + rank_stalls
        batches["cpu"] = batches["wall"]
        batches["tail"] = rank_stalls
        worker.events.append(SlowSampleDetected(timestamp=START_TIME, seconds=4, baseline_s=0.05, index="5"))
        processes.append(make_process(loader, cores=4))
    speedups = get_speedups(diagnose_run(make_run(*processes)))

    assert speedups[FindingId.SLOW_SAMPLES] == pytest.approx(0.65 / 0.25, rel=0.2)
