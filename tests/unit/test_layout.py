"""The rules of the source tree that import-linter's contracts cannot express."""

import ast
import graphlib
import re

import grimp
import pytest

from tests.support import public
from tests.support.harness import ROOT


def test_there_is_no_import_cycle():
    """grimp also sees the imports inside functions. Those under `TYPE_CHECKING` never run."""
    graph = grimp.build_graph("paceline", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(imports) > 200
    graphlib.TopologicalSorter(imports).prepare()


@pytest.mark.parametrize("module", [name for name in public.FILES if name != "paceline"])
def test_a_public_module_only_re_exports(module):
    for node in ast.walk(ast.parse(public.FILES[module].read_text())):
        assert not isinstance(node, (ast.FunctionDef, ast.ClassDef, ast.Lambda)), f"line {node.lineno}"
        if isinstance(node, (ast.Assign, ast.AnnAssign)):
            assert ast.unparse(node).startswith(("__all__", "__path__", "__getattr__")), f"line {node.lineno}"


def test_the_reference_covers_every_public_module():
    listed = set(re.findall(r"^::: (\S+)", (ROOT / "docs" / "reference.md").read_text(), re.MULTILINE))
    without_names_of_their_own = {"paceline", "paceline.utils", "paceline.commands", "paceline.integrations"}
    assert listed - {"paceline.install"} == set(public.MODULES) - without_names_of_their_own
