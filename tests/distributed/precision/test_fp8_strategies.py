"""FP8 and compilation under DDP, FSDP, tensor parallelism and DeepSpeed."""

import pytest
import torch
import torchao.float8  # noqa: F401
from safetensors.torch import load_file

from paceline import (
    Accelerator,
    DeepSpeedPlugin,
    FullyShardedDataParallelPlugin,
    ParallelismConfig,
    UnsupportedError,
)
from paceline.utils import TorchDynamoPlugin
from tests.support.compilation import check_compiled_training
from tests.support.harness import Cases
from tests.support.llama import CONVERTED, assert_follows_bf16, fp8_layers, llama, prepare, tokens, train
from tests.support.traffic import gradients_and_traffic, traffic_of

cases = Cases(__file__)
pytestmark = pytest.mark.slow


def sharded(**arguments):
    return Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(), **arguments)


def check_training(accelerator):
    model, optimizer = prepare(accelerator)
    assert len(fp8_layers(model)) == CONVERTED
    assert_follows_bf16(train(accelerator, model, optimizer))
    return model, optimizer


@cases.on(2)
def test_ddp():
    for options in ({"backend": "AO"}, {"opt_level": "O2"}):
        accelerator = Accelerator(fp8_config=options)
        model, _ = check_training(accelerator)
        weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
        assert torch.equal(*accelerator.gather(weights[None]))


@cases.on(2)
def test_float8_all_gather_moves_fewer_bytes_for_the_same_training():
    gathered = []
    for options in ({"backend": "AO"}, {"enable_fsdp_float8_all_gather": False}, {"recipe_name": "rowwise"}):
        model, _ = check_training(sharded(fp8_config=options))
        with torch.no_grad():
            traffic = traffic_of(lambda model=model: model(input_ids=tokens()))
        gathered.append(traffic["gloo:all_gather"])
    assert 0.5 < gathered[0] / gathered[1] < 0.65 and gathered[1] == gathered[2]


@cases.on(2)
def test_all_gather_of_bf16_weights_that_only_the_main_process_loaded():
    accelerator = sharded(mixed_precision="fp8")
    model = llama().to("cpu" if accelerator.is_main_process else "meta")
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    model, optimizer = prepare(accelerator, model)
    assert_follows_bf16(train(accelerator, model, optimizer))
    assert all(map(is_gathered_in_fp8, fp8_layers(model).values()))


def is_gathered_in_fp8(layer):
    return hasattr(layer.weight.to_local(), "fsdp_pre_all_gather")


@cases.on(2)
def test_tied_weights_are_gathered_in_bf16():
    accelerator, model = sharded(fp8_config={"module_filter_func": lambda module, name: True}), llama()
    model.lm_head.weight = model.model.embed_tokens.weight
    model, optimizer = prepare(accelerator, model)
    losses = train(accelerator, model, optimizer, steps=2)
    assert losses[1] < losses[0] and model.lm_head.weight is model.model.embed_tokens.weight
    assert [name for name, layer in fp8_layers(model).items() if not is_gathered_in_fp8(layer)] == ["lm_head"]


@cases.on(2)
def test_o2_resumes_exactly_and_saves_plain_tensors(folder):
    accelerator = sharded(fp8_config={"opt_level": "O2"})
    model, optimizer = check_training(accelerator)
    moments = sum(state["exp_avg_8bit"].to_local().nbytes for state in optimizer.state.values())
    assert 2 * moments == sum(parameter.numel() for parameter in model.parameters())
    accelerator.save_state(folder / "state")
    accelerator.save_model(model, folder / "model")
    unbroken = train(accelerator, model, optimizer, steps=3)

    accelerator = sharded(fp8_config={"opt_level": "O2"})
    model, optimizer = prepare(accelerator)
    accelerator.load_state(folder / "state")
    assert train(accelerator, model, optimizer, steps=3) == unbroken
    plain = llama()
    plain.load_state_dict(load_file(folder / "model" / "model.safetensors"))
    assert plain(input_ids=tokens(), labels=tokens()).loss.item() == pytest.approx(unbroken[0], abs=0.03)


@cases.on(2)
def test_o1_scatters_gradients_in_8_bits():
    exact, _ = gradients_and_traffic(sharded(mixed_precision="fp8"))
    rounded, traffic = gradients_and_traffic(sharded(fp8_config={"opt_level": "O1"}))
    assert 1 < traffic["gloo:all_to_all"] / len(exact) < 1.04
    assert traffic.get("gloo:all_reduce", 0) < 100
    assert 0 < (rounded - exact).norm() / exact.norm() < 0.05


@cases.on(2)
def test_compiled_whole_and_by_regions_in_fp8():
    check_compiled_training(sharded(dynamo_backend="eager"))
    check_compiled_training(
        sharded(mixed_precision="fp8", dynamo_plugin=TorchDynamoPlugin("aot_eager", fullgraph=True))
    )


@cases.on(2)
def test_deepspeed_compiles_and_refuses_the_msamp_levels():
    def plugin():
        zero = {"stage": 2, "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
        return DeepSpeedPlugin({"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero}, gradient_clipping=0)

    check_compiled_training(Accelerator(deepspeed_plugin=plugin(), dynamo_backend="eager"))
    with pytest.raises(UnsupportedError, match="8"):
        prepare(Accelerator(deepspeed_plugin=plugin(), fp8_config={"opt_level": "O1"}))


@cases.on(2)
def test_tensor_parallelism():
    accelerator = Accelerator(mixed_precision="fp8", parallelism_config=ParallelismConfig(tp_size=2))
    model, optimizer = prepare(accelerator)
    assert len(fp8_layers(model)) == CONVERTED
    assert_follows_bf16(train(accelerator, model, optimizer, batch=tokens()))
