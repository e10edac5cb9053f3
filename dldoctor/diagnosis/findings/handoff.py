"""Detect `slow-handoff` in a run or an attached job: an expensive worker-to-main-process transfer."""

import re
from dataclasses import dataclass, replace

from dldoctor.analysis.breakdown import format_operand
from dldoctor.analysis.calibration import compute_trimmed_mean
from dldoctor.analysis.intervals import compute_gap_seconds, compute_interval_breakdown
from dldoctor.analysis.loops import Loop, get_loader_location
from dldoctor.analysis.workload import WorkloadSummary, infer_image_shape
from dldoctor.diagnosis.findings import catalog
from dldoctor.diagnosis.findings.context import AttachContext, Detection, RunContext
from dldoctor.diagnosis.findings.costs import join_stack_names
from dldoctor.diagnosis.findings.lines import describe_top_line
from dldoctor.formatting import format_bytes, format_count, format_duration, format_percent
from dldoctor.records import tables
from dldoctor.records.stack import Operand, Stage
from dldoctor.results import Finding, GainKind

_TENSOR_COUNT_THRESHOLD = 16
_MERGED_TENSOR_COUNT = 4
_LARGE_BATCH_BYTES = 2e6
_MAX_CPU_S_PER_TENSOR = 1e-3
_UNPICKLING_THRESHOLD_S = 2e-3
# Share of the transfer time that remains when tensors replace pickled data, and with a smaller dtype.
_TENSOR_REMAINING_SHARE = 0.25
_SMALLER_DTYPE_REMAINING_SHARE = 0.5
# If more of collate's time than this is copying, a smaller batch speeds up collate too.
_COLLATE_COPY_THRESHOLD = 0.5
_MIN_ATTACH_RECEIVE_SHARE = 0.1
_MIN_GAP_S = 5e-4
_SNAPSHOT_NAME = re.compile(r"state_dict|stateful_dataloader")
_SNAPSHOT_SHARE_THRESHOLD = 0.5


@dataclass(frozen=True)
class _HandoffCause:
    description: str
    advice: catalog.Advice
    remaining_share: float
    """Share of the transfer time that remains after the fix."""
    reduces_batch_bytes: bool = False


def detect_slow_handoff(context: RunContext) -> Detection | None:
    """Detect the larger of two costs: a worker's work after the fetch, and the transfer of the batch itself."""
    source = context.analysis.source
    if not context.pipeline.worker_count or context.workload is None or source is None:
        return None
    gap_s = compute_gap_seconds(source)
    cause = _classify_batch(context, context.workload)
    detections = [_detect_slow_batch(context, cause, gap_s)] if cause else []
    if gap_s > _MIN_GAP_S:
        has_small_batches = cause is None or cause.advice is catalog.SEND_FEW_TENSORS
        detections.append(_detect_slow_gap(context, source, gap_s, has_small_batches))
    return max(detections, key=lambda detection: detection.finding.speedup or 0, default=None)


def _detect_slow_gap(context: RunContext, source: Loop, gap_s: float, has_small_batches: bool) -> Detection:
    """Report the `gap_s` seconds that a worker of `source` spends between fetching a batch and sending it."""
    pipeline = context.pipeline
    breakdown = compute_interval_breakdown(source, tables.GAPS)
    snapshot_costs = [cost for cost in breakdown.costs if _SNAPSHOT_NAME.search(join_stack_names(cost))]
    fixed_pipeline = replace(pipeline, send_s=max(pipeline.send_s - gap_s, 0))
    if breakdown.compute_share(snapshot_costs) > _SNAPSHOT_SHARE_THRESHOLD:
        advice = catalog.SNAPSHOT_LESS_OFTEN
        evidence = f"Snapshots of the dataset's state take a worker {format_duration(gap_s)} per batch."
        if has_small_batches:  # The loop's time in next() is then spent receiving and merging the snapshots.
            fixed_pipeline = replace(pipeline, send_s=0, receive_s=0, gil_wait_s=0, pin_thread_s=0, serial_s=0)
    else:
        advice = catalog.REDUCE_WORK_AFTER_FETCH
        evidence = f"A worker spends {format_duration(gap_s)} between building a batch and sending it."
    line_sentence, location = describe_top_line(breakdown)
    finding = advice.create_finding(
        evidence + line_sentence,
        speedup=context.predict_speedup(fixed_pipeline),
        location=location or get_loader_location(context.loader_info),
        gain=GainKind.AT_MOST,
    )
    return Detection(finding)


