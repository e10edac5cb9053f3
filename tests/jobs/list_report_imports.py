"""Run `dldoctor report` with this script's arguments, then print the names of all imported modules as JSON."""

import json
import sys

from dldoctor.cli import main

if __name__ == "__main__":
    exit_code = main(["report", *sys.argv[1:]])
    print(json.dumps(sorted(sys.modules)))
    sys.exit(exit_code)
