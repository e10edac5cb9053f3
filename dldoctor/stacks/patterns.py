"""Module name patterns shared by the in-process sampler and by `attach`.

The predicates run for every stack sample, so they are set lookups or are cached.
"""

import re
from functools import lru_cache

FETCHER_MODULE = "torch.utils.data._utils.fetch"
"""The module in which a DataLoader calls the dataset and `collate_fn`."""
SAMPLER_CALLER = "_next_index"
"""The method in which a DataLoader's iterator advances the sampler."""
FETCHER_FILE = FETCHER_MODULE.replace(".", "/") + ".py"

# dldoctor.video and dldoctor.demo run as part of the job's workload, so they are not instrumentation.
_INTERNAL_MODULE = re.compile(r"dldoctor\.(?!(video|demo)(\.|$))")

_THREAD_WAIT_MODULES = frozenset({"threading", "queue", "concurrent.futures._base", "multiprocessing.pool"})
_IDLE_MODULES = _THREAD_WAIT_MODULES | {"selectors", "multiprocessing.queues", "multiprocessing.connection"}
# Modules in which only one function is an idle wait.
_IDLE_FUNCTIONS = {"socket": "accept", "concurrent.futures.thread": "_worker"}

_CLASSIFIED_MODULE = re.compile(r"(torch|torchvision\.transforms|numpy|PIL|decord|h5py)\.")
_TRANSFORM_MODULE = re.compile(r"\.transforms\b|^(albumentations|kornia)")
# These packages also define datasets and readers, which are not callable.
_MIXED_TRANSFORM_MODULE = re.compile(r"timm\.data|monai")
TRANSFORM_CALL_METHODS = frozenset({"__call__", "forward"})


@lru_cache(maxsize=4096)
def is_internal_module(module: str) -> bool:
    """Return whether `module` is part of dldoctor's instrumentation inside a job."""
    return _INTERNAL_MODULE.match(module) is not None


def is_classified_module(module: str) -> bool:
    """Return whether `module` alone determines the stage of its frames, so that their code need not be analyzed."""
    return _CLASSIFIED_MODULE.match(module) is not None


def is_model_frame(module: str) -> bool:
    """Return whether a frame in `module` shows that the thread is in a module call, a backward pass or an optimizer."""
    return module.startswith(("torch.nn.", "torch.autograd", "torch.optim", "torch._dynamo"))


def is_thread_wait(module: str) -> bool:
    """Return whether a thread whose innermost frame is in `module` is waiting for another thread."""
    return module in _THREAD_WAIT_MODULES


def is_idle_frame(module: str, function: str) -> bool:
    """Return whether a thread whose innermost frame is `function` in `module` is in a standard-library idle wait.

    dldoctor's frames are not covered: the caller combines this with `is_internal_module`.
    """
    return module in _IDLE_MODULES or _IDLE_FUNCTIONS.get(module) == function


@lru_cache(maxsize=4096)
def get_wait_module(file: str) -> str:
    """Return the module of `file` for `is_thread_wait` and `is_idle_frame`, or "" if neither lists it.

    py-spy reports files and not modules. Only the suffix is matched, since the standard library's location varies.
    """
    for module in (*_IDLE_MODULES, *_IDLE_FUNCTIONS):
        if file.endswith(f"/{module.replace('.', '/')}.py"):
            return module
    return ""


@lru_cache(maxsize=4096)
def is_library_transform(module: str, method: str) -> bool:
    """Return whether `method` of a class defined in `module` belongs to a transform."""
    if _TRANSFORM_MODULE.search(module):
        return True
    return method in TRANSFORM_CALL_METHODS and _MIXED_TRANSFORM_MODULE.match(module) is not None
