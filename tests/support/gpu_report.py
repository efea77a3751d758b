"""The pytest plugin of `make test-gpu`: it copes with missing packages, and shows each failure at once."""

import os
import sys

import pytest

from tests.support.gpus import find_gpus

_MISSING = "missing package: "


class _Module(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            cause = error.__cause__
            if isinstance(cause, ModuleNotFoundError) and "." not in cause.name:
                pytest.skip(_MISSING + cause.name, allow_module_level=True)
            raise


def pytest_configure(config):
    config.option.continue_on_collection_errors = True


def pytest_pycollect_makemodule(module_path, parent):
    return _Module.from_parent(parent, path=module_path)


def pytest_runtest_logreport(report):
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext[:3000]}", file=sys.__stdout__, flush=True)


@pytest.hookimpl(wrapper=True)
def pytest_terminal_summary(terminalreporter):
    yield
    skipped = {}
    for report in terminalreporter.stats.get("skipped", []):
        if package := report.longrepr[2].partition(_MISSING)[2]:
            skipped.setdefault(package, []).append(report.nodeid)
    terminalreporter.section("what ran where")
    terminalreporter.line(str(find_gpus()))
    for package, tests in sorted(skipped.items()):
        terminalreporter.line(f"Skipped for lack of {package}: {', '.join(dict.fromkeys(tests))}")
