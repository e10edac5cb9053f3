"""The options that `dldoctor run` passes to the job's processes in one environment variable."""

import json
import os
from dataclasses import asdict, dataclass, field

RUN_CONFIG_VARIABLE = "DLDOCTOR_RUN"


@dataclass
class RunConfig:
    run_directory: str
    max_steps: int | None = None
    loader_overrides: dict[str, int | bool] = field(default_factory=dict)
    """DataLoader attributes that replace the job's values."""

    def to_json(self) -> str:
        return json.dumps(asdict(self))


def get_run_config() -> RunConfig | None:
    """Return the launcher's options, or None if this process was not started by `dldoctor run`."""
    text = os.environ.get(RUN_CONFIG_VARIABLE)
    return RunConfig(**json.loads(text)) if text else None


def is_disabled() -> bool:
    """Return whether DLDOCTOR_DISABLE turns recording off."""
    return os.environ.get("DLDOCTOR_DISABLE", "").lower() not in ("", "0", "false", "no")
