"""Infrequent records, stored as one JSON object per line.

Every `tag=` and `name=` value, every default and the field order of array-like structs are part of the run format and
must not change. Classes and attributes can be renamed freely. Timestamps are time.perf_counter() values.
"""

from enum import StrEnum

from msgspec import Struct, field

from dldoctor.records.stack import Frame, Stack

MAX_BATCH_INDICES = 7


class Event(Struct, tag_field="type", kw_only=True, omit_defaults=True):
    timestamp: float = field(name="at")


class ProcessStarted(Event, tag="ProcessStarted"):
    host: str = field(name="host")
    pid: int = field(name="pid")
    create_time: float = field(name="started")
    """Unix time of the process start, which distinguishes it from a later process with the same pid."""
    script: str = field(name="script")
    python: str = field(name="python")
    torch: str = field(name="torch")
    cores: list[int] = field(name="cores")
    host_cores: int = field(name="host_cores")
    core_quota: float | None = field(name="core_quota", default=None)
    shared_memory_limit: int | None = field(name="shared_memory_limit", default=None)
    rendezvous: str | None = field(name="rendezvous", default=None)
    """Equal on all machines of one distributed job."""


class ProcessExited(Event, tag="ProcessExited"):
    error: str | None = field(name="error", default=None)


class LoaderInfo(Event, tag="LoaderSeen"):
    loader_id: int = field(name="loader")
    name: str = field(name="name")
    wrapped: bool = field(name="wrapped", default=False)
    file: str | None = field(name="file", default=None)
    line: int | None = field(name="line", default=None)
    rank: int = field(name="rank", default=0)
    world_size: int = field(name="world_size", default=1)
    num_workers: int | None = field(name="workers", default=None)
    """None if the iterable is not a DataLoader; the fields below then keep their defaults."""
    batch_size: int | None = field(name="batch_size", default=None)
    prefetch_factor: int | None = field(name="prefetch_factor", default=None)
    persistent_workers: bool = field(name="persistent", default=False)
    pin_memory: bool = field(name="pin_memory", default=False)
    in_order: bool = field(name="in_order", default=True)
    start_method: str | None = field(name="start_method", default=None)
    streaming: bool = field(name="streaming", default=False)
    sampler: str | None = field(name="sampler", default=None)
    sampler_shards: bool = field(name="sampler_shards", default=False)
    """The sampler was given a rank or a number of replicas."""
    dataset_length: int | None = field(name="dataset_length", default=None)
    epoch_steps: int | None = field(name="epoch_steps", default=None)
    dataset_digest: int | None = field(name="dataset_digest", default=None)
    dataset_references_rank: bool = field(name="dataset_knows_rank", default=False)
    is_implicit: bool = field(name="implicit", default=False)
    """There is no loader: each call is an optimizer step that no recorded loader supplied a batch for."""


class ModelInfo(Event, tag="ModelSeen"):
    """How the model is partitioned across ranks, recorded after the first steps of a distributed job."""

    replica_count: int | None = field(name="replicas", default=None)
    """Size of the DDP or FSDP group."""
    is_model_parallel: bool = field(name="split", default=False)
    """Tensor or pipeline parallelism was detected."""
    process_group_count: int = field(name="process_groups", default=1)
    parameters_digest: int | None = field(name="parameters_digest", default=None)


class ModelCallSite(Event, tag="ModelCallSite"):
    """The stack from which the training loop calls the model, outermost frame first."""

    frames: tuple[Frame, ...] = field(name="frames")


class BatchFreed(Event, tag="BatchFreed"):
    """The cost of deallocating a batch. The training loop normally pays it per step, but not in the measured step."""

    seconds: float = field(name="seconds")
    """`cpu`, scaled up by the training loop's run-queue delay."""
    cpu: float = field(name="cpu")


class WorkerStarted(Event, tag="WorkerStarted"):
    pid: int = field(name="pid")
    cores: list[int] = field(name="cores")


class StackDefinition(Event, tag="StackSeen"):
    id: int = field(name="id")
    stack: Stack = field(name="stack")


class ArrayInfo(Struct, frozen=True, array_like=True):
    shape: tuple[int, ...]
    dtype: str
    bytes: int
    is_tensor: bool


class BatchStatistics(Event, tag="WorkDone"):
    """Decode counters since the previous event of this type, and the structure of the latest batch."""

    batch_number: int = field(name="batch_number")
    sample_count: int = field(name="samples")
    batch_size: int = field(name="batch_samples")
    largest_arrays: list[ArrayInfo] = field(name="largest_arrays", default_factory=list)
    array_count: int = field(name="array_count", default=0)
    tensor_count: int = field(name="tensor_count", default=0)
    batch_bytes: int = field(name="batch_bytes", default=0)
    content_digest: int | None = field(name="content_digest", default=None)
    thread_count: int | None = field(name="threads", default=None)
    """The fetching thread plus the native threads of its process."""
    torch_thread_count: int = field(name="torch_threads", default=1)
    library: str | None = field(name="library", default=None)
    files: list[str] = field(name="files", default_factory=list)
    frames_decoded: int = field(name="frames_decoded", default=0)
    """Counted only if the library exposes every frame that it decodes."""
    keyframes: int = field(name="keyframes", default=0)
    seeks: int = field(name="seeks", default=0)
    frames_returned: int = field(name="frames_returned", default=0)
    images: int = field(name="images", default=0)
    source_size: tuple[int, int] | None = field(name="source_size", default=None)
    """Mean height and width of the decoded frames or images, in pixels."""


