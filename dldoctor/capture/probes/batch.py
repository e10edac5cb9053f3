"""Time the fetch of each batch, in a worker or in the training process."""

import itertools
import math
import random
from time import perf_counter
from typing import Any

import torch

from dldoctor.capture.guard import isolate_errors
from dldoctor.capture.labels import LabelStack, label_stacks
from dldoctor.capture.metadata import arrays
from dldoctor.capture.metadata.checksums import compute_checksum
from dldoctor.capture.probes.decoder import DecodeCounters, DecodeProbe, DecoderHooks
from dldoctor.capture.probes.interval import IntervalProbe
from dldoctor.capture.probes.sample import SampleTimer
from dldoctor.capture.probes.stack import StackProbe
from dldoctor.capture.record_buffer import RecordSink
from dldoctor.capture.sampling.sampler import SampledThread, Sampler, SamplingTarget
from dldoctor.capture.shared_memory.status_slot import StatusSlot
from dldoctor.records.events import BatchStatistics
from dldoctor.records.tables import BATCHES, GAPS, LABELS, SETUPS

# Below these durations, reading the CPU clocks for each batch, or timing each sample, would add over 1%.
CHEAP_BATCH_S = 1e-3
_CHEAP_SAMPLE_S = 2e-4
_CHEAP_BATCH_CLOCK_PERIOD = 32
# The training process records only some batches that are this short; the loop's wait still includes them all.
_TRIVIAL_BATCH_S = 2e-4
_SKIPPED_BATCH_COUNT = 255
_MIN_BATCHES_BEFORE_SKIPPING = 256
# Skipping would miss rare slow batches, so it stops while they take more than this multiple of the others' time.
_MAX_SLOW_TIME_RATIO = 0.25
# Frames are counted in a shrinking share of batches after this many, and in workers that start after this time.
_COUNTED_BATCH_COUNT = 16
_COUNTED_AGE_S = 16.0
_CHECKSUM_BATCH_COUNT = 8
_MAX_ARRAYS = 10_000
_MAX_LISTED_ARRAYS = 8
_CLOCKS_NOT_READ = (math.nan, math.nan)


