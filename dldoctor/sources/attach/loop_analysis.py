"""Decide what a training thread was doing in each stack sample: running the model, preparing input, or neither.

Attach has no timed phases. The stack samples inside a module call give the model's call site, and source order
tells which lines precede it.
"""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from msgspec.structs import replace

from dldoctor.records.attach import LoopActivity, LoopSample, SampledLoop
from dldoctor.records.stack import Frame, Stack, is_user_file
from dldoctor.sources.attach.py_spy import StackTrace, ThreadSamples
from dldoctor.sources.attach.thread_analysis import (
    distribute_over_helpers,
    find_loader_frame,
    is_training_trace,
    select_loop_thread,
)
from dldoctor.stacks.builder import FrameLocation, StackBuilder
from dldoctor.stacks.loop_roles import LoopRole, classify_loop_stack, locate_in_loop

type _CallSite = tuple[Frame, ...]

_MODULE_DISPATCH_FILES = ("torch/nn/modules/module.py", "torch/nn/modules/container.py")
_COMPILED_CALL_FILE = "torch/_dynamo/eval_frame.py"
_LOSS_FILE = "torch/nn/modules/loss.py"
_TRANSFORM_FILE = re.compile(r"/(torchvision|torchaudio|monai|pytorchvideo)/transforms\b|/kornia/augmentation/")
# The source does not give the type of most receivers, but these method names are enough for a role.
_KNOWN_METHOD_CALL = re.compile(r"\.(item|cpu|tolist|synchronize|to|cuda|write|flush)\(")
# The AST resolver names any array or tensor "numpy.ndarray".
_TENSOR_NAME_PREFIXES = ("torch", "kornia", "einops", "numpy.ndarray", "builtins")
_QUEUE_NAME_PREFIXES = ("queue.", "multiprocessing.")
# Time before the first or after the last model sample is outside training if it is this many times the longest gap.
_IDLE_GAP_RATIO_THRESHOLD = 2
# A wait for the GPU that takes this share of the time shows that kernels may still be queued before it.
_MIN_DEVICE_WAIT_SHARE = 0.1


def add_loop_samples(loop: SampledLoop, threads: list[ThreadSamples], builder: StackBuilder) -> None:
    """Set the `samples` and the `feeder_stacks` of `loop`, if its thread among `threads` trains."""
    traces = select_loop_thread(threads)
    if not any(map(is_training_trace, set(traces))):
        return
    classifier = _TraceClassifier(loop, Counter(traces), builder)
    samples_by_trace = {trace: classifier.classify_trace(trace) for trace in set(traces)}
    samples = classifier.mark_hidden_preparation([samples_by_trace[trace] for trace in traces])
    training_range = _find_training_range(samples)
    for index, is_waiting in enumerate(loop.waiting):
        if is_waiting:
            samples[index] = LoopSample(LoopActivity.LOADER_WAIT)
        elif index not in training_range:
            samples[index] = LoopSample(LoopActivity.OUTSIDE_TRAINING)
    loop.samples = samples
    loop.has_model_call = classifier.has_model_call

    feeder_counts = Counter(
        trace for trace, sample in zip(traces, samples, strict=True) if sample.activity is LoopActivity.FEEDER_WAIT
    )
    helper_threads = [thread for thread in threads if thread is not traces]
    for trace, count in distribute_over_helpers(feeder_counts, helper_threads).items():
        stack = builder.build_stack(trace)
        loop.feeder_stacks[stack] = loop.feeder_stacks.get(stack, 0) + count


