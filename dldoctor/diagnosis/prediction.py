"""Predict a recorded job's throughput under other settings, with the model that also estimates findings' speedups."""

import math
from dataclasses import dataclass, field, replace

from msgspec import Struct

from dldoctor.analysis.calibration import set_worker_count
from dldoctor.analysis.run import RunAnalysis, compute_worker_curve, select_worker_count
from dldoctor.analysis.simulation import Pipeline
from dldoctor.diagnosis import planning, prediction_messages
from dldoctor.diagnosis.planning import BatchScaling, Plan, TrainingConfig
from dldoctor.diagnosis.prediction_messages import Assumptions, HostLayout
from dldoctor.diagnosis.verdict import compute_verdict
from dldoctor.errors import InputError
from dldoctor.results import Diagnosis, Verdict

# A single-host job is assumed to grow to this many ranks before it needs a second host.
_GPUS_PER_HOST = 8
# Above this ratio of blocked to running time, the prediction depends on storage latency.
_STORAGE_DEPENDENCE_THRESHOLD = 0.2
_COMPUTE_KEY = "compute"


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """The options of `dldoctor whatif`. The field names match its argparse destinations; None means as recorded."""

    workers: int | None = None
    cores: float | None = None
    faster: dict[str, float] = field(default_factory=dict)
    """Speedup factors, by stage name or "compute"."""
    gpus: int | None = None
    batch_size: int | None = None
    epochs: float | None = None
    samples: float | None = None
    gpu_hour_cost: float | None = None

    @property
    def changes_job(self) -> bool:
        return bool(self.workers is not None or self.cores or self.faster or self.gpus or self.batch_size)


class Throughput(Struct, frozen=True, kw_only=True):
    workers: int
    step_s: float
    epoch_s: float | None
    samples_per_s: float
    data_wait_share: float
    verdict: Verdict


class WorkerCount(Struct, frozen=True):
    """A point on the curve of step time by worker count."""

    workers: int
    step_s: float


class BatchAdvice(Struct, frozen=True, kw_only=True):
    """The effect of a different rank count or batch size on the global batch. See BatchScaling."""

    global_batch: int
    recorded_global_batch: int
    accumulation: int
    """The gradient accumulation steps of the recorded job."""
    batch_size_to_keep: int | None
    accumulation_to_keep: int | None
    learning_rate_factor: float
    peak_memory_bytes: int | None
    """An upper bound, which assumes that all GPU memory grows with the batch."""
    fits: bool | None
    advice: list[str]


class Prediction(Throughput, frozen=True, kw_only=True):
    """The result of `dldoctor whatif`. Its fields are the JSON contract."""

    name: str
    changed: bool
    speedup: float
    """The ratio of samples per second."""
    recorded: Throughput
    curve: list[WorkerCount]
    best_workers: int
    batch: BatchAdvice | None
    plans: list[Plan]
    extrapolated: bool
    assumptions: list[str]


def predict_scenario(analysis: RunAnalysis, diagnosis: Diagnosis, scenario: Scenario) -> Prediction:
    """Predict the run of `analysis` and `diagnosis` under `scenario`. Raise InputError if it lacks the records."""
    recorded_pipeline = analysis.pipeline
    if recorded_pipeline is None:
        raise InputError(f"{diagnosis.name} has no DataLoader batches to simulate")
    job = analysis.job
    recorded_config = planning.get_recorded_config(analysis)
    is_sharded = not planning.get_duplication_factor(diagnosis)
    config = recorded_config.rescale(scenario.gpus, scenario.batch_size, is_sharded)
    layout = _infer_host_layout(analysis, config.rank_count, scenario.cores)

    pipeline = _speed_up_stages(analysis, recorded_pipeline, scenario.faster)
    pipeline = _apply_config(pipeline, recorded_config, config)
    pipeline = replace(
        pipeline,
        compute=pipeline.compute / scenario.faster.get(_COMPUTE_KEY, 1),
        cores=layout.cores_per_host / layout.ranks_per_host,
        external_cores=pipeline.external_cores * analysis.cpu_usage.local_rank_count / layout.ranks_per_host,
    )
    if scenario.workers is not None:
        pipeline = set_worker_count(pipeline, scenario.workers)

    recorded = _compute_throughput(recorded_pipeline, recorded_config, job.step_s, job.step_s - job.wait_s)
    predicted = recorded
    if scenario.changes_job:
        predicted = _compute_throughput(pipeline, config, pipeline.step_s, float(pipeline.compute.mean()))
    curve = compute_worker_curve(pipeline) | {predicted.workers: predicted.step_s}

    batch_advice = None
    if scenario.gpus or scenario.batch_size:
        batch_advice = _create_batch_advice(planning.compute_batch_scaling(recorded_config, config, diagnosis.gpu))
    plans = _create_plans(diagnosis, scenario, recorded, predicted, job.world_size)
    assumptions = Assumptions(
        speeds_up_stages=bool(scenario.faster),
        scales_batch=config.batch_size != recorded_config.batch_size,
        new_layout=layout if config.rank_count != recorded_config.rank_count else None,
        sets_cores=bool(scenario.cores),
        estimates_ipc=scenario.workers is not None and not recorded_pipeline.worker_count,
        depends_on_storage=bool(pipeline.blocked.sum() > _STORAGE_DEPENDENCE_THRESHOLD * pipeline.running.sum()),
        plans_full_run=bool(plans),
    )
    return Prediction(
        workers=predicted.workers,
        step_s=predicted.step_s,
        epoch_s=predicted.epoch_s,
        samples_per_s=predicted.samples_per_s,
        data_wait_share=predicted.data_wait_share,
        verdict=predicted.verdict,
        name=diagnosis.name,
        changed=scenario.changes_job,
        speedup=predicted.samples_per_s / recorded.samples_per_s,
        recorded=recorded,
        curve=[WorkerCount(workers, step_s) for workers, step_s in curve.items()],
        best_workers=select_worker_count(pipeline, curve),
        batch=batch_advice,
        plans=plans,
        extrapolated=config != recorded_config or layout.cores_per_host > analysis.cpu_usage.cores,
        assumptions=prediction_messages.format_assumptions(assumptions),
    )


