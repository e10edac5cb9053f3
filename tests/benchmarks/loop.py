"""A trivial training loop with no workers, for the overhead benchmark. It uses only dldoctor's public API.

Usage: loop.py TOOL STEP_COUNT OUTPUT_DIRECTORY [empty]

Writes the seconds per step and the memory growth in bytes to OUTPUT_DIRECTORY/result. "empty" skips the model.
"""

import contextlib
import functools
import sys
import time
from pathlib import Path

import psutil
import torch
from torch.utils.data import DataLoader

READY_TIMEOUT_S = 120  # A paired loop that failed to start never becomes ready.


def get_private_memory():
    """Return the resident bytes without shared library pages, which the kernel can evict at any time."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def wait_for_paired_loops(output_directory):
    """Mark this loop as ready, then wait for the loops in the siblings of `output_directory`."""
    (output_directory / "ready").touch()
    deadline = time.monotonic() + READY_TIMEOUT_S
    while time.monotonic() < deadline:
        if all((directory / "ready").exists() for directory in output_directory.parent.iterdir()):
            return
        time.sleep(0.01)


tool = sys.argv[1]
step_count = int(sys.argv[2])
output_directory = Path(sys.argv[3])
is_empty = "empty" in sys.argv
warmup_step_count = step_count // 10

torch.set_num_threads(1)
model = torch.nn.Linear(4, 1)
inputs = torch.ones(2, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.0)
loader = DataLoader(range(step_count))
step_context = contextlib.nullcontext

if tool == "wrap":
    import dldoctor

    dldoctor.wrap(loader)
elif tool == "pytscope":
    from pytscope.auto import AutoProfiler

    profiler = AutoProfiler(str(output_directory / "runs"), model, optimizer, warmup=2)
    profiler.start()
elif tool == "traceml":
    import traceml_ai

    traceml_ai.init(mode="auto")
    step_context = functools.partial(traceml_ai.trace_step, model)

wait_for_paired_loops(output_directory)
for step, _ in enumerate(loader):
    if step == warmup_step_count:
        start_time = time.perf_counter()
        start_memory = get_private_memory()
    if is_empty:
        continue
    with step_context():
        optimizer.zero_grad()
        model(inputs).sum().backward()
        optimizer.step()
step_s = (time.perf_counter() - start_time) / (step_count - warmup_step_count)
(output_directory / "result").write_text(f"{step_s} {get_private_memory() - start_memory}")
if tool == "pytscope":
    profiler.finish()
