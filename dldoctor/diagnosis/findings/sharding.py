"""Detect `unsharded-data` in a run or a log: ranks that read the same samples."""

from dataclasses import dataclass

from dldoctor.analysis.loops import Loop, get_loader_location
from dldoctor.analysis.run import RunAnalysis
from dldoctor.diagnosis.findings import catalog
from dldoctor.records.events import BatchStatistics, LoaderInfo, ModelInfo
from dldoctor.results import Finding, GainKind

_UNSHARDED_SAMPLERS = ("SequentialSampler", "RandomSampler", "WeightedRandomSampler")
# Relative tolerance between an epoch's sample count and the dataset size, for a rounded size and dropped batches.
_DATASET_SIZE_TOLERANCE = 0.1


@dataclass(frozen=True, kw_only=True)
class ShardingCheck:
    """A finding if the data is unsharded, or a note on what could be checked, or neither."""

    finding: Finding | None = None
    note: str | None = None


def detect_unsharded_data(analysis: RunAnalysis) -> ShardingCheck:
    """Detect data-parallel ranks that get the same batches, or that each iterate the whole dataset."""
    job = analysis.job
    loaders = [rank.source.loader.info for rank in job.ranks if rank.source]
    if len(loaders) < 2:
        return ShardingCheck()
    loader = loaders[0]
    if _have_same_batches(analysis.sources):
        evidence = f"All {job.world_size} ranks get the same batches."
    elif _have_same_dataset(loaders) and all(_iterates_whole_dataset(info) for info in loaders):
        evidence = f"All {job.world_size} ranks read the whole dataset of {loader.dataset_length:,} samples."
    else:
        return ShardingCheck()

    last_events = [rank.process.get_last_event(ModelInfo) for rank in job.ranks]
    models = [model for model in last_events if model]
    # Zero if no DistributedDataParallel model was detected.
    replica_count = min((model.replica_count or 0 for model in models), default=0)
    is_intentional = any(info.sampler_shards for info in loaders) and replica_count < job.world_size
    if any(model.is_model_parallel for model in models) or replica_count == 1 or is_intentional:
        return ShardingCheck()
    if not replica_count and not _are_replicas(models):
        return ShardingCheck(
            note=f"{evidence} That is correct for a model that is split across them. "
            "If each holds a copy of the model, shard the data."
        )
    advice = catalog.advise_sharding(
        has_sharding_sampler=loader.sampler_shards, is_stream=loader.streaming, lacks_ddp=not replica_count
    )
    finding = advice.create_finding(
        evidence,
        speedup=float(replica_count or job.world_size),
        location=get_loader_location(loader),
        gain=GainKind.PER_EPOCH,
    )
    return ShardingCheck(finding=finding)


def _are_replicas(models: list[ModelInfo]) -> bool:
    """Return whether `models` have identical parameters and use only the default process group."""
    digests = {model.parameters_digest for model in models}
    return len(digests) == 1 and all(model.process_group_count == 1 for model in models)


def _have_same_batches(sources: list[Loop]) -> bool:
    """Return whether most batch digests occur in all `sources`. A constant batch, as in synthetic data, is ignored."""
    if len(sources) < 2:
        return False
    digest_sets = []
    for source in sources:
        events = source.loader.get_worker_events(BatchStatistics)
        digest_sets.append({event.content_digest for event in events if event.content_digest is not None})
    common_count = len(set.intersection(*digest_sets))
    return common_count > 1 and common_count * 2 > min(len(digests) for digests in digest_sets)


def _have_same_dataset(loaders: list[LoaderInfo]) -> bool:
    return len({(loader.dataset_digest, loader.dataset_length) for loader in loaders}) == 1


def _iterates_whole_dataset(loader: LoaderInfo) -> bool:
    """Return whether an epoch of `loader` covers its dataset. This identifies ranks that shuffle differently."""
    # A dataset that references its rank may shard itself.
    if loader.dataset_references_rank or loader.sampler_shards or loader.sampler not in _UNSHARDED_SAMPLERS:
        return False
    if not loader.dataset_length or not loader.epoch_steps:
        return False
    return (loader.epoch_steps + 1) * (loader.batch_size or 1) > loader.dataset_length


def detect_log_unsharded_data(
    steps_per_epoch: int | None, *, gpu_count: int | None, batch_size: int | None, dataset_size: int | None
) -> ShardingCheck:
    """Detect an epoch of `steps_per_epoch` batches of `batch_size` per GPU that covers all of `dataset_size`."""
    if gpu_count == 1:
        return ShardingCheck()
    if not (gpu_count and batch_size and dataset_size):
        if not steps_per_epoch:
            return ShardingCheck()
        return ShardingCheck(note="With --gpus, --batch-size and --dataset-size, it checks that data is sharded.")
    if not steps_per_epoch:
        return ShardingCheck(note="Sharding was not checked: the log does not give the steps in an epoch.")

    sample_count = steps_per_epoch * batch_size
    epoch_size = f"{steps_per_epoch:,} steps of {batch_size:,} are {sample_count:,} samples"
    dataset_share = sample_count / dataset_size
    if abs(dataset_share - 1) <= _DATASET_SIZE_TOLERANCE:
        finding = catalog.advise_sharding(sharded_epoch_steps=round(steps_per_epoch / gpu_count)).create_finding(
            f"All {gpu_count} ranks read the whole dataset: {epoch_size} on each.",
            speedup=float(gpu_count),
            gain=GainKind.PER_EPOCH,
        )
        return ShardingCheck(finding=finding)
    if abs(dataset_share * gpu_count - 1) <= _DATASET_SIZE_TOLERANCE:
        return ShardingCheck(note=f"The data is sharded: {epoch_size}, one rank's shard.")
    return ShardingCheck(
        note=f"Sharding is unclear: {epoch_size}, neither the dataset nor one rank's shard. "
        "--batch-size is the batch size per GPU."
    )
