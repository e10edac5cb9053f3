"""Configure Jinja. Output is autoescaped, and all assets are inlined so that a page needs no network access."""

import base64
import hashlib
from functools import cache
from pathlib import Path

import jinja2
import msgspec
import numpy as np
from markupsafe import Markup

from dldoctor._version import __version__
from dldoctor.formatting import (
    escape_control_characters,
    format_bytes,
    format_count,
    format_duration,
    format_percent,
    format_ratio,
)
from dldoctor.records.run import Rows
from dldoctor.render import messages, step_messages
from dldoctor.results import FindingId, GainKind, Verdict

_PACKAGE_DIRECTORY = Path(__file__).parent
_STYLESHEET_PATHS = ("vendor/uPlot.min.css", "assets/page.css", "assets/charts.css")
# The scripts are concatenated in this order and share one scope.
_SCRIPT_PATHS = (
    "vendor/uPlot.iife.min.js",
    "assets/utils.js",
    "assets/plots.js",
    "assets/step_times.js",
    "assets/timeline_canvas.js",
    "assets/timeline.js",
    "assets/line_charts.js",
    "assets/flame.js",
    "assets/main.js",
)
_CHART_DECIMAL_PLACES = 7


def render_template(template_name: str, **context: object) -> str:
    """Render templates/`template_name` with the variables in `context`."""
    return _get_environment().get_template(template_name).render(context)


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_PACKAGE_DIRECTORY / "templates"),
        autoescape=True,
        finalize=_escape_output,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_bytes": format_bytes,
        "format_count": format_count,
        "format_duration": format_duration,
        "format_percent": format_percent,
        "format_ratio": format_ratio,
        "format_css_width": _format_css_width,
        "encode_chart": _encode_chart,
    }
    script = f"/*\n{_read_assets('vendor/uPlot.LICENSE')}*/\n{_read_assets(*_SCRIPT_PATHS)}"
    environment.globals |= {
        "messages": messages,
        "step_messages": step_messages,
        "FindingId": FindingId,
        "GainKind": GainKind,
        "Verdict": Verdict,
        "version": __version__,
        "stylesheet": Markup(_read_assets(*_STYLESHEET_PATHS)),
        "script": Markup(script),
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    return environment


def _read_assets(*relative_paths: str) -> str:
    return "\n".join((_PACKAGE_DIRECTORY / path).read_text("utf-8") for path in relative_paths)


def _escape_output(value: object) -> object:
    """Escape control characters in the `value` of a template expression, unless it is already markup."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return escape_control_characters(value)
    return value


def _format_css_width(value: float, total: float) -> str:
    """Return a CSS width of `value / total`, clamped to between 0% and 100%."""
    share = value / total if total else 0
    return f"width:{min(max(share, 0), 1):.3%}"


def _encode_chart(chart: object) -> Markup:
    """Encode `chart` as JSON for a script element. "<" is escaped, since only it can terminate the element."""
    document = msgspec.json.encode(chart, enc_hook=_encode_array).decode()
    return Markup(document.replace("<", r"\u003c"))


def _encode_array(array: Rows) -> object:
    if array.dtype.kind == "f":
        array = array.astype(np.float64).round(_CHART_DECIMAL_PLACES)
    return array.tolist()
