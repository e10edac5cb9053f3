"""`dldoctor logs`: diagnose jobs from their existing training logs."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

from dldoctor.cli import options, output, print_error
from dldoctor.diagnosis.log import JobParameters, LogDiagnosis, diagnose_log, sort_by_lost_share
from dldoctor.errors import InputError
from dldoctor.records.log import LogRecord
from dldoctor.sources.logs import STDIN_PATH, FieldNames, find_log_files, read_log

if TYPE_CHECKING:
    from rich.text import Text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "logs",
        nargs="*",
        metavar="LOG",
        help="a text, JSON Lines or CSV log, a directory of logs, or - for stdin",
    )
    job_group = parser.add_argument_group("job parameters, for the sharding check")
    job_group.add_argument("--gpus", type=options.parse_positive_int, metavar="N", help="total GPUs on all hosts")
    job_group.add_argument(
        "--batch-size", type=options.parse_positive_int, metavar="B", help="samples per step on one GPU"
    )
    job_group.add_argument(
        "--dataset-size", type=options.parse_positive_int, metavar="D", help="total training samples"
    )
    field_group = parser.add_argument_group("fields with unusual names")
    field_group.add_argument(
        "--step-field",
        metavar="NAME",
        help="the field or column of the step time; NAME/10 and NAME*8 rescale it, and NAME+data adds the data time",
    )
    field_group.add_argument("--data-field", metavar="NAME", help="the field or column of the data time")
    options.add_fail_over_option(parser)
    options.add_json_option(parser)
    output.add_html_option(parser)


def run(args: argparse.Namespace) -> int:
    """Diagnose the logs in `args.logs`, print the result and return the exit code."""
    if (args.batch_size or args.dataset_size) and not (args.gpus and args.batch_size and args.dataset_size):
        raise InputError("the sharding check requires all of --gpus, --batch-size and --dataset-size")
    if not args.logs and os.isatty(0):
        raise InputError("no log was given; pass a file or a directory, or pipe a log to stdin")
    job = JobParameters(args.gpus, args.batch_size, args.dataset_size)
    overrides = FieldNames(step=args.step_field or None, data=args.data_field or None)
    input_paths = list(dict.fromkeys(args.logs or [STDIN_PATH]))
    html_output = output.create_html_output(args, input_paths)

    diagnoses: list[LogDiagnosis] = []
    chart_records: dict[str, LogRecord] = {}
    has_input_error = False
    for input_path in input_paths:
        records = _read_records(input_path, overrides)
        # An unreadable file in a directory, such as an empty stderr, is not a failure if another file is readable.
        has_input_error |= not records
        for record in records:
            diagnoses.append(diagnose_log(record, job))
            if html_output:
                chart_records[record.name] = record

    diagnoses = sort_by_lost_share(diagnoses)
    if diagnoses:
        as_list = len(input_paths) > 1 or os.path.isdir(input_paths[0])
        _print_diagnoses(diagnoses, as_list=as_list, as_json=args.json)
    if diagnoses and html_output:
        from dldoctor.render.charts.page import build_log_charts
        from dldoctor.render.html import render_logs_page

        html_output.write(render_logs_page(diagnoses, build_log_charts(diagnoses, chart_records)))
    if has_input_error:
        return options.ExitCode.INPUT_ERROR
    return options.get_exit_code(diagnoses, args.fail_over)


def _read_records(input_path: str, overrides: FieldNames) -> list[LogRecord]:
    """Read the log or directory of logs at `input_path`. Print an error for each unreadable log, and skip it."""
    paths = find_log_files(Path(input_path)) if os.path.isdir(input_path) else [input_path]
    if not paths:
        print_error(InputError(f"{input_path} contains no .log, .txt, .out, .json or .csv file; pass the log's path"))
    records = []
    for path in paths:
        try:
            records.append(read_log(path, overrides))
        except InputError as error:
            print_error(error)
    return records


def _print_diagnoses(diagnoses: list[LogDiagnosis], *, as_list: bool, as_json: bool) -> None:
    """Print all `diagnoses` as a table or JSON array if `as_list` is set, and otherwise the only one in full."""

    def render_text() -> Text:
        # Imported here so that --json does not load Rich.
        from dldoctor.render.logs import render_log, render_log_table

        return render_log_table(diagnoses) if as_list else render_log(diagnoses[0])

    options.print_result(diagnoses if as_list else diagnoses[0], as_json, render_text)