class _TraceClassifier:
    """Classify the traces of the thread of `loop`. `trace_counts` has the number of stack samples of each."""

    def __init__(self, loop: SampledLoop, trace_counts: Counter[StackTrace], builder: StackBuilder) -> None:
        self._loop = loop
        self._builder = builder
        model_sites = Counter[_CallSite]()
        training_sites = Counter[_CallSite]()
        loader_sites = Counter[_CallSite]()
        for trace, count in trace_counts.items():
            if (loader_index := find_loader_frame(trace)) is not None:
                loader_sites[builder.build_frames(trace[:loader_index])] += count
            elif is_training_trace(trace):
                training_sites[builder.build_frames(trace)] += count
            elif (model_index := _find_model_frame(trace)) is not None and _identifies_model(trace[model_index:]):
                model_sites[builder.build_frames(trace[:model_index])] += count
        self.has_model_call = bool(model_sites)
        # Without a module call, the backward pass still shows which function is the loop.
        self._call_site = _select_first_site(model_sites) if model_sites else _get_top_site(training_sites)
        self._loader_site = _get_top_site(loader_sites)

    def classify_trace(self, trace: StackTrace) -> LoopSample:
        if find_loader_frame(trace) is not None:
            return LoopSample(LoopActivity.LOADER_WAIT)
        if is_training_trace(trace) or _find_model_frame(trace) is not None:
            return LoopSample(LoopActivity.MODEL)
        stack = self._builder.build_stack(trace)
        return LoopSample(self._classify_stack(stack), stack)

    def mark_hidden_preparation(self, samples: list[LoopSample]) -> list[LoopSample]:
        """Return `samples` with preparation as UNDETERMINED if a long wait for the GPU lies between it and the model.

        The GPU was then either busy throughout the preparation, or slow to copy its result.
        """
        wait_sites = Counter[_CallSite]()
        for activity, stack in samples:
            if activity is LoopActivity.DEVICE_WAIT and stack and locate_in_loop(stack, self._call_site).precedes_model:
                wait_sites[stack.frames] += 1
        if wait_sites.total() < _MIN_DEVICE_WAIT_SHARE * len(samples):
            return samples
        wait_site = _get_top_site(wait_sites)
        marked_samples = []
        for activity, stack in samples:
            if activity is LoopActivity.PREPARE and stack and locate_in_loop(stack, wait_site).precedes_model:
                activity = LoopActivity.UNDETERMINED
            marked_samples.append(LoopSample(activity, stack))
        return marked_samples

    def _classify_stack(self, stack: Stack) -> LoopActivity:
        if not stack.frames:
            return LoopActivity.OTHER
        depth, precedes_model = locate_in_loop(stack, self._call_site)
        is_host_work = _is_host_work(stack, depth)
        is_on_call_line = stack.frames[: depth + 1] == self._call_site[: depth + 1]
        if is_on_call_line:  # That line may also compute the loss.
            precedes_model = is_host_work or stack.transform is not None
        is_input_expected = precedes_model and not self._precedes_loader(stack)
        role = classify_loop_stack(
            _add_method_names(stack), depth, is_input_expected=is_input_expected, is_helper=False
        )

        # A blocking copy also waits for all queued kernels.
        if self._loop.on_gpu and role in (LoopRole.DEVICE_WAIT, LoopRole.COPY):
            return LoopActivity.DEVICE_WAIT
        if role in (LoopRole.OTHER, LoopRole.DEVICE_WAIT) or (self._loop.has_loader and not is_input_expected):
            return LoopActivity.OTHER
        if role is LoopRole.FEEDER_WAIT or any(
            name.startswith(_QUEUE_NAME_PREFIXES) for name in stack.referenced_names
        ):
            return LoopActivity.FEEDER_WAIT
        if is_user_file(stack.frames[-1].file) and not stack.source:
            return LoopActivity.UNDETERMINED  # Without its text, the line may be a print or a sleep.
        if is_host_work or (self.has_model_call and not self._loop.on_gpu):
            return LoopActivity.PREPARE
        # A tensor operation may wait for the GPU, or belong to a model that is not a module.
        return LoopActivity.UNDETERMINED if self.has_model_call or not self._loop.has_loader else LoopActivity.OTHER

    def _precedes_loader(self, stack: Stack) -> bool:
        """Return whether `stack` comes before the loop over the loader, as the set-up of an epoch does."""
        if not self._loader_site:
            return False
        loader_position = locate_in_loop(Stack(frames=self._loader_site), self._call_site)
        loop_frames = self._loader_site[: loader_position.loop_depth + 1]
        if not loader_position.precedes_model or stack.frames[: len(loop_frames)] == loop_frames:
            return False
        return locate_in_loop(stack, loop_frames).precedes_model


def _find_model_frame(trace: StackTrace) -> int | None:
    """Return the index of the outermost frame of a call to a module, unless that module is a library's transform."""
    for index, frame in enumerate(trace):
        name = frame.function.rpartition(".")[2]
        is_module_call = frame.file.endswith(_MODULE_DISPATCH_FILES) and name.endswith(("call_impl", "__call__"))
        if is_module_call or name == "forward" or frame.file.endswith(_COMPILED_CALL_FILE):
            callee = _get_first_callee(trace[index:])
            return None if callee and _TRANSFORM_FILE.search(callee.file) else index
    return None


def _get_first_callee(frames: Sequence[FrameLocation]) -> FrameLocation | None:
    return next((frame for frame in frames if not frame.file.endswith(_MODULE_DISPATCH_FILES)), None)


def _identifies_model(frames: Sequence[FrameLocation]) -> bool:
    """Return whether the `frames` of a module call show that the module is neither a transform nor a loss."""
    callee = _get_first_callee(frames)
    return callee is not None and not callee.file.endswith(_LOSS_FILE)


def _get_top_site(sites: Counter[_CallSite]) -> _CallSite:
    return max(sites, key=sites.__getitem__, default=())


def _select_first_site(sites: Counter[_CallSite]) -> _CallSite:
    """Return the first of `sites` in source order, such as a teacher's, unless it is in an evaluation function."""
    first_site = _get_top_site(sites)
    for site, _ in sites.most_common():
        stack = Stack(frames=site)
        depth, precedes = locate_in_loop(stack, first_site)
        role = classify_loop_stack(stack, depth, is_input_expected=True, is_helper=False)
        if precedes and role is LoopRole.INPUT:
            first_site = site
    return first_site


def _add_method_names(stack: Stack) -> Stack:
    """Return `stack` with the known methods that its innermost line calls, whatever their receivers are."""
    if not stack.source or not is_user_file(stack.frames[-1].file):
        return stack
    names = [f"torch.Tensor.{method}" for method in _KNOWN_METHOD_CALL.findall(stack.source)]
    return replace(stack, referenced_names=(*stack.referenced_names, *names))


def _is_host_work(stack: Stack, loop_depth: int) -> bool:
    """Return whether `stack` is in a library that runs on the CPU and is no part of a model, such as PIL."""
    innermost_frame = stack.frames[-1]
    if is_user_file(innermost_frame.file):
        return any(not name.startswith(_TENSOR_NAME_PREFIXES) for name in stack.referenced_names)
    return len(stack.frames) > loop_depth + 1 and not innermost_frame.module.startswith(_TENSOR_NAME_PREFIXES)


def _find_training_range(samples: list[LoopSample]) -> range:
    """Return the indices of `samples` without a start-up before the first step or a shutdown after the last."""
    indices = [index for index, sample in enumerate(samples) if sample.activity is LoopActivity.MODEL]
    if not indices:
        return range(0)
    max_gap = _IDLE_GAP_RATIO_THRESHOLD * max((later - earlier for earlier, later in pairwise(indices)), default=0)
    start = indices[0] if indices[0] > max_gap else 0
    stop = indices[-1] + 1 if len(samples) - indices[-1] > max_gap else len(samples)
    return range(start, stop)
