"""Checking that a model was compiled, and trains as it should."""

import torch
from torch._dynamo.utils import counters

from tests.support.llama import CONVERTED, assert_follows_bf16, fp8_layers, llama, plain_losses, prepare, train


def compiled_work():
    """How many graphs were compiled since the last call, and how many operations they hold."""
    work = counters["stats"]["unique_graphs"], counters["stats"]["calls_captured"]
    counters.clear()
    torch.compiler.reset()
    return work


def check_compiled_training(accelerator):
    compiled_work()
    model, optimizer = prepare(accelerator)
    assert accelerator.prepare(model) is model or accelerator.num_processes == 1
    losses = train(accelerator, model, optimizer, steps=3)
    assert compiled_work()[1] > 50
    if accelerator.fp8_backend:
        assert len(fp8_layers(model)) == CONVERTED
        assert_follows_bf16(losses)
    else:
        torch.testing.assert_close(losses, plain_losses(bf16=False)[:3], atol=1e-5, rtol=0)
    state = accelerator.get_state_dict(model)
    assert not accelerator.is_main_process or state.keys() == llama().state_dict().keys()
    return model
