"""Read a DataLoader's settings without changing its state."""

import multiprocessing
import re
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from dldoctor.capture import torch_internals
from dldoctor.capture.metadata.checksums import compute_checksum
from dldoctor.capture.metadata.identifiers import get_user_frames, iter_object_identifiers
from dldoctor.capture.metadata.ranks import get_rank_and_world_size
from dldoctor.records.events import LoaderInfo
from dldoctor.system.signals import suppress_errors

_SHARDING_ATTRIBUTES = {"num_replicas", "rank", "world_size", "num_processes", "data_parallel_rank"}
_RANK_IDENTIFIER = re.compile(r"rank|world_size|process_index|procid|split_by_node|nodesplitter", re.IGNORECASE)
# A custom sampler may draw random numbers to count its batches, so only these are asked for their length.
_PURE_LENGTH_MODULES = ("torch.utils.data", "builtins", "accelerate.", "torchdata.")
_MAX_WRAPPER_DEPTH = 8


def describe_iterable(name: str, is_wrapped: bool) -> LoaderInfo:
    """Describe an iterable that the calling thread is about to iterate. The registry assigns its id and time."""
    rank, world_size = get_rank_and_world_size()
    info = LoaderInfo(timestamp=0, loader_id=0, name=name, wrapped=is_wrapped, rank=rank, world_size=world_size)
    if frames := get_user_frames():
        info.file = frames[0].f_code.co_filename
        info.line = frames[0].f_lineno
    return info


def describe_loader(loader: DataLoader[Any], is_wrapped: bool) -> LoaderInfo:
    """Describe `loader` like `describe_iterable`, and add its settings."""
    datasets = get_dataset_layers(loader.dataset)
    samplers = get_sampler_layers(loader)
    info = describe_iterable(type(datasets[-1]).__name__, is_wrapped)
    info.num_workers = int(loader.num_workers)
    info.batch_size = _get_batch_size(samplers)
    info.prefetch_factor = loader.prefetch_factor
    info.persistent_workers = bool(loader.persistent_workers)
    info.pin_memory = bool(loader.pin_memory)
    info.in_order = bool(getattr(loader, "in_order", True))
    info.start_method = _get_start_method(loader) if loader.num_workers else None
    info.streaming = isinstance(loader.dataset, IterableDataset)
    if not info.streaming:  # Finding the length of a stream may take a pass over it.
        info.sampler = type(samplers[-1]).__name__
        info.sampler_shards = any(_SHARDING_ATTRIBUTES & _get_attributes(sampler).keys() for sampler in samplers)
        info.dataset_length = _get_length(loader.dataset)
        if all(map(_has_pure_length, samplers)):
            info.epoch_steps = _get_length(samplers[0])
    if info.world_size > 1:
        info.dataset_digest = compute_checksum(loader.dataset)
        info.dataset_references_rank = any(map(_references_rank, datasets))
    return info


def get_dataset_layers(dataset: object) -> list[Any]:
    """Return `dataset` and the datasets that it wraps, as Subset and Accelerate's shard do."""
    return _get_layers(dataset, ("dataset",))


def get_sampler_layers(loader: DataLoader[Any]) -> list[Any]:
    """Return the outermost sampler of `loader` and the samplers that it wraps."""
    return _get_layers(torch_internals.get_index_sampler(loader), ("batch_sampler", "sampler"))


def _get_layers(outermost: object, attribute_names: tuple[str, ...]) -> list[Any]:
    layers = [outermost]
    while len(layers) < _MAX_WRAPPER_DEPTH:
        candidates = map(_get_attributes(layers[-1]).get, attribute_names)
        inner = next((candidate for candidate in candidates if hasattr(candidate, "__dict__")), None)
        if inner is None:
            break
        layers.append(inner)
    return layers


def _get_attributes(instance: object) -> dict[str, Any]:
    return getattr(instance, "__dict__", {})


def _get_batch_size(samplers: list[Any]) -> int | None:
    for sampler in samplers:
        if batch_size := _get_attributes(sampler).get("batch_size"):
            return int(batch_size)
    return None


def _references_rank(dataset: object) -> bool:
    """Return whether the code or attributes of `dataset` mention ranks, as those of a self-sharding dataset do."""
    return any(map(_RANK_IDENTIFIER.search, iter_object_identifiers(dataset)))


def _has_pure_length(sampler: object) -> bool:
    method = getattr(type(sampler), "__len__", None)
    module = getattr(method, "__module__", None) or "builtins"
    return module.startswith(_PURE_LENGTH_MODULES)


def _get_length(sized: Any) -> int | None:
    with suppress_errors(TypeError, NotImplementedError, OverflowError):
        return len(sized)
    return None


def _get_start_method(loader: DataLoader[Any]) -> str:
    if loader.multiprocessing_context:
        return str(loader.multiprocessing_context.get_start_method())
    # Without allow_none the call would fix the method, and a later set_start_method() would fail.
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
