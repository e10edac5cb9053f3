"""Render the prediction of `dldoctor whatif` for the terminal."""

from rich.text import Text

from dldoctor.diagnosis.prediction import Prediction, Throughput
from dldoctor.formatting import format_count, format_duration, format_percent, format_ratio
from dldoctor.render.screen import (
    create_line,
    create_paragraph,
    create_paragraphs,
    create_table,
    format_bar,
    join_sections,
)

_BAR_WIDTH = 30
_WHOLE_HOURS_THRESHOLD = 100


def render_prediction(prediction: Prediction) -> Text:
    """Return the throughput, worker curve, batch size advice, plans and assumptions of `prediction` as styled text."""
    sections = [_render_headline(prediction), _render_throughput(prediction)]
    if prediction.changed or not prediction.plans:
        sections.append(_render_worker_curve(prediction))
    if prediction.batch:
        sections.append(create_paragraphs(prediction.batch.advice))
    if prediction.plans:
        sections.append(_render_plans(prediction))
    if prediction.assumptions:
        sections.append(create_paragraph(f"Assumed: {' '.join(prediction.assumptions)}", "dim"))
    return join_sections(sections)


def _render_headline(prediction: Prediction) -> list[Text]:
    if prediction.changed:
        label = "EXTRAPOLATED" if prediction.extrapolated else "PREDICTED"
        speedup = format_ratio(prediction.speedup)
        headline = f"{label}  {speedup} the throughput. The job would be {prediction.verdict}."
    elif prediction.best_workers == prediction.workers:
        headline = f"Keep num_workers={prediction.workers}."
    else:
        best_step_s = next(point.step_s for point in prediction.curve if point.workers == prediction.best_workers)
        speedup = format_ratio(prediction.step_s / best_step_s)
        headline = f"Use num_workers={prediction.best_workers}: predicted {speedup}."
    return create_paragraph(headline, "bold")


def _render_throughput(prediction: Prediction) -> list[Text]:
    rows = [_format_throughput_cells("recorded", prediction.recorded)]
    if prediction.changed:
        rows.append(_format_throughput_cells("predicted", prediction))
    return create_table(("", "Workers", "Step", "Wait", "Samples/s", "Epoch"), rows, "<>>>>>")


def _format_throughput_cells(label: str, throughput: Throughput) -> list[str]:
    return [
        label,
        str(throughput.workers),
        format_duration(throughput.step_s),
        format_percent(throughput.data_wait_share),
        f"{throughput.samples_per_s:,.1f}",
        format_duration(throughput.epoch_s) if throughput.epoch_s else "unknown",
    ]


def _render_worker_curve(prediction: Prediction) -> list[Text]:
    max_step_s = max(point.step_s for point in prediction.curve)
    lines = [create_line("Predicted step by worker count", "bold")]
    for point in prediction.curve:
        tags = []
        if point.workers == prediction.workers:
            tags.append("requested" if prediction.changed else "recorded")
        if point.workers == prediction.best_workers:
            tags.append("recommended")
        label = format_count(point.workers, "worker")
        bar = format_bar(point.step_s / max_step_s, _BAR_WIDTH)
        lines.append(create_line(f"{label:>12}  {bar}{format_duration(point.step_s):>10}  {', '.join(tags)}"))
    return lines


def _render_plans(prediction: Prediction) -> list[Text]:
    lines = [create_line("The full run", "bold")]
    for plan in prediction.plans:
        wait_share = format_percent(plan.data_wait_share)
        text = f"{plan.name.capitalize()}: {format_duration(plan.wall_s)}, {wait_share} waiting for data."
        if plan.gpu_hours is not None and plan.gpu_hours_waiting is not None:
            waiting_hours = _format_hours(plan.gpu_hours_waiting)
            text += f" {_format_hours(plan.gpu_hours)} GPU-hours, {waiting_hours} lost to waiting."
        if plan.cost is not None and plan.cost_of_waiting is not None:
            text += f" Cost {plan.cost:,.2f}, {plan.cost_of_waiting:,.2f} of it for waiting."
        lines += create_paragraph(text, initial_indent="  ", subsequent_indent="    ")
    return lines


def _format_hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= _WHOLE_HOURS_THRESHOLD else f"{hours:.3g}"