def _detect_slow_batch(context: RunContext, cause: _HandoffCause, gap_s: float) -> Detection:
    """Report a batch that is slow to send, receive or pin. `gap_s` is the part of `send_s` that is not the batch's."""
    pipeline = context.pipeline
    send_s = max(pipeline.send_s - gap_s, 0)
    handoff_s = send_s + pipeline.receive_s + pipeline.gil_wait_s + pipeline.pin_thread_s
    copy_share = context.estimate_collate_copy_share() if cause.reduces_batch_bytes else 0
    collate_costs = context.get_costs(Stage.COLLATE) if copy_share > _COLLATE_COPY_THRESHOLD else []
    base_pipeline = pipeline
    if collate_costs:
        handoff_s += copy_share * float(context.analysis.batches["collate"].mean())
        savings = dict.fromkeys(collate_costs, copy_share * (1 - cause.remaining_share))
        base_pipeline = context.analysis.apply_savings(savings.items())
    fixed_pipeline = replace(
        base_pipeline,
        send_s=gap_s + send_s * cause.remaining_share,
        receive_s=pipeline.receive_s * cause.remaining_share,
        gil_wait_s=pipeline.gil_wait_s * cause.remaining_share,
        pin_thread_s=pipeline.pin_thread_s * cause.remaining_share,
    )
    finding = cause.advice.create_finding(
        f"Transferring a batch from the worker to the main process takes {format_duration(handoff_s)}: "
        f"it is {cause.description}.",
        speedup=context.predict_speedup(fixed_pipeline),
    )
    return Detection(finding, collate_costs)


def _classify_batch(context: RunContext, workload: WorkloadSummary) -> _HandoffCause | None:
    """Return what makes the batches of `workload` slow to transfer, or None."""
    if workload.tensor_count >= _TENSOR_COUNT_THRESHOLD:
        description = f"{format_count(workload.tensor_count, 'tensor')}, each in a separate shared memory segment"
        return _HandoffCause(description, catalog.MERGE_TENSORS, _MERGED_TENSOR_COUNT / workload.tensor_count)
    array = workload.largest_array
    description = format_bytes(workload.batch_bytes)
    if array:
        description += f", mostly {format_operand(Operand(array.shape, array.dtype))}"
    if workload.numpy_bytes >= _LARGE_BATCH_BYTES:
        description += ", as NumPy arrays that go through a pipe"
        return _HandoffCause(description, catalog.RETURN_TENSORS, _TENSOR_REMAINING_SHARE)
    if array and workload.batch_bytes >= _LARGE_BATCH_BYTES:
        value_bytes = catalog.FLOAT_DTYPE_BYTES.get(array.dtype)
        if value_bytes and infer_image_shape(array.shape):
            return _HandoffCause(description, catalog.SEND_UINT8, 1 / value_bytes, reduces_batch_bytes=True)
        return _HandoffCause(
            description, catalog.SEND_FEWER_BYTES, _SMALLER_DTYPE_REMAINING_SHARE, reduces_batch_bytes=True
        )
    if _estimate_unpickling_s(context, workload.tensor_count) > _UNPICKLING_THRESHOLD_S:
        return _HandoffCause("Python objects that must be pickled", catalog.SEND_FEW_TENSORS, _TENSOR_REMAINING_SHARE)
    return None


def _estimate_unpickling_s(context: RunContext, tensor_count: float) -> float:
    """Estimate the seconds per batch spent unpickling anything but its `tensor_count` tensors.

    This uses CPU time, because a receive also waits for a worker that holds its GIL.
    """
    source = context.analysis.source
    cpu_s = compute_trimmed_mean(source.loader.get_rows(tables.RECEIVES), "cpu") if source else None
    return (cpu_s or 0) - tensor_count * _MAX_CPU_S_PER_TENSOR


def detect_attach_slow_handoff(context: AttachContext) -> Finding | None:
    """Detect an attached loop that was often sampled while unpickling a batch."""
    receive_share = context.loop.receive_sample_count / len(context.loop.waiting)
    if receive_share < _MIN_ATTACH_RECEIVE_SHARE:
        return None
    return catalog.SEND_FEW_TENSORS.create_finding(
        f"The loop spends {format_percent(receive_share)} of its time receiving batches that are already built.",
        speedup=context.estimate_speedup(receive_share),
        gain=GainKind.AT_MOST,
    )
