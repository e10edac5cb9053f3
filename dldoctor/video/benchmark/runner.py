"""Measure every backend on the same clips, interleaved, within a time budget."""

import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, cycle, islice
from typing import NamedTuple

import av
import psutil

from dldoctor.errors import InputError
from dldoctor.formatting import format_bytes
from dldoctor.video.backends import Backend, FrameSize
from dldoctor.video.benchmark.backend_process import BackendError, BackendProcess, ReadRequest
from dldoctor.video.benchmark.clip_sampling import sample_indices
from dldoctor.video.benchmark.file_discovery import VideoEntry
from dldoctor.video.benchmark.reencode import create_recipe, reencode_video, write_warm_up_video
from dldoctor.video.benchmark.results import (
    EXACT_BACKEND,
    BackendInfo,
    BenchmarkResult,
    Fault,
    FaultKind,
    ReadMeasurement,
    Recipe,
    ReencodeMeasurement,
    Sampling,
    SamplingPattern,
)
from dldoctor.video.benchmark.validation import ReferenceDecode, decode_reference, find_fault
from dldoctor.video.decoding.conversion import CHANNEL_COUNT

DEFAULT_TIME_BUDGET_S = 30

# The deadline of each phase, as a share of the time budget.
_FIRST_READS_DEADLINE_SHARE = 0.6
_REPEATS_DEADLINE_SHARE = 0.78
_REENCODING_DEADLINE_SHARE = 0.95
# The time limit of one reference decode, and its minimum length in clip spans.
_REFERENCE_TIME_SHARE = 0.1
_MIN_REFERENCE_TIME_S = 2
_MIN_REFERENCE_SPANS = 2

_MIN_CLIPS = 2
# With fewer videos than this, each video supplies several clips.
_TARGET_CLIP_COUNT = 8
_MAX_REPEATS = 2
_MAX_UNREADABLE_FILES = 100
# A backend that decodes whole videos is skipped if the video is more than this many times as long as its reference.
_MAX_WHOLE_VIDEO_RATIO = 3
# A read times out after the minimum plus a multiple of the reference decode time.
_MIN_READ_TIMEOUT_S = 10
_READ_TIMEOUT_DECODE_FACTOR = 10

_MAX_REENCODED_FILES = 3
_READS_PER_REENCODED_FILE = 2
# The estimated duration of a re-encode is a multiple of the reference decode time plus a cost per frame.
_REENCODE_DECODE_FACTOR = 2
_ENCODE_S_PER_FRAME = 0.002


class _BenchmarkClip(NamedTuple):
    clip_index: int
    reference: ReferenceDecode
    request: ReadRequest


def run_benchmark(
    entries: Sequence[VideoEntry],
    backends: Sequence[Backend],
    sampling: Sampling,
    time_budget_s: float = DEFAULT_TIME_BUDGET_S,
    report_progress: Callable[[str], None] = lambda message: None,
    read_timeout_s: float | None = None,
) -> BenchmarkResult:
    """Measure and validate `backends` on clips from `entries` for about `time_budget_s`.

    `read_timeout_s` overrides the timeout of one read, which by default scales with the video's decode time.
    Raises `InputError` if no video is readable.
    """
    with ExitStack() as exit_stack:
        temp_directory = exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="dldoctor-"))
        runner = _BenchmarkRunner(entries, sampling, time_budget_s, report_progress, read_timeout_s)
        clips = runner.iter_clips()
        first_clip = next(clips)  # Reject invalid input before starting any process.
        runner.start_processes(backends, temp_directory, exit_stack)
        measured_clips = runner.measure_first_reads(chain([first_clip], clips))
        runner.measure_repeats(measured_clips)
        runner.measure_reencoding(measured_clips, temp_directory)
    return runner.result


