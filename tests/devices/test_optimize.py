"""The optimisations that need a compiler or a GPU, with the real compiler."""

from unittest import mock

import pytest
import torch

from paceline import Accelerator
from tests.support.compiled_blocks import assert_trains_as_plain, compiling, own_loss, with_dropout
from tests.support.devices import NOT_SIMULATED
from tests.support.harness import Cases
from tests.support.optimizing import HandWritten, decisions, token_batches, train

cases = Cases(__file__, on_gpus=True)
pytestmark = NOT_SIMULATED


def require_cuda():
    if Accelerator().device.type != "cuda":
        pytest.skip("it needs CUDA")


@pytest.mark.slow
@cases.on(1)
def test_compile_with_dropout_and_several_lengths():
    with compiling("inductor") as runs:
        assert assert_trains_as_plain(with_dropout(), token_batches(), margin=1e-4)["kept"]
    assert runs == [2 * (2 + 2)]


@cases.on(1)
def test_cuda_graphs_leave_accumulated_gradients_and_kept_outputs_alone():
    require_cuda()
    model, kept, graph = HandWritten(), [], torch.cuda.CUDAGraph
    model.blocks[0].register_forward_hook(lambda module, inputs, output: kept.append(output.detach()))

    def accumulated(model, batch):
        own_loss(model, {name: each.roll(1, 1) for name, each in batch.items()}).backward()
        return own_loss(model, batch)

    batches = token_batches(lengths=(12, 12, 12, 20, 12, 12))
    with compiling("inductor"), mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
        assert assert_trains_as_plain(model, batches, accumulated, ("compile", "cuda_graphs"), 1e-4)["kept"]
    assert replay.call_count > 12
    torch.testing.assert_close(kept[:12], kept[12:], rtol=1e-4, atol=1e-4)


@cases.on(1)
def test_tf32_is_named_as_rounding_more_and_ends_with_the_run():
    require_cuda()
    if not torch.cuda.is_tf32_supported():
        pytest.skip("this GPU has no TF32")
    with compiling():
        train(HandWritten(width=256), token_batches(), own_loss, accelerator := Accelerator(optimize="tf32"))
    decision = decisions(accelerator)["tf32"]
    assert decision["kept"] and "10 bits" in decision["reason"] and 0 < decision["difference"] < 0.02
    assert torch.backends.cuda.matmul.allow_tf32
    accelerator.end_training()
    assert not torch.backends.cuda.matmul.allow_tf32
