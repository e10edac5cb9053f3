"""`dldoctor demo`: record a slow job, diagnose it, and measure the recommended fix."""

import argparse
import tempfile
from pathlib import Path

import msgspec
from rich.console import Console
from rich.progress import Progress

from dldoctor.analysis.run import RunAnalysis
from dldoctor.cli import options, output
from dldoctor.demo import runner
from dldoctor.diagnose import diagnose_measured_run
from dldoctor.render import demo, screen, terminal
from dldoctor.results import Diagnosis


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_json_option(parser)
    output.add_html_option(parser)


def run(args: argparse.Namespace) -> int:
    html_file = output.create_html_output(args)
    progress = Progress(console=Console(stderr=True), transient=True, refresh_per_second=4)
    with tempfile.TemporaryDirectory(prefix="dldoctor-demo-") as temporary_directory, progress:
        job_directory = Path(temporary_directory)
        task = progress.add_task("Generating clips", total=2 * runner.STEP_COUNT)
        runner.prepare_job(job_directory)
        progress.update(task, description="Training the slow job")
        slow_run = runner.record_job(job_directory, apply_fix=False, on_step=lambda: progress.advance(task))
        progress.update(task, description="Training the fixed job")
        fixed_run = runner.record_job(job_directory, apply_fix=True, on_step=lambda: progress.advance(task))
        diagnosis, analysis = diagnose_measured_run([slow_run])
        fixed_diagnosis, _ = diagnose_measured_run([fixed_run])

    diagnosis = msgspec.structs.replace(diagnosis, name="demo")
    fix = runner.evaluate_fix(diagnosis, fixed_diagnosis)
    if html_file:
        html_file.write(_render_html(diagnosis, analysis, fix))
    sections = [[terminal.render_diagnosis(diagnosis)]]
    if fix:
        sections.append([demo.render_fix_result(fix.predicted_speedup, fix.measured_speedup, fix.step_s)])
    result = msgspec.to_builtins(diagnosis) | {"fix_tried": fix}
    options.print_result(result, args.json, lambda: screen.join_sections(sections))
    return 0


def _render_html(diagnosis: Diagnosis, analysis: RunAnalysis, fix: runner.FixResult | None) -> str:
    # Imported here, so that Jinja and the chart modules load only for --html.
    from dldoctor.render.charts.page import build_run_charts
    from dldoctor.render.html import render_diagnosis_page

    measured_speedups = {fix.id: fix.measured_speedup} if fix else None
    return render_diagnosis_page(diagnosis, build_run_charts(diagnosis, analysis), measured_speedups)
