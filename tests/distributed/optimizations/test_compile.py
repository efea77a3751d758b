"""Compiled blocks train as plain ones do, on one graph, and give way to the plain code where they must."""

import copy
import os
import pickle
import warnings
from types import MethodType
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from paceline import Accelerator
from paceline._internal.core.torch_private import compiler
from paceline._internal.optimizations.compiled import cuda_graphs, program
from paceline._internal.optimizations.compiled.blocks import find_blocks
from paceline.utils import FullyShardedDataParallelPlugin, compile_regions_fsdp2
from tests.support.compiled_blocks import (
    assert_resumes_exactly,
    assert_trains_as_plain,
    compiling,
    own_loss,
    with_dropout,
)
from tests.support.harness import Cases, paceline_warnings
from tests.support.optimizing import Block, HandWritten, decisions, token_batches, train

cases = Cases(__file__)
# The first is the batch size too, and a later one the width.
LENGTHS = (4, 20, 16, 7)


@cases.on(1)
def test_one_graph_serves_all_blocks_and_lengths_and_no_evaluation():
    model, tokens = with_dropout(3), torch.ones(1, 3).long()

    def evaluate():
        with torch.no_grad():
            model.eval()(tokens, tokens)
        model.train()

    with compiling() as runs:
        decision = assert_trains_as_plain(model, token_batches(lengths=LENGTHS), after_step=evaluate)
    assert decision["kept"] and "3 of 3 blocks" in decision["reason"]
    assert runs == [3 * (2 + 3)]  # Two runs in the trial, and every step but the first.
    assert all(type(block.forward) is MethodType for block in pickle.loads(pickle.dumps(model)).blocks)


@cases.on(1)
def test_a_llama_gets_its_key_value_cache_and_lazy_logits():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    model, caches = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=1000, **sizes)), []

    def loss_of(model, batch):
        outputs = model(**batch)
        caches.append([(each.keys.detach(), each.values.detach()) for each in outputs.past_key_values.layers])
        return outputs.loss + model(**batch, past_key_values=outputs.past_key_values).loss

    with compiling() as runs:
        decision = assert_trains_as_plain(model, token_batches(lengths=LENGTHS), loss_of, ("compile", "chunked_loss"))
    assert runs == [3 * (2 + 3)] and "and their gradients are never built" in decision["reason"]
    torch.testing.assert_close(caches[:4], caches[4:])


@cases.on(1)
def test_a_failure_to_compile_falls_back_at_the_trial_or_later():
    with compiling("eager"), mock.patch.object(compiler, "compile_graph", side_effect=OSError("no compiler")):
        decision = assert_trains_as_plain(with_dropout(), token_batches())
    assert not decision["kept"] and decision["reason"] == "compiling failed with OSError: no compiler"
    batches = [*token_batches(), *token_batches(rows=1), *token_batches()]
    with compiling() as runs, mock.patch.object(program, "MOST_GRAPHS", 1), pytest.warns() as caught:
        assert assert_trains_as_plain(with_dropout(), batches)["kept"]
    assert len([each for each in caught if "more than 1 different graphs" in str(each.message)]) == 1
    assert runs == [2 * (2 + 2 + 3)]


class Stateful(Block):
    """It draws random numbers, and writes to its input and to a buffer."""

    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, hidden):
        self.calls += 1
        return nn.functional.dropout(super().forward(hidden.mul_(0.9)), 0.3)


@cases.on(1)
def test_a_graph_that_is_compiled_after_the_trial_is_checked_without_a_trace():
    def miscompiled(fault):
        def compile_graph(*arguments, real=compiler.compile_graph):
            compiled = real(*arguments)
            return compiled if len(runs) == 1 else lambda *tensors: [fault(each) for each in compiled(*tensors)]

        return mock.patch.object(compiler, "compile_graph", compile_graph)

    faults = {
        "": lambda each: each,
        "its outputs differ": lambda each: each * 1.01,
        "its gradients differ": lambda each: each.detach() + 0.9 * (each - each.detach()),
    }
    for words, fault in faults.items():
        model = HandWritten()
        model.blocks = nn.ModuleList(Stateful(16) for _ in range(2))
        with compiling("eager") as runs, miscompiled(fault), paceline_warnings() as texts:
            assert assert_trains_as_plain(model, [*token_batches(), *token_batches(rows=1)])["kept"]
        assert runs[1] == 1 + (0 if words else 2 * 3)
        assert [f"failed its check, since {words}" in text for text in texts] == [True] * bool(words)


class Recomputed(Block):
    def __call__(self, hidden):
        return checkpoint(super().__call__, hidden, use_reentrant=False)


@cases.on(1)
def test_hooks_inside_a_block_run():
    model, seen = HandWritten(), []
    model.blocks = nn.ModuleList(Recomputed(16) for _ in range(3))
    model.blocks[0].up.register_forward_hook(lambda module, inputs, output: output * 2)

    def loss_of(model, batch):
        if batch["input_ids"].shape[1] != 16:
            return own_loss(model, batch)
        with model.blocks[1].up.register_forward_hook(lambda module, inputs, output: seen.append(output.detach())):
            return own_loss(model, batch)

    with compiling() as runs:
        assert "2 of 3 blocks" in assert_trains_as_plain(model, token_batches(lengths=LENGTHS), loss_of)["reason"]
    assert len(runs) == 1 and len(seen) == 2
    torch.testing.assert_close(*seen)