class HeapUsage(Event, tag="HeapSeen"):
    free_bytes: int = field(name="free_bytes")
    """Freed memory that the allocator retains. It increases resident memory temporarily and is not a leak."""


class SlowSampleDetected(Event, tag="SlowSampleSeen"):
    seconds: float = field(name="seconds")
    baseline_s: float = field(name="usual_s")
    index: str | None = field(name="index", default=None)
    file: str | None = field(name="file", default=None)


class WorkerState(Struct, kw_only=True, omit_defaults=True):
    """State of a worker or training process at a hang or exit: `pid`, sample `index`, `file` and `stack`."""

    pid: int = field(name="pid")
    worker: int | None = field(name="worker", default=None)
    is_worker: bool = field(name="is_worker", default=True)
    """False for the training process."""
    is_fetching: bool = field(name="building", default=True)
    """False before the first batch and between batches."""
    index: str | None = field(name="index", default=None)
    batch_indices: list[str] = field(name="batch", default_factory=list)
    """The batch's first MAX_BATCH_INDICES indices, reported if `index` is unknown."""
    batch_size: int = field(name="batch_size", default=0)
    file: str | None = field(name="file", default=None)
    stack: Stack | None = field(name="stack", default=None)
    holds_gil: bool = field(name="holds_gil", default=False)
    on_lock: bool = field(name="on_lock", default=False)
    on_cpu: bool = field(name="on_cpu", default=False)


class HangContext(Struct, kw_only=True, omit_defaults=True):
    """Process state that distinguishes the known causes of a hang."""

    forked: bool = field(name="forked", default=False)
    pyav_in_parent: bool = field(name="pyav_in_parent", default=False)
    shared_memory: tuple[int, int] | None = field(name="shared_memory", default=None)
    """Used and total bytes."""
    workers_unmonitored: bool = field(name="workers_unseen", default=False)
    """The loader has workers, but this platform does not support monitoring them."""


class HangDetected(Event, tag="HangSeen"):
    loader_id: int = field(name="loader")
    request_time: float = field(name="asked_at")
    """The `timestamp` of the call that hung. Its row in the `calls` table has the outcome."""
    max_previous_wait_s: float | None = field(name="longest_before_s")
    blocked_processes: list[WorkerState] = field(name="stuck")
    context: HangContext = field(name="surroundings")
    first_batch: bool = field(name="first_batch", default=False)
    may_be_starting: bool = field(name="may_be_starting", default=False)
    """The start-up timeout has not expired. The event is recorded in case the job is terminated before it does."""


class WorkerFailed(Event, tag="WorkerLost"):
    loader_id: int = field(name="loader")
    state: WorkerState = field(name="loading")
    context: HangContext = field(name="surroundings")
    exit_code: int | None = field(name="exit_code", default=None)
    """Negative for a signal. None if the worker raised an exception instead."""
    error: str | None = field(name="error", default=None)
    """Only the exception's type, because its message may contain secrets."""
    out_of_shared_memory: bool = field(name="out_of_shared_memory", default=False)


class GpuInfo(Event, tag="GpuSeen"):
    """A device and its memory in bytes. Recorded again whenever `peak_memory` increases."""

    device: str = field(name="device")
    name: str = field(name="name")
    total_memory: int = field(name="total_memory")
    peak_memory: int = field(name="peak_memory")
    peak_reserved_memory: int = field(name="peak_reserved_memory", default=0)


class CopySite(Event, tag="CopySite"):
    """The innermost line of user code that leads to a host-to-device copy, and the type of the copied tensor."""

    id: int = field(name="id")
    file: str | None = field(name="file")
    line: int = field(name="line")
    dtype: str = field(name="dtype")
    is_image: bool = field(name="is_image")


class CopyTarget(Event, tag="CopyTarget"):
    device: str = field(name="device")


class GpuTraced(Event, tag="GpuTraced"):
    """The profiler slowed the job from `timestamp` to `end_time`.

    The `gpu_work` table is complete from `complete_start_time` to `complete_end_time`.
    """

    end_time: float = field(name="until")
    complete_start_time: float = field(name="first")
    complete_end_time: float = field(name="last")


class TraceSkipReason(StrEnum):
    """Why the GPU was not traced. Format 1 stores a sentence instead."""

    DISABLED = "disabled"
    UNSUPPORTED = "unsupported"
    EXTERNAL_PROFILER = "external-profiler"
    USER_PROFILER = "user-profiler"
    CONFLICT = "conflict"
    NO_GPU_WORK = "no-gpu-work"
    CUDA_GRAPHS = "cuda-graphs"


class GpuNotTraced(Event, tag="GpuNotTraced"):
    reason: str = field(name="reason")


class RecordsDropped(Event, tag="RecordsDropped"):
    """A full buffer dropped some of the process's records between `timestamp` and `end_time`."""

    end_time: float = field(name="end_time")


ALL_EVENTS: list[type[Event]] = [
    ProcessStarted,
    ProcessExited,
    LoaderInfo,
    ModelInfo,
    ModelCallSite,
    BatchFreed,
    WorkerStarted,
    StackDefinition,
    BatchStatistics,
    HeapUsage,
    SlowSampleDetected,
    HangDetected,
    WorkerFailed,
    GpuInfo,
    CopySite,
    CopyTarget,
    GpuTraced,
    GpuNotTraced,
    RecordsDropped,
]
