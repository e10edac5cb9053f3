"""Choose the interval between stack samples so that sampling stays within a CPU budget."""

import math

# The sampler may use this share of a core at the reference age. A younger run gets more, because a short run needs
# its samples early. An older run gets less in proportion to its age, which keeps the margin of error constant.
_REFERENCE_AGE_S = 10.0
_REFERENCE_CPU_SHARE = 0.005
_MIN_AGE_S = 0.25
# Up to this many workers each get the whole budget. More workers share it, since their samples are pooled.
_FULL_BUDGET_WORKERS = 2
_MIN_INTERVAL_S = 0.0012
_MAX_INTERVAL_S = 1.0
# The first samples resolve new stacks and cost far more than later ones, so the mean starts from a prior.
_PRIOR_COST_S = 1e-4
_PRIOR_WAKEUP_COUNT = 50
# If fewer wakeups than this share find a batch in progress, the stages matter little and the budget shrinks.
_FULL_BUDGET_HIT_SHARE = 0.3
# Until the reference age, a process that fetches for more than this share of the time gets more than the budget. The
# wakeups between its batches do not delay them, and a short run would otherwise have too few samples.
_EARLY_FULL_BUDGET_HIT_SHARE = 0.12


class SamplingSchedule:
    """The schedule of one process, which is one of `worker_count` that fetch batches."""

    def __init__(self, worker_count: int) -> None:
        self._budget_factor = min(math.sqrt(_FULL_BUDGET_WORKERS / worker_count), 1)
        self._wakeup_count = 0
        self._hit_count = 0

    def count_wakeup(self, is_hit: bool) -> None:
        """Count a wakeup of the sampler. `is_hit` says whether it found a batch in progress."""
        self._wakeup_count += 1
        self._hit_count += is_hit

    def compute_interval_s(self, age_s: float, cpu_s: float) -> float:
        """Return the mean time until the next sample, for a run of `age_s` whose sampler has used `cpu_s`."""
        age_ratio = _REFERENCE_AGE_S / max(age_s, _MIN_AGE_S)
        cpu_share = _REFERENCE_CPU_SHARE * min(age_ratio, math.sqrt(age_ratio)) * self._budget_factor
        hit_share = (self._hit_count + 2) / (self._wakeup_count + 4)
        if age_s < _REFERENCE_AGE_S:
            cpu_share *= min((hit_share / _EARLY_FULL_BUDGET_HIT_SHARE) ** 2, 1 / hit_share)
        else:
            cpu_share *= min(hit_share / _FULL_BUDGET_HIT_SHARE, 1)
        cost_s = (cpu_s + _PRIOR_COST_S * _PRIOR_WAKEUP_COUNT) / (self._wakeup_count + _PRIOR_WAKEUP_COUNT)
        return min(max(cost_s / cpu_share, _MIN_INTERVAL_S), _MAX_INTERVAL_S)
