"""The advice for a blocked process, and the live hang warning."""

import pytest

from dldoctor.diagnosis.hang_messages import format_hang_advice, format_live_warning
from dldoctor.records.events import HangContext, HangDetected, LoaderInfo, WorkerState
from dldoctor.records.stack import Frame, Stack
from tests.helpers.factories import START_TIME, make_stack


@pytest.mark.parametrize(
    ("callee", "holds_gil", "expected_term"),
    [
        ("av.open.decode.to_ndarray", False, "threads=1"),
        ("builtins.dict", True, "container"),
        ("decord.VideoReader.get_batch", False, "decord"),
        ("cv2.VideoCapture.read", False, "OpenCV"),
    ],
)
@pytest.mark.parametrize(
    ("forked", "on_lock", "is_deadlock"), [(True, True, True), (False, True, False), (True, False, False)]
)
def test_advice_known_deadlock(callee, holds_gil, expected_term, forked, on_lock, is_deadlock):
    state = WorkerState(pid=1, stack=make_stack(callee), on_lock=on_lock, holds_gil=holds_gil)
    advice = format_hang_advice(state, HangContext(forked=forked, pyav_in_parent=True))

    assert (expected_term in advice) is is_deadlock


@pytest.mark.parametrize(
    ("context", "expected_term"),
    [
        (HangContext(shared_memory=(63_000_000, 64_000_000)), "64.0 MB"),
        (HangContext(shared_memory=(0, 64_000_000)), "stderr"),
        (HangContext(workers_unmonitored=True), "num_workers=0"),
    ],
)
def test_advice_waiting_on_result_queue(context, expected_term):
    stack = Stack(frames=(Frame("multiprocessing.queues", "get", "/lib/python3.14/queues.py", 1),))
    state = WorkerState(pid=1, is_worker=False, is_fetching=False, stack=stack)

    assert expected_term in format_hang_advice(state, context)


def test_live_warning_escapes_control_characters():
    hang = HangDetected(
        timestamp=START_TIME + 10,
        request_time=START_TIME,
        loader_id=0,
        max_previous_wait_s=0.1,
        blocked_processes=[WorkerState(pid=9, worker=0, index="7", file="\x1b[2J\n.mp4")],
        context=HangContext(),
    )
    warning = format_live_warning(hang, LoaderInfo(timestamp=START_TIME, loader_id=0, name="Clips"))

    assert "\x1b" not in warning
    assert "\\x1b[2J\\n.mp4" in warning
