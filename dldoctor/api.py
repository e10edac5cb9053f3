"""wrap() and report(). Their imports are deferred to the call, so that `import dldoctor` stays fast."""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dldoctor.reporting import Report


def wrap[Loader](loader: Loader, device: Any = None) -> Loader:
    """Record `loader` and return it. A report is printed when the program ends.

    With `device`, each batch is also moved to that device, and the copy is timed.
    """
    import torch  # noqa: F401  Under `dldoctor run` this imports the modules below, so it must come before them.

    from dldoctor import notifications
    from dldoctor.capture import config, guard, install
    from dldoctor.capture.hooks import dataloader, iterable

    if not hasattr(type(loader), "__iter__") and not hasattr(type(loader), "__getitem__"):
        guard.warning_log.warn("wrap", f"a {type(loader).__name__} is not iterable, so it is not recorded.")
        return loader
    needs_own_timing = False
    if not config.is_disabled():
        with guard.isolate_errors("recording"):
            notifications.enable_all()
            if install.install_hooks() and dataloader.is_plain_dataloader(loader):
                dataloader.mark_wrapped(loader)
            else:
                needs_own_timing = True
    # The job depends on the move to `device`, so that happens even when nothing is recorded.
    if needs_own_timing or device is not None:
        return iterable.instrument_iterable(loader, needs_own_timing, device)  # type: ignore[no-any-return]
    return loader


def report(*run_dirs: str | os.PathLike[str]) -> "Report":  # noqa: UP037  Otherwise inspect.signature() fails.
    """Diagnose this job so far, or the run in `run_dirs`. Several directories are the hosts of one job."""
    from dldoctor import reporting

    return reporting.create_report(run_dirs) if run_dirs else reporting.create_live_report()
