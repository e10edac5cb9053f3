"""The result types of every source. Their fields are the JSON contract; None means not measured."""

from enum import StrEnum
from typing import Literal

from msgspec import Struct

NO_LOADER_NAME = "training loop"
"""The `LoaderSummary.name` of a job that trains without a loader."""


class Verdict(StrEnum):
    """How much of the step time is lost to data loading."""

    DATA_BOUND = "data-bound"
    PARTLY_DATA_BOUND = "partly-data-bound"
    COMPUTE_BOUND = "compute-bound"
    INCONCLUSIVE = "inconclusive"


class FindingId(StrEnum):
    """The cause that a finding reports."""

    HANG = "hang"
    UNSHARDED_DATA = "unsharded-data"
    MEMORY_GROWTH = "memory-growth"
    SLOW_TRANSFER = "slow-transfer"
    STRAGGLER_RANK = "straggler-rank"
    CORES_HIDDEN = "cores-hidden"
    CPU_OVERSUBSCRIBED = "cpu-oversubscribed"
    TOO_FEW_WORKERS = "too-few-workers"
    EPOCH_STARTUP = "epoch-startup"
    SLOW_SAMPLES = "slow-samples"
    SLOW_STORAGE = "slow-storage"
    WASTED_DECODE = "wasted-decode"
    OVERSIZED_SOURCE = "oversized-source"
    SLOW_HANDOFF = "slow-handoff"
    SLOW_COLLATE = "slow-collate"
    SLOW_LINE = "slow-line"
    SLOW_DECODE = "slow-decode"
    SLOW_AUGMENT = "slow-augment"
    LOOP_PREPROCESSING = "loop-preprocessing"
    SLOW_SAMPLER = "slow-sampler"
    SLOWDOWN = "slowdown"
    SLOW_VALIDATION = "slow-validation"


class GainKind(StrEnum):
    """How to interpret `Finding.speedup`: an estimate, an upper bound, or fewer steps per epoch."""

    PREDICTED = "predicted"
    AT_MOST = "at-most"
    PER_EPOCH = "per-epoch"


class Location(Struct, frozen=True):
    """A line of user code."""

    file: str
    line: int


class Finding(Struct, frozen=True, kw_only=True):
    """A detected cause, its fix and the speedup of that fix."""

    id: FindingId
    evidence: str
    fix: str
    speedup: float | None
    """Of the whole step. None for a warning that is unrelated to speed."""
    location: Location | None = None
    gain: GainKind = GainKind.PREDICTED


class StageCost(Struct, kw_only=True):
    """The cost of one stage of the sample pipeline."""

    ms_per_sample: float | None
    share: float
    """Of the wall time spent building batches."""
    detail: str | None = None


class Hotspot(Struct, kw_only=True):
    """A transform or a source line, and its share of the time spent building batches."""

    name: str
    stage: str
    share: float
    ms_per_sample: float | None
    location: Location | None = None
    operand: str | None = None
    """Shape and dtype of its input."""


class Transfer(Struct, kw_only=True):
    """The host-to-device copy."""

    ms_per_step: float
    exposed_ms_per_step: float | None = None
    """The part that neither overlapped compute nor is already counted as wait."""
    bytes_per_step: float | None = None
    gb_per_s: float | None = None
    pinned: bool | None = None
    device: str | None = None
    blocking: bool | None = None
    """The host blocks for most of the copy time."""
    dtype: str | None = None
    """Of the images or video that make up most of a batch."""
    location: Location | None = None
    """The line whose copies take longest."""


class Phases(Struct, frozen=True, kw_only=True):
    """The critical path of the mean step, in seconds. The phases that were measured sum to `step_s`."""

    wait_s: float
    """For the loader, or for a thread or process that feeds the loop."""
    prepare_s: float | None = None
    """Input work in the training loop."""
    transfer_s: float | None = None
    model_s: float | None = None
    other_s: float
    """Logging, checkpoints and the like. It includes any phase that was not measured."""


class Segment(Struct, frozen=True, kw_only=True):
    """An interval of steady throughput. Step numbers are inclusive, and count from 1 including the warm-up."""

    first_step: int
    last_step: int
    step_s: float
    lost_share: float | None


