"""Read complete, truncated, damaged and unsupported run directories."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dldoctor import report
from dldoctor.errors import InputError
from dldoctor.records.paths import FORMAT_VERSION, MARKER_FILE
from dldoctor.records.reader import read_run
from dldoctor.records.stack import Stage
from dldoctor.results import FindingId, Verdict
from tests.helpers.factories import AUGMENT, DECODE, make_loader, make_process, make_run, save_run

FORMAT_1_DIRECTORY = Path(__file__).parents[2] / "runs" / "format-1"


def save_rank(directory, rank=0, world_size=1, **process_info):
    """Save a run of one rank with 96 steps after the warm-up, and return `directory`."""
    loader = make_loader({DECODE: 0.3, AUGMENT: 0.1}, rank=rank, world_size=world_size)
    return save_run(make_run(make_process(loader, **process_info)), directory)


def append_bytes(path, data):
    with path.open("ab") as file:
        file.write(data)


def test_format_1_run():
    diagnosis = report(FORMAT_1_DIRECTORY).diagnosis

    assert diagnosis.verdict == Verdict.DATA_BOUND
    assert diagnosis.steps == 36
    assert diagnosis.notes == []
    assert diagnosis.findings[0].id == FindingId.WASTED_DECODE
    assert diagnosis.findings[0].location.file == "train.py"
    assert {"PyAV,", "32", "4"} <= set(diagnosis.stages[Stage.DECODE].detail.split())
    assert diagnosis.loader.receive_ms_per_batch > 0
    assert diagnosis.resources.peak_memory_bytes > 0


def test_marker_with_newer_version(tmp_path):
    (tmp_path / MARKER_FILE).write_text(json.dumps({"format": "dldoctor-run", "version": FORMAT_VERSION + 1}))

    with pytest.raises(InputError, match=f"format {FORMAT_VERSION + 1}"):
        read_run([tmp_path])


@pytest.mark.parametrize("content", ['{"format": "x", "version": 1}', ""], ids=["other-format", "empty"])
def test_marker_invalid(tmp_path, content):
    (tmp_path / MARKER_FILE).write_text(content)

    with pytest.raises(InputError, match=MARKER_FILE):
        read_run([tmp_path])


def test_partial_last_record_ignored(tmp_path):
    save_rank(tmp_path)
    for path in tmp_path.glob("*/*"):
        append_bytes(path, b'{"ty')

    diagnosis = report(tmp_path).diagnosis

    assert diagnosis.steps == 96
    assert diagnosis.notes == []
    assert diagnosis.stages[Stage.DECODE].share == pytest.approx(0.75)


def test_table_of_random_bytes_dropped(tmp_path):
    save_rank(tmp_path)
    for path in tmp_path.glob("*/*.batches"):
        path.write_bytes(np.random.default_rng(0).bytes(36_000))

    diagnosis = report(tmp_path).diagnosis

    assert diagnosis.steps == 96
    assert diagnosis.stages is None
    assert diagnosis.findings == []
    assert any("2 files" in note for note in diagnosis.notes)


def test_table_with_trailing_zeros_kept(tmp_path):
    save_rank(tmp_path)
    (calls_path,) = tmp_path.glob("*/*.calls")
    append_bytes(calls_path, bytes(15_000))

    diagnosis = report(tmp_path).diagnosis

    assert diagnosis.steps == 96
    assert any("1 file" in note for note in diagnosis.notes)


def test_multiple_hosts_merged(tmp_path):
    directories = [save_rank(tmp_path / str(rank), rank, world_size=2, host=f"node{rank}") for rank in (0, 1)]

    diagnosis = report(*directories).diagnosis

    assert [rank.host for rank in diagnosis.ranks] == ["node0", "node1"]
    assert not diagnosis.lower_bound


def test_missing_rank_reported(tmp_path):
    diagnosis = report(save_rank(tmp_path, rank=0, world_size=2)).diagnosis

    assert diagnosis.lower_bound
    assert "rank 1" in diagnosis.notes[0].lower()


@pytest.mark.parametrize(("is_concurrent", "expected_ranks"), [(True, [0, 1]), (False, [0])])
def test_sibling_run_merged_only_if_concurrent(tmp_path, is_concurrent, expected_ranks):
    modification_times = {0: 1000, 1: 1000 if is_concurrent else 0}
    for rank, modification_time in modification_times.items():
        directory = save_rank(tmp_path / str(rank), rank, world_size=2, rendezvous="same")
        for path in directory.rglob("*"):
            os.utime(path, (modification_time, modification_time))

    run = read_run([tmp_path / "0"])

    assert [process.rank for process in run.processes] == expected_ranks


def damage_file(path, data):
    """Truncate, overwrite, shift or delete `path`, as drawn from the Hypothesis `data` object."""
    content = path.read_bytes()
    offset = data.draw(st.integers(0, len(content)))
    garbage = data.draw(st.binary(min_size=1, max_size=40))
    match data.draw(st.sampled_from(["truncate", "overwrite", "shift", "delete"])):
        case "truncate":
            path.write_bytes(content[:offset])
        case "overwrite":
            path.write_bytes(content[:offset] + garbage + content[offset + len(garbage) :])
        case "shift":
            path.write_bytes(content[offset:])
        case "delete":
            path.unlink()


@settings(derandomize=True, max_examples=120, deadline=None)
@given(st.data())
def test_damaged_run_gives_report_or_input_error(data):
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_directory = shutil.copytree(FORMAT_1_DIRECTORY, Path(temporary_directory) / "run")
        files = sorted(path for path in run_directory.rglob("*") if path.is_file())
        damage_file(data.draw(st.sampled_from(files)), data)
        try:
            result = report(run_directory)
        except InputError as error:
            assert "\n" not in str(error)
        else:
            assert result.diagnosis.verdict.upper() in str(result)
            json.dumps(result.to_dict(), allow_nan=False)  # Raises ValueError for NaN and infinity.
