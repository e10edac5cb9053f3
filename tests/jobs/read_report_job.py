"""Print the modules that are loaded after `import dldoctor`, and after reporting on the run in ./runs."""

import json
import sys

import dldoctor

modules_after_import = sorted(sys.modules)
step_count = dldoctor.report("runs").to_dict()["steps"]
print(json.dumps({"after_import": modules_after_import, "after_report": sorted(sys.modules), "steps": step_count}))
