"""Measurements of a running job that `attach` collects from outside the process."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from dldoctor.records.events import HangContext, WorkerState
from dldoctor.records.stack import Stack


class LoopActivity(Enum):
    """What a training thread was doing in one stack sample."""

    LOADER_WAIT = auto()
    FEEDER_WAIT = auto()
    """A wait for a thread or a process that prepares batches and is not a DataLoader's worker."""
    PREPARE = auto()
    MODEL = auto()
    DEVICE_WAIT = auto()
    OTHER = auto()
    UNDETERMINED = auto()
    """A line before the model call that may not be input work, or may overlap queued kernels."""
    OUTSIDE_TRAINING = auto()
    """Before the first step or after the last."""


class LoopSample(NamedTuple):
    activity: LoopActivity
    stack: Stack | None = None
    """None inside the loader or the model."""

    @property
    def is_lost(self) -> bool:
        return self.activity in (LoopActivity.LOADER_WAIT, LoopActivity.FEEDER_WAIT, LoopActivity.PREPARE)


@dataclass(kw_only=True)
class SampledLoop:
    """The loop of a process that iterates a DataLoader or trains a model."""

    pid: int
    waiting: list[bool]
    """For each stack sample, in order, whether the loop was waiting for a DataLoader."""
    samples: list[LoopSample] = field(default_factory=list)
    """One for each element of `waiting`, or none if the thread did not train."""
    feeder_stacks: dict[Stack, float] = field(default_factory=dict)
    """The relative weights of the stacks that the loop's FEEDER_WAIT samples waited for."""
    has_loader: bool = True
    has_model_call: bool = False
    """At least one stack sample was in the forward pass of a module."""
    worker_count: int = 0
    rank: int | None = None
    restart_sample_count: int = 0
    """Stack samples in which the loader's iterator was starting or shutting down."""
    restart_count: int = 0
    """Number of consecutive runs of those stack samples."""
    receive_sample_count: int = 0
    """Stack samples in which the loop was unpickling a batch."""
    is_training: bool = True
    """At least one stack sample was in a backward pass or an optimizer step."""
    has_prefetch_thread: bool = False
    """Another thread iterates the loader, so only a wait on a queue is detected."""
    on_gpu: bool = False
    loader_was_active: bool = True
    """The loader or its workers ran during sampling."""

    @property
    def wait_share(self) -> float:
        """The share of the time spent waiting for a DataLoader."""
        return sum(self.waiting) / len(self.waiting)

    @property
    def lost_flags(self) -> list[bool]:
        """For each stack sample, whether the loop was waiting for input or preparing it."""
        return [sample.is_lost for sample in self.samples] or self.waiting

    @property
    def lost_share(self) -> float:
        return sum(self.lost_flags) / len(self.waiting)

    def compute_share(self, activity: LoopActivity) -> float:
        return sum(sample.activity is activity for sample in self.samples) / len(self.waiting)


@dataclass(kw_only=True)
class WorkerProfile:
    """The profile of a worker, or of a training process that has no workers. Shares are fractions of `seconds`."""

    seconds: float
    stacks: dict[Stack, float]
    """Seconds spent in each stack inside the dataset or collate_fn."""
    stack_sample_count: int
    """Number of stack samples in `stacks`."""
    is_worker: bool = True
    io_share: float | None = None
    """Blocked on a file or a socket, which includes an idle worker polling its index queue."""
    running_share: float | None = None
    queued_share: float | None = None
    """Runnable but waiting for a core."""


@dataclass(kw_only=True)
class StalledProcess:
    """A process that was fetching the same sample or batch at the start and at the end of sampling.

    It can also be a training process that waited throughout while all of its workers were idle.
    """

    state: WorkerState
    is_idle: bool
    """Neither the process nor its children used the CPU."""
    was_scheduled: bool
    """The main thread woke up more often than an idle worker does."""
    siblings_idle: bool
    """At least half of the training process's workers were idle."""
    startup_age_s: float | None = None
    """Age of the process, if it is a worker that has not finished its first batch."""


@dataclass(kw_only=True)
class Observation:
    """The result of sampling one job for `seconds`."""

    name: str
    seconds: float
    loops: list[SampledLoop] = field(default_factory=list)
    worker_profiles: list[WorkerProfile] = field(default_factory=list)
    cores: float
    """Cores available to the job, limited by its affinity and its cgroup quota."""
    cores_used: float | None = None
    """Mean number of cores that the job used."""
    cores_busy: float | None = None
    """Mean number of the job's cores that any process used."""
    stalled_processes: list[StalledProcess] = field(default_factory=list)
    hang_context: HangContext = field(default_factory=HangContext)
    unreadable_files: list[str] = field(default_factory=list)
    """Source files that are missing or were modified after the job started."""
    job_exited: bool = False
