"""Access to torch's private names, which hold from torch 2.10 to 2.16."""

import gc
import importlib
import inspect
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

# These are resolved at import, where a missing name must not stop the job.
# The sequence number increases with each autograd node that the calling thread creates.
get_autograd_sequence_number: Callable[[], int] = getattr(torch.autograd, "_get_sequence_nr", lambda: 0)
_get_frame_compiler: Callable[[], object] = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", bool)


def check_layout() -> None:
    """Raise AttributeError, before anything is patched, if torch lacks a name that the hooks need."""
    _ = _get_iterator_class().__next__
    _ = _get_pinning_module().pin_memory
    _ = [fetcher.fetch for fetcher in _get_fetcher_classes()]
    if "_collate_fn" not in inspect.unwrap(_get_iterator_class().__init__).__code__.co_names:
        raise AttributeError("the DataLoader's iterator has no _collate_fn")


def patch_iterator(decorate_init: Decorator, decorate_next: Decorator) -> None:
    cls = _get_iterator_class()
    cls.__init__ = decorate_init(cls.__init__)
    cls.__next__ = decorate_next(cls.__next__)


def patch_iterator_factory(loader_class: Any, decorate: Decorator) -> None:
    """Decorate the method that creates the iterator and starts its workers, if `loader_class` defines it."""
    if inspect.isfunction(vars(loader_class).get("_get_iterator")):
        loader_class._get_iterator = decorate(loader_class._get_iterator)


def patch_fetchers(decorate: Decorator) -> None:
    for fetcher in _get_fetcher_classes():
        fetcher.fetch = decorate(fetcher.fetch)


def patch_stream_setup(decorate: Decorator) -> None:
    """Decorate the constructor of the fetcher that calls an IterableDataset's __iter__."""
    _, fetcher = _get_fetcher_classes()
    fetcher.__init__ = decorate(fetcher.__init__)


def patch_pinning(decorate: Decorator) -> None:
    module = _get_pinning_module()
    module.pin_memory = decorate(module.pin_memory)


def creates_own_iterator(loader_class: type) -> bool:
    """Return whether `loader_class` is DataLoader or a fork of it, such as torchdata's StatefulDataLoader."""
    return {"__iter__", "_get_iterator"} <= vars(loader_class).keys()


def wrap_collate(iterator: Any, decorate: Decorator) -> None:
    """Decorate the collate function of `iterator` only: frameworks check the type of the loader's."""
    iterator._collate_fn = decorate(iterator._collate_fn)


def is_iterable_fetcher(fetcher: Any) -> bool:
    return hasattr(fetcher, "dataset_iter")


def get_result_queue(iterator: Any) -> Any:
    return getattr(iterator, "_worker_result_queue", None)


def get_worker_processes(iterator: Any) -> list[Any]:
    """Return the list of processes of `iterator` itself, which grows as the iterator starts them."""
    return getattr(iterator, "_workers", [])


def is_worker_loop_frame(frame: FrameType) -> bool:
    """Return whether `frame` runs the main function of a DataLoader worker: torch's, or a fork of it."""
    return frame.f_code.co_name == "_worker_loop" and "worker_id" in frame.f_code.co_varnames


def find_current_worker_id() -> int | None:
    """Return the id of the worker whose loop runs on this thread. All threads share get_worker_info()."""
    frame: FrameType | None = sys._getframe()
    while frame and not is_worker_loop_frame(frame):
        frame = frame.f_back
    return frame.f_locals.get("worker_id") if frame else None


def get_index_sampler(loader: DataLoader[Any]) -> Any:
    return loader._index_sampler


def count_process_groups() -> int:
    return len(torch.distributed.distributed_c10d._world.pg_map)


def is_under_compile() -> bool:
    """Return whether Dynamo is active, also in a frame that it skipped: it still traces that frame's callees."""
    return torch.compiler.is_dynamo_compiling() or bool(_get_frame_compiler())


def exclude_from_compilation(code: CodeType) -> None:
    """Keep Dynamo from tracing `code`, and whatever it calls, when it runs inside a compiled region."""
    eval_frame = torch._C._dynamo.eval_frame
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(skip, skip))


