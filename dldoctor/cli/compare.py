"""`dldoctor compare`: show what changed between two recorded runs."""

import argparse

from dldoctor.cli import options, output
from dldoctor.diagnose import diagnose_measured_run
from dldoctor.diagnosis.comparison import RunComparison, compare_runs
from dldoctor.render.compare import render_comparison
from dldoctor.results import Verdict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="BEFORE", help="the baseline run's directory")
    parser.add_argument("after", metavar="AFTER", help="the changed run's directory")
    parser.add_argument(
        "--fail-over",
        type=options.parse_share,
        metavar="SHARE",
        help="exit 1 if samples per second dropped by more than this share and the noise, or AFTER hung; "
        "3 if inconclusive",
    )
    options.add_json_option(parser)
    output.add_html_option(parser)


def run(args: argparse.Namespace) -> int:
    html_file = output.create_html_output(args, [args.before, args.after])
    before = diagnose_measured_run([args.before])
    after = diagnose_measured_run([args.after])
    comparison = compare_runs(before, after)
    options.print_result(comparison, args.json, lambda: render_comparison(comparison))
    if html_file:
        # Imported here, so that Jinja and the chart modules load only for --html.
        from dldoctor.render.charts.page import build_run_charts
        from dldoctor.render.html import render_compare_page

        html_file.write(render_compare_page(comparison, build_run_charts(*before), build_run_charts(*after)))
    return _get_exit_code(comparison, args.fail_over)


def _get_exit_code(comparison: RunComparison, fail_over: float | None) -> options.ExitCode:
    """Return the exit code for the throughput loss limit `fail_over`. Throughput excludes hangs, so they fail too."""
    if fail_over is None:
        return options.ExitCode.SUCCESS
    if comparison.after.has_hang or (comparison.beyond_noise and comparison.speedup < 1 - fail_over):
        return options.ExitCode.CHECK_FAILED
    if comparison.before.has_hang or Verdict.INCONCLUSIVE in (comparison.before.verdict, comparison.after.verdict):
        return options.ExitCode.INCONCLUSIVE
    return options.ExitCode.SUCCESS
