"""`dldoctor whatif`: predict a recorded run under other settings."""

import argparse
from collections.abc import Callable
from typing import NamedTuple

from dldoctor.cli import options
from dldoctor.diagnose import diagnose_measured_run
from dldoctor.diagnosis.prediction import Scenario, predict_scenario
from dldoctor.records.stack import Stage
from dldoctor.render.whatif import render_prediction

_SPEEDUP_TARGETS = (*Stage, "compute")
_MAX_WORKERS = 1024
_MAX_CORES = 10_000
_MAX_GPUS = 1_000_000
_MAX_BATCH_SIZE = 100_000_000


class _StageSpeedup(NamedTuple):
    stage: str
    factor: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run directory, or one per machine")
    parser.add_argument("--workers", type=_create_int_parser(0, _MAX_WORKERS), metavar="N", help="workers per rank")
    parser.add_argument("--cores", type=_create_int_parser(1, _MAX_CORES), metavar="N", help="cores per machine")
    parser.add_argument(
        "--faster",
        type=_parse_stage_speedup,
        action="append",
        default=[],
        metavar="STAGE=K",
        help=f"make a stage K times faster: {', '.join(_SPEEDUP_TARGETS)}",
    )
    parser.add_argument("--gpus", type=_create_int_parser(1, _MAX_GPUS), metavar="N", help="total number of ranks")
    parser.add_argument(
        "--batch-size", type=_create_int_parser(1, _MAX_BATCH_SIZE), metavar="B", help="batch size per rank"
    )
    length_group = parser.add_mutually_exclusive_group()
    length_group.add_argument("--epochs", type=options.parse_positive_float, metavar="E", help="plan a run of E epochs")
    length_group.add_argument(
        "--samples", type=options.parse_positive_float, metavar="N", help="plan a run of N samples"
    )
    parser.add_argument(
        "--gpu-hour-cost", type=options.parse_positive_float, metavar="PRICE", help="price per GPU-hour for the plan"
    )
    options.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    epochs = args.epochs
    if args.gpu_hour_cost and not (args.epochs or args.samples):
        epochs = 1
    scenario = Scenario(
        workers=args.workers,
        cores=args.cores,
        faster=dict(args.faster),
        gpus=args.gpus,
        batch_size=args.batch_size,
        epochs=epochs,
        samples=args.samples,
        gpu_hour_cost=args.gpu_hour_cost,
    )
    diagnosis, analysis = diagnose_measured_run(args.runs)
    prediction = predict_scenario(analysis, diagnosis, scenario)
    options.print_result(prediction, args.json, lambda: render_prediction(prediction))
    return 0


def _create_int_parser(minimum: int, maximum: int) -> Callable[[str], int]:
    """Return an argparse type that accepts the integers from `minimum` to `maximum`, inclusive."""

    def parse_int(text: str) -> int:
        if not text.isdecimal() or not minimum <= int(text) <= maximum:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {minimum} to {maximum:,}")
        return int(text)

    return parse_int


def _parse_stage_speedup(text: str) -> _StageSpeedup:
    """Parse the STAGE=K argument of --faster. K may end in "x"."""
    stage, _, factor = text.lower().partition("=")
    if stage not in _SPEEDUP_TARGETS or not factor:
        raise argparse.ArgumentTypeError(f"{text!r} is not STAGE=K, with a stage of {', '.join(_SPEEDUP_TARGETS)}")
    return _StageSpeedup(stage, options.parse_positive_float(factor.removesuffix("x")))
