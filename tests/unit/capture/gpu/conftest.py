"""Provide training loops on a simulated GPU."""

import gc

import pytest

from dldoctor.capture import torch_internals
from dldoctor.capture.config import RUN_CONFIG_VARIABLE, RunConfig
from tests.helpers.simulated_device import SimulatedJob


@pytest.fixture
def create_job(tmp_path, monkeypatch):
    """Return a function that creates the test's SimulatedJob, with a step limit and environment `variables`."""
    jobs = []

    def create_job(max_steps=None, **variables):
        if max_steps:
            variables[RUN_CONFIG_VARIABLE] = RunConfig("", max_steps).to_json()
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        jobs.append(SimulatedJob(tmp_path / "run", monkeypatch))
        return jobs[-1]

    monkeypatch.delenv("DLDOCTOR_GPU_TRACE", raising=False)
    gc.freeze()  # Hides other tests' profilers from the heap scan, and makes it fast.
    yield create_job
    gc.unfreeze()
    for job in jobs:
        job.close()
    assert not torch_internals.is_profiler_enabled()


@pytest.fixture
def job(create_job):
    return create_job()


@pytest.fixture
def untraced_job(create_job):
    return create_job(DLDOCTOR_GPU_TRACE="0")
