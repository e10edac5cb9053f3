"""Measure the wall time and peak memory of `dldoctor logs`: `python -m tests.benchmarks.logs [MB] [KIND...]`."""

import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

SMALL_LOG = Path(__file__).parents[2] / "sample_data" / "kinetics-slow.log"
SMALL_LOG_REPEAT_COUNT = 7
SMALL_LOG_TARGET_S = 0.4
LARGE_LOG_MB = 200
LARGE_LOG_TARGET_S = 10
LARGE_LOG_TARGET_MEMORY_MB = 200
STEPS_PER_EPOCH = 5000
MAXRSS_UNITS_PER_MB = 1e6 if sys.platform == "darwin" else 1e3


class LogKind(NamedTuple):
    line_template: str
    expected_share: float | None = 0.3
    header: str = ""


class Measurement(NamedTuple):
    wall_s: float
    peak_memory_mb: float
    stdout: bytes


LOG_KINDS = {
    "metriclogger": LogKind(
        "Epoch: [{epoch}]  [{index:4d}/5000]  eta: 1:02:03  lr: 0.001000  loss: 2.1234 (2.3456)  "
        "time: {step_s:.4f}  data: {data_s:.4f}  max mem: 9000\n"
    ),
    "short-lines": LogKind("Epoch: [{epoch}][{index}/5000]\tTime {step_s:.3f} (1.000)\tData {data_s:.3f} (0.300)\n"),
    "json-lines": LogKind(
        '{{"lr": 0.001, "data_time": {data_s}, "loss": 1.5, "time": {step_s}, "epoch": {epoch}, "step": {step}}}\n'
    ),
    "custom": LogKind("\x1b[32mINFO\x1b[0m step {step} loss=1.234 step_time={step_s:.3f}s load_time={data_s:.3f}s\n"),
    "csv": LogKind(
        "{epoch},{step},1.23456,{step_s:.4f},{data_s:.4f}\n", header="epoch,step,loss,step_time,data_time\n"
    ),
    "no-timings": LogKind(
        "loading data shard {step} of the dataset, waiting {step_s:.2f} s for worker 3\n", expected_share=None
    ),
    "progress-bars": LogKind("\r 45%|████▌     | {index}/5000 [00:12<00:15, {step_s:.2f}it/s]", expected_share=None),
    "one-line": LogKind("data time: [{step} {index}/ epoch {step_s} ", expected_share=None),
}


def write_log(path, kind, size_mb):
    """Write whole epochs in the `LogKind` `kind` to `path`, until the file has at least `size_mb` megabytes."""
    rng = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        file.write(kind.header)
        for epoch in itertools.count():
            for index in range(0, STEPS_PER_EPOCH, 10):
                data_s = rng.uniform(0.2, 0.4)
                step = epoch * STEPS_PER_EPOCH + index
                file.write(
                    kind.line_template.format(epoch=epoch, index=index, step=step, step_s=0.7 + data_s, data_s=data_s)
                )
            if file.tell() >= size_mb * 1e6:
                return


def measure_command(*arguments):
    """Run `dldoctor logs` with `arguments` in a subprocess."""
    command = [sys.executable, "-m", "dldoctor", "logs", *map(str, arguments)]
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        stdout = process.stdout.read()
        _, _, usage = os.wait4(process.pid, 0)
    return Measurement(time.perf_counter() - start_time, usage.ru_maxrss / MAXRSS_UNITS_PER_MB, stdout)


def main(size_mb=LARGE_LOG_MB, *kind_names):
    size_mb = int(size_mb)
    small_log_s = statistics.median(measure_command(SMALL_LOG).wall_s for _ in range(SMALL_LOG_REPEAT_COUNT))
    print(f"small log, median of {SMALL_LOG_REPEAT_COUNT}: {small_log_s:.2f} s (target {SMALL_LOG_TARGET_S} s)")
    print(f"target for {LARGE_LOG_MB} MB: {LARGE_LOG_TARGET_S} s, {LARGE_LOG_TARGET_MEMORY_MB} MB, time linear in size")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "train.log"
        for kind_name in kind_names or LOG_KINDS:
            kind = LOG_KINDS[kind_name]
            write_log(path, kind, size_mb)
            full_size = measure_command(path, "--json")
            os.truncate(path, path.stat().st_size // 4)
            quarter_size = measure_command(path, "--json")
            share = json.loads(full_size.stdout)["data_wait_share"]
            if share is not None:
                share = round(share, 3)
            print(
                f"{kind_name:14}{size_mb} MB: {full_size.wall_s:5.2f} s, {full_size.peak_memory_mb:3.0f} MB; "
                f"quarter size: {quarter_size.wall_s:.2f} s; share {share} (expected {kind.expected_share})",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
