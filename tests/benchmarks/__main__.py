"""Run every benchmark in sequence: python -m tests.benchmarks [VIDEO_DIRECTORY]"""

import subprocess
import sys

BENCHMARK_NAMES = (
    "overhead",
    "throughput",
    "commands",
    "findings",
    "predictions",
    "logs",
    "video",
    "html",
    "attach",
    "device",
    "long_run",
)

for name in BENCHMARK_NAMES:
    print(f"\n== {name}", flush=True)
    arguments = sys.argv[1:] if name == "video" else []
    subprocess.run([sys.executable, "-m", f"tests.benchmarks.{name}", *arguments], check=True)
