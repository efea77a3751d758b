"""Every name of the installed Accelerate imports from the drop-in, or the manual says why not."""

import enum
import importlib
import inspect
import pickle
import pkgutil
import sys
from unittest import mock

import cloudpickle
import pytest

from paceline._internal.compat import left_out
from paceline._internal.runtime.uncalled_methods import UNCALLED_METHODS
from tests.integration.compat.test_surface import accepts_the_same_calls, describe
from tests.support.harness import ROOT, Cases, run

cases = Cases(__file__)


def is_theirs(name, value):
    if inspect.ismodule(value) or name == "TYPE_CHECKING":
        return False
    is_constant = name.isupper() and isinstance(value, (str, int, list, tuple, dict))
    return is_constant or str(getattr(value, "__module__", "")).startswith("accelerate")


def outline(value):
    if isinstance(value, type) and issubclass(value, (BaseException, enum.EnumMeta)):
        return "a class without parameters of its own"
    return describe(value) if callable(value) else "no function"


@cases.recorded
def offered():
    import accelerate

    found = {"names": {}, "constants": {}, "private": set(), "methods": {}}
    packages = (accelerate, accelerate.utils)
    paths = [each.name for home in packages for each in pkgutil.iter_modules(home.__path__, f"{home.__name__}.")]
    for path in ["accelerate", *paths]:
        if any(part in path for part in ("commands", "test_utils", "megatron", "rich")):
            continue
        for name, value in vars(importlib.import_module(path)).items():
            if name.startswith("__") or not is_theirs(name, value):
                continue
            if not name.startswith("_"):
                found["names"][path, name] = outline(value)
                if name.isupper() and name not in ("LOGGER_TYPE_TO_CLASS", "TORCH_SAFE_GLOBALS", *left_out.NAMES):
                    found["constants"][name] = value
            elif inspect.isfunction(inspect.unwrap(value)) and "megatron" not in value.__module__:
                found["private"].add(name)
            if isinstance(value, type):
                found["methods"][name] = dir(value)
    return found


@pytest.fixture(scope="module")
def theirs():
    return cases.results(offered, 1, library="accelerate")[0]


def ours(path, name):
    """`paceline.X` and `accelerate.X` are one module, and this process may have the real Accelerate."""
    try:
        return getattr(importlib.import_module(path.replace("accelerate", "paceline", 1)), name, None)
    except ImportError:
        return None


def test_nearly_all_names_import_and_the_rest_have_a_reason(theirs):
    missing = [(path, name) for path, name in theirs["names"] if ours(path, name) is None]
    assert len(theirs["names"]) > 1000 and len(missing) < 0.05 * len(theirs["names"])
    assert {name for _, name in missing} == left_out.NAMES.keys() - {"BaseConfig", "ClusterConfig"}


def test_signatures_match(theirs):
    differences = {
        f"{name}:\n  ours   {outline(value)}\n  theirs {expected}"
        for (path, name), expected in theirs["names"].items()
        if (value := ours(path, name)) is not None
        and name != "is_hpu_available"  # Its first release had another first parameter.
        and not accepts_the_same_calls(outline(value), expected)
    }
    assert not differences, "\n".join(sorted(differences))


def test_constants_match(theirs):
    expected = dict(theirs["constants"])
    layers = "SUPPORTED_PYTORCH_LAYERS_FOR_UPCASTING"
    assert set(expected.pop(layers)) <= set(ours("accelerate", layers))
    assert {name: ours("accelerate", name) for name in expected} == expected


def test_the_lists_of_private_functions_and_methods_are_true(theirs):
    assert theirs["private"] == left_out.PRIVATE_FUNCTIONS
    for kind, name in (each.split(".") for each in UNCALLED_METHODS):
        assert name in theirs["methods"][kind] and not hasattr(ours("accelerate", kind), name), name


def test_the_manual_gives_each_reason():
    rows = (ROOT / "docs" / "compatibility.md").read_text().splitlines()
    modules = {f"accelerate.{name}": reason for name, reason in left_out.MODULES.items()}
    for name, reason in (left_out.NAMES | modules).items():
        assert any(f"`{name}`" in row and reason in row for row in rows), name


@cases.on(1)
def test_a_name_imports_from_any_module():
    import accelerate
    from accelerate.accelerator import TorchDynamoPlugin, get_state_dict_offloaded_model
    from accelerate.checkpointing import MODEL_NAME
    from accelerate.commands.config import config_args
    from accelerate.memory_utils import find_executable_batch_size
    from accelerate.utils.tqdm import PartialState

    assert TorchDynamoPlugin is accelerate.utils.TorchDynamoPlugin and PartialState is accelerate.PartialState
    assert get_state_dict_offloaded_model is accelerate.utils.modeling.get_state_dict_offloaded_model
    assert find_executable_batch_size is accelerate.find_executable_batch_size
    assert MODEL_NAME == "pytorch_model" and config_args.default_yaml_config_file.endswith("default_config.yaml")
    assert accelerate.accelerator.torch is sys.modules["torch"]
    with pytest.raises(ImportError, match=r"'prepare_tpu'.*launch_command"):
        from accelerate.utils import prepare_tpu  # noqa: F401
    with pytest.raises(ImportError, match="Megatron-LM is not supported"):
        importlib.import_module("accelerate.utils.megatron_lm")


@cases.on(1)
def test_the_modules_still_behave_as_modules():
    import accelerate.hooks as hooks

    names = {}
    exec("from accelerate.hooks import *", names)
    assert "ModelHook" in names and "gather" not in names and "gather" not in dir(hooks)
    assert hasattr(hooks, "gather") and not hasattr(hooks, "nothing") and not hasattr(hooks, "__wrapped__")
    assert pickle.loads(cloudpickle.dumps(lambda: hooks))() is hooks
    assert pickle.loads(pickle.dumps(hooks.gather)) is hooks.gather
    original = hooks.gather
    with pytest.warns(match="gather"), mock.patch("accelerate.utils.gather") as replacement:
        assert sys.modules["accelerate.utils"].gather is replacement and hooks.gather is original
    with mock.patch("accelerate.hooks.gather") as replacement:
        assert hooks.gather is replacement
    assert hooks.gather is original and "gather" not in vars(hooks)


def test_the_reported_version_can_be_chosen_and_loads_no_torch():
    code = (
        "import paceline, sys; paceline.install(); import accelerate, importlib.metadata as m; "
        "print(accelerate.__version__, m.version('accelerate'), 'torch' in sys.modules)"
    )
    assert run(sys.executable, "-c", code, env={"PACELINE_DROPIN_VERSION": "1.15.0"}).stdout == "1.15.0 1.15.0 False\n"
    result = run(sys.executable, "-c", code, env={"PACELINE_DROPIN_VERSION": "1.15"}, check=False)
    assert "PACELINE_DROPIN_VERSION" in result.stderr and "such as 1.15.0" in result.stderr
