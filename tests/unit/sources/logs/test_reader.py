"""Reading text logs that are noisy, interleaved, restarted, large or invalid."""

import gzip
import json
import random
import statistics
from itertools import chain

import pytest

from dldoctor.errors import InputError
from dldoctor.sources.logs import FieldNames, record_builder, stream
from dldoctor.sources.logs.windows import MAX_WINDOW_COUNT


def format_line(index, step_s, data_s, epoch=0):
    return f"Epoch: [{epoch}]  [{index:4}/1000]  eta: 0:01:02  lr: 0.01  time: {step_s:.4f}  data: {data_s:.4f}\n"


CLEAN_LINES = [format_line(0, 31, 30)] + [
    format_line(index, 1 + index / 1000, index / 1000) for index in range(20, 400, 20)
]
CLEAN_LOG = "".join(CLEAN_LINES)
VALIDATION_FIELDS = "[ 20/100]  eta: 0:00:01  loss: 1.0  time: 9.0  data: 8.0\n"

NOISY_LOGS = {
    "crlf": CLEAN_LOG.replace("\n", "\r\n"),
    "bom": CLEAN_LOG.encode("utf-8-sig"),
    "utf-16": CLEAN_LOG.encode("utf-16"),
    "ansi-colors": CLEAN_LOG.replace("time: ", "\x1b[1;32mtime:\x1b[0m "),
    "progress-bars": CLEAN_LOG.replace("Epoch", "\r 45%|████▌ | 45/100 [00:12<00:15, 3.6it/s]Epoch"),
    "invalid-bytes": CLEAN_LOG.encode().replace(b"Epoch", b"\xff\x00\x9cEpoch"),
    "line-prefixes": CLEAN_LOG.replace("Epoch", "[rank0]: 2024-05-06 10:11:12,345 INFO Epoch"),
    "job-named-test": (CLEAN_LOG + "Val " + format_line(400, 9, 8)).replace("Epoch", "test Epoch"),
    "configuration": "keys=['loss', 'time', 'data_time']\ndata load time: 9.5s, total time: 9.9s\n" + CLEAN_LOG,
    "validation": CLEAN_LOG.replace("\n", f"\nTest:  {VALIDATION_FIELDS}"),
    "custom-validation-label": CLEAN_LOG + f"Test_EMA:  {VALIDATION_FIELDS}",
    "duplicate-handlers": "".join(line * 2 for line in CLEAN_LINES),
    "no-final-newline": CLEAN_LOG.rstrip(),
    "truncated-integer": CLEAN_LOG + format_line(400, 14, 13)[:-7],
    "truncated-at-period": CLEAN_LOG + format_line(400, 1.9, 0.9)[:-5],
    "long-line": CLEAN_LOG + "data: 1 [" * 300_000,
    "gzip": gzip.compress(CLEAN_LOG.encode()),
    "truncated-gzip": gzip.compress(CLEAN_LOG.encode())[:-8],
}


@pytest.mark.parametrize("content", NOISY_LOGS.values(), ids=NOISY_LOGS)
def test_noise_ignored(read_content, content):
    record = read_content(content)
    assert record.windows == read_content(CLEAN_LOG).windows
    assert len(record.windows) == 19
    assert record.ranks_printed == 1


def test_window_fields(read_content):
    window = read_content(CLEAN_LOG).windows[-1]
    assert window.end_step == 381
    assert window.epoch == 0
    assert window.step_count == 20
    assert window.step_s == pytest.approx(1.38)
    assert window.data_s == pytest.approx(0.38)


def test_restart_warm_up_excluded(read_content):
    record = read_content(CLEAN_LOG * 3)
    assert record.restart_count == 2
    assert record.warm_up_line_count == 3
    assert record.ranks_printed == 1
    assert max(window.data_s for window in record.windows) == pytest.approx(0.38)


def test_json_array_equals_json_lines(read_content):
    entries = [{"lr": 0.1, "time": 1.0, "data_time": 0.25, "step": step} for step in range(10, 100, 10)]
    windows = read_content(json.dumps(entries, indent=2)).windows
    assert windows
    assert windows == read_content("\n".join(map(json.dumps, entries))).windows


@pytest.mark.parametrize("line_order", ["interleaved", "delayed", "concatenated"])
def test_ranks_use_maximum_wait(read_content, line_order):
    rng = random.Random(0)
    waits_s = {index: rng.uniform(1, 3) for index in range(100, 500, 20)}
    lines_by_rank = []
    for wait_scale in (0.1, 1, 0.5):
        lines_by_rank.append([format_line(index, 1 + wait_s, wait_s * wait_scale) for index, wait_s in waits_s.items()])
    line_groups = lines_by_rank if line_order == "concatenated" else zip(*lines_by_rank, strict=True)
    lines = list(chain.from_iterable(line_groups))
    if line_order == "delayed":
        lines.insert(9, lines.pop(8))

    record = read_content("".join(lines))
    assert record.ranks_printed == 3
    assert record.restart_count == 0
    assert [window.data_s for window in record.windows] == pytest.approx(list(waits_s.values()), abs=1e-4)


def test_epoch_start_counted_once(read_content):
    # The mean of the last 20 steps includes the 5 s wait on two lines of each epoch.
    waits_s = [5.0] + [0.0] * 99
    lines = []
    for epoch in range(3):
        for index in range(0, 100, 10):
            mean_s = statistics.fmean(waits_s[: index + 1][-20:])
            lines.append(format_line(index, 1 + mean_s, mean_s, epoch))

    windows = read_content("".join(lines)).windows
    assert sum(window.data_s * window.step_count for window in windows) == pytest.approx(10, abs=0.01)
    assert [window.epoch_start_s for window in windows if window.epoch_start_count] == pytest.approx([5, 5], abs=0.01)


def test_restart_marker_across_blocks(read_content, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_BYTES", 2000)
    first_epoch = "".join(format_line(index, 1, 0.25) for index in range(0, 1000, 10))
    second_epoch = first_epoch.replace("[0]", "[1]")
    record = read_content(first_epoch + "Start training\n" + "settings\n" * 500 + second_epoch)
    assert record.restart_count == 1
    assert record.warm_up_line_count == 2


def test_long_log_downsampled(read_content, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_BYTES", 20_000)
    monkeypatch.setattr(record_builder, "SLICE_ROW_COUNT", 1500)
    lines = ["data time: 9.0, step time: 9.5\n", "settings\n" * 3000]
    for epoch in range(120):
        lines.extend(format_line(index, 1, 0.25, epoch) for index in range(0, 1000, 20))

    windows = read_content("".join(lines)).windows
    assert len(windows) <= MAX_WINDOW_COUNT
    assert sum(window.step_count for window in windows) == pytest.approx(120 * 981, rel=0.001)
    assert {round(window.data_s, 6) for window in windows} == {0.25}
    end_steps = [window.end_step for window in windows]
    assert end_steps == sorted(end_steps)


@pytest.mark.parametrize(
    ("content", "expected_cause"),
    [
        (b"", "empty"),
        (b" \n\n", "empty"),
        (random.Random(0).randbytes(5000), "text file"),
        (b"\x1f\x8b\x08\x00" + bytes(range(200)), "gzip file"),
    ],
    ids=["zero-bytes", "whitespace", "binary", "corrupt"],
)
def test_invalid_file_error(read_content, content, expected_cause):
    with pytest.raises(InputError, match=rf"train\.log .*{expected_cause}"):
        read_content(content)


def test_missing_override_error(read_content):
    with pytest.raises(InputError, match="'missing_field'"):
        read_content(CLEAN_LOG, FieldNames(step="time", data="missing_field"))
