"""Thread states parsed from /proc/PID/task/TID/syscall."""

import platform
from types import SimpleNamespace

import pytest

from dldoctor.records.tables import ThreadState
from dldoctor.system.procfs import read_thread_state

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="system call numbers vary by architecture")
PAGE_FAULT = "-1 0x7ffd"
READ_SYSCALL = "0 0x3"


def create_syscall_file(content):
    return SimpleNamespace(read_fields=content.encode().split)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("running", ThreadState.RUNNING),
        (READ_SYSCALL, ThreadState.IN_IO),
        ("230 0x1", ThreadState.ASLEEP),
        ("202 0x7f", ThreadState.WAITING),
        ("", ThreadState.UNKNOWN),
        (PAGE_FAULT, ThreadState.IN_IO),
    ],
)
def test_thread_state(content, expected):
    assert read_thread_state(create_syscall_file(content)) == expected


@pytest.mark.parametrize(
    ("content", "expected"), [(PAGE_FAULT, ThreadState.WAITING), (READ_SYSCALL, ThreadState.IN_IO)]
)
def test_thread_state_page_fault_override(content, expected):
    assert read_thread_state(create_syscall_file(content), page_fault_state=ThreadState.WAITING) == expected
