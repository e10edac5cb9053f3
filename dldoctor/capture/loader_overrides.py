"""`dldoctor run --set NAME=VALUE`: change the settings of the job's training loaders, and of no other loader."""

import multiprocessing
import re
import sys
import traceback
import weakref
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from dldoctor.capture import torch_internals
from dldoctor.capture.guard import warning_log
from dldoctor.capture.identity_map import IdentityMap
from dldoctor.capture.metadata.identifiers import get_user_frames, iter_code_identifiers, iter_object_identifiers
from dldoctor.capture.metadata.loader import get_dataset_layers, get_sampler_layers
from dldoctor.capture.metadata.ranks import get_rank_and_world_size
from dldoctor.capture.probes.optimizer import OptimizerProbe
from dldoctor.capture.session import process_state
from dldoctor.stacks.patterns import FETCHER_MODULE

_DEFAULT_PREFETCH_FACTOR = 2
# These libraries split their streams among workers in code that the dataset's own classes do not show.
_SELF_SHARDING_MODULES = ("datasets.", "litdata.", "streaming.")
_EVALUATION_FUNCTION = re.compile(r"(^|_)(val|valid\w*|eval\w*|predict\w*|infer\w*)($|_)")
_OPTIMIZATION_IDENTIFIERS = {"backward", "step"}


class _LoaderSignature(NamedTuple):
    """Identifies the loaders that one loop creates anew, for each epoch or shard."""

    call_stack: tuple[tuple[str, int], ...]
    dataset_class: type
    sampler_class: type


class LoaderOverrides:
    """Applies `values`, keyed by DataLoader attribute. A loader must be classified before its first batch."""

    def __init__(self, values: dict[str, int | bool], optimizer: OptimizerProbe) -> None:
        self._values = values
        self._optimizer = optimizer
        self._changed_loaders: IdentityMap[bool] = IdentityMap()
        self._training_signatures: set[_LoaderSignature] = set()
        self._trained_modules: list[weakref.ref[torch.nn.Module]] | None = None
        self._has_shuffling_loader = False
        self._has_changed_loader = False

    def apply(self, loader: DataLoader[Any]) -> None:
        """Change `loader` if it is a training loader. Call it before each iterator is created."""
        if self._changed_loaders.get(loader) or _is_inside_dataset() or not self._is_training_loader(loader):
            return
        self._changed_loaders.set(loader, True)
        values = dict(self._values)
        if "num_workers" in values and (reason := _get_worker_count_conflict(loader, values["num_workers"])):
            del values["num_workers"]
            self._warn(reason, f"--set num_workers is not applied: {reason}.")
        self._has_changed_loader |= bool(values)
        # The values go into __dict__, because a constructed DataLoader rejects a new persistent_workers.
        attributes = vars(loader)
        attributes.update(values)
        if not loader.num_workers:
            attributes.update(prefetch_factor=None, persistent_workers=False, timeout=0)
        elif loader.prefetch_factor is None:
            attributes.update(prefetch_factor=_DEFAULT_PREFETCH_FACTOR)

    def warn_if_unused(self) -> None:
        if not self._has_changed_loader:
            self._warn("unused", "--set changed no loader. It applies only to DataLoaders that are trained on.")

    def _is_training_loader(self, loader: DataLoader[Any]) -> bool:
        if not torch.is_grad_enabled() or is_in_evaluation_function():
            return False
        frames = get_user_frames()
        samplers = get_sampler_layers(loader)
        call_stack = tuple((frame.f_code.co_filename, frame.f_lineno) for frame in frames)
        signature = _LoaderSignature(call_stack, type(loader.dataset), type(samplers[-1]))
        # A model may also be trained in eval mode, so the mode decides only for a new kind of loader.
        is_known = signature in self._training_signatures
        if self._training_signatures and not is_known and self._is_model_in_eval_mode():
            return False
        if any(map(_is_shuffling, samplers)):
            self._has_shuffling_loader = True
        elif not is_known and not self._is_zipped_with_training_loader(signature, frames):
            # A sequential loader from other code than the known training loaders' is for validation.
            is_training_known = self._has_shuffling_loader or (self._training_signatures and self._optimizer.step_count)
            if is_training_known:
                return False
        self._training_signatures.add(signature)
        return True

    def _is_zipped_with_training_loader(self, signature: _LoaderSignature, frames: list[FrameType]) -> bool:
        if not frames or "zip" not in frames[0].f_code.co_names:
            return False
        return any(other.call_stack == signature.call_stack for other in self._training_signatures)

    def _is_model_in_eval_mode(self) -> bool:
        """Return whether eval() was called on the modules that the optimizer trains."""
        if self._trained_modules is None:
            parameter_ids = set(map(id, self._optimizer.get_parameters()))
            if not parameter_ids:
                return False
            self._trained_modules = [
                weakref.ref(module)
                for module in torch_internals.find_instances("torch.nn", "Module")
                if not parameter_ids.isdisjoint(map(id, torch_internals.get_module_members(module)[0]))
            ]
        modes = [module.training for reference in self._trained_modules if (module := reference()) is not None]
        return bool(modes) and not any(modes)

    def _warn(self, topic: str, message: str) -> None:
        if get_rank_and_world_size()[0] == 0:
            warning_log.warn(f"--set {topic}", message)


