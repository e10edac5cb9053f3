"""`dldoctor run` with a run directory whose I/O blocks."""

import tempfile
import threading

import pytest

from dldoctor import launcher, reporting
from dldoctor.cli import main, run

JOB_EXIT_CODE = 7


@pytest.fixture
def block_until_teardown():
    is_finished = threading.Event()
    yield lambda *_: is_finished.wait()
    is_finished.set()


def test_hung_directory_does_not_block_job(tmp_path, monkeypatch, capsys, block_until_teardown):
    configs = []

    def run_job(_command, config):
        configs.append(config)
        return JOB_EXIT_CODE

    monkeypatch.delenv("DLDOCTOR_DISABLE", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(launcher, "run_job", run_job)
    monkeypatch.setattr(run, "_IO_TIMEOUT_S", 0.1)
    monkeypatch.setattr(run, "create_run_directory", block_until_teardown)
    monkeypatch.setattr(reporting, "create_report", block_until_teardown)

    assert main(["run", "-o", str(tmp_path / "hung"), "--", "true"]) == JOB_EXIT_CODE
    (config,) = configs
    assert config.run_directory != str(tmp_path / "hung")
    assert len(capsys.readouterr().err.splitlines()) == 2
