"""Measure the overhead of recording, and that of pytscope and TraceML if the `peers` extra is installed.

python -m tests.benchmarks.overhead [step] [million]

The loops use only dldoctor's public API. To measure another version, put its checkout on PYTHONPATH.
"""

import importlib.util
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from tests.benchmarks.paired_benchmark import swap_cores_while
from tests.helpers.processes import DLDOCTOR, create_environment

LOOP_SCRIPT = Path(__file__).with_name("loop.py")
PEER_MODULES = {"pytscope": "pytscope", "traceml": "traceml_ai"}
ROUND_COUNT = 7
STEP_COUNT = 20_000
TRACEML_STEP_COUNT = 5_000
FIXED_COST_STEP_COUNT = 100


class LoopResult(NamedTuple):
    step_s: float
    bytes_per_step: float
    memory_growth_bytes: float


class LoopProcess:
    """A loop.py process under `tool`. It starts stepping once all loops in `parent_directory` are ready."""

    def __init__(self, parent_directory, tool, step_count, *flags):
        self.directory = Path(tempfile.mkdtemp(dir=parent_directory))
        self.step_count = step_count
        if tool == "run":
            command = [*DLDOCTOR, "run", LOOP_SCRIPT]
        elif tool == "traceml":
            command = [Path(sys.executable).with_name("traceml"), "run", LOOP_SCRIPT, "--args"]
        else:
            command = [sys.executable, LOOP_SCRIPT]
        self.process = subprocess.Popen(
            [*command, tool, str(step_count), self.directory, *flags],
            cwd=self.directory,
            env=create_environment(self.directory),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def wait_for_result(self):
        assert self.process.wait() == 0, self.process.args
        step_s, memory_growth_bytes = map(float, (self.directory / "result").read_text().split())
        written_bytes = sum(path.stat().st_size for path in self.directory.rglob("*") if path.is_file())
        return LoopResult(step_s, written_bytes / self.step_count, memory_growth_bytes)


def run_paired(tool):
    """Run a baseline loop and a loop under `tool` concurrently, and return their results in that order."""
    step_count = TRACEML_STEP_COUNT if tool == "traceml" else STEP_COUNT
    with tempfile.TemporaryDirectory() as directory:
        loops = [LoopProcess(directory, "baseline", step_count), LoopProcess(directory, tool, step_count)]
        pids = [loop.process.pid for loop in loops]
        swap_cores_while(pids, lambda: all(loop.process.poll() is None for loop in loops))
        return [loop.wait_for_result() for loop in loops]


def run_single(tool, step_count, *flags):
    with tempfile.TemporaryDirectory() as directory:
        return LoopProcess(directory, tool, step_count, *flags).wait_for_result()


def measure_process_time(tool):
    """Return the wall time in seconds of a loop so short that start-up and exit dominate."""
    start_time = time.perf_counter()
    run_single(tool, FIXED_COST_STEP_COUNT)
    return time.perf_counter() - start_time


def measure_step_overhead():
    tools = ["baseline", "wrap", "run"]
    tools += [tool for tool, module in PEER_MODULES.items() if importlib.util.find_spec(module)]
    baseline_steps_s = []
    added_steps_s = defaultdict(list)
    added_bytes = defaultdict(list)
    for _ in range(ROUND_COUNT):
        for tool in tools:
            baseline, result = run_paired(tool)
            baseline_steps_s.append(baseline.step_s)
            added_steps_s[tool].append(result.step_s - baseline.step_s)
            added_bytes[tool].append(result.bytes_per_step - baseline.bytes_per_step)

    fixed_costs_s = defaultdict(list)
    for _ in range(ROUND_COUNT):
        process_times_s = {tool: measure_process_time(tool) for tool in tools}
        for tool in tools:
            fixed_costs_s[tool].append(process_times_s[tool] - process_times_s["baseline"])

    print(f"Trivial loop, baseline {statistics.median(baseline_steps_s) * 1e6:.0f} us/step; median of {ROUND_COUNT}")
    for tool in tools:
        print(
            f"  {tool:<9}{statistics.median(added_steps_s[tool]) * 1e6:6.1f} us/step"
            f" {statistics.median(added_bytes[tool]):6.0f} bytes/step"
            f" {statistics.median(fixed_costs_s[tool]):6.2f} s at start-up and exit"
        )
    print("  Targets: half of pytscope's time per step, 70 bytes/step, 0.7 s at start-up and exit")


def measure_memory_growth():
    result = run_single("wrap", 1_000_000, "empty")
    print(
        f"A million steps: {result.bytes_per_step:.0f} bytes/step; "
        f"{result.memory_growth_bytes / 1e6:+.1f} MB over the last 900,000 (target: no growth)"
    )


BENCHMARKS = {"step": measure_step_overhead, "million": measure_memory_growth}

if __name__ == "__main__":
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()
