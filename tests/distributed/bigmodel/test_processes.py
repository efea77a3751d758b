"""Pipelined inference, and loading a checkpoint across processes."""

import pytest
import torch
import torch.distributed.pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from paceline import PartialState, SettingError, UnsupportedError, load_checkpoint_in_model
from paceline.inference import prepare_pippy
from tests.support.big_models import TOKENS, assert_runs_like, empty_net, net, save
from tests.support.harness import Cases

cases = Cases(__file__, timeout=600)


def batch(rows, length=3):
    return torch.randint(10, (rows, length), generator=torch.manual_seed(rows))


@cases.on(1, 3)
def test_a_pipeline_gives_the_models_output_for_any_batch():
    state = PartialState()
    model = prepare_pippy(net(depth=6), no_split_module_classes=["Block"], example_args=(batch(2),))
    assert model.hf_split_points == {1: [], 3: ["blocks.2", "blocks.4"]}[state.num_processes]
    for tokens in (batch(1), batch(6), batch(13), batch(4, length=5)):
        output = model(tokens) if state.is_main_process else model()
        torch.testing.assert_close(output, net(depth=6)(tokens) if state.is_last_process else None)


@cases.on(3)
def test_language_models_with_masks_and_tied_weights_are_pipelined():
    sizes = {"vocab_size": 10, "num_hidden_layers": 3, "num_attention_heads": 2, "hidden_size": 8, "use_cache": False}
    torch.manual_seed(0)
    for model, split_points in (
        (GPT2LMHeadModel(GPT2Config(**sizes)), "auto"),
        (LlamaForCausalLM(LlamaConfig(**sizes, intermediate_size=8)), ["model.layers.1", "model.layers.2.mlp"]),
    ):
        inputs = {"input_ids": batch(5), "attention_mask": (batch(5) > 3).index_fill(1, torch.tensor(0), True).long()}
        expected = model.eval()(**inputs)
        example = {name: each[:1] for name, each in inputs.items()}
        model = prepare_pippy(model, split_points, example_kwargs=example, num_chunks=4, gather_output=True)
        with torch.inference_mode():
            output = model(**inputs)
        assert type(output) is type(expected)
        torch.testing.assert_close(output.logits, expected.logits)


@cases.on(3)
def test_every_process_hears_of_a_mistake():
    for options, message in (
        ({"split_points": ["blocks.1"]}, "need 2 split_points"),
        ({"split_points": ["blocks.1", "block.2"]}, "Did you mean blocks.2"),
        ({"split_points": ["blocks.2", "blocks.1"]}, "in the order of their calls"),
        ({"no_split_module_classes": ["Net"]}, "too few for 3"),
        ({"example_args": ()}, "example_args"),
        ({"num_chunks": 0}, "num_chunks"),
    ):
        with pytest.raises(SettingError, match=message):
            prepare_pippy(net(depth=3), **{"example_args": (TOKENS,)} | options)
    with pytest.raises(UnsupportedError, match="use_cache = False"):
        prepare_pippy(GPT2LMHeadModel(GPT2Config(vocab_size=10, n_embd=4, n_layer=1, n_head=1)), example_args=(TOKENS,))
    model = prepare_pippy(net(), example_args=(TOKENS,), gather_output=True)
    with pytest.raises(SettingError, match="one batch size"):
        model(TOKENS[:0] if PartialState().is_main_process else TOKENS)
    assert_runs_like(model, net())


@cases.on(3)
def test_the_first_process_reads_a_checkpoint_for_all(folder):
    state = PartialState()
    weights = save(net(), folder) if state.is_main_process else folder / "absent"
    for model in (net(1), empty_net()):
        load_checkpoint_in_model(model, weights, broadcast_from_rank0=True)
        assert_runs_like(model, net())
    with pytest.raises(ValueError, match=r"has the shape \(10, 8\)"):
        load_checkpoint_in_model(net(width=4), weights, broadcast_from_rank0=True)
    for model, broadcast in ((net(1), False), (empty_net(), True)):
        for part in (*model.blocks, model):
            fully_shard(part, mesh=init_device_mesh("cpu", (3,)))
        load_checkpoint_in_model(model, folder, broadcast_from_rank0=broadcast)
        with torch.no_grad():
            assert_runs_like(model, net())
