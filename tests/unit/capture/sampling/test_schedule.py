import pytest

from dldoctor.capture.sampling.schedule import SamplingSchedule

WAKEUP_COUNT = 1000


def compute_interval_s(hit_period, age_s):
    schedule = SamplingSchedule(worker_count=1)
    for index in range(WAKEUP_COUNT):
        schedule.count_wakeup(is_hit=index % hit_period == 0)
    return schedule.compute_interval_s(age_s, cpu_s=WAKEUP_COUNT * 2e-4)


def test_short_run_gets_equal_sample_rate_when_fetching_part_of_the_time():
    assert compute_interval_s(4, age_s=5) * 4 == pytest.approx(compute_interval_s(1, age_s=5), rel=0.02)


@pytest.mark.parametrize(("hit_period", "age_s"), [(100, 5), (100, 60), (4, 60)])
def test_rare_hits_or_old_run_get_no_extra_budget(hit_period, age_s):
    assert compute_interval_s(hit_period, age_s) > compute_interval_s(1, age_s)
