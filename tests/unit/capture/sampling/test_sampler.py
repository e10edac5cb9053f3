import functools
import queue
import sys
from time import perf_counter
from types import SimpleNamespace

import pytest

from dldoctor.capture.sampling import sampler as sampler_module
from dldoctor.capture.sampling.sampler import Sampler

TIMEOUT_S = 60


class FakeTarget:
    def __init__(self, error=None):
        self.samples = queue.SimpleQueue()
        self._error = error

    def inspect_stack(self, _thread, stack, _other_threads):
        if self._error:
            raise self._error
        function_name = stack[0][0].f_code.co_name
        return lambda interval_s, _missed_s: self.samples.put((function_name, interval_s))


@pytest.fixture
def thread_exits(monkeypatch):
    """Return a queue that receives an item when a sampler thread exits, which it does as soon as it is idle."""
    exits = queue.SimpleQueue()
    start_thread = sampler_module.start_background_thread

    def start_observed_thread(function):
        start_thread(lambda: exits.put(function()))

    monkeypatch.setattr(sampler_module, "_IDLE_TIMEOUT_S", 0)
    monkeypatch.setattr(sampler_module, "start_background_thread", start_observed_thread)
    return exits


def wait_for_sample(target):
    while (sample := target.samples.get(timeout=TIMEOUT_S))[0] != "wait_for_sample":
        pass
    return sample


def test_sampler_restarts_after_idle_and_restores_switch_interval(thread_exits):
    expected_interval_s = sys.getswitchinterval()
    sampler = Sampler()
    thread = sampler.get_current_thread()

    for _ in range(2):
        target = FakeTarget()
        sampler.begin(thread, target)
        _, interval_s = wait_for_sample(target)
        sampler.end(thread, perf_counter())
        thread_exits.get(timeout=TIMEOUT_S)

        assert interval_s > 0
        assert sys.getswitchinterval() == expected_interval_s


@pytest.mark.parametrize("is_sampled_afterwards", [False, True])
def test_interval_that_job_sets_during_sampling_is_kept(thread_exits, request, is_sampled_afterwards):
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    sampler = Sampler()
    thread = sampler.get_current_thread()
    target = FakeTarget()

    sampler.begin(thread, target)
    sys.setswitchinterval(0.002)
    if is_sampled_afterwards:
        wait_for_sample(target)
    sampler.end(thread, perf_counter())
    thread_exits.get(timeout=TIMEOUT_S)

    assert sys.getswitchinterval() == pytest.approx(0.002)


def test_switch_interval_is_restored_at_deadline_without_end(thread_exits):
    expected_interval_s = sys.getswitchinterval()
    sampler = Sampler()
    thread = sampler.get_current_thread()
    intervals = queue.SimpleQueue()
    target = SimpleNamespace(inspect_stack=lambda *_: lambda *_: intervals.put(sys.getswitchinterval()))

    sampler.begin(thread, target, short_interval_deadline=0)
    first_interval_s, second_interval_s = intervals.get(timeout=TIMEOUT_S), intervals.get(timeout=TIMEOUT_S)
    sampler.end(thread, perf_counter())
    thread_exits.get(timeout=TIMEOUT_S)

    assert first_interval_s < expected_interval_s
    assert second_interval_s == expected_interval_s


def test_target_error_stops_sampling_with_warning(thread_exits, warning_topics):
    expected_interval_s = sys.getswitchinterval()
    sampler = Sampler()
    thread = sampler.get_current_thread()

    sampler.begin(thread, FakeTarget(RuntimeError()))
    thread_exits.get(timeout=TIMEOUT_S)
    sampler.end(thread, perf_counter())

    assert warning_topics == {"stack sampling"}
    assert sys.getswitchinterval() == expected_interval_s
