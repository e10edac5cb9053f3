"""Move the tensors of a batch to a device without modifying the batch."""

import collections
import dataclasses
import types
from collections.abc import MutableMapping

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from dldoctor.capture.gpu.batch_mover import BatchMover, PinnedMemoryTracker

Pair = collections.namedtuple("Pair", "clip label")


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenBatch:
    clip: torch.Tensor
    extras: list
    doubled: torch.Tensor = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "doubled", self.clip * 2)


class Encoding(collections.UserDict):
    """Has the structure of transformers' BatchEncoding."""

    def __init__(self, data, encodings):
        super().__init__(data)
        self.encodings = encodings

    def to(self, device):
        raise AssertionError("to() blocks and modifies the original")


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class MappingWrapper(MutableMapping):
    def __init__(self, **items):
        self.inner = items

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


class VariadicTuple(tuple):
    def __new__(cls, *items):
        return super().__new__(cls, items)


CONTAINERS = {
    "nested": (lambda tensor: {"a": [1, ("name", tensor)]}, lambda batch: batch["a"][1][1]),
    "namedtuple": (lambda tensor: Pair(tensor, 3), lambda batch: batch.clip),
    "tuple subclass": (lambda tensor: VariadicTuple(1, tensor), lambda batch: batch[1]),
    "result of sort": (lambda tensor: tensor.sort(), lambda batch: batch.values),
    "dataclass": (lambda tensor: FrozenBatch(tensor, [tensor]), lambda batch: batch.extras[0]),
    "dataclass field without init": (lambda tensor: FrozenBatch(tensor, []), lambda batch: batch.doubled),
    "ordered dict": (lambda tensor: collections.OrderedDict(x=tensor), lambda batch: batch["x"]),
    "default dict": (lambda tensor: collections.defaultdict(list, x=tensor), lambda batch: batch["x"]),
    "batch encoding": (lambda tensor: Encoding({"x": tensor}, "kept"), lambda batch: batch.encodings and batch["x"]),
    "attribute dict": (lambda tensor: AttributeDict(x=tensor), lambda batch: batch.x),
    "wrapper": (lambda tensor: MappingWrapper(x=tensor), lambda batch: batch["x"]),
    "read-only mapping": (lambda tensor: types.MappingProxyType({"x": tensor}), lambda batch: batch["x"]),
    "deque": (lambda tensor: collections.deque([tensor]), lambda batch: batch[0]),
    "namespace": (lambda tensor: types.SimpleNamespace(x=tensor), lambda batch: batch.x),
    "packed sequence": (lambda tensor: pack_sequence([tensor]), lambda batch: batch.batch_sizes.is_cpu and batch.data),
}


def move_batch(batch, device, pinned_memory=None):
    return BatchMover(torch.device(device), pinned_memory or PinnedMemoryTracker()).move_batch(batch)


@pytest.mark.parametrize(("build_batch", "get_tensor"), CONTAINERS.values(), ids=CONTAINERS)
def test_move_preserves_container_type(build_batch, get_tensor):
    batch = build_batch(torch.ones(3))
    moved = move_batch(batch, "meta")
    assert type(moved) is type(batch)
    assert get_tensor(moved).is_meta
    assert get_tensor(batch).is_cpu
    assert move_batch(batch, "cpu") is batch


def test_shared_tensor_in_cycle_is_copied_once():
    batch = [torch.ones(1)] * 2
    batch.append(batch)
    moved = move_batch(batch, "meta")
    assert moved[0].is_meta
    assert moved[0] is moved[1]


class HostTensor(torch.Tensor):
    """Records its copies to a GPU instead of making them."""

    copies = None

    @classmethod
    def __torch_function__(cls, function, classes, args=(), kwargs=None):
        if function is torch.Tensor.to:
            cls.copies.append((args[0].data_ptr(), kwargs["non_blocking"]))
            return torch.empty(1, device="meta")
        if function in (torch.Tensor.is_pinned, torch.Tensor.pin_memory):
            return True if function is torch.Tensor.is_pinned else args[0]
        return super().__torch_function__(function, classes, args, kwargs)


@pytest.mark.parametrize("is_reused", [False, True])
def test_only_reused_pinned_buffer_is_cloned(monkeypatch, is_reused):
    pinned_memory = PinnedMemoryTracker()
    monkeypatch.setattr(HostTensor, "copies", [])
    for step in range(3):
        if step == 0 or not is_reused:
            buffer = torch.ones(4).as_subclass(HostTensor)
        move_batch([buffer], "cuda", pinned_memory)
    assert (HostTensor.copies[-1][0] == buffer.data_ptr()) is not is_reused
    assert all(non_blocking for _, non_blocking in HostTensor.copies)
