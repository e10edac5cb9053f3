"""Measure the accuracy and the overhead of `dldoctor attach`: `python -m tests.benchmarks.attach [DECODER...]`.

The job times its stages and steps in three phases: baseline, sampled, and baseline again.
If the host's speed drifts, the CPU time that the job loses is more stable than its slowdown.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dldoctor.system.procfs import get_process_tree_cpu_s
from tests.helpers.processes import DLDOCTOR, JOBS_DIRECTORY
from tests.helpers.videos import write_video

JOB_SCRIPT = JOBS_DIRECTORY / "attach" / "video_job.py"
TARGET_ERROR_POINTS = 10
TARGET_SLOWDOWN = 0.05
SAMPLED_DURATION_S = 20
BASELINE_DURATION_S = 8
WARMUP_S = 1


class BenchmarkPhase(NamedTuple):
    start_time: float
    end_time: float
    cores_used: float
    result: object


def measure_phase(pid, function):
    """Call `function` and measure the CPU usage of process `pid` during the call."""
    start_time = time.time()
    initial_cpu_s = get_process_tree_cpu_s(pid)
    result = function()
    end_time = time.time()
    cores_used = (get_process_tree_cpu_s(pid) - initial_cpu_s) / (end_time - start_time)
    return BenchmarkPhase(start_time, end_time, cores_used, result)


def compute_mean_step_s(step_times, phases):
    total_s = 0
    step_count = 0
    for phase in phases:
        phase_times = step_times[(step_times >= phase.start_time) & (step_times < phase.end_time)]
        total_s += phase_times[-1] - phase_times[0]
        step_count += len(phase_times) - 1
    return total_s / step_count


def compute_max_share_error(diagnosis, stage_times):
    """Return the largest difference between a stage's share in `diagnosis` and in the job's `stage_times`."""
    _, decode_s, augment_s = stage_times.sum(axis=0)
    expected = {"decode": decode_s / (decode_s + augment_s), "augment": augment_s / (decode_s + augment_s)}
    return max(abs(stage["share"] - expected.get(name, 0)) for name, stage in diagnosis["stages"].items())


def run_benchmark(decoder, directory):
    job = subprocess.Popen([sys.executable, JOB_SCRIPT, decoder], cwd=directory, start_new_session=True)
    attach_command = [*DLDOCTOR, "attach", str(job.pid), f"--seconds={SAMPLED_DURATION_S}", "--json"]
    try:
        while not (directory / "step_times.txt").exists() and job.poll() is None:
            time.sleep(0.2)
        time.sleep(WARMUP_S)
        before = measure_phase(job.pid, lambda: time.sleep(BASELINE_DURATION_S))
        sampled = measure_phase(job.pid, lambda: json.loads(subprocess.check_output(attach_command)))
        after = measure_phase(job.pid, lambda: time.sleep(BASELINE_DURATION_S))
    finally:
        os.killpg(job.pid, signal.SIGKILL)
    step_times = np.loadtxt(directory / "step_times.txt")
    share_error = compute_max_share_error(sampled.result, np.loadtxt(directory / "stage_times.txt"))
    slowdown = compute_mean_step_s(step_times, [sampled]) / compute_mean_step_s(step_times, [before, after]) - 1
    cpu_loss = 1 - sampled.cores_used / np.mean([before.cores_used, after.cores_used])
    print(
        f"{decoder:<7} stage share error {share_error * 100:.1f} points (target {TARGET_ERROR_POINTS}); "
        f"slowdown {slowdown:.1%} including attach's start-up (target {TARGET_SLOWDOWN:.0%}); "
        f"CPU time lost {cpu_loss:.1%}"
    )


def main():
    for decoder in sys.argv[1:] or ["pyav", "decord"]:
        with tempfile.TemporaryDirectory() as directory:
            write_video(Path(directory) / "clip.mp4", frames=100, size=(480, 270))
            run_benchmark(decoder, Path(directory))


if __name__ == "__main__":
    main()