class BatchProbe:
    """Records the batches of one loader in one process.

    Args:
        sink: Receives the records.
        owner: The loader id and the worker id.
        sampler: The process's stack sampler.
        decoder_hooks: The process's decoder hooks, or None in a worker thread: they serve one batch at a time.
        is_distributed: Whether to record checksums, which reveal ranks that get the same batches.
        slot: The worker's status slot, or None in the training process.
    """

    def __init__(
        self,
        sink: RecordSink,
        owner: tuple[int, int],
        sampler: Sampler,
        decoder_hooks: DecoderHooks | None,
        is_distributed: bool = False,
        slot: StatusSlot | None = None,
    ) -> None:
        self.slot = slot
        self.sample_timer = SampleTimer(sink, owner, slot)
        self.setup_probe = IntervalProbe(sink, owner, sampler, SETUPS)
        self.gap_probe = IntervalProbe(sink, owner, sampler, GAPS)
        self.is_timing_samples = True
        self.batches_to_skip = 0
        self.slow_time_excess_s = 0.0
        """Positive while slow batches exceed _MAX_SLOW_TIME_RATIO."""
        self._sink = sink
        self._owner = owner
        self._sampler = sampler
        self._decoder_hooks = decoder_hooks
        self._is_distributed = is_distributed
        self._write_row = sink.open_table(BATCHES, *owner)
        self._stack_probe = StackProbe(sink, owner, self.sample_timer, sampler.start_time)
        self._decode_probe = DecodeProbe(self.sample_timer)
        self._random = random.Random()
        self._min_counting_period = (perf_counter() - sampler.start_time) / _COUNTED_AGE_S if slot else 0
        self._is_reading_clocks = True
        self._has_decoder_calls = False
        self._batch_count = 0
        self._counted_sample_count = 0
        # The state of the current batch.
        self._thread: SampledThread = sampler.get_current_thread()
        self._outer_target: SamplingTarget | None = None
        self._is_batched = False
        self._sample_count = 0
        self._start_time = 0.0
        self._start_clocks = _CLOCKS_NOT_READ
        self._collate_start_time = 0.0
        self._labelled_before_collate_s = 0.0

    def begin_batch(self, index: Any, is_batched: bool) -> None:
        """Begin the fetch of the sampler's `index`, which is a collection of sample indices if `is_batched`."""
        self.gap_probe.end()
        thread = self._thread = self._sampler.get_current_thread()
        if self.slot:
            self.slot.begin_batch(index, is_batched)
        decode_probe = self._decode_probe
        # The choice is random, because a fixed period could alias with the dataset's order.
        counting_period = max(self._batch_count / _COUNTED_BATCH_COUNT, self._min_counting_period)
        decode_probe.is_counting = self._random.random() * counting_period < 1
        decode_probe.timed_thread_id = thread.clocks.thread_id
        decode_probe.decode_s = 0.0
        if self._decoder_hooks:
            self._decoder_hooks.activate(decode_probe)
        self._is_batched = is_batched
        self._sample_count = len(index) if type(index) is list else 1
        self._collate_start_time = 0.0
        self.sample_timer.outlier_s = 0.0
        if not is_batched and self.is_timing_samples:
            self.sample_timer.begin_sample(index)
        if label_stacks and (labels := label_stacks.get(thread.clocks.thread_id)):
            labels.pop_totals()
        self._start_clocks = thread.clocks.read_totals() if self._is_reading_clocks else _CLOCKS_NOT_READ
        self._start_time = self._stack_probe.batch_start_time = perf_counter()
        if thread.target is not self._stack_probe:
            self._outer_target = thread.target
        self._sampler.begin(thread, self._stack_probe)

    def begin_collate(self, samples: Any) -> None:
        self._collate_start_time = perf_counter()
        if self._is_batched and type(samples) is list:
            self._sample_count = len(samples)
        self._decode_probe.timed_thread_id = None
        if self.slot:
            self.slot.begin_collate()
        if self.is_timing_samples:
            self.sample_timer.end_sample()
        if label_stacks and (labels := label_stacks.get(self._thread.clocks.thread_id)):
            self._labelled_before_collate_s = labels.update_totals()

    def end_batch(self, batch: Any, error: BaseException | None) -> None:
        end_time = perf_counter()
        self.cancel_batch(end_time)
        if error is None:
            self._record_batch(batch, end_time)

    def cancel_batch(self, end_time: float) -> None:
        """Stop attributing the thread's work to the current batch."""
        if self._outer_target:
            self._sampler.begin(self._thread, self._outer_target)
        else:
            self._sampler.end(self._thread, end_time)
        if self._decoder_hooks:
            self._decoder_hooks.active_probe = None
        self.sample_timer.end_batch()

    def _record_batch(self, batch: Any, end_time: float) -> None:
        clocks = self._thread.clocks
        end_cpu_s, end_queued_s = clocks.read_totals() if self._is_reading_clocks else _CLOCKS_NOT_READ
        start_cpu_s, start_queued_s = self._start_clocks
        wall_s = end_time - self._start_time
        if not self._is_batched and self._sample_count == 1:
            self._sample_count = arrays.infer_batch_size(batch)
        row = BATCHES.pack(
            self._start_time,
            wall_s,
            end_time - self._collate_start_time if self._collate_start_time else 0.0,
            self._decode_probe.decode_s,
            self.sample_timer.outlier_s,
            end_cpu_s - start_cpu_s,
            min(end_queued_s - start_queued_s, wall_s),  # The clocks are read just outside the interval.
            self._sample_count,
        )
        self._write_row(row)
        if label_stacks and (labels := label_stacks.get(clocks.thread_id)):
            self._record_labels(labels)
        self._adapt_to_cost(wall_s)
        self._batch_count += 1
        self._stack_probe.is_first_batch = False
        if self._decode_probe.is_counting:
            self._counted_sample_count += self._sample_count
        if self._batch_count.bit_count() == 1:  # Batches 1, 2, 4, 8, ...
            with isolate_errors("batch statistics"):
                self._record_statistics(batch, end_time)

    def _record_labels(self, labels: LabelStack) -> None:
        totals = labels.pop_totals()
        in_collate_s = max(sum(totals) - self._labelled_before_collate_s, 0)
        self._sink.open_table(LABELS, *self._owner)(LABELS.pack(self._start_time, *totals, in_collate_s))

    def _adapt_to_cost(self, wall_s: float) -> None:
        """Choose how much to measure in the next batches, given that the last one took `wall_s`."""
        self._has_decoder_calls |= self._decode_probe.decode_s > 0
        self.slow_time_excess_s += wall_s if wall_s > CHEAP_BATCH_S else -wall_s * _MAX_SLOW_TIME_RATIO
        is_trivial = wall_s < _TRIVIAL_BATCH_S and self.slow_time_excess_s < 0
        needs_every_batch = self.slot or label_stacks or self._has_decoder_calls
        if is_trivial and not needs_every_batch and self._batch_count > _MIN_BATCHES_BEFORE_SKIPPING:
            self.batches_to_skip = _SKIPPED_BATCH_COUNT
            self.slow_time_excess_s -= _SKIPPED_BATCH_COUNT * wall_s * _MAX_SLOW_TIME_RATIO
        self._is_reading_clocks = wall_s > CHEAP_BATCH_S or (self._batch_count + 1) % _CHEAP_BATCH_CLOCK_PERIOD == 0
        has_outliers = self.is_timing_samples and self.sample_timer.has_outliers
        self.is_timing_samples = wall_s > _CHEAP_SAMPLE_S * self._sample_count or has_outliers

    def _record_statistics(self, batch: Any, timestamp: float) -> None:
        counters = self._decode_probe.counters
        self._decode_probe.counters = DecodeCounters(library=counters.library)
        batch_arrays = list(itertools.islice(arrays.describe_arrays(batch), _MAX_ARRAYS))
        needs_checksum = self._is_distributed and self._batch_count <= _CHECKSUM_BATCH_COUNT
        event = BatchStatistics(
            timestamp=timestamp,
            batch_number=self._batch_count,
            sample_count=self._counted_sample_count,
            batch_size=self._sample_count,
            largest_arrays=sorted(batch_arrays, key=lambda array: -array.bytes)[:_MAX_LISTED_ARRAYS],
            array_count=len(batch_arrays),
            tensor_count=sum(array.is_tensor for array in batch_arrays),
            batch_bytes=sum(array.bytes for array in batch_arrays),
            content_digest=compute_checksum(batch) if needs_checksum else None,
            thread_count=self._stack_probe.max_thread_count,
            torch_thread_count=torch.get_num_threads(),
            library=counters.library,
            files=counters.files,
            frames_decoded=counters.frames_decoded,
            keyframes=counters.keyframes,
            seeks=counters.seeks,
            frames_returned=counters.frames_returned,
            images=counters.images,
            source_size=counters.mean_size,
        )
        self._counted_sample_count = 0
        self._sink.write_event(event, *self._owner)
