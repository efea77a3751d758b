"""Transformer Engine does not import without CUDA.

Its recipe module does, so the recipes here are the real ones. Its layers and its autocast are doubles, which accept
only the arguments that the real ones have in its source.
"""

import ast
import contextlib
import copy
import importlib.machinery
import importlib.util
import inspect
import io
import os
import pickle
import sys
import types
from pathlib import Path

import pytest
import torch
from torch import nn

from paceline import Accelerator, MissingPackageError, SettingError, UnsupportedError
from paceline.utils import (
    FP8RecipeKwargs,
    TERecipeKwargs,
    apply_fp8_autowrap,
    contextual_fp8_autocast,
    convert_model,
    has_transformer_engine_layers,
)

# Outside site-packages, because PEFT imports the package wherever it finds it.
SOURCE = Path(sys.prefix) / "transformer-engine" / "transformer_engine"


def real_arguments(file, name, *args, **kwargs):
    """The arguments by name, bound to the parameters of a function or constructor in the real source."""
    node = next(each for each in ast.parse((SOURCE / file).read_text()).body if getattr(each, "name", "") == name)
    if isinstance(node, ast.ClassDef):
        node = next(each for each in node.body if getattr(each, "name", "") == "__init__")
    names = [each.arg for each in node.args.args if each.arg != "self"]
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    return inspect.Signature(parameters).bind_partial(*args, **kwargs).arguments


@pytest.fixture
def engine(monkeypatch):
    if not SOURCE.is_dir():
        pytest.skip("`make test` fetches Transformer Engine's source")
    spec = importlib.util.spec_from_file_location(
        "transformer_engine.common.recipe", SOURCE / "common/recipe/__init__.py"
    )
    engine = types.ModuleType("transformer_engine")
    engine.__spec__ = importlib.machinery.ModuleSpec("transformer_engine", None, origin=str(SOURCE))
    engine.recipes, engine.calls, engine.active = importlib.util.module_from_spec(spec), [], [None]
    for name in ("transformer_engine", "transformer_engine.pytorch"):
        monkeypatch.setitem(sys.modules, name, engine)
    monkeypatch.setitem(sys.modules, spec.name, engine.recipes)
    spec.loader.exec_module(engine.recipes)

    class Linear(nn.Module):
        __module__ = "transformer_engine.pytorch"

        def __init__(self, *args, **kwargs):
            super().__init__()
            given = real_arguments("pytorch/module/linear.py", "Linear", *args, **kwargs)
            self.in_features, self.out_features = given["in_features"], given["out_features"]
            self.use_bias, self.bias = given["bias"], None

        def forward(self, inputs):
            engine.calls.append((engine.active[-1], torch.is_autocast_enabled("cpu")))
            return nn.functional.linear(inputs, self.weight, self.bias)

    class LayerNorm(nn.Module):
        __module__ = "transformer_engine.pytorch"

        def __init__(self, *args, device, **kwargs):
            super().__init__()
            self.eps = real_arguments("pytorch/module/layernorm.py", "LayerNorm", *args, **kwargs)["eps"]
            self.zero_centered_gamma = False

        def forward(self, inputs):
            return nn.functional.layer_norm(inputs, self.weight.shape, self.weight, self.bias, self.eps)

    @contextlib.contextmanager
    def autocast(**kwargs):
        given = real_arguments("pytorch/quantization.py", "autocast", **kwargs)
        engine.active.append(given["recipe"] if given["enabled"] else None)
        yield
        engine.active.pop()

    def is_fp8_available(**kwargs):
        return real_arguments("pytorch/quantization.py", "is_fp8_available", **kwargs)["return_reason"], ""

    doubles = {"Linear": Linear, "LayerNorm": LayerNorm, "autocast": autocast}
    doubles |= dict.fromkeys(["is_fp8_available", "is_mxfp8_available"], is_fp8_available)
    assert all(f" import {name}\n" in (SOURCE / "pytorch/__init__.py").read_text() for name in doubles)
    vars(engine).update(doubles)
    return engine


