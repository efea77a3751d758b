"""Compiled training with gradient accumulation. Each replay of a CUDA graph overwrites the gradients of the last."""

from unittest import mock

import torch

from paceline import Accelerator
from paceline.utils import TorchDynamoPlugin, is_compiled_module
from tests.support.devices import FP32_MARGIN, Run, assert_close, plain_weights
from tests.support.harness import Cases

cases = Cases(__file__, on_gpus=True)


def assert_trains_compiled(**options):
    torch.compiler.reset()
    has_graphs = Accelerator().device.type == "cuda"
    plugin = TorchDynamoPlugin("inductor", "reduce-overhead") if has_graphs else TorchDynamoPlugin("aot_eager")
    run, graph = Run(dynamo_plugin=plugin, **options), torch.cuda.CUDAGraph
    assert is_compiled_module(run.model)
    with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
        assert_close(run.train(3).weights(), plain_weights(3), FP32_MARGIN, "compiled")
    assert (replay.call_count > len(run.loader)) == has_graphs


@cases.on(1, 2)
def test_with_a_global_batch_size():
    assert_trains_compiled()


@cases.on(1)
def test_with_counted_accumulation():
    assert_trains_compiled(global_batch_size=None, gradient_accumulation_steps=4)
