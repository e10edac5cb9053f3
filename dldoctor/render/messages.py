"""Build the sentences and table rows that the terminal, HTML and Markdown reports share."""

import re
from pathlib import PurePath

from dldoctor.formatting import format_bytes, format_count, format_duration, format_percent, format_ratio
from dldoctor.results import (
    NO_LOADER_NAME,
    Diagnosis,
    Finding,
    GainKind,
    Gpu,
    Hotspot,
    LoaderSummary,
    Location,
    RankSummary,
    Resources,
    SlowSample,
    Transfer,
    Verdict,
)

RANK_HEADER = ("Rank", "Host", "Data wait", "Peer wait", "Straggler share")
SLOW_SAMPLE_HEADER = ("Time", "Index", "File")
INLINE_CODE_PATTERN = re.compile(r"(?<!\S)`([^`\s](?:[^`]*[^`\s])?)`(?=[.,;:)]*(?:\s|$))")
"""Matches `code` in a sentence. `split()` returns plain text at even indices and code at odd indices."""

_MAX_RANKS = 8
_MIN_HOTSPOT_SHARE = 0.02
_MIN_OVERLAPPED_TRANSFER_SHARE = 0.01

_GAIN_TEMPLATES = {GainKind.PREDICTED: "about {}", GainKind.AT_MOST: "up to {}", GainKind.PER_EPOCH: "{} per epoch"}
_LOADER_ROLE_TITLES = {"validation": "Validation", "training": "Also training", "other": "Other loader"}


def format_gain(finding: Finding) -> str:
    """Return the speedup of `finding` with its qualifier, or "warning" if it has no speedup."""
    if finding.speedup is None:
        return "warning"
    return _GAIN_TEMPLATES[finding.gain].format(format_ratio(finding.speedup))


def format_location(location: Location) -> str:
    """Return `location` as "name.py:line", without the directory."""
    return f"{PurePath(location.file).name}:{location.line}"


def format_hotspot(hotspot: Hotspot) -> str:
    """Return the location, name and operand of `hotspot` on one line."""
    parts = []
    if hotspot.location:
        parts.append(format_location(hotspot.location))
    if hotspot.name:
        parts.append(hotspot.name)
    if hotspot.operand:
        parts.append(f"on {hotspot.operand}")
    return "  ".join(parts)


def format_milliseconds(milliseconds: float | None) -> str:
    """Return `milliseconds` with a suitable unit, or "" for None."""
    return "" if milliseconds is None else format_duration(milliseconds / 1e3)


def format_stages_heading(diagnosis: Diagnosis) -> str:
    """Return the heading of the stage table: the cost of one sample and the worker configuration."""
    loader = diagnosis.loader
    if diagnosis.source == "run" and not has_sample_costs(diagnosis):
        return "Input work in the training process, by stage"
    if loader is None or loader.ms_per_sample is None:
        return "Input time by stage" if diagnosis.source == "attach" else "Loader time by stage"
    cost = format_milliseconds(loader.ms_per_sample)
    if not loader.workers:
        return f"Each sample costs the training process {cost} (no workers)"

    configuration = format_count(loader.workers, "worker")
    if diagnosis.ranks:
        configuration = f"{len(diagnosis.ranks)} ranks of {configuration}"
    if diagnosis.resources:
        configuration += f" on {format_count(diagnosis.resources.usable_cores, 'core')}"
    if loader.busy_share is not None:
        configuration += f", {format_percent(loader.busy_share)} busy"
    return f"Each sample costs a worker {cost} ({configuration})"


def format_rank_cells(rank: RankSummary) -> tuple[str, ...]:
    """Return the table cells of `rank`, in the order of `RANK_HEADER`."""
    return (
        str(rank.rank),
        rank.host,
        format_duration(rank.wait_s),
        format_duration(rank.peer_wait_s),
        format_percent(rank.slowest_share),
    )


def format_omitted_ranks(omitted_count: int) -> str:
    """Return the clause that follows a rank table from which `omitted_count` ranks are missing."""
    return f"Omitted: {format_count(omitted_count, 'rank')} with a shorter wait"


def format_slow_sample_cells(sample: SlowSample) -> tuple[str, ...]:
    """Return the table cells of `sample`, in the order of `SLOW_SAMPLE_HEADER`."""
    return format_duration(sample.seconds), sample.index or "", sample.file or ""


def has_loader(diagnosis: Diagnosis) -> bool:
    """Return False if the job was seen to train without a loader."""
    return diagnosis.loader is None or diagnosis.loader.name != NO_LOADER_NAME


def has_sample_costs(diagnosis: Diagnosis) -> bool:
    """Return whether the stages have a time per sample. The loop's own stages, and those of attach, have none."""
    return any(cost.ms_per_sample is not None for cost in (diagnosis.stages or {}).values())


def should_show_loader(diagnosis: Diagnosis) -> bool:
    """Return whether to list the loader's costs. If it is not a bottleneck, they would be mistaken for advice."""
    return diagnosis.verdict != Verdict.COMPUTE_BOUND or any(finding.speedup for finding in diagnosis.findings)


