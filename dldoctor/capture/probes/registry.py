"""Assign each loader a probe. Loaders that continue the same loop share one, so they are reported together."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

import torch
from msgspec.structs import replace

from dldoctor.capture.guard import warning_log
from dldoctor.capture.identity_map import IdentityMap
from dldoctor.capture.metadata.ranks import get_rank_and_world_size
from dldoctor.capture.probes.step import StepProbe
from dldoctor.records.events import LoaderInfo

# Up to this many loaders of one configuration stay separate while in use together, as in zip(first, second).
_MAX_PROBES_PER_CONFIGURATION = 4
# Beyond this many probes, a new loader shares one with any loader that has the same worker settings.
_MAX_DISTINCT_PROBES = 32
_MAX_PROBES = 256
# A wrapped iterable looks up its probe for each batch, so the rank is checked only this early in a pass, or after one.
_MAX_PEEKED_BATCHES = 32


@dataclass
class _Entry:
    probe: StepProbe
    latest_loader: weakref.ref[object]
    configuration: LoaderInfo
    is_grad_enabled: bool
    """The grad mode in which its first loader was first iterated."""


class ProbeRegistry:
    """Creates probes on demand with `create_probe`. `on_rank_change` receives a probe whose `info` was replaced."""

    def __init__(
        self,
        create_probe: Callable[[LoaderInfo], StepProbe],
        on_rank_change: Callable[[StepProbe], None] | None = None,
    ) -> None:
        self.probes: list[StepProbe] = []
        self._create_probe = create_probe
        self._on_rank_change = on_rank_change
        self._entries: list[_Entry] = []
        self._probes_by_loader: IdentityMap[StepProbe] = IdentityMap()

    def find_probe(self, loader: object) -> StepProbe | None:
        return self._probes_by_loader.get(loader)

    def get_or_create_probe(self, loader: object, describe: Callable[[], LoaderInfo]) -> StepProbe | None:
        """Return the probe of `loader`, or None beyond the limit. `describe` is called once per loader and rank."""
        if probe := self._probes_by_loader.get(loader):
            is_early_in_pass = probe.step_count - probe.pass_start_step <= _MAX_PEEKED_BATCHES
            if not probe.is_training and (is_early_in_pass or probe.is_exhausted):
                self._refresh_rank(probe, describe)
            return probe
        info = describe()
        configuration = replace(info, dataset_digest=None, dataset_length=None, epoch_steps=None)
        entry = self._find_shared_entry(info, configuration)
        if entry:
            entry.latest_loader = weakref.ref(loader)
        elif len(self.probes) < _MAX_PROBES:
            probe = self._create_probe(replace(info, timestamp=perf_counter(), loader_id=len(self.probes)))
            entry = _Entry(probe, weakref.ref(loader), configuration, torch.is_grad_enabled())
            self._entries.append(entry)
            self.probes.append(probe)
        else:
            warning_log.warn("loaders", f"only the first {_MAX_PROBES} loader configurations are recorded.")
            return None
        self._probes_by_loader.set(loader, entry.probe)
        return entry.probe

    def _refresh_rank(self, probe: StepProbe, describe: Callable[[], LoaderInfo]) -> None:
        """Describe the loader of `probe` again if this process has joined a process group since its first batch."""
        rank, world_size = get_rank_and_world_size()
        if world_size > 1 and (rank, world_size) != (probe.info.rank, probe.info.world_size):
            probe.info = replace(describe(), timestamp=perf_counter(), loader_id=probe.info.loader_id)
            if self._on_rank_change:
                self._on_rank_change(probe)

    def _find_shared_entry(self, info: LoaderInfo, configuration: LoaderInfo) -> _Entry | None:
        similar_entries = [entry for entry in self._entries if entry.configuration == configuration]
        for entry in similar_entries:
            if _is_successor(info, entry):
                return entry
        if len(self._entries) >= _MAX_DISTINCT_PROBES:
            similar_entries = [entry for entry in self._entries if _has_same_workers(entry.probe.info, info)]
        elif len(similar_entries) < _MAX_PROBES_PER_CONFIGURATION:
            return None
        for entry in reversed(similar_entries):
            if entry.probe.is_grad_enabled == torch.is_grad_enabled() and entry.probe.request_time is None:
                return entry
        return None


def _is_successor(info: LoaderInfo, entry: _Entry) -> bool:
    """Return whether the loader of `info` continues the loop of `entry`: it is a rebuilt loader or the next shard."""
    if entry.is_grad_enabled != torch.is_grad_enabled():  # One function may build training and validation loaders.
        return False
    if entry.latest_loader() is None:
        return True
    probe = entry.probe
    if not probe.is_exhausted:
        return False
    has_same_length = (info.dataset_length, info.epoch_steps) == (probe.info.dataset_length, probe.info.epoch_steps)
    return has_same_length or (probe.is_training and torch.is_grad_enabled())


def _has_same_workers(first: LoaderInfo, second: LoaderInfo) -> bool:
    return first.num_workers == second.num_workers and first.wrapped == second.wrapped
