"""`dldoctor run --steps N`: end the job after N training steps, by raising SystemExit(0) in the training loop."""

import threading
from typing import NamedTuple

import torch

from dldoctor.capture import torch_internals
from dldoctor.capture.guard import isolate_errors
from dldoctor.capture.loader_overrides import is_in_evaluation_function
from dldoctor.capture.metadata.identifiers import get_user_frames, iter_code_identifiers
from dldoctor.capture.metadata.ranks import get_rank_and_world_size
from dldoctor.capture.probes.optimizer import OptimizerProbe
from dldoctor.capture.probes.step import StepProbe, call_context

_TRAINING_IDENTIFIERS = {"backward", "optim", "optimizer", "fit", "Trainer"}
# No job accumulates gradients over more batches, so an optimizer that has not stepped by then is compiled.
_MAX_ACCUMULATION_STEPS = 1024
# A GAN's critic may step several times on one batch. More updates than this take their data from elsewhere.
_MAX_UPDATES_PER_BATCH = 16


class _Counters(NamedTuple):
    sequence_number: int
    optimizer_step_count: int
    update_count: int


class _UpdateCounter:
    """Counts model updates. An update is one step of each optimizer, because a GAN steps several per batch."""

    def __init__(self) -> None:
        self.count = 0
        self._optimizer_ids: set[int] = set()
        self._previous_optimizer_count = 0

    def add_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not self.count or id(optimizer) in self._optimizer_ids:
            self.count += 1
            self._previous_optimizer_count = len(self._optimizer_ids)
            self._optimizer_ids.clear()
        self._optimizer_ids.add(id(optimizer))

    def has_completed(self, count: int) -> bool:
        """Return whether update number `count` is over: as many optimizers have stepped as in the previous one."""
        if self.count == count:
            return len(self._optimizer_ids) >= self._previous_optimizer_count
        return self.count > count


class _GradientMonitor:
    """Detects training that calls no optimizer hook: gradient accumulation, or a compiled optimizer."""

    def __init__(self) -> None:
        self.parameters: list[torch.Tensor] = []
        for optimizer in torch_internals.find_instances("torch.optim", "Optimizer"):
            for group in getattr(optimizer, "param_groups", []):
                self.parameters.extend(group["params"])
        self._initial_versions = self._get_versions()

    def has_trained(self) -> bool:
        has_gradient = any(parameter.grad is not None for parameter in self.parameters)
        return has_gradient or self._get_versions() != self._initial_versions

    def _get_versions(self) -> list[int]:
        return list(map(torch_internals.get_tensor_version, self.parameters))


class StepLimit:
    """Counts a step for each batch that was trained on, across loaders, and for each update without a batch.

    Ranks may call their loaders differently, as when rank 0 loads for all. So a distributed job counts only
    updates, which all ranks make together.
    """

    def __init__(self, max_steps: int, optimizer: OptimizerProbe) -> None:
        self._max_steps = max_steps
        self._optimizer = optimizer
        self._updates = _UpdateCounter()
        self._step_count = 0
        """The steps completed before the latest request."""
        self._probes: list[StepProbe] = []
        self._latest_probe: StepProbe | None = None
        self._at_request = _Counters(0, 0, 0)
        self._updates_per_batch = 1
        self._gradient_monitor: _GradientMonitor | None = None
        self._is_benchmark_by_probe: dict[StepProbe, bool] = {}

    def watch_loader(self, probe: StepProbe) -> None:
        self._probes.append(probe)
        probe.step_listeners.append(self._on_batch_request)

    def on_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._updates.add_step(optimizer)
        self._gradient_monitor = None
        last_update = self._max_steps
        if not _is_distributed():
            if self._is_single_batch(self._updates_per_batch):
                return  # The job ends at its next request, with the step complete.
            last_update += self._at_request.update_count - self._step_count
        if self._updates.has_completed(last_update):
            raise SystemExit(0)

    def _on_batch_request(self, probe: StepProbe) -> None:
        if probe.is_background or call_context.active_probe or not probe.is_grad_enabled:
            return
        with isolate_errors("--steps"):
            self._count_steps(probe)
            if self._step_count >= self._max_steps and not (_is_distributed() and self._can_count_updates()):
                raise SystemExit(0)
            if not self._step_count and self._has_finished_benchmark(probe):
                raise SystemExit(0)

    def _count_steps(self, probe: StepProbe) -> None:
        """Count the steps between the previous request and this one, which is made to the loader of `probe`."""
        sequence_number = torch_internals.get_autograd_sequence_number()
        if self._optimizer.step_count > self._at_request.optimizer_step_count:
            update_count = self._updates.count - self._at_request.update_count
            if self._is_single_batch(_MAX_UPDATES_PER_BATCH):
                self._updates_per_batch = max(self._updates_per_batch, update_count)
                self._step_count += 1
            else:
                self._step_count += update_count
        elif sequence_number != self._at_request.sequence_number and self._has_run_backward():
            self._step_count += 1
        is_first_request = probe.step_count == probe.pass_start_step
        if is_first_request and not self._optimizer.step_count and not self._step_count:
            self._gradient_monitor = _GradientMonitor()
        self._latest_probe = probe
        self._at_request = _Counters(sequence_number, self._optimizer.step_count, self._updates.count)

    def _is_single_batch(self, max_update_count: int) -> bool:
        """Return whether the updates since the latest request, up to `max_update_count`, belong to its batch."""
        if self._latest_probe is None or self._latest_probe.is_exhausted:
            return False
        return self._updates.count - self._at_request.update_count <= max_update_count

    def _has_run_backward(self) -> bool:
        """Return whether the latest batch's graph was used for training. Validation without no_grad() builds one."""
        if self._latest_probe is None:
            return False
        if self._optimizer.step_count:
            return self._latest_probe.has_optimizer_steps
        if self._gradient_monitor and self._gradient_monitor.parameters:
            return self._gradient_monitor.has_trained()
        return not is_in_evaluation_function()

    def _can_count_updates(self) -> bool:
        if self._updates.count:
            return True
        has_optimizer = bool(self._gradient_monitor and self._gradient_monitor.parameters)
        return has_optimizer and self._step_count < _MAX_ACCUMULATION_STEPS

    def _has_finished_benchmark(self, probe: StepProbe) -> bool:
        """Return whether a loop that only iterates loaders has received `max_steps` batches."""
        earlier_batch_count = sum(
            other.step_count for other in self._probes if other.is_exhausted and other is not probe
        )
        if earlier_batch_count + probe.step_count < self._max_steps:
            return False
        if probe not in self._is_benchmark_by_probe:
            self._is_benchmark_by_probe[probe] = _is_loader_benchmark()
        return self._is_benchmark_by_probe[probe]


def _is_distributed() -> bool:
    return get_rank_and_world_size()[1] > 1


def _is_loader_benchmark() -> bool:
    """Return whether the calling loop only iterates its loader, as opposed to a pass over the data before training."""
    if threading.current_thread() is not threading.main_thread():
        return False
    return all(_TRAINING_IDENTIFIERS.isdisjoint(iter_code_identifiers(frame.f_code)) for frame in get_user_frames())
