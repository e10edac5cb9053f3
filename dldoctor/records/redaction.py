"""Remove secrets and sample text from events.

Capture redacts each value as it reads it. `redact_event` applies the same rules to runs that older versions recorded.
"""

import re

from msgspec.structs import replace

from dldoctor.records.events import (
    BatchStatistics,
    Event,
    HangDetected,
    SlowSampleDetected,
    StackDefinition,
    WorkerFailed,
    WorkerState,
)
from dldoctor.records.path_redaction import MASK, TOKEN_PATTERN, is_file_path, redact_path
from dldoctor.records.source_redaction import redact_source
from dldoctor.records.stack import Stack

_PROGRAM_NAME = re.compile(r"[\w.+-]{1,32}")
_URL_IN_TEXT = re.compile(r"[\w+]+://\S+")
_NAMED_SECRET = re.compile(r"(bearer\s+|(?:password|passwd|secret|token|key)\s*[=:]\s*).+", re.IGNORECASE | re.DOTALL)


def redact_event(event: Event) -> Event:
    """Return `event` with its source lines, paths, commands and labels redacted. `event` is not modified."""
    match event:
        case StackDefinition():
            return replace(event, stack=_redact_stack(event.stack))
        case BatchStatistics() if event.files:
            return replace(event, files=list(map(redact_path, event.files)))
        case SlowSampleDetected() if event.file:
            return replace(event, file=redact_path(event.file))
        case HangDetected():
            return replace(event, blocked_processes=list(map(_redact_worker_state, event.blocked_processes)))
        case WorkerFailed():
            return replace(event, state=_redact_worker_state(event.state))
    return event


def redact_label(label: str) -> str:
    """Return `label`, a name passed to dldoctor.stage(), without tokens and URL credentials."""
    label = _URL_IN_TEXT.sub(lambda match: redact_path(match[0]), label)
    return _NAMED_SECRET.sub(rf"\1{MASK}", TOKEN_PATTERN.sub(MASK, label))


def redact_program_name(name: str) -> str:
    """Return `name` if it has the form of a program's name, otherwise MASK."""
    return name if _PROGRAM_NAME.fullmatch(name) and not TOKEN_PATTERN.search(name) else MASK


def _redact_stack(stack: Stack) -> Stack:
    return replace(
        stack,
        source=stack.source and redact_source(stack.source),
        command=stack.command and redact_program_name(stack.command),
        custom_label=stack.custom_label and redact_label(stack.custom_label),
    )


def _redact_worker_state(state: WorkerState) -> WorkerState:
    # Older versions stored any variable that ended like a file name. "./" marks a known path; see anchor_path().
    file = state.file
    is_path = file is not None and (file.startswith("./") or is_file_path(file))
    return replace(
        state,
        file=redact_path(file) if file and is_path else None,
        stack=state.stack and _redact_stack(state.stack),
    )
