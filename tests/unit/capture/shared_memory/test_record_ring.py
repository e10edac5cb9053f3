import random
import threading
from collections import defaultdict

import pytest

from dldoctor.capture.shared_memory.record_ring import RecordRing

HEADER_BYTES = 64
RECORD_HEADER_BYTES = 5


def create_ring_ends(capacity):
    """Return a producer and a consumer that share `capacity` bytes."""
    memory = memoryview(bytearray(HEADER_BYTES + capacity))
    return RecordRing(memory), RecordRing(memory)


@pytest.mark.parametrize("seed", range(8))
def test_ring_matches_bounded_queue_model(seed):
    generator = random.Random(seed)
    capacity = generator.randint(40, 200)
    producer, consumer = create_ring_ends(capacity)
    expected = defaultdict(bytes)
    used_bytes = total_bytes = dropped_count = 0

    for _ in range(2000):
        file_name = generator.choice(["a", "batches"])
        record = generator.randbytes(generator.randint(0, 50))
        producer.open_file(file_name)(record)
        size = RECORD_HEADER_BYTES + len(file_name) + len(record)
        if used_bytes + size > capacity:
            dropped_count += 1
        else:
            expected[file_name] += record
            used_bytes += size
            total_bytes += size
        if generator.random() < 0.25:
            assert consumer.drain() == expected
            expected.clear()
            used_bytes = 0

    assert consumer.dropped_count == dropped_count > 0
    assert total_bytes > 10 * capacity


def test_concurrent_threads_tear_no_record():
    producer, consumer = create_ring_ends(1001)
    write_record = producer.open_file("rows")

    def write_records(value):
        for _ in range(3000):
            write_record(bytes([value]) * 16)

    threads = [threading.Thread(target=write_records, args=(value,)) for value in range(3)]
    for thread in threads:
        thread.start()
    data = b""
    while any(thread.is_alive() for thread in threads):
        data += consumer.drain().get("rows", b"")
    write_record(bytes(16))  # It also flushes a record that a thread left to the next write.
    data += consumer.drain().get("rows", b"")

    assert len(data) == 16 * (9001 - consumer.dropped_count)
    assert all(len(set(data[offset : offset + 16])) == 1 for offset in range(0, len(data), 16))


def test_child_of_worker_writes_nothing(monkeypatch):
    producer, consumer = create_ring_ends(100)
    with monkeypatch.context() as patch:
        patch.setattr("os.getpid", lambda: -1)
        producer.open_file("rows")(b"row")

    assert consumer.drain() == {}
