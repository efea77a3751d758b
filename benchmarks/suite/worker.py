"""The script that each side's launcher starts."""

import importlib
import json
import sys
from multiprocessing.connection import Client

from benchmarks.suite.turns import Turns


def work(connection, workload, library, options):
    module, function = workload.split(".")
    turns = Turns(connection)
    getattr(importlib.import_module(f"benchmarks.suite.workloads.{module}"), function)(turns, library, **options)


if __name__ == "__main__":
    address, workload, library, options = sys.argv[1:]
    work(Client(address), workload, library, json.loads(options))
