"""Shapes and sizes of the arrays inside a batch or a variable. Their contents are never read."""

import itertools
import sys
from collections import UserDict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from dldoctor.records.events import ArrayInfo

_MAX_DEPTH = 5
_MAX_BREADTH = 2048
_SHALLOW_DEPTH = 2
_SHALLOW_BREADTH = 8
# A longer list of scalars, such as token ids, would cost more to traverse than it did to create.
_MAX_SCALAR_LIST_LENGTH = 16
# A vector or a single image has no batch dimension.
_UNBATCHED_RANKS = (1, 3)


def infer_batch_size(item: object) -> int:
    """Return the number of samples in `item`, which a dataset returned under batch_size=None."""
    arrays = map(describe_array, itertools.islice(iter_shallow_arrays(item), _SHALLOW_BREADTH))
    shapes = [array.shape for array in arrays if array.shape]
    first_dimensions = {shape[0] for shape in shapes}
    if len(first_dimensions) == 1 and any(len(shape) not in _UNBATCHED_RANKS for shape in shapes):
        return max(shapes[0][0], 1)
    return 1


def describe_arrays(value: Any) -> Iterator[ArrayInfo]:
    """Describe each tensor, array and image nested in `value`."""
    return map(describe_array, iter_arrays(value))


def iter_shallow_arrays(value: Any) -> Iterator[Any]:
    """Yield the first few arrays near the top level of `value`."""
    return iter_arrays(value, _SHALLOW_DEPTH, _SHALLOW_BREADTH)


def iter_arrays(value: Any, depth: int = _MAX_DEPTH, breadth: int = _MAX_BREADTH) -> Iterator[Any]:
    """Yield the tensors, arrays and images up to `depth` levels inside `value`, from `breadth` items per level."""
    cls = type(value)  # isinstance() would evaluate a proxy's __class__.
    if issubclass(cls, torch.Tensor):
        if not value.is_nested:
            yield value
    elif issubclass(cls, np.ndarray) or is_image(value):
        yield value
    elif depth:
        for child in _get_children(value, breadth):
            yield from iter_arrays(child, depth - 1, breadth)


def is_image(value: object) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("PIL.Image"), "Image", ()))


def describe_array(array: Any) -> ArrayInfo:
    if isinstance(array, torch.Tensor):
        dtype = str(array.dtype).removeprefix("torch.")
        return ArrayInfo(tuple(array.shape), dtype, array.numel() * array.element_size(), is_tensor=True)
    if isinstance(array, np.ndarray):
        return ArrayInfo(array.shape, array.dtype.name, array.nbytes, is_tensor=False)
    channel_count = len(array.getbands())
    byte_count = array.height * array.width * channel_count
    return ArrayInfo((array.height, array.width, channel_count), "uint8", byte_count, is_tensor=False)


def _get_children(value: Any, breadth: int) -> list[Any]:
    cls = type(value)
    if issubclass(cls, list | tuple):
        if len(value) > _MAX_SCALAR_LIST_LENGTH and type(value[0]) in (int, float, str):
            return []
        return list(value[:breadth])
    if issubclass(cls, dict):
        return list(itertools.islice(dict.values(value), breadth))
    if issubclass(cls, UserDict) or hasattr(cls, "__dataclass_fields__"):
        return list(getattr(value, "__dict__", {}).values())
    return []
