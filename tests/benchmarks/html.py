"""Measure the size and render time of a long run's page and trace.

Usage: python -m tests.benchmarks.html [STEPS [RANKS]]
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.helpers import factories, html_runs

MAX_PAGE_MB = 6
REPEAT_COUNT = 3


def time_report_command(*arguments):
    """Return the median wall-clock seconds of `dldoctor report` with `arguments`."""
    durations = []
    for _ in range(REPEAT_COUNT):
        start_time = time.perf_counter()
        subprocess.run([sys.executable, "-m", "dldoctor", "report", *arguments], check=True, capture_output=True)
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def main(step_count=1_000_000, rank_count=1):
    """Print the measurements. Return 1 if the page reaches `MAX_PAGE_MB`, otherwise 0."""
    with tempfile.TemporaryDirectory() as directory:
        run_directory = Path(directory, "run")
        page_path = Path(directory, "page.html")
        trace_path = Path(directory, "trace.json")
        processes = html_runs.generate_processes(
            step_count, rank_count, stall_index=step_count // 2, epochs=10, workers=8
        )
        factories.save_run(processes, run_directory)
        print(f"{step_count:,} steps on {rank_count} rank(s) of 8 workers; whole process, median of {REPEAT_COUNT}")
        print(f"report          {time_report_command(run_directory):5.2f} s")

        page_s = time_report_command(run_directory, "--html", page_path)
        page_mb = page_path.stat().st_size / 1e6
        print(f"report --html   {page_s:5.2f} s  {page_mb:5.2f} MB  (target: under {MAX_PAGE_MB} MB)")

        trace_s = time_report_command(run_directory, "--trace", trace_path)
        print(f"report --trace  {trace_s:5.2f} s  {trace_path.stat().st_size / 1e6:5.2f} MB")
    return int(page_mb >= MAX_PAGE_MB)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
