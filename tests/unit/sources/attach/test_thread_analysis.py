"""Data waits and fetch profiles computed from stack samples."""

from dldoctor.sources.attach.thread_analysis import count_fetch_samples, find_sampled_loop
from dldoctor.stacks.builder import FrameLocation
from dldoctor.stacks.patterns import FETCHER_FILE

MAIN = FrameLocation("<module>", "train.py", 1)
THREADING = FrameLocation("run", "/lib/python3.11/threading.py", 1)
QUEUE_GET = FrameLocation("Queue.get", "/lib/python3.11/queue.py", 1)
QUEUE_FEEDER = FrameLocation("_feed", "/lib/python3.11/multiprocessing/queues.py", 1)
IDLE_POOL_WORKER = FrameLocation("_worker", "/usr/lib64/python3.11/concurrent/futures/thread.py", 1)
LOADER_NEXT = FrameLocation("__next__", "/site-packages/torch/utils/data/dataloader.py", 1)
BACKWARD = FrameLocation("backward", "/site-packages/torch/autograd/__init__.py", 1)
FETCH = FrameLocation("fetch", FETCHER_FILE, 1)
DOWNLOAD = FrameLocation("get", "store.py", 4)


def test_loop_with_prefetch_thread():
    main_thread = [(MAIN,)] * 9 + [(MAIN, QUEUE_GET)]
    prefetch_thread = [(THREADING, LOADER_NEXT)] * 10

    loop = find_sampled_loop(1, [main_thread, prefetch_thread], worker_count=2)

    assert loop.has_prefetch_thread
    assert loop.wait_share == 0.1


def test_loop_on_background_thread():
    training_thread = [(THREADING, LOADER_NEXT), (THREADING, BACKWARD)] * 5
    assert find_sampled_loop(1, [[(MAIN,)] * 10, training_thread], worker_count=2).wait_share == 0.5


def test_fetch_samples_attributed_to_pool():
    threads = [
        [(FETCH, THREADING)] * 10,
        [(THREADING, DOWNLOAD)] * 4,
        [(THREADING, IDLE_POOL_WORKER)] * 10,
        [(THREADING, QUEUE_FEEDER)] * 10,
    ]
    assert count_fetch_samples(threads) == {(FETCH, DOWNLOAD): 10}
