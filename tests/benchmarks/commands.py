"""Measure the wall time and peak memory of the commands that read runs, for small and large runs.

python -m tests.benchmarks.commands
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.helpers.factories import AUGMENT, DECODE, READ, make_loader, make_process, save_run
from tests.helpers.processes import DLDOCTOR, ROOT

SMALL_RUN_DIRECTORY = ROOT / "tests" / "runs" / "format-1"
IMPORT_TIMER_SOURCE = "import time; start = time.perf_counter(); import dldoctor; print(time.perf_counter() - start)"
EPOCH_COUNT = 10
RANKS_PER_HOST = 8


def measure_command(label, command, target=None, round_count=5):
    """Print the median wall time and the peak memory of `command` over `round_count` runs."""
    durations_s = []
    peak_memory_kb = 0
    for _ in range(round_count):
        start_time = time.perf_counter()
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, command
        durations_s.append(time.perf_counter() - start_time)
        peak_memory_kb = max(peak_memory_kb, usage.ru_maxrss)
    line = f"{label:<44}{statistics.median(durations_s):6.2f} s {peak_memory_kb / 1e3:5.0f} MB"
    if target:
        line += f"  target: {target}"
    print(line, flush=True)


def generate_run(directory, rank_count, step_count):
    """Save a run with `rank_count` ranks of `step_count` steps each in `directory`, and return `directory`."""

    def make_rank(rank):
        loader = make_loader(
            {READ: 0.2, DECODE: 1.0, AUGMENT: 2.0},
            rank=rank,
            world_size=rank_count,
            workers=8,
            steps=step_count // EPOCH_COUNT,
            epochs=EPOCH_COUNT,
            compute_s=0.2,
            iter_s=1,
        )
        return make_process(loader, cores=64, host=f"node{rank // RANKS_PER_HOST}")

    return save_run(map(make_rank, range(rank_count)), directory)


def measure_report(label, run_directory, target=None):
    measure_command(f"report, {label}", [*DLDOCTOR, "report", run_directory], target, round_count=3)


def measure_other_commands(label, run_directory):
    measure_command(f"whatif, {label}", [*DLDOCTOR, "whatif", run_directory], round_count=1)
    measure_command(f"compare, {label}", [*DLDOCTOR, "compare", run_directory, run_directory], round_count=1)
    source = f"import dldoctor; dldoctor.report({str(run_directory)!r}).to_dict()"
    measure_command(f"report().to_dict(), {label}", [sys.executable, "-c", source], round_count=1)


def main():
    import_times_s = [float(subprocess.check_output([sys.executable, "-c", IMPORT_TIMER_SOURCE])) for _ in range(5)]
    print(f"{'import dldoctor':<44}{statistics.median(import_times_s) * 1e3:6.1f} ms          target: 50 ms")
    measure_command("--help", [*DLDOCTOR, "--help"], "0.25 s")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        short_run = generate_run(directory / "short", 1, 10_000)
        long_run = generate_run(directory / "long", 1, 1_000_000)
        short_distributed_run = generate_run(directory / "short-distributed", 64, 10_000)
        long_distributed_run = generate_run(directory / "long-distributed", 64, 100_000)
        measure_report("40 steps", SMALL_RUN_DIRECTORY, "0.7 s")
        measure_report("1 rank x 10,000 steps", short_run, "0.7 s")
        measure_report("1 rank x 1,000,000 steps", long_run)
        measure_report("64 ranks x 10,000 steps", short_distributed_run)
        measure_report("64 ranks x 100,000 steps", long_distributed_run, "10 s, 1 GB, 10x the row above")
        measure_other_commands("40 steps", SMALL_RUN_DIRECTORY)
        measure_other_commands("64 ranks x 100,000 steps", long_distributed_run)
    measure_command("demo", [*DLDOCTOR, "demo"], "30 s", round_count=1)


if __name__ == "__main__":
    main()
