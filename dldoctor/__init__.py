"""Finds out why a PyTorch job waits for data, what to change, and what that will gain."""

import importlib
from typing import TYPE_CHECKING, Any

from dldoctor._version import __version__ as __version__
from dldoctor.api import report, wrap
from dldoctor.capture.stage import stage

if TYPE_CHECKING:
    from dldoctor import video

__all__ = ["report", "stage", "video", "wrap"]


def __getattr__(name: str) -> Any:
    if name == "video":  # It imports PyAV, which a job must not load unless it asks for it.
        return importlib.import_module("dldoctor.video")
    raise AttributeError(f"module 'dldoctor' has no attribute {name!r}")
