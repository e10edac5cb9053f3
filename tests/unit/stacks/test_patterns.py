"""Module name predicates."""

import pytest

from dldoctor.stacks.patterns import is_idle_frame, is_internal_module, is_thread_wait


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        ("dldoctor.api", True),
        ("dldoctor.capture.guard", True),
        ("dldoctor.records.tables", True),
        ("dldoctor.video", False),
        ("dldoctor.video.backends", False),
        ("dldoctor.demo.train", False),
        ("dldoctor_plugin.hooks", False),
    ],
)
def test_internal_module(module, expected):
    assert is_internal_module(module) is expected


@pytest.mark.parametrize(("module", "expected"), [("concurrent.futures._base", True), ("selectors", False)])
def test_thread_wait(module, expected):
    assert is_thread_wait(module) is expected


@pytest.mark.parametrize(
    ("module", "function", "expected"),
    [
        ("threading", "wait", True),
        ("selectors", "select", True),
        ("socket", "accept", True),
        ("socket", "readinto", False),
        ("concurrent.futures.thread", "_worker", True),
        ("concurrent.futures.thread", "run", False),
        ("train", "wait", False),
    ],
)
def test_idle_frame(module, function, expected):
    assert is_idle_frame(module, function) is expected
