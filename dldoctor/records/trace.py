"""A torch.profiler trace in memory. Timestamps are in seconds, relative to `origin_s`."""

from dataclasses import dataclass

from dldoctor.records.run import Rows
from dldoctor.records.tables import Table

STEPS = Table("steps", timestamp="d", seconds="d", number="q")
WAITS = Table("waits", timestamp="d", seconds="d")


@dataclass(frozen=True, kw_only=True, eq=False)
class ProfilerTrace:
    name: str
    origin_s: float
    """Unix time."""
    steps: Rows
    """STEPS rows: the intervals that the job marked with the profiler's step()."""
    waits: Rows
    """WAITS rows: the training thread's calls to a loader."""
    gpu_work: Rows
    """GPU_WORK rows: kernels, copies and memsets."""
    loader_in_background: bool = False
    """Only threads other than the training thread called a loader."""
    loader_in_process: bool = False
    """The DataLoader has num_workers=0."""
    rank: int = 0
    world_size: int = 1
    host: str = ""
    device_count: int = 0
    """The number of GPUs with at least one operation."""
    gpu_name: str | None = None
    total_memory: int | None = None
    peak_memory: int | None = None