def network():
    return nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16, eps=0.1), nn.Linear(16, 16, bias=False), nn.Linear(16, 3))


def recipe_in_use(engine, **arguments):
    Accelerator(cpu=True, **arguments).prepare(network())(torch.ones(16, 16))
    return engine.calls[-1][0]


def test_options_build_the_real_recipes(engine):
    recipes = engine.recipes
    default = recipe_in_use(engine, fp8_config={"backend": "te"})
    assert default == recipes.DelayedScaling(amax_compute_algo="most_recent")
    handler = FP8RecipeKwargs(backend="te", margin=1, fp8_format="e4m3", amax_history_len=32, amax_compute_algo="MAX")
    assert recipe_in_use(engine, kwargs_handlers=[handler]) == recipes.DelayedScaling(1, recipes.Format.E4M3, 32, "max")
    blocks = recipe_in_use(engine, kwargs_handlers=[TERecipeKwargs(use_mxfp8_block_scaling=True)])
    assert blocks == recipes.MXFP8BlockScaling(fp8_format=recipes.Format.HYBRID)
    with pytest.raises(SettingError, match="keeps no history"):
        recipe_in_use(engine, fp8_config={"use_mxfp8_block_scaling": True, "amax_history_len": 4})


@pytest.mark.parametrize("during_eval", [False, True])
def test_a_prepared_model_trains_under_both_autocasts(engine, during_eval):
    accelerator = Accelerator(cpu=True, kwargs_handlers=[TERecipeKwargs(use_autocast_during_eval=during_eval)])
    model = network()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1))
    model = accelerator.prepare(model)
    before = model[0].weight.clone()
    accelerator.backward(model(torch.randn(16, 16)).square().sum())
    optimizer.step()
    assert accelerator.fp8_backend == "TE" and not torch.equal(before, model[0].weight)
    assert [(recipe is not None, is_bf16) for recipe, is_bf16 in engine.calls] == [(True, True)] * 2
    copy.deepcopy(model).eval()(torch.ones(16, 16))
    assert (engine.calls[-1][0] is not None) == during_eval


def test_conversion_keeps_parameters_and_outputs_and_can_be_undone(engine):
    model, inputs = network(), torch.randn(4, 16)
    parameters, expected = dict(model.named_parameters()), model(inputs)
    for to_engine, kinds in ((True, engine), (False, nn)):
        convert_model(model, to_engine)
        assert list(map(type, model)) == [kinds.Linear, kinds.LayerNorm, kinds.Linear, nn.Linear]
        assert has_transformer_engine_layers(model) == to_engine
        assert {name: id(each) for name, each in model.named_parameters()} == {n: id(p) for n, p in parameters.items()}
        assert torch.equal(model(inputs), expected)
    convert_model(model, _convert_ln=False)
    assert list(map(type, model[:2])) == [engine.Linear, nn.LayerNorm]


def test_wrapping_a_forward_by_hand(engine):
    first, second, recipe = network(), network(), engine.recipes.DelayedScaling(margin=5)
    convert_model(first), convert_model(second)
    apply_fp8_autowrap(first, TERecipeKwargs(margin=4))(torch.ones(1, 16))
    second.forward = types.MethodType(contextual_fp8_autocast(second.forward, recipe), second)
    second(torch.ones(1, 16)), second.eval()(torch.ones(1, 16))
    assert [recipe and recipe.margin for recipe, _ in engine.calls[::2]] == [4, 5, None]


def test_hardware_without_fp8_is_refused(engine):
    engine.is_fp8_available = lambda return_reason: (False, "Too old.")
    with pytest.raises(UnsupportedError, match=r"Too old\. Use the backend AO"):
        Accelerator(cpu=True, fp8_config={"backend": "TE"})


