"""Records that occur once per step or more often, as fixed-width rows that NumPy reads in one call.

Column order, column types and enum values are the run format; column names are not stored. `timestamp` is
time.perf_counter(), which the processes of one host share. Durations are in seconds, and NaN means not measured.
"""

import struct
from enum import IntEnum, IntFlag
from typing import Any, NamedTuple

from numpy.typing import NDArray

# A duration at or above this limit is corrupt.
MAX_DURATION_S = 1e7


class Table:
    """A row layout. `columns` maps names to `struct` codes; rows are little-endian and unpadded."""

    def __init__(self, name: str, **columns: str) -> None:
        row = struct.Struct("<" + "".join(columns.values()))
        self.name = name
        self.pack = row.pack
        self.row_size = row.size
        self.dtype = [(column, f"<{code}") for column, code in columns.items()]


class IntervalTables(NamedTuple):
    """The rows that time one kind of interval, and the stack samples taken during it."""

    intervals: Table
    stack_samples: Table


class CallKind(IntEnum):
    """The outcome of a call to a loader."""

    OPENED = 0  # iter() returned.
    DELIVERED = 1  # next() returned a batch.
    EXHAUSTED = 2  # next() raised StopIteration.
    FAILED = 3  # The call raised any other exception.
    SUMMARIZED = 4  # A placeholder for the calls that a `step_summaries` row replaces, with the first one's flags.


class CallFlags(IntFlag):
    """The state of the thread that called a loader."""

    BUILT_GRAPH = 1  # An autograd graph was built since the previous call.
    GRAD_OFF = 2
    OFF_MAIN_THREAD = 4
    INSIDE_OTHER_LOADER = 8
    REPLACES_ITER = 128  # The first call that a SUMMARIZED row replaces was iter().


class ThreadState(IntEnum):
    """The scheduler state of a sampled thread."""

    UNKNOWN = 0
    RUNNING = 1
    IN_IO = 2  # Blocked on a file or a socket.
    ASLEEP = 3
    WAITING = 4  # Blocked in any other system call, usually on a lock.


class Phase(IntEnum):
    """An interval of a training step, in the column order of the PHASES table."""

    WAIT = 0  # Inside a call to the loader.
    PREPARE = 1  # Until the first model call.
    MODEL = 2  # Until the last backward pass or optimizer step ends.
    OTHER = 3
    UNKNOWN = 4  # No model call was seen.


class CopyFlags(IntFlag):
    """The context of a host-to-device copy."""

    IN_WAIT = 1  # Made inside a call to a loader.
    BESIDE_COMPUTE = 2  # Made on another stream or thread than compute.
    NON_BLOCKING = 4
    LATE_TIME = 8  # The row repeats an earlier one, adding the device time once it is available.


class SiteCopyKind(IntEnum):
    """The type of a row in the SITE_COPIES table."""

    STEP = 0  # Marks a timed step, which may have no copy.
    INPUT_COPY = 1
    WEIGHT_COPY = 2  # A copy of a parameter, or one inside the model. It is not timed.
    STREAM_WAIT = 3  # The default stream waited for another stream.


class GpuWorkKind(IntEnum):
    """The type of an operation on the GPU."""

    KERNEL = 0
    COLLECTIVE = 1
    OTHER_COPY = 2  # A memset, or a copy that is not host-to-device.
    PINNED_COPY = 3
    PAGEABLE_COPY = 4
    UNKNOWN_COPY = 5  # A host-to-device copy from memory of unknown type.


# One row per iter() or next() call. `optimizer_steps` counts those since the previous call.
CALLS = Table("calls", timestamp="d", seconds="f", kind="B", flags="B", optimizer_steps="B")
CALL_KIND_OFFSET = struct.calcsize("<df")

# The sums over `step_count` steps of a long run, from the first one's first call to `end_time`. `epoch_count` of them
# start an epoch. `unknown_count` are followed by iter(); the time until then is in `unknown_compute`, not `compute`.
STEP_SUMMARIES = Table(
    "step_summaries",
    timestamp="d",
    end_time="d",
    step_count="I",
    epoch_count="I",
    wait="d",
    max_wait="f",
    compute="d",
    unknown_count="I",
    unknown_compute="f",
    optimizer_steps="I",
    flags="B",
)

# One row per batch. `wall` includes `collate`, `hooked` (unlabelled decoder calls outside collate_fn) and `tail`
# (the time of outlier samples above the baseline). `cpu` includes threads and child processes. `queued` is the
# run-queue delay of the fetching thread.
BATCHES = Table("batches", timestamp="d", wall="f", collate="f", hooked="f", tail="f", cpu="f", queued="f", samples="I")

# A batch's exact time under each dldoctor.stage() label, and the part of that time inside collate_fn.
LABELS = Table("labels", timestamp="d", read="f", decode="f", augment="f", collate="f", other="f", in_collate="f")