def _infer_host_layout(analysis: RunAnalysis, rank_count: int, cores: float | None) -> HostLayout:
    """Place `rank_count` ranks on hosts like the recorded ones, with `cores` cores each if given."""
    ranks_per_host = analysis.cpu_usage.local_rank_count
    if analysis.job.world_size <= ranks_per_host:
        ranks_per_host = max(ranks_per_host, _GPUS_PER_HOST)
    return HostLayout(
        rank_count=rank_count,
        ranks_per_host=min(ranks_per_host, rank_count),
        cores_per_host=cores or analysis.cpu_usage.cores,
    )


def _speed_up_stages(analysis: RunAnalysis, pipeline: Pipeline, speedups: dict[str, float]) -> Pipeline:
    """Return `pipeline`, the recorded one of `analysis`, with each loading stage in `speedups` made faster."""
    stages = speedups.keys() - {_COMPUTE_KEY}
    if not stages:
        return pipeline
    if analysis.breakdown is None:
        raise InputError("this run's stages were not measured; only --faster compute=K can be predicted")
    costs = [cost for cost in analysis.breakdown.costs if cost.stage in stages]
    return analysis.apply_savings((cost, 1 - 1 / speedups[cost.stage]) for cost in costs)


def _apply_config(pipeline: Pipeline, recorded: TrainingConfig, requested: TrainingConfig) -> Pipeline:
    """Scale the per-batch costs and the epoch length of `pipeline` from `recorded` to `requested`."""
    batch_ratio = requested.batch_size / recorded.batch_size
    epoch_steps = pipeline.epoch_steps
    if recorded.epoch_steps and requested.epoch_steps and pipeline.epoch_count > 1:
        epoch_steps = math.ceil(epoch_steps * requested.epoch_steps / recorded.epoch_steps)
    return replace(
        pipeline.scale_batch_costs(batch_ratio, batch_ratio),
        compute=pipeline.compute * batch_ratio,
        send_s=pipeline.send_s * batch_ratio,
        receive_s=pipeline.receive_s * batch_ratio,
        pin_thread_s=pipeline.pin_thread_s * batch_ratio,
        epoch_steps=epoch_steps,
    )


def _compute_throughput(pipeline: Pipeline, config: TrainingConfig, step_s: float, compute_s: float) -> Throughput:
    data_wait_share = max(1 - compute_s / step_s, 0)
    return Throughput(
        workers=pipeline.worker_count,
        step_s=step_s,
        epoch_s=pipeline.predict_epoch_s(config.epoch_steps) if config.epoch_steps else None,
        samples_per_s=config.batch_size * config.rank_count / step_s,
        data_wait_share=data_wait_share,
        verdict=compute_verdict(data_wait_share),
    )


def _create_batch_advice(scaling: BatchScaling) -> BatchAdvice:
    return BatchAdvice(
        global_batch=scaling.requested.global_batch_size,
        recorded_global_batch=scaling.recorded.global_batch_size,
        accumulation=scaling.requested.accumulation_steps,
        batch_size_to_keep=scaling.batch_size_to_keep,
        accumulation_to_keep=scaling.accumulation_to_keep,
        learning_rate_factor=scaling.learning_rate_factor,
        peak_memory_bytes=scaling.requested_memory.peak_bytes,
        fits=scaling.requested_memory.fits,
        advice=prediction_messages.format_batch_advice(scaling),
    )


def _create_plans(
    diagnosis: Diagnosis, scenario: Scenario, recorded: Throughput, predicted: Throughput, world_size: int
) -> list[Plan]:
    """Plan a full run as recorded on `world_size` ranks, under `scenario`, and with the top fixes of `diagnosis`."""
    if not (scenario.epochs or scenario.samples):
        return []
    uses_gpus = diagnosis.gpu or scenario.gpus or scenario.gpu_hour_cost
    recorded_gpu_count = world_size if uses_gpus else None

    def plan_run(name: str, throughput: Throughput, gpu_count: int | None) -> Plan:
        wall_s = _compute_run_seconds(scenario, throughput)
        return planning.create_plan(name, wall_s, throughput.data_wait_share, gpu_count, scenario.gpu_hour_cost)

    baseline = plan_run(prediction_messages.RECORDED_PLAN_NAME, recorded, recorded_gpu_count)
    plans = [baseline]
    if scenario.changes_job:
        plans.append(plan_run(prediction_messages.REQUESTED_PLAN_NAME, predicted, scenario.gpus or recorded_gpu_count))
    if fixes := planning.estimate_fixes(diagnosis, by_epochs=not scenario.samples):
        name = prediction_messages.format_fixed_plan_name(fixes)
        plans.append(planning.create_fixed_plan(name, baseline, fixes, recorded_gpu_count, scenario.gpu_hour_cost))
    return plans


def _compute_run_seconds(scenario: Scenario, throughput: Throughput) -> float:
    """Return the seconds that `scenario.samples` or `scenario.epochs` take at `throughput`."""
    if scenario.samples:
        return scenario.samples / throughput.samples_per_s
    if scenario.epochs and throughput.epoch_s:
        return scenario.epochs * throughput.epoch_s
    raise InputError("this loader has no length and no epoch ended; pass --samples instead of --epochs")
