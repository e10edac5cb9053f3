"""Run two jobs concurrently on one core each and swap the cores often, so that machine drift affects both equally."""

import contextlib
import os
import time

import psutil

SWAP_INTERVAL_S = 0.2


def swap_cores_while(pids, is_running):
    """Pin the two `pids` to different cores, and swap them every SWAP_INTERVAL_S while `is_running()` is true."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    while is_running():
        for pid, core in zip(pids, cores, strict=True):
            pin_process_tree(pid, core)
        cores.reverse()
        time.sleep(SWAP_INTERVAL_S)


def pin_process_tree(pid, core):
    """Restrict every thread of process `pid` and of its descendants to `core`."""
    with contextlib.suppress(psutil.Error, ProcessLookupError):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            for thread in process.threads():
                os.sched_setaffinity(thread.id, {core})
