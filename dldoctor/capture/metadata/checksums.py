"""Checksums that show whether two ranks hold the same data, without storing any of it."""

import itertools
import os
import zlib
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch

_MAX_DEPTH = 6
_MAX_SEQUENCE_ITEMS = 16
_MAX_ATTRIBUTES = 64
_MAX_ELEMENTS = 256
_MAX_PARTS = 5000


def compute_checksum(value: object) -> int:
    """Return a checksum of a bounded, evenly spaced part of `value`. No user code runs."""
    checksum = 0
    for part in itertools.islice(_iter_parts(value, _MAX_DEPTH), _MAX_PARTS):
        checksum = zlib.crc32(ascii(part).encode(), checksum)
    return checksum


def _iter_parts(value: Any, depth: int) -> Iterator[object]:
    if isinstance(value, str | bytes):
        yield value[:_MAX_ELEMENTS]
    elif isinstance(value, int | float | range | os.PathLike | np.generic):
        yield value
    elif isinstance(value, torch.Tensor):
        yield tuple(value.shape)
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cpu and value.layout == torch.strided:
            indices = torch.tensor(_select_indices(value.numel(), _MAX_ELEMENTS)).long()
            yield value.detach().take(indices).tolist()
    elif isinstance(value, np.ndarray):
        yield value.shape
        if not isinstance(value, np.memmap):
            yield value.flat[_select_indices(value.size, _MAX_ELEMENTS)].tolist()
    elif depth and not isinstance(value, type | ModuleType):
        for child in _get_children(value):
            yield from _iter_parts(child, depth - 1)


def _get_children(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        items = [value[index] for index in _select_indices(len(value), _MAX_SEQUENCE_ITEMS)]
        return [len(value), *items]
    attributes = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    if isinstance(attributes, Mapping):
        return list(itertools.islice(attributes.values(), _MAX_ATTRIBUTES))
    return []


def _select_indices(length: int, max_count: int) -> list[int]:
    """Return up to `max_count` evenly spaced indices below `length`."""
    count = min(length, max_count)
    return [index * length // count for index in range(count)]
