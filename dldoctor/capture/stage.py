"""dldoctor.stage(). Importing this module imports neither torch nor NumPy."""

import sys
import threading
from contextlib import ContextDecorator, nullcontext

from dldoctor.capture.labels import LabelStack, label_stacks

_TRANSFER_LABEL = "transfer"


def stage(name: str) -> StageContext:
    """Label a block or a function as "read", "decode", "augment", "collate" or "other".

    The `name` "transfer" times a host-to-device copy. Any other name is listed among the transforms.
    """
    if "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
        # Dynamo can resume after a graph break inside nullcontext. Inside StageContext it would compile nothing.
        return nullcontext()  # type: ignore[return-value]
    return StageContext(name)


class StageContext(ContextDecorator):
    def __init__(self, name: str) -> None:
        self.name = str(name)

    def _recreate_cm(self) -> StageContext:
        return stage(self.name)

    def __enter__(self) -> None:
        if _is_compiling():
            return
        thread_id = threading.get_ident()
        labels = label_stacks.get(thread_id) or label_stacks.setdefault(thread_id, LabelStack())
        if self.name != _TRANSFER_LABEL:
            labels.push(self.name)
            return
        from dldoctor.capture.session import process_state

        session = process_state.session
        timer = session.transfer_probe.time_copy() if session else nullcontext()
        labels.copy_timers.append(timer)
        timer.__enter__()

    def __exit__(self, *_: object) -> None:
        if _is_compiling():
            return
        labels = label_stacks.get(threading.get_ident())
        if labels is None:
            return
        if self.name != _TRANSFER_LABEL:
            labels.remove(self.name)
        elif labels.copy_timers:
            labels.copy_timers.pop().__exit__(None, None, None)


def _is_compiling() -> bool:
    """Return whether torch.compile is active. A label does nothing there: reading a clock would break the graph."""
    if "torch" not in sys.modules:
        return False
    from dldoctor.capture.torch_internals import is_under_compile

    return is_under_compile()
