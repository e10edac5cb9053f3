"""`dldoctor report`: diagnose a recorded run or torch.profiler traces."""

import argparse
import re
import sys

from dldoctor.analysis.step_range import StepRange
from dldoctor.cli import options, output
from dldoctor.diagnose import diagnose_paths
from dldoctor.errors import InputError
from dldoctor.records.paths import get_runs_directory
from dldoctor.render import terminal
from dldoctor.reporting import Report

_TRACE_SIGNATURE = b'"generator":"dldoctor'
_STEP_RANGE_PATTERN = re.compile(r"([0-9]{0,15}):([0-9]{0,15})")
_MAX_STEP = 10**15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="*",
        metavar="RUN",
        help="a run directory, one per machine of a job, or torch.profiler traces (default: the newest run)",
    )
    format_group = parser.add_mutually_exclusive_group()
    format_group.add_argument("--markdown", action="store_true", help="print Markdown, to paste into an issue")
    options.add_json_option(format_group)  # type: ignore[arg-type]
    output.add_html_option(parser)
    parser.add_argument("--trace", metavar="FILE", help="also write a timeline for Perfetto")
    parser.add_argument(
        "--step-range",
        type=_parse_step_range,
        metavar="A:B",
        help="diagnose only steps A to B, inclusive and counted from 1; either may be omitted",
    )
    options.add_fail_over_option(parser)


def _parse_step_range(text: str) -> StepRange:
    match = _STEP_RANGE_PATTERN.fullmatch(text)
    if match is None:
        raise argparse.ArgumentTypeError(f"expected step numbers such as 100:500, 100: or :500, not {text!r}")
    step_range = StepRange(int(match[1] or 1), int(match[2] or _MAX_STEP))
    if step_range.first > step_range.last:
        raise argparse.ArgumentTypeError(f"the first step {step_range.first} is after the last step {step_range.last}")
    return step_range


def run(args: argparse.Namespace) -> int:
    html_file = output.create_html_output(args, args.runs)
    trace_file = None
    if args.trace is not None:
        trace_file = output.OutputFile(args.trace, args.runs, _TRACE_SIGNATURE)
    if html_file and trace_file and html_file.path.resolve() == trace_file.path.resolve():
        raise InputError("--html and --trace name the same file; specify different paths")

    report = Report(*diagnose_paths(args.runs or [get_runs_directory()], args.step_range))
    if args.markdown:
        with options.handle_stdout_errors():
            sys.stdout.buffer.write(report.to_markdown().encode())
    else:
        options.print_result(report.diagnosis, args.json, lambda: terminal.render_diagnosis(report.diagnosis))
    if html_file:
        html_file.write(report.to_html())
    if trace_file:
        _write_trace(report, trace_file)
    return options.get_exit_code([report.diagnosis], args.fail_over)


def _write_trace(report: Report, trace_file: output.OutputFile) -> None:
    # Imported here, so that a report without --trace does not load the chart modules.
    from dldoctor.render import perfetto
    from dldoctor.render.charts.trace import build_run_trace

    if report.analysis is None:
        raise InputError("--trace needs a recorded run with at least one step; Perfetto opens profiler traces directly")
    trace = build_run_trace(report.analysis.whole_run)
    trace_file.write(
        perfetto.render_trace(trace), f"; open it at ui.perfetto.dev. {perfetto.describe_coverage(trace)}".rstrip()
    )
