"""Loads and uses each one-rank sample in a process of its own that has never imported Paceline."""

import json
import os
import sys
import traceback
from pathlib import Path

import torch._dynamo  # noqa: F401 - optimizers import it, and once is enough

from tests.released import samples

if __name__ == "__main__":
    folder, *names = sys.argv[1:]
    assert "paceline" not in sys.modules
    for name in names:
        if os.fork() == 0:
            try:
                outcome = {"result": samples.load_and_use(name)}
            except Exception:
                outcome = {"error": traceback.format_exc()}
            Path(folder, name).write_text(json.dumps(outcome))
            os._exit(0)
        os.wait()
