"""Reaching inside the activation checkpointing of a real layer."""

import pytest
import torch

from paceline._internal.core.transformers_private.checkpointing import around_checkpointed_part, checkpoints_itself
from tests.support.llama import llama, tokens

GradientCheckpointingLayer = pytest.importorskip("transformers.modeling_layers").GradientCheckpointingLayer


@pytest.mark.skipif("__call__" in vars(GradientCheckpointingLayer), reason="this version checkpoints from outside")
def test_the_part_is_replaced_in_both_passes():
    model, calls = llama(1).train(), []
    layer = model.model.layers[0]
    assert not checkpoints_itself(layer)
    model.gradient_checkpointing_enable()
    assert checkpoints_itself(layer)

    def around(part, *args, **kwargs):
        calls.append(part.__self__)
        return part(*args, **kwargs)

    with around_checkpointed_part(layer, around):
        logits = model(tokens()).logits
    logits.sum().backward()
    assert torch.equal(model(tokens()).logits, logits) and calls == [layer, layer]
