"""The dldoctor.stage() labels that are open on each thread, and the exact time under each."""

from contextlib import AbstractContextManager
from time import perf_counter

# The values of records.stack.Stage, repeated so that `import dldoctor` does not import msgspec.
STAGE_LABELS = ("read", "decode", "augment", "collate", "other")


class LabelStack:
    """One thread's open labels, outermost first."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.copy_timers: list[AbstractContextManager[None]] = []
        self._totals = dict.fromkeys(STAGE_LABELS, 0.0)
        self._update_time = perf_counter()

    def get_stage(self) -> str | None:
        """Return the innermost label that names a stage."""
        return next((name for name in self.names[::-1] if name in STAGE_LABELS), None)

    def get_custom_label(self) -> str | None:
        """Return the innermost label that names no stage. The report lists it among the transforms."""
        return next((name for name in self.names[::-1] if name not in STAGE_LABELS), None)

    def push(self, name: str) -> None:
        self.update_totals()
        self.names.append(name)

    def remove(self, name: str) -> None:
        """Close the innermost label `name`. A generator may close its labels in any order, or on another thread."""
        if name in self.names:
            self.update_totals()
            del self.names[-1 - self.names[::-1].index(name)]

    def update_totals(self) -> float:
        """Add the time since the last update to the open stage, and return the sum over all stages in seconds."""
        now = perf_counter()
        if stage := self.get_stage():
            self._totals[stage] += now - self._update_time
        self._update_time = now
        return sum(self._totals.values())

    def pop_totals(self) -> list[float]:
        """Return the seconds under each of STAGE_LABELS since the previous call."""
        self.update_totals()
        totals = list(self._totals.values())
        self._totals = dict.fromkeys(STAGE_LABELS, 0.0)
        return totals


# Process-wide, because stage() is also called where nothing records.
label_stacks: dict[int, LabelStack] = {}
