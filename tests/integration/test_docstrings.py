"""Each public class, method and function documents every argument, and its examples run."""

import inspect
import os
import re
import textwrap
import traceback

import transformers  # noqa: F401 - makes the harness load it once, before it forks

from tests.support import public
from tests.support.harness import Cases

cases = Cases(__file__)
SECTION = re.compile(r"^(?:Args|Attributes):\n((?:(?: .*)?\n)+)", re.MULTILINE)
EXAMPLE = re.compile(r"^ *```python\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def documented_names(value):
    """A dataclass's inherited fields may be documented in its base classes."""
    owners = [*value.__mro__, value.__init__] if isinstance(value, type) else [getattr(value, "func", value)]
    text = "\n\n".join(f"{inspect.getdoc(each) or ''}\n" for each in owners)
    return {
        name for body in SECTION.findall(text) for name in re.findall(r"^    \**(\w+)(?: \(.*\))?:", body, re.MULTILINE)
    }


def undocumented_arguments(value):
    if isinstance(value, type) and value.__init__ is object.__init__:
        return []
    names = [name for name in inspect.signature(value).parameters if name not in ("self", "cls") and name[0] != "_"]
    return [name for name in names if name not in documented_names(value)]


def test_a_missing_argument_is_noticed():
    def function(first, second, *rest):
        """Mentions second: here.

        Args:
            first: Its text goes on with
                second: which is no entry.
            *rest: More.
        """

    assert undocumented_arguments(function) == ["second"]


@cases.on(1)
def test_every_argument_is_documented():
    missing = [
        f"{value.__module__.removeprefix('paceline._internal.')}: {name}({', '.join(arguments)})"
        for name, value in public.callables().items()
        if (arguments := undocumented_arguments(value))
    ]
    assert not missing, "\n".join(sorted(missing))


@cases.on(1)
def test_every_example_runs(folder):
    examples = {
        code: name
        for name, value in public.callables().items()
        for code in EXAMPLE.findall(inspect.getdoc(value) or "")
    }
    assert {"Accelerator", "notebook_launcher"} <= set(examples.values())
    failures, environment = [], dict(os.environ)
    for index, (code, name) in enumerate(examples.items()):
        (folder / str(index)).mkdir()
        os.chdir(folder / str(index))
        try:
            exec(compile(textwrap.dedent(code), name, "exec"), {"__name__": "__main__"})
        except Exception:
            failures.append(f"{name}: {traceback.format_exc()}")
        os.environ.clear()
        os.environ.update(environment)
    assert not failures, "\n".join(failures)