@pytest.mark.skipif(importlib.util.find_spec("transformer_engine") is not None, reason="it is installed")
def test_a_missing_package_is_named():
    with pytest.raises(MissingPackageError, match="pip install 'transformer_engine"):
        Accelerator(cpu=True, kwargs_handlers=[TERecipeKwargs()])


def real_function(file, owner, name, namespace):
    """A method of the real source, compiled by itself."""
    kind = next(each for each in ast.parse((SOURCE / file).read_text()).body if getattr(each, "name", "") == owner)
    node = next(each for each in kind.body if getattr(each, "name", "") == name)
    exec(compile(ast.Module([node], []), file, "exec"), namespace)
    return namespace[name]


@pytest.fixture
def scaling_layer(engine, monkeypatch):
    """A double with the real `get_extra_state` and `set_extra_state`, and the real guard against pickles."""
    name = "transformer_engine.pytorch._extra_state"
    spec = importlib.util.spec_from_file_location(name, SOURCE / "pytorch/_extra_state.py")
    guard = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(guard)
    monkeypatch.delenv(guard.UNSAFE_PICKLE_EXTRA_STATE_ENV, raising=False)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    namespace = vars(guard) | {"torch": torch, "pickle": pickle, "io": io, "_has_delayed_scaling_state": bool}

    class Layer(nn.Linear):
        __module__ = "transformer_engine.pytorch"
        get_extra_state, set_extra_state = (
            real_function("pytorch/module/base.py", "TransformerEngineBaseModule", method, namespace)
            for method in ("get_extra_state", "set_extra_state")
        )

        def __init__(self, recipe=None):
            super().__init__(2, 2)
            self.fp8, self.fp8_calibration, self.fp8_meta = False, False, {"fp8_checkpoint": recipe is not None}
            if recipe is not None:
                self.init_fp8_meta_tensors(recipe)

        def init_fp8_meta_tensors(self, recipe):
            self.fp8_meta["recipe"] = recipe
            for direction in ("scaling_fwd", "scaling_bwd"):
                self.fp8_meta[direction] = types.SimpleNamespace(scale=torch.rand(3), amax_history=torch.rand(4, 3))

    return Layer


def test_delayed_scaling_resumes_although_the_library_refuses_its_own_pickle(engine, scaling_layer, tmp_path):
    trained, fresh = scaling_layer(engine.recipes.DelayedScaling(margin=3)), scaling_layer()
    with pytest.raises(RuntimeError, match="Refusing to load"):
        fresh.load_state_dict(trained.state_dict())
    saver, loader = Accelerator(cpu=True), Accelerator(cpu=True)
    saver.prepare(trained)
    saver.save_state(tmp_path / "run")
    loader.prepare(fresh)
    loader.load_state(tmp_path / "run")
    assert fresh.fp8_meta["recipe"] == trained.fp8_meta["recipe"]
    for direction in ("scaling_fwd", "scaling_bwd"):
        torch.testing.assert_close(vars(fresh.fp8_meta[direction]), vars(trained.fp8_meta[direction]))
    assert "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE" not in os.environ


def test_other_pickles_in_a_layers_state_do_not_run(scaling_layer, tmp_path):
    class Call:
        def __init__(self, function, *arguments):
            self.call = function, arguments

        def __reduce__(self):
            return self.call

    trap, archive = Call(os.mkdir, str(tmp_path / "ran")), io.BytesIO()
    torch.save(trap, archive)
    layer = Accelerator(cpu=True).prepare(scaling_layer())
    for payload, error in [
        (trap, UnsupportedError),
        (Call(getattr, "text", "upper"), UnsupportedError),
        (Call(torch.storage._load_from_bytes, archive.getvalue()), pickle.UnpicklingError),
    ]:
        content = torch.frombuffer(bytearray(pickle.dumps({"recipe": payload})), dtype=torch.uint8)
        with pytest.raises(error):
            layer.load_state_dict(layer.state_dict() | {"_extra_state": content})
    assert not (tmp_path / "ran").exists()