def find_compile_wrapper_code() -> CodeType | None:
    """Return the code through which every torch.compile'd function is entered, once Dynamo has been imported."""
    context_class = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_TorchDynamoContext", None)
    for constant in context_class.__call__.__code__.co_consts if context_class else ():
        if isinstance(constant, CodeType) and constant.co_name == "compile_wrapper":
            return constant
    return None


def get_module_members(module: torch.nn.Module) -> tuple[list[Any], list[Any]]:
    """Return the parameters and the submodules of `module` itself, without calling its methods."""
    attributes = vars(module)
    parameters = [value for value in attributes.get("_parameters", {}).values() if value is not None]
    return parameters, [value for value in attributes.get("_modules", {}).values() if value is not None]


def get_tensor_version(tensor: torch.Tensor) -> int:
    """Return the number of in-place changes to `tensor`."""
    return getattr(tensor, "_version", 0)


def disable_torch_function() -> Any:
    """Return a context in which a tensor's attributes run no code of its subclass or of a TorchFunctionMode."""
    return torch._C.DisableTorchFunction()


def exit_function_mode(mode: Any) -> None:
    """Remove the TorchFunctionMode `mode` from this thread's stack, if it is the innermost."""
    if torch.overrides._get_current_function_mode() is mode:
        mode.__exit__(None, None, None)


def is_eager_tensor(value: Any) -> bool:
    """Return whether `value` is a tensor whose operators are executed, and neither traced nor redirected."""
    cls = type(value)
    if not issubclass(cls, torch.Tensor) or torch._C._len_torch_dispatch_stack():
        return False
    return cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def has_cuda_context(device_index: int) -> bool:
    return bool(torch._C._cuda_hasPrimaryContext(device_index))


def is_profiler_enabled() -> bool:
    """Return whether a profiler, or emit_nvtx, is active on any thread."""
    return torch.autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled  # type: ignore[attr-defined]


def has_user_profiler() -> bool:
    """Return whether the job has a profiler, including one in the wait or warm-up phase of its schedule."""
    profilers = find_instances("torch.profiler", "profile") + find_instances("torch.autograd.profiler", "profile")
    return is_profiler_enabled() or any(getattr(profiler, "enabled", True) for profiler in profilers)


def start_profiler(activity: Any) -> None:
    """Start Kineto directly, because torch.profiler synchronizes the GPU when it stops."""
    config = torch.autograd.profiler.profile(use_kineto=True).config()
    torch._C._autograd._prepare_profiler(config, {activity})
    torch._C._autograd._enable_profiler(config, {activity})


def stop_profiler() -> Callable[[str], None]:
    """Stop Kineto, and return the function that saves its trace to a path."""
    return torch._C._autograd._disable_profiler().save


def patch_profiler_starts(decorate: Decorator) -> None:
    """Decorate every function through which torch starts a profiler."""
    profiler: Any = torch.autograd.profiler
    profiler._prepare_profiler = decorate(profiler._prepare_profiler)
    profiler._enable_profiler = decorate(profiler._enable_profiler)
    legacy_profiler: Any = importlib.import_module("torch.autograd.profiler_legacy")
    legacy_profiler._enable_profiler_legacy = decorate(legacy_profiler._enable_profiler_legacy)


def find_live_iterators() -> list[Any]:
    return find_instances("torch.utils.data.dataloader", "_BaseDataLoaderIter")


def find_instances(module_name: str, class_name: str) -> list[Any]:
    """Return the live instances of a class and its subclasses, if it is imported. This scans the heap."""
    cls = getattr(sys.modules.get(module_name), class_name, None)
    if cls is None:
        return []
    classes = [cls]
    for base in classes:  # The list grows during the iteration.
        classes.extend(base.__subclasses__())
    return [referrer for referrer in gc.get_referrers(*classes) if type(referrer) in classes]


def _get_iterator_class() -> Any:
    return torch.utils.data.dataloader._BaseDataLoaderIter


def _get_fetcher_classes() -> list[Any]:
    module = torch.utils.data._utils.fetch
    return [module._MapDatasetFetcher, module._IterableDatasetFetcher]


def _get_pinning_module() -> Any:
    return torch.utils.data._utils.pin_memory
