"""`gather(with_grad=True)` where ranks share their data, and under ZeRO."""

import pytest
import torch
from torch.utils.data import DataLoader

from paceline import Accelerator
from tests.support.contrastive import contrastive_loss, sgd
from tests.support.harness import Cases
from tests.support.sharding import assert_weights, layout, llama, samples, zero

cases = Cases(__file__)
pytestmark = pytest.mark.slow


def train(model, optimizer, loader, gather=lambda tensors: tensors, backward=torch.Tensor.backward):
    for batch in loader:
        logits = model(input_ids=batch["input_ids"]).logits
        backward(contrastive_loss(*gather((logits[:, 2], logits[:, -1])), 0.1))
        optimizer.step()
        optimizer.zero_grad()


def check(options, data_shards):
    plain, model, accelerator = llama(), llama(), Accelerator(**options)
    train(plain, sgd(plain), DataLoader(samples(13), 8))
    model, optimizer, loader = accelerator.prepare(model, sgd(model), DataLoader(samples(13), 8 // data_shards))
    train(model, optimizer, loader, lambda tensors: accelerator.gather(tensors, with_grad=True), accelerator.backward)
    assert_weights(accelerator, model, plain.state_dict())


@cases.on(4, needs=["deepspeed"])
def test_tensor_parallelism_and_zero():
    check(layout(tp_size=2, dp_shard_size=2), 2)
    check(zero(3, {"zero_allow_untested_optimizer": True}, gradient_clipping=0), 4)
