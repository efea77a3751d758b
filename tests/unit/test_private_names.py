"""Private names of torch and transformers stay in `core/torch_private` and `core/transformers_private`.

A syntax tree does not say who owns a name. So any private name that Paceline does not define counts as theirs, unless
it is listed here with its owner.
"""

import ast
import re

import pytest
import torch

from tests.support.harness import ROOT

OTHER_OWNERS = {
    # These are documented, or have no public counterpart.
    "CPython": (
        "_asdict _fields _replace _exit _getframe _current_frames _DummyThread _register_atexit _run_exitfuncs "
        "_option_string_actions"
    ),
    # NumPy 2 pickles arrays under this module.
    "NumPy": "_core",
    # These libraries have no public way to do the same, and Paceline touches each in few places.
    "DeepSpeed": (
        "_SEQUENCE_PARALLEL_GROUP _copy_recovery_script _get_norm_groups _write_latest_tag _forward_prologue "
        "_forward_epilogue _backward_post_hook _support_torch_style_backward _global_grad_norm "
        "_hp_mapping _dp_group _z3_optimizer _hp_optimizer_states_linked _lazy_init_hp_params_optimizer_state"
    ),
    "torch-xla": "_internal _XLAC _xla_runtime_is_initialized",
    "datasets": "_distributed",
    # Other libraries read or pass these, so they are a part of the interface that Paceline offers.
    "Accelerate": "_hf_hook _old_forward _use_sagemaker_dp",
    # Paceline writes these with `vars`, or finds them in old pickles.
    "Paceline": "_guarded_methods _hook_link _persistent_engine",
}
PRIVATE = re.compile(r"_(?!paceline)[A-Za-z]\w*")
LIBRARY_PATH = re.compile(r"(torch|transformers)(\.\w+)+")
# One of Paceline's classes may define such a name too, which must not hide a use of torch's.
TORCH_MEMBERS = {*dir(torch.nn.Linear(1, 1)), *dir(torch.Tensor), *dir(torch.optim.SGD([torch.zeros(1)]))}


def defined_names(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.arg(arg=name) | ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name


def used_paths(tree):
    """Each attribute, import, keyword and name in a string, with its line. Those of the two libraries come whole."""
    in_f_strings = {part for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for part in node.values}
    defined_here = set(defined_names(tree))
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), attr=name) if name in defined_here:
                continue
            case ast.Attribute(attr=name):
                yield node.lineno, path if LIBRARY_PATH.fullmatch(path := ast.unparse(node)) else name
            case ast.Import(names=aliases):
                yield from ((node.lineno, alias.name) for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases):
                yield from ((node.lineno, f"{module}.{alias.name}") for alias in aliases)
            case ast.keyword(arg=str(name)):
                yield node.lineno, name
            case ast.Constant(value=str(text)) if node not in in_f_strings and re.fullmatch(r"[\w.]+", text):
                yield node.lineno, text


def foreign_uses(trees):
    own = {name for tree in trees.values() for name in defined_names(tree)} - TORCH_MEMBERS
    return [
        (name, f"{file}:{line}")
        for file, tree in trees.items()
        for line, path in used_paths(tree)
        for name in path.split(".")
        if PRIVATE.fullmatch(name) and not path.startswith("paceline.")
        if LIBRARY_PATH.fullmatch(path) or name not in own
    ]


def test_only_two_packages_use_private_names_of_torch_and_transformers():
    files = (ROOT / "src" / "paceline").rglob("*.py")
    outside = [file for file in files if file.parent.name not in ("torch_private", "transformers_private")]
    uses = foreign_uses({file.relative_to(ROOT): ast.parse(file.read_bytes()) for file in outside})
    listed = set(" ".join(OTHER_OWNERS.values()).split())
    assert [f"{where}: {name}" for name, where in uses if name not in listed] == []


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("model._tp_plan", ["_tp_plan"]),
        ("import torch._dynamo", ["_dynamo"]),
        ("from torch.utils import _pytree", ["_pytree"]),
        ("getattr(model, '_orig_mod', model)", ["_orig_mod"]),
        ("vars(model).update(_no_split_modules=[])", ["_no_split_modules"]),
        ("def _dynamo(): return sys.modules['torch._dynamo']", ["_dynamo"]),
        ("self._modules = model._modules", ["_modules"]),
        ("self._count = other._count + len(f'{name}_size') + model.__class__", []),
    ],
)
def test_each_kind_of_use_is_found(source, expected):
    assert [name for name, _ in foreign_uses({"example.py": ast.parse(source)})] == expected
