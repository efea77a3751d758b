"""A path that gets into pickles never stops resolving. CONTRIBUTING.md says how to move such a class."""

import pkgutil

import transformers  # noqa: F401 - makes the harness load it once, before it forks

from tests.released import pickled_paths
from tests.support.harness import Cases

cases = Cases(__file__)


@cases.on(1)
def test_every_listed_path_resolves():
    assert len(pickled_paths.listed()) > 80
    for path in pickled_paths.listed():
        assert callable(pkgutil.resolve_name(path)), path


@cases.on(1)
def test_every_path_in_todays_pickles_is_listed():
    new = pickled_paths.current() - pickled_paths.listed()
    assert not new, f"Run `python -m tests.released.pickled_paths` to list {sorted(new)}"
