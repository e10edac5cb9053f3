"""Select the processes of a job's latest attempt. An elastic launcher restarts all ranks into the same run."""

from dldoctor.analysis.loops import Rank
from dldoctor.records.events import ProcessExited


def select_latest_attempt(candidates: list[Rank]) -> list[Rank]:
    """Return `candidates` without those that were started before the last restart."""
    trainers = sorted((rank for rank in candidates if rank.loop.is_training), key=_get_create_time)
    if not trainers:
        return candidates
    latest = trainers[-1]
    trainers = [rank for rank in trainers if rank.process.info.script == latest.process.info.script]
    latest_by_number = {rank.process.rank: rank for rank in trainers}
    replaced_times = []
    for rank in trainers:
        has_same_size = rank.process.world_size == latest.process.world_size
        if _is_replaced(rank, latest_by_number[rank.process.rank] if has_same_size else latest):
            replaced_times.append(_get_create_time(rank))
    if not replaced_times:
        return candidates
    # The ranks of one attempt start together, so the midpoint separates two attempts despite the hosts' clock skew.
    restart_time = (max(replaced_times) + _get_create_time(latest)) / 2
    return [rank for rank in candidates if _get_create_time(rank) > restart_time]


def _get_create_time(rank: Rank) -> float:
    return rank.process.info.create_time


def _is_replaced(rank: Rank, successor: Rank) -> bool:
    """Return whether `successor` is a restart of `rank`. A rank may exit normally when its peer fails."""
    process = rank.process
    recorded_s = max(rank.loop.steps.delivery_time[-1] - process.info.timestamp, 0)
    if process.is_running or _get_create_time(successor) <= _get_create_time(rank) + recorded_s:
        return False
    exit_event = process.get_last_event(ProcessExited)
    is_distributed = min(process.world_size, successor.process.world_size) > 1
    return is_distributed or exit_event is None or exit_event.error is not None
