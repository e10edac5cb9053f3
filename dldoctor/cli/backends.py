"""`dldoctor backends`: benchmark video decoders on the given files, or on those of a recorded run."""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console

from dldoctor.cli import options, output
from dldoctor.errors import InputError
from dldoctor.records.reader import is_run, read_run
from dldoctor.render.backends import render_backend_comparison
from dldoctor.render.screen import create_line, print_text
from dldoctor.video.backends import BACKENDS
from dldoctor.video.benchmark.file_discovery import VideoEntry, find_videos, shuffle_entries
from dldoctor.video.benchmark.ranking import rank_backends
from dldoctor.video.benchmark.recorded_job import analyze_video_job
from dldoctor.video.benchmark.results import EXACT_BACKEND, Sampling, SamplingPattern
from dldoctor.video.benchmark.runner import DEFAULT_TIME_BUDGET_S, run_benchmark

_MAX_FRAMES = 4096
_MAX_SHORT_SIDE = 4320


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", nargs="+", metavar="VIDEOS", help="files, directories, lists of 'path label' lines, or a run"
    )
    parser.add_argument(
        "--pattern",
        choices=[pattern.value for pattern in SamplingPattern],
        default=SamplingPattern.DENSE,
        help="sample frames at a fixed stride, or across the whole video",
    )
    parser.add_argument(
        "--frames", type=options.parse_positive_int, metavar="N", help="frames per clip (default: the run's, or 32)"
    )
    parser.add_argument(
        "--stride", type=options.parse_positive_int, metavar="N", help="frame stride of a dense clip (default: 2)"
    )
    size_group = parser.add_mutually_exclusive_group()
    size_group.add_argument(
        "--short-side", type=options.parse_positive_int, metavar="N", help="output size (default: the run's, or 224)"
    )
    size_group.add_argument("--full-size", action="store_true", help="do not resize")
    parser.add_argument(
        "--root", metavar="DIR", help="base directory of a list's paths (default: the list's, or the current one)"
    )
    parser.add_argument(
        "--only", action="append", choices=BACKENDS, help=f"compare only this backend with {EXACT_BACKEND}; repeatable"
    )
    parser.add_argument(
        "--seconds",
        type=options.parse_positive_float,
        default=DEFAULT_TIME_BUDGET_S,
        help=f"approximate time budget (default: {DEFAULT_TIME_BUDGET_S})",
    )
    options.add_json_option(parser)
    output.add_html_option(parser)


def run(args: argparse.Namespace) -> int:
    html_output = output.create_html_output(args, args.inputs)
    input_paths = [Path(name) for name in args.inputs]
    if all(map(is_run, input_paths)):
        video_paths, default_sampling, profile = analyze_video_job(read_run(input_paths))
        entries = shuffle_entries({VideoEntry(path) for path in video_paths})
    elif any(map(is_run, input_paths)):
        raise InputError("the inputs mix a recorded run and videos; pass only one kind")
    else:
        entries = find_videos(args.inputs, args.root)
        default_sampling = Sampling()
        profile = None
    sampling = _create_sampling(args, default_sampling)
    backend_names = {*args.only, EXACT_BACKEND} if args.only else set(BACKENDS)
    backends = [backend for backend in BACKENDS.values() if backend.name in backend_names]

    with _show_progress() as report_progress:
        result = run_benchmark(entries, backends, sampling, args.seconds, report_progress)
    comparison = rank_backends(result, profile)
    options.print_result(comparison, args.json, lambda: render_backend_comparison(comparison))
    if html_output:
        from dldoctor.render.html import render_backends_page  # Jinja is imported only for --html.

        html_output.write(render_backends_page(comparison))
    return 0


def _create_sampling(args: argparse.Namespace, defaults: Sampling) -> Sampling:
    """Return `defaults` with the options in `args` applied. Raises `InputError` if the clip is too large."""
    frame_count = args.frames or defaults.frames
    short_side = None
    if not args.full_size:
        short_side = args.short_side or defaults.short_side
    if frame_count > _MAX_FRAMES or (short_side or 0) > _MAX_SHORT_SIDE:
        raise InputError(f"the clip is too large; the maximum is --frames {_MAX_FRAMES} --short-side {_MAX_SHORT_SIDE}")
    return Sampling(
        pattern=SamplingPattern(args.pattern),
        frames=frame_count,
        stride=args.stride or defaults.stride,
        short_side=short_side,
    )


@contextmanager
def _show_progress() -> Iterator[Callable[[str], None]]:
    """Yield a callback that shows a message on stderr: in a status line on a terminal, otherwise as a new line."""
    console = Console(stderr=True)
    if console.is_terminal:
        with console.status("Decoding the first video", spinner="line", refresh_per_second=4) as status:
            yield lambda message: status.update(create_line(message))
    else:
        yield lambda message: print_text(create_line(message), sys.stderr)
