"""Fetch progress read from a py-spy dump."""

import pytest

from dldoctor.records.tables import ThreadState
from dldoctor.sources.attach.py_spy import ThreadDump
from dldoctor.sources.attach.worker_state import FetchProgress, build_worker_state, get_fetch_progress
from dldoctor.stacks.builder import FrameLocation, StackBuilder
from dldoctor.stacks.patterns import FETCHER_FILE

WORKER_LOOP = FrameLocation("_worker_loop", "worker.py", 1)
FETCH = FrameLocation("fetch", FETCHER_FILE, 1)
COMPREHENSION = FrameLocation("<listcomp>", FETCHER_FILE, 1)
GETITEMS = FrameLocation("__getitems__", "train.py", 1)
GETITEM = FrameLocation("__getitem__", "train.py", 1)
ITER = FrameLocation("__iter__", "train.py", 1)


@pytest.mark.parametrize(
    ("variables_by_frame", "expected_index"),
    [
        ({FETCH: {}, COMPREHENSION: {"idx": "37"}}, "37"),
        ({FETCH: {"idx": "37"}}, "37"),
        ({FETCH: {}, GETITEMS: {}, GETITEM: {"self": "", "i": "37"}}, "37"),
        ({FETCH: {}, GETITEMS: {}}, None),
        ({FETCH: {}, ITER: {}}, None),
    ],
)
def test_fetch_progress_sample_index(variables_by_frame, expected_index):
    dump = ThreadDump((WORKER_LOOP, *variables_by_frame), [{"idx": "9"}, *variables_by_frame.values()])
    assert get_fetch_progress(dump) == FetchProgress(batch_number="9", sample_index=expected_index)


@pytest.mark.parametrize(
    ("value", "expected_file"),
    [
        ('"s3://id:fake/password@bucket/a.mp4"', "s3://bucket/a.mp4"),
        ('"s3://id:truncated-passw..."', None),
        ('"reply to someone@example.com"', None),
    ],
)
def test_worker_state_file_is_redacted(value, expected_file):
    dump = ThreadDump((WORKER_LOOP, FETCH, GETITEM), [{}, {}, {"value": value}])
    assert build_worker_state(dump, 1, ThreadState.WAITING, StackBuilder()).file == expected_file
