"""Python runs this at start-up in every process under `paceline launch`, which puts this folder on PYTHONPATH."""

import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _start_paceline() -> None:
    import importlib.util

    if importlib.util.find_spec("paceline") is None:  # The script has started another environment's Python.
        package = os.path.dirname(os.path.dirname(os.path.dirname(_FOLDER)))
        spec = importlib.util.spec_from_file_location("paceline", os.path.join(package, "__init__.py"))
        assert spec is not None and spec.loader is not None
        sys.modules["paceline"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["paceline"])
    importlib.import_module("paceline").install()
    if "PACELINE_FAILURE_FOLDER" in os.environ:
        importlib.import_module("paceline._internal.launch.failures").report_to_launcher()


def _run_hidden_sitecustomize() -> None:
    import importlib.machinery
    import importlib.util

    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    if sys.version_info >= (3, 10):  # noqa: UP036 - a job may start any Python
        _start_paceline()
    _run_hidden_sitecustomize()
