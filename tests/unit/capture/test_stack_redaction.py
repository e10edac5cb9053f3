"""Secrets in the live frames of a thread that waits for a subprocess."""

import subprocess
import sys
import threading

import msgspec

from dldoctor.capture.sampling.frames import get_frame_offsets
from dldoctor.capture.sampling.stack_recorder import StackRecorder


def record_caller_stack(_argument):
    events = []
    recorder = StackRecorder(events.append)
    recorder.identify_stack(get_frame_offsets(sys._getframe(1))[:1], threading.get_ident(), None)
    recorder.write_definitions()
    return events[0].stack


def test_command_and_source_are_redacted():
    with subprocess.Popen("AUTH='Bearer FAKE0TOKEN' true", shell=True, stdout=subprocess.PIPE) as process:
        stack = record_caller_stack((process.stdout, "Bearer FAKE0TOKEN"))

    assert stack.command == "true"
    assert stack.source == 'stack = record_caller_stack((process.stdout, "***"))'
    assert b"FAKE0TOKEN" not in msgspec.json.encode(stack)
