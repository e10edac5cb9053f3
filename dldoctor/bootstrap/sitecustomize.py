"""`dldoctor run` puts this directory on PYTHONPATH, so that every Python process of the job runs this module.

It imports nothing until the job imports torch, and must also run on Python versions that dldoctor does not support.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _TorchImportHook:
    """A meta path finder that starts recording once torch has been imported."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch":
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, specs), None)
        if spec and spec.loader:
            exec_module = spec.loader.exec_module

            def exec_module_and_record(module: Any) -> None:
                del spec.loader.exec_module
                exec_module(module)
                sys.meta_path.remove(self)
                _start_recording()

            spec.loader.exec_module = exec_module_and_record
        return spec


def _start_recording() -> None:
    try:
        from dldoctor.capture import config

        if config.get_run_config() and not config.is_disabled():
            from dldoctor import notifications
            from dldoctor.capture import install

            notifications.enable_hang_warnings()
            install.install_hooks()
    except Exception as error:
        print(f"dldoctor: cannot record in {sys.executable} ({error}); install it there.", file=sys.stderr)


def _run_shadowed_sitecustomize() -> None:
    """Remove this directory from sys.path, and run the sitecustomize that this module shadowed."""
    directory = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != directory]
    this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this_module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _TorchImportHook())
    _run_shadowed_sitecustomize()