class Gpu(Struct, kw_only=True):
    """GPU utilization, as shares of the step time, and GPU memory."""

    name: str | None = None
    busy_share: float | None = None
    nccl_share: float | None = None
    peak_memory_bytes: int | None = None
    total_memory_bytes: int | None = None
    compute_share: float | None = None
    """Kernels other than NCCL's, which spin while they wait for a peer."""
    peak_reserved_bytes: int | None = None
    """The peak of torch's caching allocator, which includes `peak_memory_bytes`."""


class LoaderSummary(Struct, kw_only=True):
    """A loader's settings and the cost of its batches."""

    name: str
    location: Location | None = None
    workers: int | None = None
    batch_size: int | None = None
    ms_per_sample: float | None = None
    samples_per_s: float | None = None
    busy_share: float | None = None
    """Share of the time in which a worker had a batch to build."""
    running_share: float | None = None
    """Share of the batch building time on a core. The next two are the shares in the run queue and blocked."""
    queued_share: float | None = None
    blocked_share: float | None = None
    send_ms_per_batch: float | None = None
    receive_ms_per_batch: float | None = None
    pin_ms_per_batch: float | None = None
    bytes_per_batch: float | None = None
    stack_samples: int | None = None


class OtherLoader(Struct, kw_only=True):
    """A loader that the verdict does not cover."""

    name: str
    role: Literal["validation", "training", "other"]
    location: Location | None
    steps: int
    total_s: float
    data_wait_share: float


class Resources(Struct, kw_only=True):
    """Resource use of the job's processes on the slowest rank's host, or on the local host for attach."""

    usable_cores: float
    host_cores: int | None = None
    cores_used: float | None = None
    peak_memory_bytes: int | None = None
    disk_read_bytes_per_s: float | None = None


class RankSummary(Struct, kw_only=True):
    """The data wait of one rank."""

    rank: int
    host: str
    steps: int
    wait_s: float
    """This rank's mean wait for data."""
    peer_wait_s: float
    """Mean time lost because another rank waited longer."""
    slowest_share: float
    """Share of the job's wait in which this rank had the longest wait."""


class SlowSample(Struct, kw_only=True):
    """A dataset sample that took far longer to load than the others."""

    index: str | None
    file: str | None
    seconds: float


class Diagnosis(Struct, frozen=True, kw_only=True):
    """The verdict, measurements and findings for one job. Times are means per step."""

    source: Literal["run", "log", "trace", "attach"]
    name: str
    """The directory, file or process that was diagnosed."""
    verdict: Verdict
    reason: str | None = None
    """Why the verdict is inconclusive."""
    steps: int | None = None
    step_s: float | None = None
    wait_s: float | None = None
    compute_s: float | None = None
    phases: Phases | None = None
    segments: list[Segment] = []
    data_wait_share: float | None = None
    host_wait_share: float | None = None
    """Wait inside next(), whether or not the GPU still had work. Set only if the GPU was timed."""
    lost_share: float | None = None
    """Wait, exposed transfer and exposed preparation: the share that determines the verdict."""
    lower_bound: bool = False
    """The source can hide waits, so the true share may be larger."""
    max_speedup: float | None = None
    stages: dict[str, StageCost] | None = None
    transforms: list[Hotspot] = []
    lines: list[Hotspot] = []
    other_lines: list[Hotspot] = []
    """The lines of a large `phases.other_s`. Their `share` is of the step."""
    slow_samples: list[SlowSample] = []
    transfer: Transfer | None = None
    gpu: Gpu | None = None
    loader: LoaderSummary | None = None
    other_loaders: list[OtherLoader] = []
    resources: Resources | None = None
    ranks: list[RankSummary] = []
    findings: list[Finding] = []
    wont_help: list[str] = []
    notes: list[str] = []
    """Complete sentences on what was excluded, what could not be measured and what to do next."""

    @property
    def has_hang(self) -> bool:
        """A batch hung or a worker died."""
        return any(finding.id == FindingId.HANG for finding in self.findings)
