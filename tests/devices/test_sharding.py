"""A small Llama, split over two ranks in each way, against plain PyTorch on the CPU.

Ring attention cannot use torch's plain attention kernel, so the sizes suit the fused ones. CUDA's for fp32 pads its
statistics to 32 positions, which is a quarter of a sequence here.
"""

import functools
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

from paceline import Accelerator, FullyShardedDataParallelPlugin
from paceline._internal.strategies.fsdp import context_parallel
from tests.support.devices import NOT_SIMULATED
from tests.support.harness import Cases
from tests.support.sharding import VOCABULARY, adamw, held, layout, llama, plain_training, train, zero

cases = Cases(__file__, on_gpus=True)
LENGTH, STEP, STEPS = 128, 4, 3
SIZES = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
GROUPED_HEADS = {"hidden_size": 128, "num_attention_heads": 4, "initializer_range": 0.1}
# Sums of thousands of fp32 terms, in another order. Adam's epsilon lets it multiply that by 10 at most.
FP32_MARGIN = 1e-4


def samples():
    tokens = torch.randint(VOCABULARY, (STEP * STEPS, LENGTH), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row.clone()} for row in tokens]


@functools.cache
def expected(**changes):
    return plain_training(llama(**SIZES | changes), samples(), STEP)


def run(options, **changes):
    accelerator, model = Accelerator(global_batch_size=STEP, **options), llama(**SIZES | changes)
    model, optimizer, loader = accelerator.prepare(model, adamw(model), DataLoader(samples(), 1))
    return accelerator, model, train(accelerator, model, optimizer, loader)


def assert_trains_like_plain(options, weight_parts, sequence_parts=1):
    """Returns one of the model's weights."""
    accelerator, model, result = run(options)
    assert result["losses"] == pytest.approx(expected()["losses"], rel=FP32_MARGIN)
    assert result["norms"] == pytest.approx(expected()["norms"], rel=FP32_MARGIN)
    assert result["lengths"] == {LENGTH // sequence_parts}
    weights = accelerator.get_state_dict(model)
    if accelerator.is_main_process:
        torch.testing.assert_close(weights, expected()["weights"], atol=FP32_MARGIN, rtol=0, check_device=False)
    weight = accelerator.unwrap_model(model).model.layers[0].mlp.up_proj.weight
    assert held(weight) == 64 * 32 // weight_parts
    return weight


def assert_follows_plain_in_bf16(options):
    """Roundings average out in a loss. A norm has been through a rounding in each layer, forward and backward."""
    result, rounding = run(options | {"mixed_precision": "bf16"}, **GROUPED_HEADS)[2], torch.finfo(torch.bfloat16).eps
    assert result["losses"] == pytest.approx(expected(**GROUPED_HEADS)["losses"], rel=rounding)
    assert result["norms"] == pytest.approx(expected(**GROUPED_HEADS)["norms"], rel=4 * rounding)


def fsdp(**options):
    return {"fsdp_plugin": FullyShardedDataParallelPlugin(**options)}


@cases.on(2)
def test_fsdp():
    assert assert_trains_like_plain(fsdp(), 2).device == Accelerator().device
    assert_follows_plain_in_bf16(fsdp(activation_checkpointing=True))


@cases.on(2)
def test_fsdp_with_weights_offloaded_to_the_cpu():
    assert assert_trains_like_plain(fsdp(cpu_offload=True), 2).is_cpu


@NOT_SIMULATED
@cases.on(2)
def test_tensor_parallelism():
    assert_trains_like_plain(layout(tp_size=2), 2)
    assert_follows_plain_in_bf16(layout(tp_size=2))


@NOT_SIMULATED
@cases.on(2)
def test_context_parallelism():
    assert_trains_like_plain(layout(cp_size=2), 2, sequence_parts=2)


@NOT_SIMULATED
@cases.on(2)
def test_context_parallelism_with_grouped_heads_in_fp32():
    """The CPU takes the path of CUDA's kernel too."""
    attention = torch.nn.functional.scaled_dot_product_attention
    with mock.patch.object(context_parallel, "_needs_efficient_kernel", return_value=True):
        accelerator, model, result = run(layout(cp_size=2), **GROUPED_HEADS)
        for name in ("losses", "norms"):
            assert result[name] == pytest.approx(expected(**GROUPED_HEADS)[name], rel=FP32_MARGIN)
        tokens = torch.zeros(1, 96, dtype=torch.long, device=accelerator.device)
        with pytest.raises(ValueError, match="multiple of 128"), accelerator.maybe_context_parallel([tokens], [1]):
            model(input_ids=tokens)
    assert torch.nn.functional.scaled_dot_product_attention is attention


@NOT_SIMULATED
@cases.on(2)
def test_context_parallelism_in_bf16():
    assert_follows_plain_in_bf16(layout(cp_size=2))


@cases.on(2)
def test_shard_optimizer():
    assert_trains_like_plain({"shard_optimizer": True}, 1)


@NOT_SIMULATED
@cases.on(2, needs=["deepspeed"])
def test_deepspeeds_zero_2():
    assert_trains_like_plain(zero(2), 1)


@NOT_SIMULATED
@cases.on(2, needs=["deepspeed"])
def test_deepspeeds_zero_3():
    assert_trains_like_plain(zero(3), 2)
    assert_follows_plain_in_bf16(zero(3))
