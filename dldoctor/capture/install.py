"""Install every hook, for wrap() and for `dldoctor run` alike."""

import _signal  # type: ignore[import-not-found]
import functools
import os

from torch.optim.optimizer import register_optimizer_step_post_hook

from dldoctor.capture import torch_internals
from dldoctor.capture.config import get_run_config
from dldoctor.capture.guard import instrument_function, isolate_errors
from dldoctor.capture.hooks import fetcher, ipc
from dldoctor.capture.hooks.dataloader import DataLoaderHooks
from dldoctor.capture.loader_overrides import LoaderOverrides
from dldoctor.capture.session import process_state
from dldoctor.capture.step_limit import StepLimit
from dldoctor.system.signals import remember_signal_handler


@functools.cache
def install_hooks() -> bool:
    """Install the hooks, once per process. Return False if this version of torch cannot be instrumented."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=process_state.reset_after_fork)
    _signal.signal = instrument_function("signal handler tracking", _signal.signal, remember_signal_handler)
    register_optimizer_step_post_hook(process_state.optimizer.count_step)
    process_state.optimizer.listeners.append(process_state.end_optimizer_step)

    config = get_run_config()
    if config and config.max_steps:
        limit = StepLimit(config.max_steps, process_state.optimizer)
        process_state.optimizer.listeners.append(limit.on_optimizer_step)
        process_state.add_session_listener(lambda session: session.probe_listeners.append(limit.watch_loader))
    overrides = None
    if config and config.loader_overrides:
        overrides = LoaderOverrides(config.loader_overrides, process_state.optimizer)
        process_state.add_session_listener(lambda session: session.exit_tasks.append(overrides.warn_if_unused))

    with isolate_errors("recording inside DataLoaders"):
        torch_internals.check_layout()
        DataLoaderHooks(overrides.apply if overrides else None).install()
        fetcher.instrument_fetchers()
        torch_internals.patch_pinning(ipc.instrument_pinning)
        return True
    return False
