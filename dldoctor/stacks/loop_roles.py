"""Decide what a stack of the training thread is doing: input work, a copy, a wait for a feeder, or something else."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from dldoctor.records.stack import Frame, Stack, Stage, is_user_file
from dldoctor.stacks.classifier import classify_stack, compile_prefixes, is_import_stack
from dldoctor.stacks.patterns import is_thread_wait


class LoopRole(Enum):
    INPUT = auto()
    COPY = auto()
    """A call of Tensor.to or Tensor.cuda."""
    FEEDER_WAIT = auto()
    """A wait for a thread or a process that prepares batches."""
    DEVICE_WAIT = auto()
    OTHER = auto()


class LoopPosition(NamedTuple):
    """Where a stack is, relative to the stack that calls the model."""

    loop_depth: int
    """The index of the innermost frame of a function that is on both stacks."""
    precedes_model: bool
    """That function's line comes before its line that leads to the model."""


_REPORTING_APIS = r"""
    logging builtins\.print sys\.std(out|err) loguru tqdm rich wandb mlflow neptune comet_ml clearml aim trackio swanlab
    tensorboard\w* torch\.utils\.tensorboard matplotlib torchvision\.utils torchmetrics sklearn\.metrics json\.dumps?
    [\w.]*\.(write|flush|save\w*|state_dict|imwrite|dump|to_csv)
"""
_BOOKKEEPING_APIS = r"""
    gc torch\.(optim|amp|autograd|distributed|profiler|_dynamo|_inductor|nn\.utils\.(clip_grad\w*)|cuda\.(amp|memory))
    [\w.]*\.(zero_grad|backward|_foreach\w+)
    torch\.nn\.modules\.module\.(train|eval|(named_)?(parameters|modules|children))
"""
_NON_INPUT_CALL = compile_prefixes(*(_REPORTING_APIS + _BOOKKEEPING_APIS).split())
_NON_INPUT_FUNCTION = re.compile(
    r"(^|_)(log|logger|logging|report|print|plot|visuali[sz]e|save|checkpoint|ckpt|ema|metrics?|accuracy|loss"
    r"|eval|evaluate|validate|validation|lr|schedule|scheduler)($|_)"
)
_FRAMEWORK_MODULE = compile_prefixes(
    "lightning\\w*", "pytorch_lightning", "accelerate", r"transformers\.trainer\w*", "mmengine", "ignite", "deepspeed"
)
_DEVICE_WAIT_CALL = re.compile(r"(torch|numpy\.ndarray)[\w.]*\.(item|cpu|tolist|synchronize)$")
_COPY_CALL = re.compile(r"(torch\.Tensor|numpy\.ndarray)\.(to|cuda)$")
_PROCESS_QUEUE_MODULES = ("multiprocessing.queues", "multiprocessing.connection")
_INPUT_FUNCTION = re.compile(r"(get|next|load|fetch|read|sample|make)_?(batch|data)|preprocess|tokeni[sz]e|augment")


def locate_in_loop(stack: Stack, model_call: Sequence[Frame]) -> LoopPosition:
    """Compare `stack` with `model_call`, the frames that call the model, outermost first."""
    for depth, (frame, model_frame) in enumerate(zip(stack.frames, model_call, strict=False)):
        if (frame.file, frame.function) != (model_frame.file, model_frame.function):
            return LoopPosition(max(depth - 1, 0), precedes_model=depth > 0)  # One line makes both calls.
        if frame.line != model_frame.line:
            return LoopPosition(depth, frame.line < model_frame.line)
    return LoopPosition(max(min(len(stack.frames), len(model_call)) - 1, 0), precedes_model=True)


def classify_loop_stack(stack: Stack, loop_depth: int, *, is_input_expected: bool, is_helper: bool) -> LoopRole:
    """Return the role of `stack`, whose frame at `loop_depth` is the training loop's.

    With `is_input_expected`, the stack ran just before the model, so any data processing counts as input. Otherwise
    it must decode, or be in a function that is named for input. `is_helper` means that the loop was waiting for
    another thread, whose frames end the stack.
    """
    callees = stack.frames[loop_depth + 1 :]
    library_calls = [f"{frame.module}.{frame.function}" for frame in callees if not is_user_file(frame.file)]
    user_functions = [frame.function for frame in callees if is_user_file(frame.file)]
    names = [*stack.referenced_names, *library_calls]
    if any(map(_DEVICE_WAIT_CALL.match, names)) and not is_helper:
        return LoopRole.DEVICE_WAIT
    if any(map(_NON_INPUT_CALL.match, names)) or any(map(_NON_INPUT_FUNCTION.search, user_functions)):
        return LoopRole.OTHER
    if is_import_stack(stack) or ("time.sleep" in names and not user_functions):
        return LoopRole.OTHER
    stage = classify_stack(stack).stage
    has_input_evidence = stage == Stage.DECODE or any(map(_INPUT_FUNCTION.search, user_functions))
    if not (is_input_expected or has_input_evidence):
        return LoopRole.OTHER
    if is_helper or any(is_thread_wait(frame.module) or frame.module in _PROCESS_QUEUE_MODULES for frame in callees):
        return LoopRole.FEEDER_WAIT
    if any(map(_COPY_CALL.match, stack.referenced_names)):
        return LoopRole.COPY
    if stack.frames and _FRAMEWORK_MODULE.match(stack.frames[-1].module):
        return LoopRole.OTHER
    is_framework_callee = any(_FRAMEWORK_MODULE.match(frame.module) for frame in stack.frames[loop_depth:])
    return LoopRole.OTHER if is_framework_callee and stage == Stage.OTHER and not user_functions else LoopRole.INPUT