class _BenchmarkRunner:
    def __init__(
        self,
        entries: Sequence[VideoEntry],
        sampling: Sampling,
        time_budget_s: float,
        report_progress: Callable[[str], None],
        read_timeout_s: float | None,
    ) -> None:
        self.result = BenchmarkResult(sampling=sampling, videos_found=len(entries), backend_infos=[])
        self._entries = entries
        self._sampling = sampling
        self._time_budget_s = time_budget_s
        self._report_progress = report_progress
        self._read_timeout_s = read_timeout_s
        self._start_time = time.monotonic()
        self._rng = random.Random(0)
        self._memory_limit_bytes = psutil.virtual_memory().available // 2
        self._processes: list[BackendProcess] = []
        # Clip index -> duration of its latest round, in which every backend reads the clip once.
        self._round_durations_s: dict[int, float] = {}

    def start_processes(self, backends: Sequence[Backend], temp_directory: str, exit_stack: ExitStack) -> None:
        """Start one process per installed backend, concurrently. `exit_stack` stops them."""
        self._report_progress("Starting a process for each backend")
        warm_up_request = ReadRequest(os.path.join(temp_directory, "warm-up.mp4"), [0, 1], FrameSize(32, 32))
        write_warm_up_video(warm_up_request.path)
        starting_processes = []
        for backend in backends:
            backend_info = BackendInfo(name=backend.name, label=backend.label, is_baseline=backend.is_baseline)
            self.result.backend_infos.append(backend_info)
            if not backend.is_installed():
                backend_info.unavailable = f"not installed: pip install {backend.package}"
                continue
            process = BackendProcess(backend, warm_up_request, self._memory_limit_bytes)
            exit_stack.callback(process.stop)
            starting_processes.append((backend_info, process))
        for backend_info, process in starting_processes:
            try:
                process.wait_until_ready()
            except BackendError as error:
                backend_info.unavailable = f"installed, but failed to start: {error.detail}"
            else:
                self._processes.append(process)

    def iter_clips(self) -> Iterator[_BenchmarkClip]:
        """Yield random clips, decoding each video's reference on demand."""
        for clip_index, reference in enumerate(self._iter_references()):
            indices = sample_indices(self._sampling, reference.video.frames_used, self._rng)
            size = reference.output_size if self._sampling.short_side else None
            yield _BenchmarkClip(clip_index, reference, ReadRequest(reference.video.path, indices, size))

    def measure_first_reads(self, clips: Iterator[_BenchmarkClip]) -> list[_BenchmarkClip]:
        """Measure and validate `clips` until the phase's deadline. Return the clips that were measured."""
        measured_clips = []
        for clip in clips:
            self._report_progress(f"Clip {clip.clip_index + 1}: {os.path.basename(clip.request.path)}")
            self._run_round(clip, repeat=0)
            measured_clips.append(clip)
            mean_round_s = statistics.mean(self._round_durations_s.values())
            if len(measured_clips) >= _MIN_CLIPS and not self._has_time(mean_round_s, _FIRST_READS_DEADLINE_SHARE):
                break
        return measured_clips

    def measure_repeats(self, clips: list[_BenchmarkClip]) -> None:
        """Read `clips` again to estimate the noise: the fastest clip at least once, the others if time remains."""
        fastest_first = sorted(clips, key=lambda clip: self._round_durations_s[clip.clip_index])
        for repeat in range(1, _MAX_REPEATS + 1):
            self._report_progress(f"Repeat {repeat}, to measure the noise")
            for clip in fastest_first:
                is_required = repeat == 1 and clip is fastest_first[0]
                if is_required or self._has_time(self._round_durations_s[clip.clip_index], _REPEATS_DEADLINE_SHARE):
                    self._run_round(clip, repeat)

    def measure_reencoding(self, clips: list[_BenchmarkClip], temp_directory: str) -> None:
        """Re-encode the first videos of `clips`, and measure the exact backend on the originals and the copies."""
        process = next((process for process in self._processes if process.backend.name == EXACT_BACKEND), None)
        if process is None or "libx264" not in av.codecs_available:
            return
        recipe = create_recipe(self._sampling.short_side)
        self.result.recipe = recipe
        copy_path = os.path.join(temp_directory, "copy.mp4")
        file_count = min(len(self.result.videos), _MAX_REENCODED_FILES)
        for clip in clips[:file_count]:
            reference = clip.reference
            encode_s = reference.video.frames_used * _ENCODE_S_PER_FRAME
            estimated_s = _REENCODE_DECODE_FACTOR * reference.decode_s + encode_s
            if process.is_stopped:
                return
            if self.result.reencode_measurements and not self._has_time(estimated_s, _REENCODING_DEADLINE_SHARE):
                return
            self._report_progress(f"Re-encoding a copy of {os.path.basename(reference.video.path)}")
            requests = [other_clip.request for other_clip in clips if other_clip.reference is reference]
            try:
                self.result.reencode_measurements.append(
                    self._measure_copy(process, reference, requests, recipe, copy_path)
                )
            except BackendError, av.FFmpegError:
                continue

    def _measure_copy(
        self,
        process: BackendProcess,
        reference: ReferenceDecode,
        requests: list[ReadRequest],
        recipe: Recipe,
        copy_path: str,
    ) -> ReencodeMeasurement:
        """Re-encode the video of `reference` to `copy_path`, and measure `requests` on both files."""
        video = reference.video
        timeout_s = self._get_read_timeout(reference)
        reencode_video(video, recipe, copy_path)
        original_cpu_times = []
        copy_cpu_times = []
        for request in islice(cycle(requests), _READS_PER_REENCODED_FILE):
            original_cpu_times.append(process.read_clip(request, timeout_s).cpu_s)
            copy_cpu_times.append(process.read_clip(request._replace(path=copy_path), timeout_s).cpu_s)
        return ReencodeMeasurement(
            path=video.path,
            cpu_s_before=statistics.mean(original_cpu_times),
            cpu_s_after=statistics.mean(copy_cpu_times),
            bytes_before=video.bytes,
            bytes_after=round(os.path.getsize(copy_path) * video.frames / video.frames_used),
        )

    def _iter_references(self) -> Iterator[ReferenceDecode]:
        """Yield the reference of each readable video, then repeat them up to `_TARGET_CLIP_COUNT`."""
        span = self._sampling.frames
        if self._sampling.pattern == SamplingPattern.DENSE:
            span *= self._sampling.stride
        min_frames = _MIN_REFERENCE_SPANS * span
        time_limit_s = max(self._time_budget_s * _REFERENCE_TIME_SHARE, _MIN_REFERENCE_TIME_S)
        references = []
        for entry in self._entries:
            try:
                reference = decode_reference(entry.resolve_path(), self._sampling.short_side, time_limit_s, min_frames)
            except InputError as error:
                self.result.unreadable.append(str(error))
                if len(self.result.unreadable) == _MAX_UNREADABLE_FILES:
                    break
                continue
            references.append(reference)
            self.result.videos.append(reference.video)
            yield reference
        if not references:
            message, *other_messages = self.result.unreadable
            if other_messages:
                message += f" ({len(other_messages)} more failed too)"
            raise InputError(message)
        for _ in range(_TARGET_CLIP_COUNT // len(references) - 1):
            yield from references

    def _run_round(self, clip: _BenchmarkClip, repeat: int) -> None:
        """Read `clip` with each backend in random order. A repeat skips the backends whose first read failed."""
        start_time = time.monotonic()
        measured_backends = {
            measurement.backend for measurement in self.result.measurements if measurement.clip == clip.clip_index
        }
        for process in self._rng.sample(self._processes, len(self._processes)):
            backend_name = process.backend.name
            if process.is_stopped or (repeat and backend_name not in measured_backends):
                continue
            try:
                self._measure_clip(process, clip, repeat)
            except BackendError as error:
                fault = Fault(backend=backend_name, path=clip.request.path, kind=error.kind, detail=error.detail)
                self.result.faults.append(fault)
        self._round_durations_s[clip.clip_index] = time.monotonic() - start_time

    def _measure_clip(self, process: BackendProcess, clip: _BenchmarkClip, repeat: int) -> None:
        """Record the cost of one read of `clip`, and validate the output if `repeat` is 0."""
        reference = clip.reference
        video = reference.video
        if process.backend.decodes_whole_video:
            decoded_bytes = video.frames * video.width * video.height * CHANNEL_COUNT
            if decoded_bytes > self._memory_limit_bytes or video.frames > _MAX_WHOLE_VIDEO_RATIO * video.frames_used:
                detail = f"it would buffer all {video.frames:,} frames, {format_bytes(decoded_bytes)}"
                raise BackendError(FaultKind.SKIPPED, detail)
        read_result = process.read_clip(clip.request, self._get_read_timeout(reference))
        self.result.measurements.append(
            ReadMeasurement(
                backend=process.backend.name,
                clip=clip.clip_index,
                repeat=repeat,
                cpu_s=read_result.cpu_s,
                wall_s=read_result.wall_s,
                peak_memory_bytes=read_result.peak_memory_bytes,
            )
        )
        if repeat:
            return
        width, height = reference.output_size
        expected_shape = (len(clip.request.indices), height, width, CHANNEL_COUNT)
        if read_result.shape != expected_shape and not reference.has_variable_size:
            raise BackendError(FaultKind.WRONG_PIXELS, f"shape {read_result.shape}, expected {expected_shape}")
        if fault := find_fault(process.backend.name, reference, clip.request.indices, read_result.thumbnails):
            self.result.faults.append(fault)

    def _get_read_timeout(self, reference: ReferenceDecode) -> float:
        return self._read_timeout_s or _MIN_READ_TIMEOUT_S + _READ_TIMEOUT_DECODE_FACTOR * reference.decode_s

    def _has_time(self, duration_s: float, deadline_share: float) -> bool:
        """Return whether work of `duration_s` would finish within `deadline_share` of the time budget."""
        elapsed_s = time.monotonic() - self._start_time
        return elapsed_s + duration_s < self._time_budget_s * deadline_share
