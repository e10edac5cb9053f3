import ctypes
import functools
import sys
import threading

import pytest

from dldoctor.capture.sampling.frames import StackCapture, get_line_number
from dldoctor.capture.sampling.switch_interval import SwitchIntervalController


def create_selector(thread_id):
    return functools.partial({"id": thread_id}.get, "id")


def test_no_bytecode_between_sleep_and_capture():
    events = []
    on_capture = functools.partial(events.append, "capture")
    capture = StackCapture([create_selector(threading.get_ident())], on_capture)
    previous_profiler = sys.getprofile()

    sys.setprofile(lambda frame, event, _argument: event == "call" and events.append(frame.f_code.co_name))
    try:
        (stack,) = capture.run(0.001)
    finally:
        sys.setprofile(previous_profiler)

    assert events == ["run", "capture"]
    assert [frame.f_code.co_name for frame, _ in stack[:2]] == ["run", "test_no_bytecode_between_sleep_and_capture"]


def test_unselected_thread_reads_no_frames():
    capture = StackCapture([create_selector(None)])

    assert capture.run(0) == [[]]
    assert capture.innermost_frames == {}


@pytest.mark.skipif(sys.platform == "win32", reason="calls usleep")
def test_native_call_holding_gil_attributed_to_its_line():
    sleep_holding_gil = ctypes.PyDLL(None).usleep
    is_stopped = threading.Event()

    def run_job():
        while not is_stopped.is_set():
            sleep_holding_gil(20_000)
            sum(range(10))

    controller = SwitchIntervalController()
    thread = threading.Thread(target=run_job)
    thread.start()
    line_offsets = []
    controller.begin_sampling()
    try:
        for _ in range(10):
            (stack,) = StackCapture([create_selector(thread.ident)], controller.prevent_preemption).run(0.002)
            controller.allow_preemption()
            frame, offset = stack[0]
            line_offsets.append(get_line_number(frame.f_code, offset) - run_job.__code__.co_firstlineno)
    finally:
        controller.end_sampling()
        is_stopped.set()
        thread.join()

    # Under load, a request for the GIL can coincide with the microsecond between two native calls.
    assert line_offsets.count(2) >= 8
