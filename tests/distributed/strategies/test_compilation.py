"""Compiled training against plain PyTorch."""

import copy
import os
import pickle
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from paceline import Accelerator, FullyShardedDataParallelPlugin, SettingError
from paceline._internal.launch.planning import plan_job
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
pytestmark = pytest.mark.slow


@cases.on(2)
def test_a_whole_model_under_ddp(folder):
    accelerator = Accelerator(dynamo_backend="eager")
    model = check_compiled_training(accelerator)
    assert is_compiled_module(model)
    accelerator.save_state(folder / "state")
    accelerator.save_model(model, folder / "model")
    accelerator.wait_for_everyone()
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


def with_fixed_outputs(graph, _):
    """A double of a CUDA graph, which needs a GPU: every run writes its outputs into the same memory."""
    buffers = {}

    def run(inputs):
        outputs = list(graph(*inputs))
        for index, value in enumerate(outputs):
            if value is not None:
                outputs[index] = buffers.setdefault(index, value.clone()).copy_(value).data
        return outputs

    run._boxed_call = True
    return run


def compiling_to_fixed_outputs():
    backend = aot_autograd(
        fw_compiler=lambda graph, _: graph, bw_compiler=with_fixed_outputs, inference_compiler=with_fixed_outputs
    )
    real = torch.compile
    compiled_work()
    return mock.patch("torch.compile", lambda function, **_: real(function, backend=backend))


@cases.on(1)
def test_gradients_accumulate_although_a_cuda_graph_reuses_its_memory():
    def gradient(mode, fsdp):
        plugins = {"fsdp_plugin": FullyShardedDataParallelPlugin()} if fsdp else {}
        accelerator = Accelerator(dynamo_plugin=TorchDynamoPlugin("inductor", mode), **plugins)
        bare = nn.Sequential(nn.Linear(2, 1))
        with compiling_to_fixed_outputs():
            model = accelerator.prepare(bare)
            with accelerator.no_sync(model):
                for factor in (1, 10):
                    accelerator.backward(model(torch.ones(1, 2)).sum() * factor)
            accelerator.backward(model(torch.ones(1, 2)).sum() * 100)
        return (bare[0].bias.grad.full_tensor() if fsdp else bare[0].bias.grad).item()

    for fsdp in (False, True):
        assert gradient("reduce-overhead", fsdp) == 111
        assert gradient("default", fsdp) != 111  # The double does show the fault.


@cases.on(1)
def test_a_blocks_output_outlives_the_next_run_of_its_cuda_graph():
    plugin, inputs = TorchDynamoPlugin("inductor", "reduce-overhead", use_regional_compilation=True), torch.ones(2, 4)
    with compiling_to_fixed_outputs(), torch.no_grad():
        model = Accelerator(dynamo_plugin=plugin).prepare(stack())
        torch.testing.assert_close([model(inputs), model(-inputs)], [stack()(inputs), stack()(-inputs)])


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
