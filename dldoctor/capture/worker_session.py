"""The recording session of a DataLoader worker, which is a process or a thread of the training process."""

import gc
import os
from dataclasses import dataclass
from time import perf_counter

from dldoctor.capture.guard import warning_log
from dldoctor.capture.hangs.stack_responder import StackResponder
from dldoctor.capture.probes.batch import BatchProbe
from dldoctor.capture.probes.decoder import DecoderHooks
from dldoctor.capture.sampling.sampler import Sampler
from dldoctor.capture.shared_memory.buffer import HAS_MESSAGE_LOG, SharedBuffer
from dldoctor.records.events import WorkerStarted
from dldoctor.system import resources

# The interpreter freezes fewer objects than this by itself.
_MAX_DEFAULT_FREEZE_COUNT = 5000


@dataclass(eq=False)
class WorkerConfig:
    """What the workers of one iterator need in order to record."""

    buffer: SharedBuffer
    loader_id: int
    is_first_pass: bool
    is_distributed: bool
    age_s: float
    """How long the loader has run, so that each epoch's new workers do not sample densely again."""
    training_pid: int
    responder: StackResponder | None = None

    def start_responder(self) -> None:
        """Start responding to snapshot requests. A worker may hang before its first batch, as in worker_init_fn."""
        if HAS_MESSAGE_LOG and self.responder is None:
            self.responder = StackResponder(self.buffer)


class WorkerSession:
    """Starts recording in the worker `worker_id`. It changes no state of the process."""

    def __init__(
        self, config: WorkerConfig, worker_id: int, sampler: Sampler, decoder_hooks: DecoderHooks | None
    ) -> None:
        self.owner = (config.loader_id, worker_id)
        self.ring = config.buffer.get_ring(worker_id)
        event = WorkerStarted(timestamp=perf_counter(), pid=os.getpid(), cores=resources.get_allowed_cores())
        self.ring.write_event(event, *self.owner)
        self._slot = config.buffer.get_slot(worker_id)
        self._responder = config.responder
        self.batch_probe = BatchProbe(self.ring, self.owner, sampler, decoder_hooks, config.is_distributed, self._slot)

    def end_batch(self, error: BaseException | None) -> None:
        """Publish that the current batch ended, with `error` if it raised one."""
        if isinstance(error, SystemExit):
            return  # The training process reads the sample that the exiting worker was loading.
        if self._responder and isinstance(error, Exception) and not isinstance(error, StopIteration):
            self._responder.report_failure(self._slot.read_state(os.getpid()), error)
        self._slot.end_batch()


def start_process_session(config: WorkerConfig, worker_id: int, decoder_hooks: DecoderHooks) -> WorkerSession:
    """Start recording in the worker `worker_id`, which has this process to itself."""
    warning_log.is_silent = worker_id > 0 or not config.is_first_pass  # A sibling gives the same warnings.
    _reset_garbage_collector_counts()
    config.start_responder()
    decoder_hooks.allow_module_patches()
    return WorkerSession(config, worker_id, Sampler(config.buffer.worker_count, config.age_s), decoder_hooks)


def _reset_garbage_collector_counts() -> None:
    """Keep the probes' objects from triggering a full collection, which copies a forked worker's inherited heap."""
    if gc.get_freeze_count() < _MAX_DEFAULT_FREEZE_COUNT:  # What the job froze must stay frozen.
        gc.freeze()
        gc.unfreeze()
