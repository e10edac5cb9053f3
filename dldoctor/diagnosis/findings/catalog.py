"""The id and the advice of every finding, shared by all sources.

The advice for a blocked process is in `hang_messages`, because training jobs print it without importing this package.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from dldoctor.diagnosis.hang_messages import format_hang_advice, format_shared_memory_advice
from dldoctor.records.events import HangContext, WorkerState
from dldoctor.results import Finding, FindingId, GainKind, Location, Transfer

FLOAT_DTYPE_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


@dataclass(frozen=True)
class Advice:
    """A fix, and the id of the finding that it belongs to."""

    id: FindingId
    fix: str

    def add_sentence(self, sentence: str) -> Advice:
        """Return a copy whose fix ends with `sentence`."""
        return Advice(self.id, f"{self.fix} {sentence}")

    def create_finding(
        self,
        evidence: str,
        *,
        speedup: float | None = None,
        location: Location | None = None,
        gain: GainKind = GainKind.PREDICTED,
    ) -> Finding:
        """Create the finding that gives this advice for `evidence`."""
        return Finding(id=self.id, evidence=evidence, fix=self.fix, speedup=speedup, location=location, gain=gain)


# hang

CHECK_OOM_KILLER = Advice(
    FindingId.HANG,
    "dmesg shows whether the kernel's OOM killer ended it. If so, check whether that sample is unusually "
    "large; if not, lower num_workers or prefetch_factor, since each worker holds whole batches.",
)
CHECK_WORKER_INIT = Advice(FindingId.HANG, "No sample caused it. Check worker_init_fn and the worker's stderr.")


def advise_hang(state: WorkerState, context: HangContext) -> Advice:
    """Advise on the blocked process `state`."""
    return Advice(FindingId.HANG, format_hang_advice(state, context))


def advise_worker_crash(*, is_forked: bool) -> Advice:
    """Advise on a worker that crashed while it loaded a sample."""
    fix = "Load that sample alone to see if it crashes again; if so, fix or remove it."
    if is_forked:
        fix += " If not, check for a reader that the parent opened, and open it inside __getitem__."
    return Advice(FindingId.HANG, fix)


def advise_shared_memory_failure(context: HangContext, *, is_sigbus: bool) -> Advice:
    """Advise on a worker that ran out of shared memory, or that SIGBUS killed."""
    fix = format_shared_memory_advice(context)
    if is_sigbus:
        fix += " A truncated memory-mapped file has the same effect."
    return Advice(FindingId.HANG, fix)


# unsharded-data


def advise_sharding(
    *,
    has_sharding_sampler: bool = False,
    is_stream: bool = False,
    lacks_ddp: bool = False,
    sharded_epoch_steps: int | None = None,
) -> Advice:
    """Advise on ranks that read the same data. `sharded_epoch_steps` is the epoch length after the fix."""
    if has_sharding_sampler:
        fix = "Check the rank and the number of replicas that the sampler is given."
    elif is_stream:
        fix = "Split the stream by rank, before decoding."
    else:
        fix = "Give the loader a DistributedSampler, and call its set_epoch() each epoch."
    if sharded_epoch_steps is not None:
        fix += f" An epoch then has {sharded_epoch_steps:,} steps."
    if lacks_ddp:
        fix += " No DistributedDataParallel model was detected, so check that gradients are synchronized too."
    return Advice(FindingId.UNSHARDED_DATA, fix)


# memory-growth

ENLARGE_SHARED_MEMORY = Advice(
    FindingId.MEMORY_GROWTH, "Enlarge /dev/shm (docker: --shm-size), lower prefetch_factor, or send uint8."
)
FIND_WORKER_LEAK = Advice(
    FindingId.MEMORY_GROWTH,
    "Check for a cache or list that grows in __getitem__, or readers left open. "
    "Hold large indexes in NumPy arrays: forked workers slowly copy Python lists and dicts.",
)
FIND_TRAINER_LEAK = Advice(FindingId.MEMORY_GROWTH, "Check for a cache, or a list of batches or losses, that grows.")
CLONE_RETAINED_TENSORS = Advice(
    FindingId.MEMORY_GROWTH, "Clone the tensors that you keep from a batch; each references its whole batch."
)
CONFIGURE_ALLOCATOR = Advice(
    FindingId.MEMORY_GROWTH,
    "It is freed memory that the allocator retains. Set MALLOC_MMAP_THRESHOLD_=1000000 for the job.",
)


# slow-transfer


def advise_transfer(transfer: Transfer, *, on_gpu: bool) -> Advice:
    """Advise on the host-to-device copy `transfer`. Pinning and streams apply only if `on_gpu`."""
    fixes = []
    if on_gpu:
        fixes.append(_get_copy_overlap_fix(transfer))
    if transfer.dtype in FLOAT_DTYPE_BYTES:
        value_bytes = FLOAT_DTYPE_BYTES[transfer.dtype]
        fixes.append(f"Send uint8, not {transfer.dtype}, and convert on the device: 1/{value_bytes} of the bytes.")
    elif transfer.dtype is None and (transfer.pinned or not on_gpu):
        fixes.append("If the batch holds images or video, send them as uint8 and convert on the device.")
    return Advice(FindingId.SLOW_TRANSFER, " ".join(fixes) or "Send less: crop or resize before the copy.")


def _get_copy_overlap_fix(transfer: Transfer) -> str:
    if transfer.pinned is None:
        return "Check that the loader has pin_memory=True and the copy non_blocking=True."
    if not transfer.pinned and transfer.blocking:
        return "Set pin_memory=True on the DataLoader, and copy with non_blocking=True."
    if not transfer.pinned:
        return "Set pin_memory=True on the DataLoader."
    if transfer.blocking:
        return "Copy with non_blocking=True, on a side stream while the previous step still computes."
    return "Copy the next batch on a side stream while this one computes."


# straggler-rank

BALANCE_RANKS = Advice(
    FindingId.STRAGGLER_RANK,
    "Compare its storage, cores and data with the other ranks'. "
    "Balance the shards, match num_workers to the cores, or exclude that host.",
)


# cores-hidden

UNPIN_WORKERS = Advice(
    FindingId.CORES_HIDDEN,
    "Do not pin the workers, or call os.sched_setaffinity(0, range(os.cpu_count())) in worker_init_fn.",
)


def advise_cpu_quota(core_count: int) -> Advice:
    """Advise a cgroup quota of `core_count` cores."""
    return Advice(FindingId.CORES_HIDDEN, f"Raise the container's or job's CPU limit to {core_count}.")


def advise_job_affinity(core_count: int) -> Advice:
    """Advise an affinity mask of `core_count` cores for the whole job."""
    return Advice(
        FindingId.CORES_HIDDEN,
        f"Give the job {core_count} cores: raise --cpus-per-task, or remove taskset, OMP_PROC_BIND or KMP_AFFINITY.",
    )


# cpu-oversubscribed

STOP_OTHER_PROGRAMS = Advice(FindingId.CPU_OVERSUBSCRIBED, "Stop or move them; top shows which they are.")
USE_ONE_TORCH_THREAD = Advice(
    FindingId.CPU_OVERSUBSCRIBED, "Leave torch at one thread in workers: remove the torch.set_num_threads() call."
)
USE_ONE_DECODER_THREAD = Advice(
    FindingId.CPU_OVERSUBSCRIBED,
    "Use one thread per worker: num_threads=1 (decord), thread_count=1 (PyAV), cv2.setNumThreads(0).",
)


def advise_fewer_workers(worker_count: int) -> Advice:
    """Advise lowering num_workers to `worker_count`."""
    return Advice(FindingId.CPU_OVERSUBSCRIBED, f"Set num_workers={worker_count}.")


# too-few-workers


def advise_more_workers(
    worker_count: int | None,
    *,
    has_workers: bool,
    has_multiple_epochs: bool = False,
    needs_more_shards: bool = False,
    is_memory_unknown: bool = False,
    is_storage_bound: bool = False,
    is_stream: bool = False,
) -> Advice:
    """Advise raising num_workers to `worker_count`, which is None if the source does not show the core count."""
    if worker_count is None:
        fix = "Set num_workers above 0, if the host has idle cores"
    elif needs_more_shards:
        fix = f"Split the stream into at least {worker_count} shards, and set num_workers={worker_count}"
    else:
        fix = f"Set num_workers={worker_count}"
    if has_multiple_epochs and not has_workers:
        fix += ", persistent_workers=True"
    if is_memory_unknown:
        fix += ", if memory allows"
    fix += "."
    if not has_workers:
        fix += " Workers need a dataset that can be pickled, and the loop under `if __name__ == '__main__':`."
    if is_storage_bound:
        fix += " That helps if storage latency is the limit, not if its bandwidth is."
    if is_stream:
        fix += " The dataset must split its stream among workers, or each repeats it."
    return Advice(FindingId.TOO_FEW_WORKERS, fix)


# epoch-startup


def advise_epoch_startup(*, restarts_workers: bool | None, epoch_steps: int | None) -> Advice:
    """Advise on the wait at each epoch start. An argument is None if the source does not show it."""
    if epoch_steps == 1:
        fix = "Call iter(loader) once and keep the iterator, instead of creating one for each batch."
        return Advice(FindingId.EPOCH_STARTUP, fix)
    fixes = []
    if restarts_workers is not False:
        fixes.append("Set persistent_workers=True. Workers then keep their dataset, and miss later changes to yours.")
    if not restarts_workers:
        opening = "If it is already set, make" if fixes else "Make"
        fixes.append(f"{opening} the epochs longer, with a sampler that repeats the data, so prefetching never stops.")
    elif epoch_steps is None:
        fixes.append("Call iter(loader) only once per epoch.")
    return Advice(FindingId.EPOCH_STARTUP, " ".join(fixes))


CACHE_STREAM_SETUP = Advice(
    FindingId.EPOCH_STARTUP,
    "Do that work once, in __init__, or make __iter__ a generator that does it incrementally as it yields. "
    "persistent_workers=True does not avoid it.",
)


# slow-samples, slow-storage

FIX_SLOW_SAMPLES = Advice(
    FindingId.SLOW_SAMPLES,
    "Shrink, fix or remove them; --json lists more. in_order=False lets other batches be delivered first.",
)
USE_LOCAL_STORAGE = Advice(
    FindingId.SLOW_STORAGE,
    "Copy or cache the data on a local SSD, or read large shards sequentially instead of one file per sample.",
)


# wasted-decode, oversized-source, slow-decode

DECODE_SELECTED_FRAMES = Advice(
    FindingId.WASTED_DECODE,
    "Choose the indices first, then decode only those: dldoctor.video.read_frames(path, indices).",
)
CONVERT_SELECTED_FRAMES = Advice(FindingId.WASTED_DECODE, "Convert only the frames that you keep.")
AVOID_DECODER_PROCESS = Advice(
    FindingId.SLOW_DECODE, "Extract this once ahead of training, or decode in the worker instead of starting a process."
)
USE_CHEAPER_FORMAT = Advice(
    FindingId.SLOW_DECODE,
    "Store the data smaller or in a format that is cheaper to decode, or cache the decoded samples.",
)


def advise_reencoding(keyframe_interval: int) -> Advice:
    """Advise re-encoding with a keyframe every `keyframe_interval` frames."""
    return Advice(
        FindingId.WASTED_DECODE,
        f"Re-encode with a keyframe every {keyframe_interval} frames; 'dldoctor backends RUN' measures the gain.",
    )


def advise_smaller_sources(short_side: int, *, is_video: bool) -> Advice:
    """Advise resizing the source files to a short side of `short_side` pixels."""
    fix = f"Unless crops need the full resolution, resize the files once to a short side of {short_side}"
    if is_video:
        return Advice(FindingId.OVERSIZED_SOURCE, f"{fix}; 'dldoctor backends RUN' gives the command.")
    return Advice(FindingId.OVERSIZED_SOURCE, f"{fix}; or decode JPEGs at reduced scale with Image.draft().")


def advise_backend_benchmark(*, has_recorded_run: bool) -> Advice:
    """Advise benchmarking the video readers, on the run directory if there is one."""
    argument = "RUN" if has_recorded_run else "VIDEOS"
    fix = f"Run 'dldoctor backends {argument}' to find the fastest correct reader for these files."
    return Advice(FindingId.SLOW_DECODE, fix)


# slow-handoff

MERGE_TENSORS = Advice(
    FindingId.SLOW_HANDOFF,
    "Merge them in collate_fn into a few large tensors, with lengths or offsets to split them by.",
)
RETURN_TENSORS = Advice(FindingId.SLOW_HANDOFF, "Return torch tensors from collate_fn; they use shared memory.")
SEND_UINT8 = Advice(FindingId.SLOW_HANDOFF, "Send uint8, and convert and normalize after the loader.")
SEND_FEWER_BYTES = Advice(
    FindingId.SLOW_HANDOFF, "Send a smaller dtype, or crop before collating. The gain shown is for half the bytes."
)
SEND_FEW_TENSORS = Advice(
    FindingId.SLOW_HANDOFF, "Send a few tensors instead of lists, dicts, strings, NumPy arrays or many small tensors."
)


# slow-collate

MOVE_COLLATE_LIBRARY = Advice(
    FindingId.SLOW_COLLATE, "It runs a library on every batch. Do that once ahead of training, or after the loader."
)


def advise_collate(*, has_source_line: bool, is_batch_size_unknown: bool) -> Advice:
    """Advise on a slow collate_fn. `has_source_line` is False if no user code appears in its stacks."""
    if has_source_line:
        fix = "Build the batch with one torch.stack or pad_sequence call, and no Python loop over elements."
    else:
        fix = "Return a few arrays for each sample, or have the dataset return whole batches."
    if is_batch_size_unknown:
        fix += " If the batch is large, the time is in copying it: send a smaller dtype."
    return Advice(FindingId.SLOW_COLLATE, fix)


SNAPSHOT_LESS_OFTEN = Advice(
    FindingId.SLOW_HANDOFF,
    "Set snapshot_every_n_steps to the number of steps between checkpoints, or make the dataset's state smaller.",
)
REDUCE_WORK_AFTER_FETCH = Advice(FindingId.SLOW_HANDOFF, "Do that work less often, or make it cheaper.")


# slow-line

READ_PARTIALLY = Advice(
    FindingId.SLOW_LINE, "Read only the part that the sample needs, for example through a memory map."
)
_LINE_FIXES_BY_PREFIX = {
    "gc.": "Remove the forced collection, or run it once per epoch. Monitor memory afterwards: it may hide a leak.",
    "time.sleep": "Remove the sleep. If it is a retry, fix or remove the failing samples.",
    "copy.": "Copy only the fields that change.",
    "json.": "Parse once, in __init__, or store each sample's part separately.",
    "pandas.": "Convert the table to NumPy arrays or lists once, in __init__.",
}


def advise_slow_line(names: Sequence[str]) -> Advice:
    """Advise on a slow line whose stack contains the dotted `names`."""
    for prefix, fix in _LINE_FIXES_BY_PREFIX.items():
        if any(name.startswith(prefix) for name in names):
            return Advice(FindingId.SLOW_LINE, fix)
    return Advice(FindingId.SLOW_LINE, "Do this once instead of for each sample, or replace it with something cheaper.")


# slow-augment

OPTIMIZE_AUGMENT = Advice(FindingId.SLOW_AUGMENT, "Make it cheaper.")
REPLACE_TRANSFORM = Advice(
    FindingId.SLOW_AUGMENT,
    "Use a cheaper operation, compute deterministic steps once, or apply it to whole batches after the loader.",
)


def advise_downscaling_first(location_suffix: str) -> Advice:
    """Advise downscaling before the transform. `location_suffix` is its formatted location, or ""."""
    return Advice(FindingId.SLOW_AUGMENT, f"Crop or resize first, while the data is uint8{location_suffix}.")


# loop-preprocessing

PARALLELIZE_FEEDER = Advice(
    FindingId.LOOP_PREPROCESSING,
    "Prepare batches in parallel: move that work into a Dataset and use a DataLoader with workers, "
    "or raise the feeder's own worker count.",
)


def advise_loop_preprocessing(
    *, worker_count: int | None, is_array_work: bool, on_gpu: bool, runs_on_device: bool
) -> Advice:
    """Advise on input work in the loop. `worker_count` is None if the loop has no DataLoader."""
    if runs_on_device:
        fix = (
            "It occupies the GPU. Apply it to the whole batch in one call instead of sample by sample, "
            "or move it into the workers if they have cores to spare."
        )
        return Advice(FindingId.LOOP_PREPROCESSING, fix)
    if worker_count is None:
        fix = "Move it into a Dataset, and use a DataLoader with num_workers above 0, so that it overlaps the model."
    else:
        fix = "Move it into the dataset's __getitem__ or the loader's collate_fn, which run in the workers."
        if not worker_count:
            fix += " Then set num_workers above 0."
    if is_array_work and on_gpu:
        fix += " Or copy the batch first, and do the same operations on the GPU."
    return Advice(FindingId.LOOP_PREPROCESSING, fix)


# slow-validation

REDUCE_VALIDATION = Advice(
    FindingId.SLOW_VALIDATION,
    "Validate less often or on a subset, or prepare the validation batches once and keep them.",
)


def advise_slow_validation(fix: str) -> Advice:
    """Advise applying `fix`, the advice of another finding, to the validation loader."""
    return Advice(FindingId.SLOW_VALIDATION, f"For the validation loader: {fix}")


# slow-sampler

MOVE_SAMPLER_WORK = Advice(
    FindingId.SLOW_SAMPLER,
    "Have the sampler yield only a seed or an index, and do this work in the dataset's __getitem__, "
    "which runs in the workers. If it is the same in each epoch, precompute it once.",
)


# slowdown


class SlowdownCause(Enum):
    """What changed when throughput fell. The value is the advice."""

    INPUT = "Check what changed for that work: other files or shards, or a cache or list that grows."
    STORAGE = "Check the storage's load and rate limits at that time, and whether the data still fits the page cache."
    CORES = "Check what else started on those cores at that time, and move it or give the job more cores."
    NOT_INPUT = "Input is not the cause. Check what the training code or the device does differently from then on."
    UNKNOWN = "Check what the training loop or the machine does differently from then on."


def advise_slowdown(cause: SlowdownCause, first_step: int, last_step: int) -> Advice:
    """Advise on the slow steps from `first_step` to `last_step`."""
    command = f"dldoctor report --step-range {first_step}:{last_step}"
    return Advice(FindingId.SLOWDOWN, f"{cause.value} '{command}' diagnoses only the slow steps.")