@cases.on(1)
def test_a_second_backward_pass_works_and_a_second_derivative_drops_it():
    def with_penalty(model, batch, create_graph):
        loss = own_loss(model, batch)
        (gradient,) = torch.autograd.grad(loss, model.embedding.weight, retain_graph=True, create_graph=create_graph)
        return loss + gradient.square().sum()

    with compiling():
        assert assert_trains_as_plain(with_dropout(), token_batches(), lambda *each: with_penalty(*each, False))["kept"]
    with compiling("eager"):
        decision = assert_trains_as_plain(with_dropout(), token_batches(), lambda *each: with_penalty(*each, True))
    assert not decision["kept"] and "differentiates twice" in decision["reason"]


@cases.on(1)
def test_what_is_left_alone():
    hooked, in_place = HandWritten(), HandWritten()
    in_place.blocks[0].compile(backend="eager")
    for block in hooked.blocks:
        block.up.register_forward_hook(lambda *_: None)
    reasons = {
        compile_regions_fsdp2(HandWritten(), disable=True): "the model is compiled already",
        in_place: "the model is compiled already",
        HandWritten(blocks=1): "the model has no repeated blocks",
        hooked: "every block has hooks inside it",
    }
    for model, reason in reasons.items():
        train(model, token_batches(lengths=[4]), own_loss, accelerator := Accelerator(optimize="compile,cuda_graphs"))
        assert [row["reason"] for row in accelerator.optimization_report()] == [
            reason,
            "this device has no CUDA graphs",
        ]


@cases.on(1)
def test_the_blocks_that_are_found():
    with torch.device("meta"):
        resnet = transformers.ResNetModel(transformers.ResNetConfig())
    assert [type(each.module).__name__ for each in find_blocks(resnet)] == ["ResNetBottleNeckLayer"] * 16
    mixed = nn.Sequential(nn.Linear(4, 4), Block(4), nn.ReLU(), Block(4), nn.Linear(4, 4))
    assert [each.module for each in find_blocks(mixed)] == [mixed[1], mixed[3]]


@cases.on(2)
def test_under_ddp_and_fsdp_also_if_one_rank_fails_later():
    def fsdp(**options):
        names = {"auto_wrap_policy": "transformer_based_wrap", "transformer_cls_names_to_wrap": ["Block"]}
        return {"fsdp_plugin": FullyShardedDataParallelPlugin(**names, **options)}

    def fail_on_last_rank(model, batch):
        if accelerator.is_last_process and batch["input_ids"].shape[1] == 1:
            program.MOST_GRAPHS = 0
        return own_loss(model, batch)

    for options in dict, lambda: fsdp(activation_checkpointing=True):
        torch.manual_seed(0)
        plain, batches = copy.deepcopy(model := HandWritten()), list(token_batches(lengths=(12, 20, 1, 20)))
        with mock.patch.dict("os.environ"):
            accelerator = Accelerator(optimize="compile", **options())
        parts = ({key: each.chunk(2)[accelerator.process_index] for key, each in batch.items()} for batch in batches)
        with compiling() as runs, mock.patch.object(program, "MOST_GRAPHS", 2), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Some steps run without compile")
            train(model, parts, fail_on_last_rank, accelerator)
        train(plain, batches, own_loss, device=accelerator.device)
        assert decisions(accelerator)["compile"]["kept"] and len(runs) == 2 - accelerator.process_index
        if state := accelerator.get_state_dict(accelerator._models[0]):
            torch.testing.assert_close(dict(state), dict(plain.state_dict()))


@cases.on(1)
def test_a_resumed_run_compiles_for_the_first_runs_sizes(folder):
    sizes = []

    def compile_graph(backend, graph, inputs, options, real=compiler.compile_graph):
        sizes.append([int(each.node.hint) for each in inputs if isinstance(each, torch.SymInt)])
        return real(backend, graph, inputs, options)

    with mock.patch.object(compiler, "compile_graph", compile_graph):
        assert_resumes_exactly(with_dropout, list(token_batches(lengths=(12, 20, 9, 7))), folder, "eager")
    assert sizes == [[4, 12]] * 2


@cases.on(1)
def test_the_cache_is_kept_in_a_lasting_folder_unless_one_is_chosen(folder):
    lasting = str(folder / "paceline/inductor")
    for given, expected in (compiler.temporary_cache_folder(), lasting), (str(folder), str(folder)):
        with mock.patch.dict("os.environ", XDG_CACHE_HOME=str(folder), TORCHINDUCTOR_CACHE_DIR=given):
            program.Program(True, {}, None)
            assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == expected


@cases.on(1)
def test_cuda_graphs_take_one_pass_of_the_first_shapes_at_a_time():
    """The CPU records nothing, so this checks only which calls go to the graphs, and when their memory is freed."""

    def two_passes(model, batch):
        return own_loss(model, batch) + own_loss(model, batch)

    batches, names = token_batches(lengths=(12, 12, 20, 12)), ("compile", "cuda_graphs")
    with (
        compiling("eager") as runs,
        mock.patch.object(cuda_graphs, "DEVICE_TYPE", "cpu"),
        mock.patch.object(torch.compiler, "cudagraph_mark_step_begin") as new_step,
    ):
        assert assert_trains_as_plain(with_dropout(), batches, two_passes, names)["kept"]
    assert new_step.call_count == 4 + 2 and runs == [2 * (2 + 2 + 4), 2 * (4 + 2)]


@cases.on(1)
def test_compiled_blocks_are_recomputed_under_a_memory_budget():
    with compiling() as runs, mock.patch.dict("os.environ", PACELINE_MEMORY_BUDGET="1KB"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Nothing fits, so every block is recomputed.
        decision = assert_trains_as_plain(with_dropout(3), token_batches(lengths=LENGTHS))
    assert decision["kept"] and sum(runs) == 2 * 3 * (2 + 3)
