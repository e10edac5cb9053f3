"""Find the transform that a stack is executing, for both live frames and py-spy frames."""

from collections.abc import Iterable
from typing import NamedTuple

from dldoctor.stacks.patterns import is_library_transform

_CONTAINER_SUFFIXES = ("Compose", "Sequential")


class FrameDescription(NamedTuple):
    """The properties of one frame that transform detection depends on."""

    function: str
    owner_name: str | None = None
    """Class name if the frame is a method that may belong to a transform, otherwise None."""
    owner_module: str = ""
    is_container: bool = False
    """The owner applies a list of other transforms, as Compose does."""
    is_user_code: bool = False
    """Read only if `owner_name` is None."""


class TransformMatch(NamedTuple):
    name: str
    caller_index: int
    """Index of the frame that holds the transform's input: its container's frame, or else the transform's."""


def is_container_class(class_name: str) -> bool:
    """Return whether `class_name` names a container of transforms, such as Compose or nn.Sequential."""
    return class_name.endswith(_CONTAINER_SUFFIXES)


def find_transform(frames: Iterable[FrameDescription]) -> TransformMatch | None:
    """Return the innermost child of a container in `frames`, or else the outermost library transform.

    `frames` is ordered outermost first. A plain function is a child only if it is user code and directly
    follows the container's frame.
    """
    transform = None
    container_index = None
    for index, frame in enumerate(frames):
        if frame.is_container:
            container_index = index
        elif frame.owner_name is None:
            if container_index == index - 1 and frame.is_user_code:
                transform = TransformMatch(frame.function, index - 1)
                container_index = None
        elif container_index is not None:
            transform = TransformMatch(frame.owner_name, container_index)
            container_index = None
        elif transform is None and is_library_transform(frame.owner_module, frame.function):
            transform = TransformMatch(frame.owner_name, index)
    return transform
