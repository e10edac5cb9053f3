"""The diagnosis of a training loop's own lines, from constructed py-spy stack samples of `SOURCE`."""

import pytest

from dldoctor.diagnosis.attach import diagnose_observation
from dldoctor.records.attach import Observation
from dldoctor.results import FindingId, Verdict
from dldoctor.sources.attach.loop_analysis import add_loop_samples
from dldoctor.sources.attach.thread_analysis import find_sampled_loop
from dldoctor.stacks.builder import FrameLocation, StackBuilder

SOURCE = """\
import cv2, time, torch
def train(model, teacher, loader, transform, batches):
    index = cv2.sort(keys)
    for batch in loader:
        time.sleep(1)
        print(step)
        torch.save(state, path)
        total += previous_loss.item()
        images = batches.get()
        images = cv2.resize(batch, size)
        images = transform(images)
        images = torch.flip(images)
        images = images.cuda()
        targets = teacher(images)
        targets = torch.softmax(targets)
        loss = torch.square(model(images) - targets)
        loss.backward()
        preview = cv2.blur(images)
"""
TORCH = "/lib/python3.14/site-packages/torch"
MODULE_CALL = FrameLocation("Module._call_impl", f"{TORCH}/nn/modules/module.py", 1)
LINEAR = FrameLocation("Linear.forward", f"{TORCH}/nn/modules/linear.py", 1)
TRANSFORM = FrameLocation("Resize.forward", f"{TORCH}vision/transforms/transforms.py", 1)
BACKWARD = FrameLocation("backward", f"{TORCH}/autograd/__init__.py", 1)
LOADER_NEXT = FrameLocation("__next__", f"{TORCH}/utils/data/dataloader.py", 1)
QUEUE_GET = FrameLocation("Queue.get", "/lib/python3.14/queue.py", 1)
THREAD_RUN = FrameLocation("Thread.run", "/lib/python3.14/threading.py", 1)
IMPORT = FrameLocation("_find_and_load", "<frozen importlib._bootstrap>", 1)
STEP_COUNT = 20


def find_line(text):
    (line,) = [number for number, source_line in enumerate(SOURCE.splitlines(), 1) if text in source_line]
    return line


@pytest.fixture
def script_path(tmp_path):
    path = tmp_path / "train.py"
    path.write_text(SOURCE)
    return path


@pytest.fixture
def make_trace(script_path):
    return lambda text, *callees: (FrameLocation("train", str(script_path), find_line(text)), *callees)


@pytest.fixture
def model_traces(make_trace):
    return [
        make_trace("teacher(", MODULE_CALL, LINEAR),
        *[make_trace("model(", MODULE_CALL, LINEAR)] * 2,
        make_trace("backward", BACKWARD),
    ]


def diagnose_threads(*threads, on_gpu=False, worker_count=0):
    loop = find_sampled_loop(1, list(threads), worker_count)
    loop.on_gpu = on_gpu
    add_loop_samples(loop, list(threads), StackBuilder())
    return diagnose_observation(Observation(name="process 1", seconds=20, cores=2, loops=[loop]))


@pytest.mark.parametrize("worker_count", [0, 2])
@pytest.mark.parametrize(
    ("text", "callees"), [("cv2.resize", ()), ("torch.flip", ()), ("transform(", (MODULE_CALL, TRANSFORM))]
)
def test_preprocessing_is_lost_time(make_trace, model_traces, worker_count, text, callees):
    step = [make_trace(text, *callees)] * 6 + model_traces

    diagnosis = diagnose_threads(step * STEP_COUNT, worker_count=worker_count)

    assert diagnosis.verdict == Verdict.DATA_BOUND
    assert (diagnosis.lost_share, diagnosis.data_wait_share) == (0.6, 0)
    (finding,) = diagnosis.findings
    assert finding.id == FindingId.LOOP_PREPROCESSING
    assert finding.speedup == pytest.approx(2.5)
    assert finding.location.line == diagnosis.lines[0].location.line == find_line(text)


@pytest.mark.parametrize("text", ["sleep", "print", "save", "item", "softmax", "square", "blur"])
def test_other_lines_are_not_input(make_trace, model_traces, text):
    diagnosis = diagnose_threads(([make_trace(text)] * 6 + model_traces) * STEP_COUNT)

    assert diagnosis.verdict == Verdict.COMPUTE_BOUND
    assert diagnosis.findings == []
    assert [(line.location.line, line.share) for line in diagnosis.other_lines] == [(find_line(text), 0.6)]


def test_epoch_setup_is_not_input(make_trace, model_traces):
    step = [make_trace("cv2.sort")] * 20 + [make_trace("in loader", LOADER_NEXT)] + model_traces

    assert diagnose_threads(step * STEP_COUNT).lost_share == 0.04


def test_startup_is_excluded(make_trace, model_traces):
    assert diagnose_threads([make_trace("cv2.sort")] * 200 + model_traces * STEP_COUNT).lost_share == 0


def test_feeder_wait_shows_feeder_lines(make_trace, model_traces):
    step = [make_trace("batches.get", QUEUE_GET)] * 6 + model_traces
    feeder_thread = [(THREAD_RUN, *make_trace("cv2.sort"))] * 100

    diagnosis = diagnose_threads(step * STEP_COUNT, feeder_thread)

    assert (diagnosis.lost_share, diagnosis.data_wait_share) == (0.6, 0.6)
    assert diagnosis.findings[0].location.line == find_line("cv2.sort")


@pytest.mark.parametrize(
    ("texts", "expected_verdict"),
    [
        (["item"], Verdict.COMPUTE_BOUND),
        (["cuda"], Verdict.COMPUTE_BOUND),
        (["cv2.resize"], Verdict.DATA_BOUND),
        (["torch.flip"], Verdict.INCONCLUSIVE),
        (["cv2.resize", "cuda"], Verdict.INCONCLUSIVE),
    ],
)
def test_gpu_waits_are_not_input(make_trace, model_traces, texts, expected_verdict):
    step = list(map(make_trace, texts)) * 6 + model_traces

    assert diagnose_threads(step * STEP_COUNT, on_gpu=True).verdict == expected_verdict


@pytest.mark.parametrize(
    ("text", "expected_verdict"), [("cv2.resize", Verdict.DATA_BOUND), ("softmax", Verdict.INCONCLUSIVE)]
)
def test_model_without_modules(make_trace, text, expected_verdict):
    step = [make_trace(text)] * 6 + [make_trace("backward", BACKWARD)]

    assert diagnose_threads(step * STEP_COUNT).verdict == expected_verdict


def test_unreadable_source_is_inconclusive(script_path, make_trace, model_traces):
    script_path.unlink()

    assert diagnose_threads(([make_trace("sleep")] * 6 + model_traces) * STEP_COUNT).verdict == Verdict.INCONCLUSIVE


def test_no_loop_without_training(make_trace):
    traces = [make_trace("cv2.resize"), make_trace("model(", MODULE_CALL, LINEAR), (IMPORT, BACKWARD)]

    assert find_sampled_loop(1, [traces * STEP_COUNT], worker_count=0) is None
