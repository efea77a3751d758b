"""The script that each side's launcher starts."""

import importlib
import json
import sys

from benchmarks.suite.turns import Turns

if __name__ == "__main__":
    address, work, library, options = sys.argv[1:]
    module, function = work.split(".")
    turns = Turns(address)
    getattr(importlib.import_module(f"benchmarks.suite.works.{module}"), function)(
        turns, library, **json.loads(options)
    )
