"""Read the format variants of torch.profiler traces, and reject invalid files."""

import codecs
import gzip

import msgspec
import pytest
import torch
from torch.profiler import ProfilerActivity, profile, schedule

from dldoctor import report
from dldoctor.errors import InputError
from dldoctor.results import Verdict
from dldoctor.sources.profiler_trace import kineto, read_trace
from tests.helpers.profiler_traces import BASE_TIME_US, LOADER_ANNOTATION, encode_trace, make_event, make_steps

LEGACY_CATEGORIES = {
    "user_annotation": "Operator",
    "kernel": "Kernel",
    "gpu_memcpy": "Memcpy",
    "cuda_runtime": "Runtime",
}


def encode_legacy_trace(events):
    """Encode `events` as torch 1.8 does, with capitalized categories and string thread ids."""
    host_and_gpu_events = [event for event in events if event["cat"] in LEGACY_CATEGORIES]
    return encode_trace(
        [event | {"cat": LEGACY_CATEGORIES[event["cat"]], "tid": str(event["tid"])} for event in host_and_gpu_events]
    )


def encode_with_relative_times(events):
    relative_events = [event | {"ts": event["ts"] - BASE_TIME_US} for event in events]
    return encode_trace(relative_events, baseTimeNanoseconds=int(BASE_TIME_US) * 1000)


def encode_with_incomplete_last_step(events):
    last_step = make_event("user_annotation", "ProfilerStep#9", 900, 31)
    last_wait = make_event("user_annotation", LOADER_ANNOTATION, 900, 30)
    return encode_trace([*events, last_step, last_wait])


ENCODERS = {
    "plain": encode_trace,
    "gzip": lambda events: gzip.compress(encode_trace(events)),
    "byte-order-mark": lambda events: codecs.BOM_UTF8 + encode_trace(events),
    "invalid-utf-8": lambda events: encode_trace(events).replace(b"gemm", b"ge\xffmm"),
    "legacy": encode_legacy_trace,
    "reversed": lambda events: encode_trace(events[::-1]),
    "relative-times": encode_with_relative_times,
    "no-step-annotations": lambda events: encode_trace([event for event in events if "Step" not in event["name"]]),
    "incomplete-last-step": encode_with_incomplete_last_step,
}


@pytest.mark.parametrize("encode", ENCODERS.values(), ids=ENCODERS)
def test_format_variants_equivalent(tmp_path, encode):
    path = tmp_path / "trace.json.gz"
    path.write_bytes(encode(make_steps()))

    diagnosis = report(path).diagnosis

    assert diagnosis.source == "trace"
    assert diagnosis.verdict == Verdict.PARTLY_DATA_BOUND
    assert diagnosis.data_wait_share == pytest.approx(0.3)
    assert diagnosis.host_wait_share == pytest.approx(0.4)
    assert diagnosis.lost_share == pytest.approx(0.4)
    assert diagnosis.gpu.name == "GPU 2"
    assert diagnosis.gpu.busy_share == pytest.approx(0.55)
    assert diagnosis.gpu.nccl_share == pytest.approx(0.1)
    assert diagnosis.gpu.peak_memory_bytes is None
    assert diagnosis.transfer.ms_per_step == pytest.approx(10)
    assert diagnosis.transfer.gb_per_s == pytest.approx(5)
    assert diagnosis.transfer.pinned is False
    assert diagnosis.transfer.blocking is True


# Case -> (file content, type of the InputError's cause).
INVALID_FILES = {
    "empty": (b"", msgspec.DecodeError),
    "truncated": (encode_trace(make_steps())[:-40], msgspec.DecodeError),
    "truncated-gzip": (gzip.compress(encode_trace(make_steps()))[:-40], EOFError),
    "other-json": (b'{"loss": 1}', msgspec.ValidationError),
    "no-events": (b"[]", type(None)),
}


@pytest.mark.parametrize(("content", "expected_cause"), INVALID_FILES.values(), ids=INVALID_FILES)
def test_invalid_file(tmp_path, content, expected_cause):
    path = tmp_path / "trace.json"
    path.write_bytes(content)

    with pytest.raises(InputError, match=path.name) as raised:
        report(path)

    assert type(raised.value.__cause__) is expected_cause


def test_decompressed_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(kineto, "MAX_TRACE_BYTES", 100_000)
    path = tmp_path / "trace.json"
    path.write_bytes(gzip.compress(b" " * 200_000))

    with pytest.raises(InputError, match="100 kB"):
        read_trace(path)


def test_real_cpu_trace(tmp_path):
    path = tmp_path / "trace.json"
    profiler_schedule = schedule(wait=1, warmup=1, active=4, repeat=1)
    with profile(activities=[ProfilerActivity.CPU], schedule=profiler_schedule) as profiler:
        for batch in torch.utils.data.DataLoader(torch.ones(6, 200, 200)):
            for _ in range(20):
                batch @ batch
            profiler.step()
    profiler.export_chrome_trace(str(path))
    total_wait_us = sum(event.cpu_time_total for event in profiler.events() if "DataLoader" in event.name)

    diagnosis = report(path).diagnosis

    assert diagnosis.gpu is None
    assert diagnosis.transfer is None
    assert diagnosis.host_wait_share is None
    assert diagnosis.steps in (3, 4)  # On a loaded machine, the last step can be classified as incomplete.
    assert 0 < diagnosis.wait_s * diagnosis.steps <= total_wait_us / 1e6 + 1e-5