def select_top_hotspots(hotspots: list[Hotspot], max_count: int) -> list[Hotspot]:
    """Return those of the first `max_count` `hotspots` whose share is at least `_MIN_HOTSPOT_SHARE`."""
    return [hotspot for hotspot in hotspots[:max_count] if hotspot.share >= _MIN_HOTSPOT_SHARE]


def select_slowest_ranks(diagnosis: Diagnosis) -> list[RankSummary]:
    """Return the `_MAX_RANKS` ranks with the longest data wait, ordered by rank number."""
    slowest_ranks = sorted(diagnosis.ranks, key=lambda rank: -rank.wait_s)[:_MAX_RANKS]
    return sorted(slowest_ranks, key=lambda rank: rank.rank)


def describe_device(diagnosis: Diagnosis) -> list[str]:
    """Return one sentence each on the host-to-device transfer and the GPU, if they were measured."""
    sentences = []
    if diagnosis.transfer:
        sentences += _describe_transfer(diagnosis.transfer)
    if diagnosis.gpu:
        sentences += _describe_gpu(diagnosis.gpu, diagnosis.host_wait_share if has_loader(diagnosis) else None)
    return sentences


def collect_notes(diagnosis: Diagnosis) -> list[str]:
    """Return the closing sentences of a report: other loaders, IPC cost, host resources and `diagnosis.notes`."""
    notes = _describe_other_loaders(diagnosis)
    if should_show_loader(diagnosis):
        if diagnosis.loader:
            notes += _describe_ipc(diagnosis.loader)
        if diagnosis.resources:
            notes += _describe_resources(diagnosis.resources)
    return notes + diagnosis.notes


def _describe_transfer(transfer: Transfer) -> list[str]:
    metrics = [f"{format_milliseconds(transfer.ms_per_step)} per step"]
    if transfer.bytes_per_step:
        metrics.append(format_bytes(transfer.bytes_per_step))
    if transfer.gb_per_s:
        metrics.append(f"{transfer.gb_per_s:.1f} GB/s")
    if transfer.pinned is not None:
        metrics.append("pinned" if transfer.pinned else "pageable")
    if transfer.exposed_ms_per_step is not None:
        overlapped_ms = transfer.ms_per_step - transfer.exposed_ms_per_step
        if overlapped_ms > _MIN_OVERLAPPED_TRANSFER_SHARE * transfer.ms_per_step:
            metrics.append(f"{format_milliseconds(overlapped_ms)} of it overlapped")
    title = f"Transfer to {transfer.device}" if transfer.device else "Transfer"
    if transfer.location:
        title += f" at {format_location(transfer.location)}"
    return _describe_metrics(title, metrics)


def _describe_gpu(gpu: Gpu, host_wait_share: float | None) -> list[str]:
    metrics = []
    if gpu.busy_share is not None:
        metrics.append(f"busy {format_percent(gpu.busy_share)}")
    if gpu.nccl_share:
        metrics.append(f"NCCL {format_percent(gpu.nccl_share)}")
    if gpu.peak_memory_bytes:
        capacity = f" of {format_bytes(gpu.total_memory_bytes)}" if gpu.total_memory_bytes else ""
        metrics.append(f"peak memory {format_bytes(gpu.peak_memory_bytes)}{capacity}")
    if host_wait_share is not None:
        metrics.append(f"the host waits in next() {format_percent(host_wait_share)}")
    return _describe_metrics(gpu.name or "GPU", metrics)


def _describe_ipc(loader: LoaderSummary) -> list[str]:
    costs_ms = {
        "send": loader.send_ms_per_batch,
        "receive": loader.receive_ms_per_batch,
        "pin": loader.pin_ms_per_batch,
    }
    metrics = [f"{name} {format_milliseconds(cost_ms)}" for name, cost_ms in costs_ms.items() if cost_ms is not None]
    title = "Worker-to-main-process transfer"
    if loader.bytes_per_batch:
        title += f" of a {format_bytes(loader.bytes_per_batch)} batch"
    return _describe_metrics(title, metrics)


def _describe_resources(resources: Resources) -> list[str]:
    metrics = []
    if resources.cores_used is not None:
        metrics.append(f"{resources.cores_used:.1f} of {resources.usable_cores:g} cores used")
    if resources.peak_memory_bytes:
        metrics.append(f"memory {format_bytes(resources.peak_memory_bytes)}")
    if resources.disk_read_bytes_per_s:
        metrics.append(f"disk reads {format_bytes(resources.disk_read_bytes_per_s)}/s")
    return _describe_metrics("Machine", metrics)


def _describe_other_loaders(diagnosis: Diagnosis) -> list[str]:
    sentences = []
    for loader in diagnosis.other_loaders:
        label = loader.name
        if loader.location:
            label += f", {format_location(loader.location)}"
        sentences.append(
            f"{_LOADER_ROLE_TITLES[loader.role]} ({label}): "
            f"{format_count(loader.steps, 'step')} in {format_duration(loader.total_s)}, "
            f"{format_percent(loader.data_wait_share)} waiting for data."
        )
    return sentences


def _describe_metrics(title: str, metrics: list[str]) -> list[str]:
    """Return one sentence that lists `metrics` after `title`, or no sentence if `metrics` is empty."""
    return [f"{title}: {', '.join(metrics)}."] if metrics else []
