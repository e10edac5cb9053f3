import itertools

import numpy as np
import pytest

from dldoctor.capture.probes.sample import InstrumentedIndices, SampleTimer
from dldoctor.capture.record_buffer import RecordBuffer
from dldoctor.capture.shared_memory.status_slot import SLOT_BYTES, StatusSlot
from dldoctor.records.events import MAX_BATCH_INDICES


@pytest.fixture
def slot():
    return StatusSlot(memoryview(bytearray(SLOT_BYTES)), worker_id=1)


def load_samples(slot, sample_indices, sample_count, first_file=None):
    """Start `sample_count` samples of a batch, the first of which opens `first_file`. Return the published state."""
    indices = InstrumentedIndices(sample_indices)
    indices.timer = SampleTimer(RecordBuffer(), (0, 1), slot)
    indices.has_real_indices = True
    indices.is_timed = False
    slot.begin_batch(sample_indices, is_batched=True)
    for offset, _ in enumerate(itertools.islice(indices, sample_count)):
        if offset == 0:
            indices.timer.set_file(first_file)
    return slot.read_state(pid=1)


@pytest.mark.parametrize(
    ("index", "expected"),
    [(5, "5"), (-1, "-1"), (np.int64(5), "5"), ((5, 224), "5"), ("a/key", None), (2**70, None), (0.5, None)],
)
def test_only_integer_indices_stored(slot, index, expected):
    state = load_samples(slot, [0, index], 2)

    assert state.index == expected
    assert state.batch_indices == ["0", *filter(None, [expected])]


@pytest.mark.parametrize(("sample_count", "expected"), [(1, "/data/3.mp4"), (2, None)])
def test_file_belongs_to_its_sample(slot, sample_count, expected):
    assert load_samples(slot, [3, 4], sample_count, "/data/3.mp4").file == expected


def test_url_stored_without_secrets(slot):
    assert load_samples(slot, [3], 1, "s3://me:key@bucket/3.mp4?token=1").file == "s3://bucket/3.mp4"


def test_long_path_keeps_its_end(slot):
    slot.begin_batch([3], is_batched=True)
    slot.set_file("/é" * 2000 + "/3.mp4")

    assert slot.read_state(pid=1).file.endswith("/é/3.mp4")


def test_collation_is_attributed_to_batch(slot):
    load_samples(slot, list(range(20)), 20)
    slot.begin_collate()
    state = slot.read_state(pid=1)

    assert (state.index, state.batch_size) == (None, 20)
    assert state.batch_indices == [str(index) for index in range(MAX_BATCH_INDICES)]


def test_idle_between_batches(slot):
    load_samples(slot, [3], 1, "/data/3.mp4")
    slot.end_batch()
    state = slot.read_state(pid=1)

    assert (state.is_fetching, state.index, state.file, slot.current_fetch_s) == (False, None, None, None)


def test_max_fetch_excludes_first_batch(slot, monkeypatch):
    clock_ns = iter([0, 10**10, 12 * 10**9])
    monkeypatch.setattr("dldoctor.capture.shared_memory.status_slot.perf_counter_ns", clock_ns.__next__)

    for _ in range(2):
        slot.begin_batch([0], is_batched=True)
        slot.end_batch()

    assert slot.max_fetch_s == 2
