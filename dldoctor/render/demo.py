"""Render the last section of the demo's output."""

from rich.text import Text

from dldoctor.formatting import format_duration, format_ratio
from dldoctor.render.screen import create_line, create_paragraph, join_sections


def render_fix_result(predicted_speedup: float, measured_speedup: float, step_s: float) -> Text:
    """Return the predicted and the measured speedup of the demo's fix. `step_s` is the step time after the fix."""
    result_lines = [
        create_line("The same job, with the crop moved before the colour jitter", "bold"),
        create_line(f"  predicted  up to {format_ratio(predicted_speedup)}"),
        create_line(f"  measured   {format_ratio(measured_speedup)}, at {format_duration(step_s)} per step"),
    ]
    footer = "A 25 ms sleep simulated the model. Now try yours: dldoctor run --steps 200 train.py"
    return join_sections([result_lines, create_paragraph(footer, "dim")])
