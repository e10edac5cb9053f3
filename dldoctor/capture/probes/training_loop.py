"""Find the steps of the training loop, from its loader calls or else from its optimizer steps."""

import weakref
from collections.abc import Callable

import torch

from dldoctor.capture.probes.phases import PhaseProbe
from dldoctor.capture.probes.step import StepProbe

# A loop with a loader may take a few optimizer steps per batch. After more, it is training from memory.
_MAX_STEPS_PER_BATCH = 3
# Another optimizer defines the steps once it has stepped this often since the current one did.
_MAX_FOREIGN_STEPS = 16


class TrainingLoop:
    """Drives `phases`. `create_implicit_probe` returns the probe that records steps which no loader supplies."""

    def __init__(self, phases: PhaseProbe, create_implicit_probe: Callable[[], StepProbe | None]) -> None:
        self.phases = phases
        self._create_implicit_probe = create_implicit_probe
        self._implicit_probe: StepProbe | None = None
        self._loader_probe: StepProbe | None = None
        self._loader_step_count = 0
        self._step = 0
        """The batches of all loaders, plus the steps without one."""
        self._steps_without_batch = 0
        self._has_batch = False
        self._shares_batches = False
        """The loop was seen to return to its loader after many steps on one batch."""
        self._lead_optimizer: weakref.ref[torch.optim.Optimizer] | None = None
        self._foreign_step_count = 0

    def begin_request(self, probe: StepProbe, is_next: bool) -> bool:
        """Note the loop's call to the loader of `probe`. Return whether a step is being timed."""
        self._count_batches()
        if probe is not self._loader_probe:
            self._loader_probe = probe
            self._loader_step_count = probe.step_count
        if not (is_next and probe.is_grad_enabled):
            self.phases.cancel_step()
            return False
        if probe.is_training and self._steps_without_batch > _MAX_STEPS_PER_BATCH and probe.is_mid_pass:
            self._shares_batches = True
        self.phases.begin_request(probe, bool(probe.info.num_workers), self._step)
        return self.phases.phase is not None

    def end_request(self, is_delivered: bool) -> None:
        self.phases.end_request(is_delivered)

    def end_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.phases.end_model_work()
        self._count_batches()
        if not self._is_lead_optimizer(optimizer):
            return
        self._steps_without_batch = 0 if self._has_batch else self._steps_without_batch + 1
        self._has_batch = False
        max_steps = _MAX_STEPS_PER_BATCH if self._loader_probe else 0
        if self._steps_without_batch > max_steps and not self._shares_batches:
            self._record_step_without_loader()

    def _count_batches(self) -> None:
        probe = self._loader_probe
        if probe and probe.step_count != self._loader_step_count:
            self._has_batch |= probe.is_grad_enabled
            self._step += probe.step_count - self._loader_step_count
            self._loader_step_count = probe.step_count

    def _is_lead_optimizer(self, optimizer: torch.optim.Optimizer) -> bool:
        """Return whether the steps of `optimizer` define the training steps. A GAN steps two per training step."""
        lead_optimizer = self._lead_optimizer() if self._lead_optimizer else None
        if optimizer is not lead_optimizer:
            self._foreign_step_count += 1
            if lead_optimizer is not None and self._foreign_step_count <= _MAX_FOREIGN_STEPS:
                return False
            self._lead_optimizer = weakref.ref(optimizer)
        self._foreign_step_count = 0
        return True

    def _record_step_without_loader(self) -> None:
        self._implicit_probe = self._implicit_probe or self._create_implicit_probe()
        if self._implicit_probe:
            self._implicit_probe.record_implicit_step()
            self._step += 1
            self.phases.begin_step_without_loader(self._step)
