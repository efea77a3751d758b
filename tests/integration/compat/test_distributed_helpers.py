"""The helpers that need several ranks: collectives, and single steps of sharding."""

import copy

import pytest
import torch
from torch import nn

from tests.integration.compat.test_helpers import Block
from tests.support.harness import Cases

cases = Cases(__file__)
with_deepspeed = Cases(__file__)


@cases.on(2)
def test_collectives_of_a_script():
    from accelerate import PartialState, utils

    rank, row = PartialState().process_index, torch.arange(6).reshape(2, 3)
    assert torch.equal(utils.copy_tensor_to_devices(row if rank else None), row)
    shape, dtype = utils.gather_tensor_shape(row if rank else None)
    assert shape.tolist() == [2, 3] and utils.TENSOR_INT_TO_DTYPE[dtype] is torch.int64
    with pytest.raises(utils.DistributedOperationException, match="on 2 ranks"):
        utils.copy_tensor_to_devices(row)
    checked = utils.chained_operation(utils.verify_operation(len))
    assert checked(row[rank:]) == 2 - rank
    with utils.patch_environment(accelerate_debug_mode=1):
        assert checked(row) == 2
        with pytest.raises(utils.DistributedOperationException, match=r"In len: .*\[1, 3\]"):
            checked(row[rank:])
    nested = torch.nested.nested_tensor([row[0], row[0, 1:]])
    with pytest.warns(utils.CannotPadNestedTensorWarning):
        kept, padded = utils.pad_across_processes([nested, row[rank:]])
    assert kept is nested and padded.shape == (2, 3)


def sharding():
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), Block(), Block(), nn.Linear(16, 16))
    model[3].weight = model[0].weight
    model.register_buffer("scale", torch.randn(3))
    plugin = FullyShardedDataParallelPlugin(transformer_cls_names_to_wrap=["Block"])
    return Accelerator(fsdp_plugin=plugin), plugin, model


@cases.on(2)
def test_a_reference_model_is_sharded_and_not_saved(folder):
    """Accelerate cannot shard on the CPU, so these compare with the plain model."""
    from accelerate import checkpointing, utils

    accelerator, plugin, model = sharding()
    plain, x, calls = copy.deepcopy(model), torch.randn(2, 16), []
    is_unit = utils.fsdp2_prepare_auto_wrap_policy(plugin, model)
    assert [name for name, each in model.named_modules() if is_unit(each)] == ["1", "2"]
    model[1].linear.register_forward_pre_hook(lambda *_: calls.append(1))
    assert utils.fsdp2_prepare_model(accelerator, utils.fsdp2_apply_ac(accelerator, model)) is model
    assert utils.fsdp2_prepare_model(accelerator, model) is model
    assert utils.model_has_dtensor(model) and not accelerator._models
    model(x).sum().backward(), plain(x).sum().backward()
    torch.testing.assert_close(model[1].linear.weight.grad.full_tensor(), plain[1].linear.weight.grad)
    assert len(calls) == 2
    with pytest.raises(NotImplementedError, match="save_state"):
        checkpointing.save_accelerator_state(folder, [model.state_dict()], [], [], [], accelerator.process_index, 0)
    scaler, optimizer = utils.get_fsdp2_grad_scaler(init_scale=4.0), torch.optim.SGD(model.parameters())
    scaler.scale(model(x).sum()).backward()
    if accelerator.is_main_process:
        model[0].bias.grad.to_local()[0] = torch.inf
    scaler.step(optimizer), scaler.update()
    assert scaler.get_scale() == 2.0


@cases.on(2)
def test_whole_weights_reach_the_shards():
    from accelerate.utils import fsdp2_load_full_state_dict
    from torch.distributed.fsdp import fully_shard

    accelerator, _, plain = sharding()
    full, x = plain.state_dict() if accelerator.is_main_process else {}, torch.randn(2, 16)
    for device in ("meta", "cpu"):
        with torch.device(device):
            model = nn.Sequential(nn.Linear(16, 16), Block(), Block(), nn.Linear(16, 16))
            model.register_buffer("scale", torch.zeros(3))
        model[3].weight = model[0].weight
        for unit in (model[1], model[2], model):
            fully_shard(unit, mesh=accelerator._strategy.mesh.for_fsdp())
        with pytest.raises(ValueError, match="has no"):
            fsdp2_load_full_state_dict(accelerator, model, {})
        fsdp2_load_full_state_dict(accelerator, model, full)
        assert model[3].weight is model[0].weight
        torch.testing.assert_close((model(x), model.scale), (plain(x), plain.scale))


@cases.on(2)
def test_the_tensor_parallel_plugin_is_a_parallelism_config():
    from accelerate import Accelerator, ParallelismConfig
    from accelerate.utils import TorchTensorParallelPlugin

    assert Accelerator(torch_tp_plugin=TorchTensorParallelPlugin(2)).torch_device_mesh["tp"].size() == 2
    with pytest.raises(ValueError, match="Pass only parallelism_config"):
        Accelerator(torch_tp_plugin=TorchTensorParallelPlugin(2), parallelism_config=ParallelismConfig(2))


@pytest.mark.slow
@with_deepspeed.on(2, needs=["deepspeed"])
def test_parameters_of_zero_3_are_whole_in_a_block():
    from accelerate import Accelerator, DeepSpeedPlugin
    from accelerate.utils import GatheredParameters, deepspeed_required

    torch.manual_seed(0)
    accelerator, model = Accelerator(deepspeed_plugin=DeepSpeedPlugin(zero_stage=3)), nn.Linear(4, 4)
    whole = model.weight.detach().clone()
    accelerator.prepare(model, torch.optim.AdamW(model.parameters()), torch.utils.data.DataLoader(range(4)))
    with GatheredParameters(model.parameters()):
        assert deepspeed_required(torch.equal)(model.weight, whole)
    assert model.weight.numel() == 0