# The sums over the `batches` and `labels` rows that a long run omits, for all workers of a loader.
BATCH_TOTALS = Table("batch_totals", timestamp="d", wall="d", collate="d", hooked="d", samples="Q")
LABEL_TOTALS = Table(
    "label_totals", timestamp="d", read="d", decode="d", augment="d", collate="d", other="d", in_collate="d"
)

# One stack sample of a fetching thread. It represents `weight` seconds.
STACK_SAMPLES = Table("ticks", timestamp="d", weight="f", stack="I", state="B", in_tail="B")

# Work outside the fetch. A setup is the call to an IterableDataset's __iter__. A gap lasts from the end of a fetch
# until the worker queues the batch. Intervals under 0.2 ms have no row. `queued` is the run-queue delay.
SETUPS = IntervalTables(
    Table("setups", timestamp="d", seconds="f", queued="f"),
    Table("setup_samples", timestamp="d", weight="f", stack="I", state="B", in_tail="B"),
)
GAPS = IntervalTables(
    Table("gaps", timestamp="d", seconds="f", queued="f"),
    Table("gap_samples", timestamp="d", weight="f", stack="I", state="B", in_tail="B"),
)

# The transfer of a batch: pickled in the worker, then received and pinned in the training process. `cpu` is the
# thread's CPU time; the remainder of `seconds` is mostly a wait for a worker that holds its GIL.
SENDS = Table("sends", timestamp="d", seconds="f", cpu="f")
RECEIVES = Table("receives", timestamp="d", seconds="f", cpu="f")
PINS = Table("pins", timestamp="d", seconds="f")

# CPU seconds and disk bytes are cumulative; `busy_cpu` covers every process on the job's cores. Memory is anonymous
# resident bytes. Forked workers share most of `workers_memory`, and none of `workers_private_memory`.
USAGE = Table(
    "usage",
    timestamp="d",
    trainer_cpu="d",
    trainer_queued="d",
    workers_cpu="d",
    busy_cpu="d",
    disk_read="d",
    trainer_memory="f",
    workers_memory="f",
    workers_private_memory="f",
    free_memory="f",
    shared_memory="f",
)

# GPU idle time during the call with the same `timestamp`. In fast loops only some calls have a row.
IDLE = Table("idle", timestamp="d", seconds="f")

# A copy by wrap(device=...) or under stage("transfer"). In fast loops only some rows have a `device_s`.
COPIES = Table("copies", timestamp="d", device_s="f", bytes="f", pinned_bytes="f", flags="B")

# A call of Tensor.to, cuda or copy_ during a timed step. `site` is the id of a CopySite event. `exposed_s` is the
# time by which it delayed the default stream, or NaN if that is unknown. `overhead_s` is the host time of timing it.
SITE_COPIES = Table(
    "site_copies",
    timestamp="d",
    kind="B",
    phase="B",
    site="I",
    device_s="f",
    exposed_s="f",
    overhead_s="f",
    bytes="f",
    pinned="?",
    blocking="?",
)

# An operation on the GPU, from the profiler. `launch_time` is when the host queued it, or NaN for a copy by a
# background thread. `blocking` marks a copy that the host waited for.
GPU_WORK = Table("gpu_work", timestamp="d", seconds="f", launch_time="d", kind="B", bytes="f", blocking="?")

# The totals of `step_count` timed steps from `timestamp` on. In fast loops only some steps are timed. The device
# columns are the time by which those two intervals delayed the GPU's queue.
PHASES = Table(
    "phases",
    timestamp="d",
    step_count="I",
    wait="f",
    prepare="f",
    model="f",
    other="f",
    unknown="f",
    device_prepare="f",
    device_other="f",
)

# One stack sample of the training thread during a timed step. With `is_helper`, the thread was waiting for another,
# whose frames end the stack.
LOOP_SAMPLES = Table("loop_samples", timestamp="d", weight="f", stack="I", state="B", phase="B", is_helper="?")

LOADER_TABLES = [CALLS, IDLE]
IPC_TABLES = [RECEIVES, PINS]
WORKER_TABLES = [BATCHES, LABELS, STACK_SAMPLES, SENDS, *SETUPS, *GAPS]
PROCESS_TABLES = [USAGE, COPIES, SITE_COPIES, GPU_WORK, PHASES, LOOP_SAMPLES]


def get_iter_call_mask(calls: NDArray[Any]) -> NDArray[Any]:
    """Return a mask of the `calls` rows that are an iter() call or a placeholder that starts with one."""
    is_iter_call: NDArray[Any] = (calls["kind"] == CallKind.OPENED) | (
        calls["flags"] & CallFlags.REPLACES_ITER.value > 0
    )
    return is_iter_call
