"""Identify this process's job and rank from its environment, without contacting another process."""

import multiprocessing
import os
import platform
import sys
import time
import zlib
from pathlib import Path

import psutil

from dldoctor.capture.config import get_run_config
from dldoctor.records.paths import get_runs_directory

# Lightning sets only LOCAL_RANK for the ranks that it starts.
_RANK_VARIABLES = [("RANK", "WORLD_SIZE"), ("LOCAL_RANK", "WORLD_SIZE")]
# The tasks of srun or mpirun may be independent jobs. They are ranks only in a process group, or with these libraries.
_TASK_VARIABLES = [("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")]
_COLLECTIVE_MODULES = ("horovod.torch", "mpi4py.MPI")
_RENDEZVOUS_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID")


def get_rank_and_world_size() -> tuple[int, int]:
    """Return the rank of this process among those that train together, and their number."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    has_collectives = any(name in sys.modules for name in _COLLECTIVE_MODULES)
    for rank_variable, size_variable in _RANK_VARIABLES + _TASK_VARIABLES if has_collectives else _RANK_VARIABLES:
        rank = os.environ.get(rank_variable, "")
        world_size = os.environ.get(size_variable, "")
        if rank.isdecimal() and world_size.isdecimal():
            return int(rank), int(world_size)
    return 0, 1


def get_rendezvous_digest() -> str | None:
    """Return a digest of the rendezvous address, so that the address itself is not stored."""
    values = [os.environ.get(name) for name in _RENDEZVOUS_VARIABLES]
    return f"{zlib.crc32(ascii(values).encode()):08x}" if any(values) else None


def get_run_directory() -> Path:
    """Return the directory that all ranks of this job on this host record into."""
    if config := get_run_config():
        return Path(config.run_directory)
    return get_runs_directory() / get_run_name(_find_leader_process())


def get_run_name(process: psutil.Process) -> str:
    """Return a name that is unique to `process`, and the same in every process that asks."""
    start_time = time.strftime("%Y%m%d-%H%M%S", time.localtime(process.create_time()))
    return f"{start_time}-{get_host_name()}-{process.pid}"


def get_host_name() -> str:
    return platform.node().split(".")[0] or "host"


def _find_leader_process() -> psutil.Process:
    """Return the process that this host's ranks have in common."""
    process = psutil.Process()
    rank, world_size = get_rank_and_world_size()
    if world_size == 1:
        return process
    if parent := multiprocessing.parent_process():
        return psutil.Process(parent.pid)
    if "TORCHELASTIC_RUN_ID" not in os.environ and rank == 0:
        return process  # Lightning's rank 0 starts the others. Otherwise the reader joins the runs by rendezvous.
    return process.parent() or process
