"""Time and count what decoder libraries open and decode. A library that the job did not import is never imported."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import get_ident
from time import perf_counter
from typing import Any, NamedTuple

from dldoctor.capture.guard import instrument_function
from dldoctor.capture.labels import label_stacks
from dldoctor.capture.patching import Patch, is_static_type
from dldoctor.capture.probes.sample import SampleTimer
from dldoctor.system.signals import suppress_errors

_PROBE_NAME = "decoder timing"
_MAX_FILES = 8
_FRAME_BATCH_RANK = 4


@dataclass
class DecodeCounters:
    """The decoder calls of the batches that were counted."""

    library: str | None = None
    files: list[str] = field(default_factory=list)
    frames_decoded: int = 0
    frames_returned: int = 0
    keyframes: int = 0
    seeks: int = 0
    images: int = 0
    _sized_count: int = 0
    _height_sum: int = 0
    _width_sum: int = 0

    @property
    def mean_size(self) -> tuple[int, int] | None:
        if not self._sized_count:
            return None
        return self._height_sum // self._sized_count, self._width_sum // self._sized_count

    def add_frames(self, library: str, frame_count: int, height: int, width: int) -> None:
        self.library = library
        self.frames_returned += frame_count
        self.add_size(frame_count, height, width)

    def add_image(self, library: str, height: int, width: int) -> None:
        self.library = self.library or library  # A video library takes precedence.
        self.images += 1
        self.add_size(1, height, width)

    def add_size(self, count: int, height: int, width: int) -> None:
        self._sized_count += count
        self._height_sum += count * height
        self._width_sum += count * width


class DecodeProbe:
    """The decoder calls of one loader in one process."""

    def __init__(self, sample_timer: SampleTimer) -> None:
        self.counters = DecodeCounters()
        self.is_counting = False
        """False for most batches of a long run."""
        self.timed_thread_id: int | None = None
        """The thread whose calls are timed. None inside a call, and where the time counts as another stage."""
        self.decode_s = 0.0
        self._sample_timer = sample_timer

    def add_file(self, source: object) -> None:
        file = self._sample_timer.set_file(source)
        files = self.counters.files
        if self.is_counting and file and len(files) < _MAX_FILES and "://" not in file:
            path = os.path.abspath(file)
            if path not in files:
                files.append(path)


class _HookSpec(NamedTuple):
    module: str
    attribute_path: str
    before: Callable[..., None] | None = None
    """Called with the probe and the call's arguments."""
    after: Callable[..., None] | None = None
    """Called in counted batches with the counters, the first argument and the result."""
    is_per_frame: bool = False
    """Installed only during counted batches: even an idle hook on each frame costs a video job 0.6%."""
    needs_static_type: bool = False
    """In other builds the call passes through another hook, and would be counted twice."""


def _add_first_argument(probe: DecodeProbe, source: object = None, *_: object) -> None:
    probe.add_file(source)


def _add_second_argument(probe: DecodeProbe, _self: object, source: object = None, *_: object) -> None:
    probe.add_file(source)


def _add_pil_image(probe: DecodeProbe, image: Any) -> None:
    if image.tile:  # It is empty once the pixels are loaded.
        probe.add_file(getattr(image, "filename", None) or image.fp)
        if probe.is_counting:
            probe.counters.add_image("PIL", image.height, image.width)


def _count_pyav_frames(counters: DecodeCounters, _decoder: object, frames: list[Any]) -> None:
    for frame in frames:
        if type(frame).__name__ == "VideoFrame":
            counters.library = "PyAV"
            counters.frames_decoded += 1
            counters.keyframes += frame.key_frame
            counters.add_size(1, frame.height, frame.width)


def _count_pyav_conversion(counters: DecodeCounters, *_: object) -> None:
    counters.library = "PyAV"
    counters.frames_returned += 1


def _count_pyav_seek(counters: DecodeCounters, *_: object) -> None:
    counters.library = "PyAV"
    counters.seeks += 1


def _count_opencv_frame(counters: DecodeCounters, _capture: object, result: tuple[bool, Any]) -> None:
    succeeded, pixels = result
    if succeeded:
        counters.add_frames("OpenCV", 1, *pixels.shape[:2])


def _count_opencv_image(counters: DecodeCounters, _source: object, pixels: Any) -> None:
    if pixels is not None:
        counters.add_image("OpenCV", *pixels.shape[:2])


def _count_decord_frames(counters: DecodeCounters, _reader: object, frames: Any) -> None:
    shape = tuple(frames.shape)
    counters.add_frames("decord", shape[0] if len(shape) == _FRAME_BATCH_RANK else 1, *shape[-3:-1])


def _count_torchcodec_frames(counters: DecodeCounters, decoder: Any, frames: Any) -> None:
    shape = frames.data.shape
    frame_count = shape[0] if len(shape) == _FRAME_BATCH_RANK else 1
    counters.add_frames("torchcodec", frame_count, decoder.metadata.height, decoder.metadata.width)


