"""One process of a TPU job: `python -m paceline._internal.launch.tpu.worker FUNCTION [-m] SCRIPT ARGUMENTS...`.

The process claims its chip before the script runs, since whatever touches XLA first would claim all chips.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import runpy
import sys
from pathlib import Path
from types import ModuleType

from paceline._internal.core.errors import SettingError, suggestion
from paceline._internal.runtime import xla
from paceline._internal.runtime.environments.detect import detect_rank


def main(function: str, *command: str) -> None:
    is_module = command[0] == "-m"
    sys.argv = list(command[is_module:])
    target = sys.argv[0]
    if not is_module:
        sys.path[0] = str(Path(target).resolve().parent)
    xla.connect(detect_rank())
    if function:
        _call(importlib.import_module(target) if is_module else _import_file(target), function, target)
    elif is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(target, run_name="__main__")


def _import_file(path: str) -> ModuleType:
    stem = Path(path).stem
    name = f"{stem}_script" if stem in sys.modules else stem
    loader = importlib.machinery.SourceFileLoader(name, path)
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _call(module: ModuleType, function: str, target: str) -> None:
    if not callable(getattr(module, function, None)):
        raise SettingError(
            f"main_training_function is {function!r}, but {target} has no such function."
            f"{suggestion(function, vars(module))} Without that setting, the script runs from top to bottom."
        )
    getattr(module, function)()


if __name__ == "__main__":
    main(*sys.argv[1:])
