"""FP8 training: with real kernels on a GPU that has them, and emulated elsewhere."""

import torch
import torchao  # noqa: F401

from paceline import Accelerator, FullyShardedDataParallelPlugin
from tests.support.devices import NOT_SIMULATED
from tests.support.harness import Cases
from tests.support.llama import CONVERTED, assert_follows_bf16, fp8_layers, prepare, tokens, train

cases = Cases(__file__, on_gpus=True)


def assert_trains_in_fp8(**options):
    accelerator = Accelerator(mixed_precision="fp8", **options)
    model, optimizer = prepare(accelerator)
    assert len(fp8_layers(model)) == CONVERTED
    batch = tokens().chunk(accelerator.num_processes)[accelerator.process_index].to(accelerator.device)
    assert_follows_bf16(train(accelerator, model, optimizer, batch=batch))

    # The kernels take only multiples of 16, and this batch has 7 tokens.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        (loss,) = train(accelerator, model, optimizer, steps=1, batch=batch[:1, :7])
    has_kernels = accelerator.device.type == "cuda" and torch.cuda.get_device_capability() >= (8, 9)
    assert any("_scaled_mm" in event.name for event in profile.events()) == has_kernels
    assert loss < 3


@cases.on(1)
def test_tensorwise_scaling():
    assert_trains_in_fp8()


@cases.on(1)
def test_rowwise_scaling():
    assert_trains_in_fp8(fp8_config={"recipe_name": "rowwise"})


@NOT_SIMULATED
@cases.on(2)
def test_fsdp_gathers_weights_in_fp8():
    assert_trains_in_fp8(fsdp_plugin=FullyShardedDataParallelPlugin())


@cases.on(2)
def test_gradients_and_moments_in_8_bits():
    assert_trains_in_fp8(fp8_config={"opt_level": "O2"})
