"""Parameters and raw measurements of a backend benchmark.

The fields of `Sampling`, `Video`, `Fault` and `Recipe` are keys of the JSON output.
"""

from enum import StrEnum

from msgspec import Struct

# The backend that is frame-exact on every file.
EXACT_BACKEND = "pyav"


class SamplingPattern(StrEnum):
    DENSE = "dense"  # Frames at a fixed stride from a random start.
    UNIFORM = "uniform"  # One random frame from each of equal segments of the video.


class FaultKind(StrEnum):
    WRONG_FRAMES = "wrong-frames"
    WRONG_PIXELS = "wrong-pixels"
    ERROR = "error"
    SKIPPED = "skipped"
    CRASH = "crash"
    TIMEOUT = "timeout"
    MEMORY = "memory"


class Sampling(Struct, frozen=True, kw_only=True):
    pattern: SamplingPattern = SamplingPattern.DENSE
    frames: int = 32
    stride: int = 2  # Applies to the dense pattern only.
    short_side: int | None = 224


class Video(Struct, frozen=True, kw_only=True):
    path: str
    codec: str
    width: int
    height: int
    bytes: int
    frames: int
    # Clips are sampled from this many initial frames, because the reference decode has a time limit.
    frames_used: int
    keyframe_interval: float


class BackendInfo(Struct, kw_only=True):
    """A backend that was selected for the benchmark."""

    name: str
    label: str
    is_baseline: bool = False
    unavailable: str | None = None  # The reason that the backend cannot run, with the remedy.


class ReadMeasurement(Struct, frozen=True, kw_only=True):
    """The cost of one backend's read of one clip, from opening the file to closing it."""

    backend: str
    clip: int  # Index of the clip.
    repeat: int  # 0 for the first read of the clip.
    cpu_s: float  # Includes all threads of the process.
    wall_s: float
    peak_memory_bytes: int  # Peak RSS minus the RSS after the warm-up read.


class Fault(Struct, frozen=True, kw_only=True):
    """A read that failed, was skipped or returned incorrect output."""

    backend: str
    path: str
    kind: FaultKind
    detail: str | None = None
    wrong_frames: int | None = None
    checked_frames: int | None = None
    # For the frame with the largest error: the requested index, and the returned index minus the requested index.
    index: int | None = None
    offset: int | None = None


class ReencodeMeasurement(Struct, frozen=True, kw_only=True):
    """The exact backend's cost per clip and the file size, before and after re-encoding one video."""

    path: str
    cpu_s_before: float
    cpu_s_after: float
    bytes_before: int
    bytes_after: int


class Recipe(Struct, frozen=True, kw_only=True):
    """Re-encoding settings, and the equivalent ffmpeg command."""

    short_side: int | None
    keyframe_interval: int
    command: str


class BenchmarkResult(Struct, kw_only=True):
    """All measurements of one benchmark run."""

    sampling: Sampling
    videos_found: int
    backend_infos: list[BackendInfo]
    videos: list[Video] = []
    measurements: list[ReadMeasurement] = []
    faults: list[Fault] = []
    recipe: Recipe | None = None
    reencode_measurements: list[ReencodeMeasurement] = []
    unreadable: list[str] = []  # One error message per skipped file.
