"""Flatten a diagnosis into the named scalars that TensorBoard and W&B log."""

import math
from collections.abc import Iterator

import msgspec

from dldoctor.results import Diagnosis


def extract_scalars(diagnosis: Diagnosis, prefix: str) -> dict[str, float]:
    """Return the finite numbers in `diagnosis`, keyed by `prefix` and their slash-separated JSON path.

    Findings are keyed by id and ranks by number. Other lists are omitted, because their order can change.
    """
    fields = msgspec.to_builtins(diagnosis)
    # Reversed, so that the first finding takes precedence if an id occurs twice.
    fields["findings"] = {finding.id: {"speedup": finding.speedup} for finding in reversed(diagnosis.findings)}
    fields["ranks"] = {rank.rank: {"wait_s": rank.wait_s} for rank in diagnosis.ranks}
    return dict(_iter_scalars(fields, prefix))


def _iter_scalars(fields: dict[str, object], prefix: str) -> Iterator[tuple[str, float]]:
    for name, value in fields.items():
        if isinstance(value, dict) and name != "location":
            yield from _iter_scalars(value, f"{prefix}{name}/")
        elif isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
            yield f"{prefix}{name}", float(value)
