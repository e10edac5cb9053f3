"""Count optimizer steps, which distinguish the training loop from other loops."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

_TRACKED_STEP_COUNT = 100


class OptimizerProbe:
    def __init__(self) -> None:
        self.step_count = 0
        self.next_reported_step = 0
        """A loader on its fast path suspends the listeners until this step."""
        self.listeners: list[Callable[[torch.optim.Optimizer], None]] = []
        """Called after each step. What they raise reaches the job."""
        self._latest_optimizer: weakref.ref[torch.optim.Optimizer] | None = None

    def count_step(self, optimizer: torch.optim.Optimizer, _args: Any, _kwargs: Any) -> None:
        """Count a step of `optimizer`. This is torch's global optimizer post-hook."""
        if is_dynamo_compiling():  # Dynamo would guard on the count, and recompile at each step.
            return
        self.step_count += 1
        if self.step_count < self.next_reported_step:
            return
        if self.step_count < _TRACKED_STEP_COUNT:
            self._latest_optimizer = weakref.ref(optimizer)
        for listener in self.listeners:
            listener(optimizer)

    def get_parameters(self) -> list[torch.Tensor]:
        """Return the parameters of the optimizer that stepped last, early in the job."""
        optimizer = self._latest_optimizer() if self._latest_optimizer else None
        parameters = []
        for group in optimizer.param_groups if optimizer else []:
            parameters.extend(group["params"])
        return parameters
