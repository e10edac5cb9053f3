"""Compare the CPU time of read_frames with decord and naive PyAV, and measure it on one-hour files.

python -m tests.benchmarks.video [DIRECTORY] [--pattern dense|uniform] [--clips N]

Uses the single-stream H.264 files in DIRECTORY that have at least 64 frames. Without DIRECTORY, generates videos.
"""

import argparse
import random
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean, mean

from dldoctor.video import VideoError, count_frames, read_frames
from dldoctor.video.backends import BACKENDS, FrameSize
from dldoctor.video.benchmark.backend_process import BackendProcess, ReadRequest
from dldoctor.video.benchmark.clip_sampling import sample_indices
from dldoctor.video.benchmark.file_discovery import find_videos
from dldoctor.video.benchmark.results import Sampling, SamplingPattern
from dldoctor.video.decoding.container import open_video
from tests.helpers.videos import copy_stream, write_video

TARGET_SPEEDUPS = {"decord-default": 2, "pyav-naive": 3, "decord": 2}
SAMPLINGS = {"dense": Sampling(), "uniform": Sampling(pattern=SamplingPattern.UNIFORM, frames=8)}
CLIP_SPAN = 64
SHORT_SIDE = 224
READ_TIMEOUT_S = 60
MEMORY_LIMIT_BYTES = 8 << 30
FRAMES_PER_LOOP = 250


def find_benchmark_videos(directory):
    for path in sorted(entry.resolve_path() for entry in find_videos([directory])):
        try:
            with open_video(path) as (container, stream):
                # With two streams, naive PyAV would read a different one than the other backends.
                is_eligible = stream.codec_context.name == "h264" and len(container.streams.video) == 1
            if is_eligible and count_frames(path) >= CLIP_SPAN:
                yield path
        except VideoError as error:
            print(error)


def generate_videos(directory):
    for width, height, gop in ((340, 256, 250), (340, 256, 16), (1280, 720, 250)):
        path = directory / f"{height}p_gop{gop}.mp4"
        yield str(write_video(path, 150, (width, height), gop=gop, options={"preset": "veryfast"}))


def start_process(exit_stack, backend_name, warm_up_path):
    warm_up_request = ReadRequest(str(warm_up_path), [0], FrameSize(32, 32))
    process = BackendProcess(BACKENDS[backend_name], warm_up_request, MEMORY_LIMIT_BYTES)
    exit_stack.callback(process.stop)
    process.wait_until_ready()
    return process


def measure_video(processes, path, sampling, clip_count, rng):
    """Return each backend's mean CPU time in seconds over `clip_count` clips of `path`."""
    height, width = read_frames(path, [0], short_side=SHORT_SIDE).shape[1:3]
    cpu_times = {name: [] for name in processes}
    for clip_index in range(clip_count):
        request = ReadRequest(path, sample_indices(sampling, count_frames(path), rng), FrameSize(width, height))
        for name in rng.sample(list(processes), len(processes)):
            if clip_index > 0 and BACKENDS[name].decodes_whole_video:
                continue  # Its cost does not depend on the indices.
            cpu_times[name].append(processes[name].read_clip(request, READ_TIMEOUT_S).cpu_s)
    return {name: mean(times) for name, times in cpu_times.items()}


def compare_backends(processes, video_paths, patterns, clip_count):
    print(f"{'CPU-ms per clip':<34}", *(f"{name:>15}" for name in processes))
    rng = random.Random(0)
    speedups = {name: [] for name in TARGET_SPEEDUPS}
    for path in video_paths:
        for pattern in patterns:
            cpu_times = measure_video(processes, path, SAMPLINGS[pattern], clip_count, rng)
            cells = [f"{1e3 * cpu_s:>15.0f}" for cpu_s in cpu_times.values()]
            print(f"{Path(path).name[:25]:<26}{pattern:<8}", *cells)
            for name in TARGET_SPEEDUPS:
                speedups[name].append(cpu_times[name] / cpu_times["pyav"])
    for name, target in TARGET_SPEEDUPS.items():
        print(
            f"read_frames against {BACKENDS[name].label}: {geometric_mean(speedups[name]):.2f}x "
            f"({min(speedups[name]):.1f} to {max(speedups[name]):.1f}), target {target}x"
        )


def measure_long_files(exit_stack, directory, warm_up_path):
    options = {"preset": "veryfast", "crf": "40"}
    short_path = write_video(directory / "short.mp4", FRAMES_PER_LOOP, (340, 256), gop=50, options=options)
    print("First read of the last clip (target: memory independent of the file's length)")
    for file_name, loop_count in (("10 s.mp4", 1), ("1 h.mp4", 360), ("1 h.mkv", 360), ("1 h.ts", 360)):
        path = copy_stream(short_path, directory / file_name, loop_count=loop_count)
        frame_count = FRAMES_PER_LOOP * loop_count
        request = ReadRequest(str(path), list(range(frame_count - CLIP_SPAN, frame_count, 2)), FrameSize(298, 224))
        result = start_process(exit_stack, "pyav", warm_up_path).read_clip(request, READ_TIMEOUT_S)
        print(f"  {file_name:<9}{1e3 * result.cpu_s:>6.0f} CPU-ms{result.peak_memory_bytes / 1e6:>6.1f} MB")
        path.unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?")
    parser.add_argument("--pattern", choices=SAMPLINGS)
    parser.add_argument("--clips", type=int, default=3, help="clips per file and pattern")
    args = parser.parse_args()
    patterns = [args.pattern] if args.pattern else list(SAMPLINGS)
    with ExitStack() as exit_stack:
        temp_directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory()))
        warm_up_path = write_video(temp_directory / "warm-up.mp4", 4)
        if args.directory:
            video_paths = list(find_benchmark_videos(args.directory))
        else:
            video_paths = list(generate_videos(temp_directory))
        processes = {name: start_process(exit_stack, name, warm_up_path) for name in ("pyav", *TARGET_SPEEDUPS)}
        compare_backends(processes, video_paths, patterns, args.clips)
        measure_long_files(exit_stack, temp_directory, warm_up_path)


if __name__ == "__main__":
    main()
