"""Permission errors for each restriction on tracing."""

import os

import psutil
import pytest

from dldoctor.sources.attach import py_spy


@pytest.mark.skipif(not hasattr(os, "geteuid"), reason="needs POSIX user IDs")
@pytest.mark.parametrize(
    ("ptrace_scope", "user_id", "expected"),
    [
        ("1", 1000, 'sudo env "PATH=$PATH" dldoctor attach 7'),
        ("3", 0, "ptrace_scope=3"),
        ("0", 0, "SYS_PTRACE"),
    ],
)
def test_permission_error_message(monkeypatch, tmp_path, ptrace_scope, user_id, expected):
    scope_path = tmp_path / "ptrace_scope"
    scope_path.write_text(f"{ptrace_scope}\n")
    monkeypatch.setattr(py_spy, "_PTRACE_SCOPE_PATH", scope_path)
    monkeypatch.setattr(py_spy, "_CONTAINER_MARKER_PATHS", ())
    monkeypatch.setattr(os, "geteuid", lambda: user_id)

    assert expected in str(py_spy.create_permission_error(psutil.Process(), "dldoctor attach 7"))