_TORCHCODEC_READ_METHODS = (
    "__getitem__",
    "get_frame_at",
    "get_frames_at",
    "get_frames_in_range",
    "get_frames_played_at",
    "get_frames_played_in_range",
)
_HOOK_SPECS = (
    _HookSpec("av", "open", _add_first_argument),
    _HookSpec("av", "container.InputContainer.decode", _add_first_argument),
    _HookSpec("av", "container.InputContainer.demux", _add_first_argument),
    _HookSpec("av", "container.InputContainer.seek", after=_count_pyav_seek),
    _HookSpec("av", "CodecContext.decode", after=_count_pyav_frames, is_per_frame=True),
    _HookSpec("av", "VideoStream.decode", after=_count_pyav_frames, is_per_frame=True, needs_static_type=True),
    _HookSpec("av", "VideoFrame.to_ndarray", after=_count_pyav_conversion, is_per_frame=True),
    _HookSpec("av", "VideoFrame.to_image", after=_count_pyav_conversion, is_per_frame=True),
    _HookSpec("decord", "VideoReader.__init__", _add_second_argument),
    _HookSpec("decord", "VideoReader.get_batch", after=_count_decord_frames),
    _HookSpec("decord", "VideoReader.next", after=_count_decord_frames, is_per_frame=True),
    _HookSpec("torchcodec.decoders", "VideoDecoder.__init__", _add_second_argument),
    *(
        _HookSpec("torchcodec.decoders", f"VideoDecoder.{method}", after=_count_torchcodec_frames)
        for method in _TORCHCODEC_READ_METHODS
    ),
    # These two parse the header, in Python code that is too brief for the sampler to catch.
    _HookSpec("PIL.Image", "open"),
    _HookSpec("PIL.ImageFile", "ImageFile.__init__"),
    _HookSpec("PIL.ImageFile", "ImageFile.load", _add_pil_image),
    # After open() it copies the decoded image, which is a sixth of a JPEG's cost. Stack samples find its other uses.
    _HookSpec("PIL.Image", "Image.convert"),
    _HookSpec("cv2", "imread", _add_first_argument, _count_opencv_image),
    _HookSpec("cv2", "imdecode", after=_count_opencv_image),
    _HookSpec("cv2", "VideoCapture.__init__", _add_second_argument),
    _HookSpec("cv2", "VideoCapture.read", after=_count_opencv_frame, is_per_frame=True),
)


class DecoderHooks:
    """The decoder hooks of a process. They report to `active_probe`, and do nothing while it is None."""

    def __init__(self) -> None:
        self.active_probe: DecodeProbe | None = None
        self._pending_specs = list(_HOOK_SPECS)
        self._per_frame_patches: list[Patch] = []
        self._can_patch_modules = False
        self._module_count = 0

    def allow_module_patches(self) -> None:
        """Also hook module-level functions. Outside a worker that would break pickling a dataset that holds one."""
        self._can_patch_modules = True
        self._module_count = 0

    def activate(self, probe: DecodeProbe) -> None:
        """Report to `probe` for one batch. A library that a batch imports is hooked from the next batch."""
        self.active_probe = probe
        if self._module_count != len(sys.modules):
            self._module_count = len(sys.modules)
            self._install_pending_hooks()
        for patch in self._per_frame_patches:
            patch.set_enabled(probe.is_counting)

    def _install_pending_hooks(self) -> None:
        for spec in list(self._pending_specs):
            is_method = "." in spec.attribute_path
            if spec.module in sys.modules and (is_method or self._can_patch_modules):
                self._pending_specs.remove(spec)
                with suppress_errors(AttributeError, TypeError):  # Not every version has every name.
                    self._install_hook(spec)

    def _install_hook(self, spec: _HookSpec) -> None:
        *owner_names, name = spec.attribute_path.split(".")
        owner: Any = sys.modules[spec.module]
        for owner_name in owner_names:
            owner = getattr(owner, owner_name)
        if spec.needs_static_type and not is_static_type(owner):
            return
        patch = Patch(owner, name, self._instrument(spec, getattr(owner, name)))
        if spec.is_per_frame:
            self._per_frame_patches.append(patch)
        else:
            patch.set_enabled(True)

    def _instrument(self, spec: _HookSpec, original: Callable[..., Any]) -> Callable[..., Any]:
        def begin_call(*args: Any) -> tuple[DecodeProbe, Any, float | None] | None:
            probe = self.active_probe
            if probe is None:
                return None
            thread_id = get_ident()
            labels = label_stacks.get(thread_id)
            start_time = None
            if probe.timed_thread_id == thread_id and not (labels and labels.get_stage()):
                # The time includes these hooks, because the sampler sees them as part of the call.
                probe.timed_thread_id = None
                start_time = perf_counter()
            if spec.before:
                spec.before(probe, *args)
            return probe, args[0] if args else None, start_time

        def end_call(state: tuple[DecodeProbe, Any, float | None], result: Any, error: BaseException | None) -> None:
            probe, first_argument, start_time = state
            if spec.after and probe.is_counting and error is None:
                spec.after(probe.counters, first_argument, result)
            if start_time is not None:
                probe.decode_s += perf_counter() - start_time
                probe.timed_thread_id = get_ident()

        return instrument_function(_PROBE_NAME, original, begin_call, end_call)
