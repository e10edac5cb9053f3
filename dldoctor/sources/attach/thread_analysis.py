"""Compute a process's data wait and its fetch profile from the stack samples of its threads."""

import re
from collections import Counter, defaultdict
from itertools import chain, groupby

from dldoctor.records.attach import SampledLoop
from dldoctor.sources.attach.py_spy import StackTrace, ThreadSamples
from dldoctor.stacks.builder import FrameLocation, find_last_frame_in_file
from dldoctor.stacks.patterns import FETCHER_FILE, get_wait_module, is_idle_frame, is_thread_wait

_LOADER_FILES = ("torch/utils/data/dataloader.py", "torchdata/stateful_dataloader/stateful_dataloader.py")
_RESTART_FUNCTIONS = ("__iter__", "_shutdown_workers", "__del__")
_TRAINING_PATHS = ("torch/autograd/__init__.py", "torch/autograd/graph.py", "torch/optim/")
_TRAINING_FUNCTION = re.compile(r"(backward|grad|step|wrapper)$")
# A thread whose target is in one of these paths does not work for the dataset.
_SERVICE_THREAD_PATHS = (
    "multiprocessing/queues.py",
    "multiprocessing/resource_sharer.py",
    "/dldoctor/capture/",
    "/tqdm/",
)


def find_sampled_loop(pid: int, threads: list[ThreadSamples], worker_count: int) -> SampledLoop | None:
    """Return the training loop of process `pid`, whose `threads` are ordered main thread first.

    Return None if `worker_count` is 0 and no stack sample is in a DataLoader, a backward pass or an optimizer step.
    """
    loader_threads = [samples for samples in threads if any(map(_is_in_loader, samples))]
    has_loader = bool(loader_threads or worker_count)
    is_training = any(map(has_training_step, threads))
    if not threads or not (has_loader or is_training):
        return None
    loop_samples = select_loop_thread(threads)
    has_prefetch_thread = bool(loader_threads) and not any(map(_is_in_loader, loop_samples))
    is_waiting = _is_in_queue_get if has_prefetch_thread else _is_in_loader
    restarting = list(map(_is_restarting, loop_samples))
    return SampledLoop(
        pid=pid,
        waiting=list(map(is_waiting, loop_samples)),
        worker_count=worker_count,
        restart_sample_count=sum(restarting),
        restart_count=sum(is_restart for is_restart, _ in groupby(restarting)),
        receive_sample_count=sum(map(_is_receiving_batch, loop_samples)),
        has_loader=has_loader,
        is_training=is_training,
        has_prefetch_thread=has_prefetch_thread,
    )


def select_loop_thread(threads: list[ThreadSamples]) -> ThreadSamples:
    """Return the thread that trains, or else the main thread. Ray Train and some notebooks train on another."""
    training_threads = [samples for samples in threads if has_training_step(samples)]
    loader_threads = [samples for samples in training_threads if any(map(_is_in_loader, samples))]
    # Autograd's threads run hooks and iterate no loader. Their stacks do not start in the threading module.
    python_threads = [
        samples for samples in training_threads if samples is threads[0] or samples[0][0].file.endswith("/threading.py")
    ]
    return (loader_threads or python_threads or threads)[0]


def count_fetch_samples(threads: list[ThreadSamples]) -> dict[StackTrace, float]:
    """Return the number of stack samples for each stack of `threads` that is inside torch's fetcher.

    Stack samples that wait for a thread pool are distributed over the pool's stacks, so counts may be fractional.
    """
    fetch_counts = Counter[StackTrace]()
    helper_threads = []
    for thread_index, samples in enumerate(threads):
        thread_fetch_counts = {trace: count for trace, count in Counter(samples).items() if _is_fetching(trace)}
        fetch_counts.update(thread_fetch_counts)
        if thread_index > 0 and not thread_fetch_counts:
            helper_threads.append(samples)
    return distribute_over_helpers(fetch_counts, helper_threads)


def distribute_over_helpers(
    counts: Counter[StackTrace], helper_threads: list[ThreadSamples]
) -> dict[StackTrace, float]:
    """Return `counts` with each wait for a thread distributed over the working stacks of `helper_threads`."""
    helper_counts = Counter(chain.from_iterable(helper_threads))
    pool_counts = Counter({trace: count for trace, count in helper_counts.items() if _is_pool_task(trace)})
    attributed_counts: dict[StackTrace, float] = defaultdict(float)
    pool_total = pool_counts.total()
    for trace, count in counts.items():
        if pool_counts and _is_thread_wait_frame(trace[-1]):
            for pool_trace, pool_count in pool_counts.items():
                joined_trace = tuple(frame for frame in trace + pool_trace if not _is_thread_wait_frame(frame))
                attributed_counts[joined_trace] += count * pool_count / pool_total
        else:
            attributed_counts[trace] += count
    return attributed_counts


def is_training_trace(trace: StackTrace) -> bool:
    """Return whether `trace` is in a backward pass or an optimizer step, and not importing or constructing them."""
    if any(frame.file.startswith("<frozen importlib") for frame in trace):
        return False
    return any(_is_in_paths(frame, _TRAINING_PATHS) and _TRAINING_FUNCTION.search(frame.function) for frame in trace)


def find_loader_frame(trace: StackTrace) -> int | None:
    """Return the index of the outermost frame of `trace` that is in a DataLoader, or None."""
    return next((index for index, frame in enumerate(trace) if frame.file.endswith(_LOADER_FILES)), None)


def has_training_step(samples: ThreadSamples) -> bool:
    return any(map(is_training_trace, set(samples)))


def _is_in_paths(frame: FrameLocation, paths: tuple[str, ...]) -> bool:
    return any(path in frame.file for path in paths)


def _is_in_loader(trace: StackTrace) -> bool:
    return find_loader_frame(trace) is not None


def _is_fetching(trace: StackTrace) -> bool:
    return find_last_frame_in_file(trace, FETCHER_FILE) is not None


def _is_in_queue_get(trace: StackTrace) -> bool:
    return any(frame.file.endswith("/queue.py") and frame.function.endswith("get") for frame in trace)


def _is_restarting(trace: StackTrace) -> bool:
    return any(frame.file.endswith(_LOADER_FILES) and frame.function.endswith(_RESTART_FUNCTIONS) for frame in trace)


def _is_receiving_batch(trace: StackTrace) -> bool:
    """Return whether `trace` is in the get() of a loader's result queue and is past polling it."""
    if not _is_in_loader(trace) or _is_restarting(trace):
        return False
    is_polling = any(frame.function.endswith("poll") for frame in trace)
    return not is_polling and find_last_frame_in_file(trace, "multiprocessing/queues.py") is not None


def _is_thread_wait_frame(frame: FrameLocation) -> bool:
    return is_thread_wait(get_wait_module(frame.file))


def _is_pool_task(trace: StackTrace) -> bool:
    """Return whether the background thread's `trace` is neither idle nor that of a service thread."""
    target = next((frame for frame in trace if not frame.file.endswith("/threading.py")), None)
    if target and _is_in_paths(target, _SERVICE_THREAD_PATHS):
        return False
    innermost = trace[-1]
    return not is_idle_frame(get_wait_module(innermost.file), innermost.function.rpartition(".")[2])
