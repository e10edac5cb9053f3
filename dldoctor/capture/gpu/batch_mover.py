"""Copy a batch's tensors to a device, for wrap(loader, device=...)."""

import copy
import dataclasses
import math
from collections.abc import Iterable, Mapping, MutableMapping, MutableSequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

_SCALAR_TYPES = frozenset({str, bytes, int, float, bool, type(None)})
_MAX_TRACKED_STORAGES = 8


class PinnedMemoryTracker:
    """Detects a loader that reuses its pinned buffers, and so may refill one while the GPU still reads it."""

    def __init__(self) -> None:
        self._storages: list[StorageWeakRef] = []

    def are_buffers_released(self) -> bool:
        """Return whether the pinned memory of all earlier batches was freed, as a DataLoader's is."""
        return bool(self._storages) and all(storage.expired() for storage in self._storages)

    def add_tensors(self, tensors: list[torch.Tensor]) -> None:
        if tensors:
            live_storages = [storage for storage in self._storages if not storage.expired()]
            new_storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]
            self._storages = live_storages[:_MAX_TRACKED_STORAGES] + new_storages


class _MovedItem(NamedTuple):
    original: Any
    """Referenced so that its id is not reused."""
    result: Any


class BatchMover:
    """Moves one batch to `device`, into containers of the same types. The original batch is not modified."""

    def __init__(self, device: torch.device, pinned_memory: PinnedMemoryTracker) -> None:
        self.device = device
        self.byte_count = 0.0
        """NaN if an object moved itself."""
        self.pinned_byte_count = 0.0
        self._pinned_memory = pinned_memory
        self._pinned_tensors: list[torch.Tensor] = []
        self._is_cuda = device.type == "cuda"
        self._owns_pinned_memory = self._is_cuda and pinned_memory.are_buffers_released()
        self._moved_by_id: dict[int, _MovedItem] = {}  # An object that the batch holds twice is copied once.

    def move_batch(self, batch: Any) -> Any:
        result = self._move(batch)
        self._pinned_memory.add_tensors(self._pinned_tensors)
        return result

    def _move(self, item: Any) -> Any:
        if type(item) in _SCALAR_TYPES:
            return item
        if id(item) not in self._moved_by_id:
            self._moved_by_id[id(item)] = _MovedItem(item, item)  # Terminates a reference cycle.
            self._moved_by_id[id(item)] = _MovedItem(item, self._move_by_type(item))
        return self._moved_by_id[id(item)].result

    def _move_by_type(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return self._move_tensor(item)
        cls = type(item)
        # BatchEncoding.to() blocks and modifies the original. A TensorDict is bound to its device, so it needs to().
        if callable(getattr(cls, "to", None)) and (hasattr(cls, "device") or not isinstance(item, Mapping)):
            self.byte_count = self.pinned_byte_count = math.nan
            result = item.to(self.device)
            return item if result is None else result
        if isinstance(item, Mapping):
            return self._move_mapping(item)
        if isinstance(item, tuple | MutableSequence):
            return self._move_sequence(item)
        if isinstance(item, SimpleNamespace):
            return self._move_attributes(item, list(vars(item)))
        if dataclasses.is_dataclass(cls):
            return self._move_attributes(item, [field.name for field in dataclasses.fields(item)])
        return item

    def _move_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        is_host_to_device = tensor.is_cpu and self.device.type != "cpu"
        if is_host_to_device and tensor.layout == torch.strided:
            self.byte_count += tensor.nbytes
            if self._is_cuda and tensor.is_pinned():
                self.pinned_byte_count += tensor.nbytes
                self._pinned_tensors.append(tensor)
                if not self._owns_pinned_memory:
                    tensor = tensor.clone().pin_memory()
        # Only this direction is safe without blocking: kernels queue behind the copy, but the host would not wait.
        return tensor.to(self.device, non_blocking=is_host_to_device and self._is_cuda)

    def _move_values(self, items: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
        """Return the moved values of the key-value pairs in `items`, omitting those that did not change."""
        changes = {}
        for key, value in items:
            result = self._move(value)
            if result is not value:
                changes[key] = result
        return changes

    def _move_mapping(self, mapping: Any) -> Any:
        changes = self._move_values(mapping.items())
        if not changes:
            return mapping
        if isinstance(mapping, MutableMapping):
            return self._copy_with_changes(mapping, changes)
        try:
            return type(mapping)({**mapping, **changes})
        except TypeError:  # Its constructor takes other arguments. torch's pinning also returns a dict then.
            return {**mapping, **changes}

    def _move_sequence(self, sequence: Any) -> Any:
        changes = self._move_values(enumerate(sequence))
        if not changes:
            return sequence
        if not isinstance(sequence, tuple):
            return self._copy_with_changes(sequence, changes)
        cls: Any = type(sequence)
        items = [changes.get(index, item) for index, item in enumerate(sequence)]
        if cls is tuple or hasattr(cls, "n_fields"):  # A struct sequence, such as the result of torch.sort().
            return cls(items)
        clone = tuple.__new__(cls, items)
        getattr(clone, "__dict__", {}).update(getattr(sequence, "__dict__", {}))
        return clone

    def _move_attributes(self, item: Any, names: list[str]) -> Any:
        changes = self._move_values((name, getattr(item, name, None)) for name in names)
        if not changes:
            return item
        clone = copy.copy(item)
        for name, value in changes.items():
            object.__setattr__(clone, name, value)  # The class may be frozen.
        return clone

    def _copy_with_changes(self, container: Any, changes: dict[Any, Any]) -> Any:
        """Copy `container` instead of constructing it: a subclass may take any arguments and have attributes."""
        clone = copy.copy(container)
        # A wrapper's inner container is still shared with the original, and an attribute may mirror an item.
        attributes = getattr(clone, "__dict__", {})
        for name, value in list(attributes.items()):
            if id(value) in self._moved_by_id:
                attributes[name] = self._moved_by_id[id(value)].result
            elif isinstance(value, dict | list):
                attributes[name] = copy.copy(value)
        for key, value in changes.items():
            clone[key] = value
        return clone