def _is_inside_dataset() -> bool:
    if process_state.is_in_worker():
        return True
    return any(frame.f_globals.get("__name__") == FETCHER_MODULE for frame, _ in traceback.walk_stack(sys._getframe()))


def is_in_evaluation_function() -> bool:
    """Return whether the caller is a function such as evaluate(), which may enter no_grad() late or never."""
    frames = get_user_frames()
    if not frames:
        return False
    code = frames[0].f_code
    is_optimizing = not _OPTIMIZATION_IDENTIFIERS.isdisjoint(code.co_names)
    return bool(_EVALUATION_FUNCTION.search(code.co_name)) and not is_optimizing


def _is_shuffling(sampler: object) -> bool:
    return "Random" in type(sampler).__name__ or getattr(sampler, "__dict__", {}).get("shuffle") is True


def _get_worker_count_conflict(loader: DataLoader[Any], worker_count: int) -> str | None:
    """Return why `loader` would fail or yield other samples with `worker_count` workers, or None if it would not."""
    name = type(loader.dataset).__name__
    if worker_count and not loader.num_workers:
        if multiprocessing.current_process().daemon:
            return "a daemonic process cannot start workers"
        if any(map(_starts_nested_workers, get_dataset_layers(loader.dataset))):
            return f"{name} uses a DataLoader with workers, which cannot start inside a worker"
    is_stream = isinstance(loader.dataset, IterableDataset)
    if is_stream and max(worker_count, 1) != max(loader.num_workers, 1) and not _is_split_among_workers(loader):
        return f"{name} is a stream that is not split by get_worker_info().num_workers, so each worker repeats it"
    return None


def _starts_nested_workers(dataset: object) -> bool:
    """Return whether `dataset` holds a DataLoader with workers, or has a method that passes num_workers to one."""
    attributes = getattr(dataset, "__dict__", {}).values()
    if any(isinstance(value, DataLoader) and value.num_workers for value in attributes):
        return True
    for cls in type(dataset).__mro__:
        for method in vars(cls).values():
            if type(method) is FunctionType and "DataLoader" in iter_code_identifiers(method.__code__):
                keyword_names = [constant for constant in method.__code__.co_consts if isinstance(constant, tuple)]
                if any("num_workers" in names for names in keyword_names):
                    return True
    return False


def _is_split_among_workers(loader: DataLoader[Any]) -> bool:
    """Return whether the stream of `loader` reads the worker count. get_worker_info() alone may only set a seed."""
    identifiers: set[str] = set()
    for dataset in get_dataset_layers(loader.dataset):
        if any(cls.__module__.startswith(_SELF_SHARDING_MODULES) for cls in type(dataset).__mro__):
            return True
        identifiers.update(iter_object_identifiers(dataset))
    if code := getattr(loader.worker_init_fn, "__code__", None):
        identifiers.update(iter_code_identifiers(code))
    return "split_by_worker" in identifiers or {"get_worker_info", "num_workers"} <= identifiers
