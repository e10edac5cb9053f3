"""Each detector reports its cause in a recorded run, with the right speedup, and ignores similar symptoms."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dldoctor.analysis.ranks import align_ranks
from dldoctor.analysis.run import RunAnalysis
from dldoctor.analysis.thresholds import MIN_SPEEDUP
from dldoctor.diagnosis.findings import catalog
from dldoctor.diagnosis.findings.wont_help import CORES_SATURATED_MESSAGE
from dldoctor.diagnosis.run import diagnose_run
from dldoctor.records import tables
from dldoctor.records.events import HeapUsage, SlowSampleDetected
from dldoctor.records.stack import Frame, Stack, Stage
from dldoctor.results import FindingId, GainKind, Verdict
from tests.helpers.factories import (
    AUGMENT,
    COLLECT,
    DECODE,
    READ,
    START_TIME,
    approx_speedup,
    get_speedups,
    make_batch_statistics,
    make_calls,
    make_loader,
    make_process,
    make_rows,
    make_run,
    make_stack,
)


def diagnose_loaders(*loaders, **process_options):
    return diagnose_run(make_run(make_process(*loaders, **process_options)))


def diagnose_costs(costs, statistics=None, *, cores=2, usage=None, **loader_options):
    """Diagnose one loader. `costs` maps stacks to seconds per batch, and `statistics` describes its batches."""
    return diagnose_loaders(make_loader(costs, statistics=statistics, **loader_options), cores=cores, usage=usage)


def diagnose_memory(used_bytes, events=()):
    """Diagnose a compute-bound run whose workers use `used_bytes`, with one reading per second."""
    timestamps = START_TIME + np.arange(len(used_bytes))
    usage = make_rows(tables.USAGE, len(used_bytes), timestamp=timestamps, workers_memory=used_bytes, free_memory=60e9)
    loader = make_loader({AUGMENT: 0.001}, compute_s=1)
    loader.workers[0].events += events
    return diagnose_loaders(loader, usage=usage)


def make_long_tail_run(step_count):
    """Make a run in which every tenth batch takes 3.1 s instead of 0.1 s."""
    loader = make_loader({DECODE: 0.4}, steps=step_count)
    for worker in loader.workers.values():
        batches = worker.tables[tables.BATCHES.name]
        batches["tail"][5::10] = 3
        batches["wall"] = batches["tail"] + 0.1
        batches["cpu"] = batches["wall"]
        worker.tables[tables.STACK_SAMPLES.name]["in_tail"] = 1
        event = SlowSampleDetected(timestamp=START_TIME, seconds=3.1, baseline_s=0.1, index="77", file="huge.mp4")
        worker.events.append(event)
    return make_run(make_process(loader))


def add_receives(loader, *, wall_s, cpu_s):
    loader.tables[tables.RECEIVES.name] = make_rows(
        tables.RECEIVES, 100, timestamp=START_TIME, seconds=wall_s, cpu=cpu_s
    )


def assert_first_finding(diagnosis, finding_id, speedup):
    """Assert the id and the speedup of the first finding, and return it."""
    finding = diagnosis.findings[0]
    assert finding.id == finding_id
    assert finding.speedup == approx_speedup(speedup)
    return finding


def test_findings_compute_bound():
    diagnosis = diagnose_costs({DECODE: 0.1, COLLECT: 0.05}, make_batch_statistics(frames_decoded=300), compute_s=0.2)

    assert diagnosis.verdict == Verdict.COMPUTE_BOUND
    assert diagnosis.findings == []
    assert diagnosis.wont_help == []


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.floats(0.05, 0.3), min_size=4, max_size=4), st.floats(0.005, 0.04), st.integers(0, 2))
def test_findings_sorted_and_bounded(stage_seconds, compute_s, worker_count):
    costs = dict(zip((READ, DECODE, AUGMENT, COLLECT), stage_seconds, strict=True))
    diagnosis = diagnose_costs(costs, compute_s=compute_s, workers=worker_count)
    speedups = [finding.speedup for finding in diagnosis.findings]

    assert speedups
    assert speedups == sorted(speedups, reverse=True)
    assert min(speedups) >= MIN_SPEEDUP
    assert max(speedups) <= diagnosis.max_speedup


def test_findings_without_stack_samples():
    loader = make_loader({DECODE: 0.8}, workers=4, queued_share=0.5, statistics=make_batch_statistics(thread_count=8))
    for worker in loader.workers.values():
        del worker.tables[tables.STACK_SAMPLES.name]
    diagnosis = diagnose_loaders(loader)

    assert diagnosis.verdict == Verdict.DATA_BOUND
    assert diagnosis.stages is None
    assert diagnosis.findings == []


def test_findings_concurrent_loader():
    first_loader = make_loader({DECODE: 0.4})
    second_loader = make_loader({DECODE: 0.38}, loader_id=1, name="Texts")
    second_loader.tables[tables.CALLS.name] = make_calls([0] * 100, 0.2, start=START_TIME + 0.195)
    finding = diagnose_loaders(first_loader, second_loader, cores=32).findings[0]

    assert finding.gain == GainKind.AT_MOST
    assert "Texts" in finding.fix


def test_stage_shares():
    stages = diagnose_costs({READ: 0.01, DECODE: 0.02, AUGMENT: 0.06, COLLECT: 0.01}, batch_size=4).stages
    shares = {name: stage.share for name, stage in stages.items()}

    assert shares == pytest.approx({"read": 0.1, "decode": 0.2, "augment": 0.6, "collate": 0, "other": 0.1})
    assert stages[Stage.AUGMENT].ms_per_sample == pytest.approx(15)


def test_stage_of_deallocation():
    caller = Frame("dataset", "__getitem__", "/project/dataset.py", 12)
    callee = Frame("dataset", "prepare", "/project/dataset.py", 3)
    costs = {
        Stack(frames=(caller, callee), referenced_names=("torch.Tensor.flip",)): 0.6,
        Stack(frames=(caller, callee)): 0.1,  # Rebinding a name frees an array.
        Stack(frames=(caller,), referenced_names=("dataset.prepare",)): 0.1,  # Returning frees the locals.
        Stack(frames=(caller,), referenced_names=("json.loads",)): 0.2,
    }
    stages = diagnose_costs(costs).stages

    assert stages[Stage.AUGMENT].share == pytest.approx(0.8)
    assert stages[Stage.OTHER].share == pytest.approx(0.2)


def test_stage_of_stacking_on_decode_line():
    costs = {DECODE: 0.2, make_stack("numpy.array", line=11): 0.1, make_stack("numpy.array", line=12): 0.1}

    assert diagnose_costs(costs).stages[Stage.DECODE].share == pytest.approx(0.75)


def test_decode_detail_returned_frames():
    diagnosis = diagnose_costs({DECODE: 0.4}, make_batch_statistics(frames_returned=8))

    assert diagnosis.stages[Stage.DECODE].detail == "PyAV, 8 frames read for 8 delivered"


def test_too_few_workers_idle_cores():
    diagnosis = diagnose_costs({DECODE: 0.4}, cores=16, compute_s=0.05)

    finding = assert_first_finding(diagnosis, FindingId.TOO_FEW_WORKERS, 4)
    assert "num_workers=8" in finding.fix


def test_too_few_workers_saturated_cores():
    diagnosis = diagnose_costs({DECODE: 0.3, AUGMENT: 0.1})

    assert get_speedups(diagnosis) == {
        FindingId.SLOW_DECODE: approx_speedup(4 / 3),
        FindingId.SLOW_AUGMENT: approx_speedup(12 / 11),
    }
    assert diagnosis.wont_help == [CORES_SATURATED_MESSAGE]


def test_too_few_workers_blocked_on_busy_host():
    elapsed = np.arange(40.0)
    usage = make_rows(tables.USAGE, 40, timestamp=START_TIME + elapsed, busy_cpu=14 * elapsed)
    diagnosis = diagnose_costs({READ: 0.396, DECODE: 0.004}, cores=16, usage=usage)

    assert FindingId.TOO_FEW_WORKERS in get_speedups(diagnosis)


def test_slow_storage_blocked_workers():
    diagnosis = diagnose_costs({READ: 0.19, DECODE: 0.01}, compute_s=0.02)
    locations = {finding.id: finding.location for finding in diagnosis.findings}

    assert get_speedups(diagnosis) == {
        FindingId.TOO_FEW_WORKERS: approx_speedup(5),
        FindingId.SLOW_STORAGE: approx_speedup(5),
    }
    assert locations[FindingId.SLOW_STORAGE].line == 13


@pytest.mark.parametrize(
    ("core_quota", "worker_cores", "advice"),
    [(1, None, catalog.advise_cpu_quota(5)), (None, [0], catalog.UNPIN_WORKERS)],
)
def test_cores_hidden(core_quota, worker_cores, advice):
    loader = make_loader({DECODE: 0.4}, workers=4, queued_share=0.75, cores=worker_cores)
    diagnosis = diagnose_loaders(loader, cores=8, core_quota=core_quota)

    finding = assert_first_finding(diagnosis, FindingId.CORES_HIDDEN, 4)
    assert finding.fix == advice.fix


def test_cpu_oversubscribed_other_programs():
    elapsed = np.arange(40.0)
    usage = make_rows(tables.USAGE, 40, timestamp=START_TIME + elapsed, workers_cpu=elapsed, busy_cpu=2 * elapsed)
    diagnosis = diagnose_costs({DECODE: 0.4}, queued_share=0.5, usage=usage)

    finding = assert_first_finding(diagnosis, FindingId.CPU_OVERSUBSCRIBED, 2)
    assert finding.fix == catalog.STOP_OTHER_PROGRAMS.fix
    assert "1.0 of 2 cores" in finding.evidence


def test_wasted_decode_whole_video():
    diagnosis = diagnose_costs({DECODE: 0.4}, make_batch_statistics(library="PyAV", frames_decoded=240, keyframes=10))

    assert get_speedups(diagnosis) == {FindingId.WASTED_DECODE: approx_speedup(12)}
    assert "240 frames" in diagnosis.findings[0].evidence


def test_wasted_decode_ignores_stride():
    diagnosis = diagnose_costs({DECODE: 0.4}, make_batch_statistics(frames_decoded=16))

    assert list(get_speedups(diagnosis)) == [FindingId.SLOW_DECODE]


def test_wasted_decode_short_keyframe_interval():
    statistics = make_batch_statistics(frames_decoded=120, frames_returned=8, keyframes=16, seeks=1)

    assert list(get_speedups(diagnose_costs({DECODE: 0.4}, statistics))) == [FindingId.SLOW_DECODE]


def test_wasted_decode_long_keyframe_interval():
    statistics = make_batch_statistics(frames_decoded=120, frames_returned=8, keyframes=1, seeks=1)

    assert diagnose_costs({DECODE: 0.4}, statistics).findings[0].fix == catalog.advise_reencoding(16).fix


def test_oversized_source_with_resize():
    statistics = make_batch_statistics(frames_decoded=8, source_size=(1080, 1920))
    (finding,) = diagnose_costs({DECODE: 0.38, make_stack("cv2.resize"): 0.02}, statistics).findings

    assert finding.id == FindingId.OVERSIZED_SOURCE
    assert finding.fix == catalog.advise_smaller_sources(128, is_video=True).fix


def test_oversized_source_without_resize():
    statistics = make_batch_statistics(frames_decoded=8, source_size=(1080, 1920))

    assert list(get_speedups(diagnose_costs({DECODE: 0.4}, statistics))) == [FindingId.SLOW_DECODE]


def test_oversized_source_from_resize_operand():
    resize = make_stack("cv2.resize", operand=((448, 448, 3), "uint8"))

    assert list(get_speedups(diagnose_costs({resize: 0.4}, make_batch_statistics()))) == [FindingId.OVERSIZED_SOURCE]


def test_slow_augment_before_crop():
    jitter = make_stack("torch.Tensor.mul", 20, transform="ColorJitter", operand=((8, 3, 448, 448), "float32"))
    diagnosis = diagnose_costs({jitter: 0.32, DECODE: 0.08}, make_batch_statistics(frames_decoded=8))

    finding = assert_first_finding(diagnosis, FindingId.SLOW_AUGMENT, 4)
    assert finding.location.line == 20
    assert "ColorJitter" in finding.evidence
    assert "8x3x448x448 float32" in finding.evidence


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("return image.pow(2)[:, :112, :112]", catalog.advise_downscaling_first(" (dataset.py:10)")),
        ("return image[:, :112, :112].pow(2)", catalog.REPLACE_TRANSFORM),
        ("return adjust_hue(center_crop(image, 112), 0.1)", catalog.REPLACE_TRANSFORM),
    ],
)
def test_slow_augment_inline_crop(source, advice):
    stack = make_stack("torch.Tensor.pow", source=source, operand=((3, 448, 448), "uint8"))

    assert diagnose_costs({stack: 0.4}, make_batch_statistics()).findings[0].fix.startswith(advice.fix)


def test_slow_line_garbage_collection():
    diagnosis = diagnose_costs({COLLECT: 0.3, DECODE: 0.1})

    finding = assert_first_finding(diagnosis, FindingId.SLOW_LINE, 4)
    assert finding.location.line == 14
    assert finding.fix == catalog.advise_slow_line(["gc.collect"]).fix
    assert finding.fix != catalog.advise_slow_line([]).fix


def test_slow_line_includes_gil_wait():
    loader = make_loader({COLLECT: 0.36, DECODE: 0.04}, statistics=make_batch_statistics())
    add_receives(loader, wall_s=0.1, cpu_s=0.0003)

    assert get_speedups(diagnose_loaders(loader)) == {FindingId.SLOW_LINE: pytest.approx(10, rel=0.1)}


def test_wont_help_minor_decode():
    _, decoder_sentence = diagnose_costs({COLLECT: 0.3, DECODE: 0.1}).wont_help

    assert "1.3x" in decoder_sentence


def test_slow_collate_python_loop():
    padding = make_stack("builtins.list.append", 30, in_collate=True)

    finding = assert_first_finding(diagnose_costs({padding: 0.3, DECODE: 0.1}), FindingId.SLOW_COLLATE, 4)
    assert finding.location.line == 30


def test_slow_collate_library_call():
    frames = (*AUGMENT.frames, Frame("transformers.tokenizer", "__call__", "/site-packages/transformers/t.py", 1))
    diagnosis = diagnose_costs({Stack(frames=frames, in_collate=True): 0.4})

    finding = assert_first_finding(diagnosis, FindingId.SLOW_COLLATE, 1.5)
    assert finding.fix.startswith(catalog.MOVE_COLLATE_LIBRARY.fix)


def test_slow_handoff_many_tensors():
    # Cheap batches, delivered at the times of a loader whose batches take 0.1 s.
    loader = make_loader({AUGMENT: 0.002}, statistics=make_batch_statistics(shape=(1, 4), tensor_count=400))
    slow_loader = make_loader({AUGMENT: 0.1})
    loader.tables[tables.CALLS.name] = slow_loader.tables[tables.CALLS.name]
    for worker_id, worker in loader.workers.items():
        for name in (tables.BATCHES.name, tables.STACK_SAMPLES.name):
            worker.tables[name]["timestamp"] = slow_loader.workers[worker_id].tables[name]["timestamp"]
    add_receives(loader, wall_s=0.04, cpu_s=0.02)
    diagnosis = diagnose_loaders(loader)

    assert get_speedups(diagnosis) == {FindingId.SLOW_HANDOFF: approx_speedup(0.05 / 0.0104)}
    assert "400 tensors" in diagnosis.findings[0].evidence


@pytest.mark.parametrize(("cpu_s", "is_reported"), [(0.001, False), (0.03, True)])
def test_slow_handoff_unpickling(cpu_s, is_reported):
    loader = make_loader({COLLECT: 0.06}, compute_s=0.001, statistics=make_batch_statistics(shape=(1, 4)))
    add_receives(loader, wall_s=0.03, cpu_s=cpu_s)
    fixes = [finding.fix for finding in diagnose_loaders(loader).findings]

    assert (catalog.SEND_FEW_TENSORS.fix in fixes) is is_reported


def test_slow_samples_long_tail():
    finding = diagnose_run(make_long_tail_run(100)).findings[0]

    assert finding.id == FindingId.SLOW_SAMPLES
    assert finding.speedup == pytest.approx(4, rel=0.05)
    assert "index 77, huge.mp4" in finding.evidence
    assert "3.10 s" in finding.evidence


def test_slow_samples_survive_downsampling():
    pipeline = RunAnalysis(align_ranks(make_long_tail_run(20_000))).pipeline

    assert len(pipeline.running) <= 4000
    assert pipeline.step_s == approx_speedup(0.2)
    assert np.average(pipeline.tail_share, weights=pipeline.running) == pytest.approx(0.75)


@pytest.mark.parametrize(
    ("baseline_seconds", "slow_s", "is_reported"),
    [((0.1,), 0.6, True), ((0.05, 0.2), 0.6, False), ((0.05, 0.2), 3, True)],
)
def test_slow_samples_relative_to_variance(baseline_seconds, slow_s, is_reported):
    loader = make_loader({DECODE: 0.17}, steps=100)
    for worker in loader.workers.values():
        batches = worker.tables[tables.BATCHES.name]
        batches["samples"] = 1
        batches["tail"][5::10] = slow_s - 0.1
        batches["wall"] = np.resize(baseline_seconds, len(batches)) + batches["tail"]
        batches["cpu"] = batches["wall"]
        worker.events.append(SlowSampleDetected(timestamp=START_TIME, seconds=slow_s, baseline_s=0.1, index="77"))

    assert (FindingId.SLOW_SAMPLES in get_speedups(diagnose_loaders(loader))) is is_reported


def test_epoch_startup_worker_restarts():
    diagnosis = diagnose_costs({AUGMENT: 0.001}, steps=20, epochs=5, iter_s=1)

    assert get_speedups(diagnosis) == {FindingId.EPOCH_STARTUP: approx_speedup((0.96 + 4) / 0.96)}
    assert "persistent_workers=True" in diagnosis.findings[0].fix


def test_epoch_startup_single_epoch():
    assert diagnose_costs({AUGMENT: 0.001}, iter_s=5).findings == []


def test_memory_growth_steady_leak():
    diagnosis = diagnose_memory(1e9 + 1e8 * np.arange(100))

    assert diagnosis.verdict == Verdict.COMPUTE_BOUND
    assert get_speedups(diagnosis) == {FindingId.MEMORY_GROWTH: None}
    assert "6.00 GB" in diagnosis.findings[0].evidence
    assert "10.0 min" in diagnosis.findings[0].evidence


def test_memory_growth_plateau():
    assert diagnose_memory(1e9 + 1e8 * np.minimum(np.arange(100), 60)).findings == []


def test_memory_growth_free_heap():
    events = [HeapUsage(timestamp=START_TIME + elapsed_s, free_bytes=int(9e7 * elapsed_s)) for elapsed_s in (32, 64)]

    assert diagnose_memory(1e9 + 1e8 * np.arange(100), events).findings == []
