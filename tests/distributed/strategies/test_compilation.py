"""Compiled training against plain PyTorch."""

import copy
import os
import pickle

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from paceline import Accelerator, SettingError
from paceline._internal.launch.job import plan_job
from paceline.utils import (
    TorchDynamoPlugin,
    compile_regions,
    get_module_children_bottom_up,
    has_compiled_regions,
    is_compiled_module,
)
from tests.support.compilation import check_compiled_training, compiled_work
from tests.support.harness import Cases, paceline_warnings
from tests.support.llama import llama, tokens

cases = Cases(__file__)


@cases.on(2)
def test_a_whole_model_under_ddp(folder):
    accelerator = Accelerator(dynamo_backend="eager")
    model = check_compiled_training(accelerator)
    assert is_compiled_module(model)
    accelerator.save_state(folder / "state")
    accelerator.save_model(model, folder / "model")
    for name in ("state", "model"):
        assert load_file(folder / name / "model.safetensors").keys() == llama().state_dict().keys()


@cases.on(2)
def test_regions_in_fp8_under_ddp():
    plugin = TorchDynamoPlugin("aot_eager", fullgraph=True, use_regional_compilation=True)
    model = check_compiled_training(Accelerator(mixed_precision="fp8", dynamo_plugin=plugin))
    assert not any("_orig_mod" in name for name in model.state_dict())


@cases.on(1)
def test_flags_reach_the_plugin(folder):
    (folder / "config.yaml").write_text("dynamo_config: {dynamo_backend: INDUCTOR, dynamo_use_dynamic: false}")
    flags = {"config_file": folder / "config.yaml", "dynamo_backend": "eager", "dynamo_use_regional_compilation": True}
    os.environ.update(plan_job(flags, __file__, []).environment)
    accelerator = Accelerator()
    assert accelerator.state.dynamo_plugin.to_kwargs() == {"backend": "eager", "dynamic": False}
    model = check_compiled_training(accelerator)
    assert has_compiled_regions(model) and not is_compiled_module(model)


@cases.on(1)
def test_regions_compile_a_repeated_block_once():
    def work(layers, regional):
        compiled_work()
        plugin = TorchDynamoPlugin("eager", use_regional_compilation=regional)
        Accelerator(dynamo_plugin=plugin).prepare(llama(layers))(input_ids=tokens())
        return compiled_work()[1]

    assert work(2, True) == work(12, True) < work(4, False) / 2


@cases.on(1)
def test_a_key_value_cache_gets_a_warning():
    model = llama()
    model.config.use_cache = True
    with paceline_warnings() as texts:
        Accelerator(dynamo_plugin=TorchDynamoPlugin("eager", use_regional_compilation=True)).prepare(model)
    assert len(texts) == 1 and "use_cache = False" in texts[0]


def stack():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.GELU()) for _ in range(3))))


@cases.on(1)
def test_inductor_compiles_blocks_made_of_torchs_own_layers():
    compiled_work()
    plain, inputs = stack(), torch.randn(2, 4)
    model = Accelerator(dynamo_plugin=TorchDynamoPlugin("inductor", use_regional_compilation=True)).prepare(stack())
    for each in (plain, model):
        each(inputs).sum().backward()
    assert compiled_work() == (2, 3)
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])


@cases.on(1)
def test_a_copy_of_a_compiled_model_runs_its_own_weights():
    plugin = TorchDynamoPlugin("eager", use_regional_compilation=True)
    model, inputs = Accelerator(mixed_precision="bf16", dynamo_plugin=plugin).prepare(stack()), torch.ones(2, 4)
    expected = model(inputs)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for parameter in model.parameters():
        parameter.data.zero_()
    assert not model(inputs).any()
    assert all(torch.equal(each(inputs), expected) for each in copies)


@cases.on(1)
def test_compile_regions_shares_weights_and_leaves_the_original():
    model = Accelerator(mixed_precision="bf16").prepare(llama())
    compiled = compile_regions(model, backend="eager")
    assert all(map(is_compiled_module, [*compiled.model.layers, compiled.lm_head])) and not has_compiled_regions(model)
    assert list(map(id, compiled.parameters())) == list(map(id, model.parameters()))
    compiled_work()
    assert torch.equal(compiled(input_ids=tokens()).logits, model(input_ids=tokens()).logits)
    assert compiled_work()[1] > 50
    accelerator = Accelerator(dynamo_backend="eager")
    assert accelerator.prepare(compiled) is compiled
    assert accelerator.get_state_dict(compiled).keys() == model.state_dict().keys()
    assert is_compiled_module(compile_regions(nn.Linear(2, 2), backend="eager"))


@cases.on(1)
def test_bad_requests_are_refused():
    with pytest.raises(SettingError, match="one of NO, EAGER"):
        Accelerator(dynamo_backend="inducter")
    with pytest.raises(SettingError, match=r"no compiler backend 'ofi'\. Use one of eager, aot_eager, inductor"):
        Accelerator(dynamo_backend="ofi").prepare(stack())
    with pytest.raises(SettingError, match="pass one of them"):
        Accelerator(dynamo_plugin=TorchDynamoPlugin("inductor", "max-autotune", options={"a": 1})).prepare(stack())
    assert not has_compiled_regions(
        Accelerator(dynamo_plugin=TorchDynamoPlugin("eager", disable=True)).prepare(stack())
    )


def test_modules_bottom_up():
    model = nn.Sequential(nn.Sequential(nn.ReLU(), nn.ReLU()), nn.ReLU())
    names = ["0.0", "0.1", "0", "1", ""]
    assert get_module_children_bottom_up(model) == [model.get_submodule(name) for name in names]
    assert [name for name, _ in get_module_children_bottom_up(model, return_fqns=True)] == names
