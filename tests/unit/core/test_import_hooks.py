import importlib
import importlib.machinery
import importlib.util
import sys

import pytest

from paceline._internal.core.import_hooks import when_imported


@pytest.fixture
def name(tmp_path, monkeypatch):
    (tmp_path / "watched_module.py").write_text("value = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield "watched_module"
    sys.modules.pop("watched_module", None)


def test_the_callback_runs_before_the_importer_takes_a_name(name):
    when_imported(name, lambda: setattr(sys.modules[name], "value", 2))
    assert importlib.util.find_spec(name) is not None and name not in sys.modules
    from watched_module import __loader__, value

    assert value == 2 and isinstance(__loader__, importlib.machinery.SourceFileLoader)


def test_the_callback_runs_at_once_for_a_module_that_is_there(name):
    importlib.import_module(name)
    calls = []
    when_imported(name, lambda: calls.append(name))
    assert calls == [name]


def test_another_hook_that_asks_all_finders_does_not_recurse(name):
    class Other:
        def find_spec(self, wanted, path=None, target=None):
            return next(filter(None, (f.find_spec(wanted, path) for f in sys.meta_path if f is not self)), None)

    calls = []
    sys.meta_path.insert(0, Other())
    when_imported(name, lambda: calls.append(name))
    assert importlib.import_module(name).value == 1 and calls == [name]
