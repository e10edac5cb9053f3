"""Detect `slow-transfer` in a run or a trace: a host-to-device copy that delays the step."""

from dldoctor.diagnosis.findings import catalog
from dldoctor.diagnosis.verdict import PARTLY_DATA_BOUND_THRESHOLD, StepTiming
from dldoctor.formatting import format_bytes, format_duration, format_percent
from dldoctor.results import Finding, GainKind, Transfer


def detect_slow_transfer(
    timing: StepTiming, transfer: Transfer | None, *, has_workers: bool, on_gpu: bool
) -> Finding | None:
    """Detect the exposed time of `transfer`. `has_workers` is False only if the loader has num_workers=0."""
    step_s = timing.step_s
    if not transfer or not step_s or not transfer.exposed_ms_per_step:
        return None
    exposed_s = transfer.exposed_ms_per_step / 1e3
    if exposed_s >= step_s:
        return None
    # If the workers are the bottleneck, the time that a faster copy saves is spent waiting for the next batch.
    has_long_wait = (timing.data_wait_share or 0) >= PARTLY_DATA_BOUND_THRESHOLD and (timing.wait_s or 0) > exposed_s
    if has_workers and has_long_wait:
        return None
    subject = "The copy"
    if transfer.bytes_per_step:
        subject += f" of {format_bytes(transfer.bytes_per_step)}"
    if transfer.pinned is not None:
        subject += " from pinned memory" if transfer.pinned else " from pageable memory"
    return catalog.advise_transfer(transfer, on_gpu=on_gpu).create_finding(
        f"{subject} delays each step by {format_duration(exposed_s)} ({format_percent(exposed_s / step_s)}).",
        speedup=step_s / (step_s - exposed_s),
        location=transfer.location,
        gain=GainKind.AT_MOST,
    )
