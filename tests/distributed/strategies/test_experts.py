"""Expert parallelism, against plain PyTorch in one process."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

import paceline
from paceline import Accelerator, FullyShardedDataParallelPlugin, init_empty_weights
from paceline.utils import gather_object
from tests.support.experts import HandWritten, StackedExperts, mixture, spread
from tests.support.harness import Cases, paceline_warnings
from tests.support.sharding import (
    MAX_NORM,
    adamw,
    assert_same,
    assert_weights,
    held,
    llama,
    plain_training,
    rank,
    samples,
    train,
)

cases = Cases(__file__)
STEP = 4  # Samples.


def fsdp(**options):
    return {"fsdp_plugin": FullyShardedDataParallelPlugin(**options)}


def prepared(options, model, data, batch_size=None):
    accelerator = Accelerator(**options)
    shards = getattr(accelerator.parallelism_config, "data_parallel_size", accelerator.num_processes)
    batch_size = batch_size or STEP // shards
    return accelerator, *accelerator.prepare(model, adamw(model), DataLoader(data, batch_size))


def assert_follows_plain(options, model, steps=3, data=None, batch_size=None):
    tolerance = 1e-4 if torch.cuda.is_available() else 1e-5  # The reference runs on the CPU.
    weighted, data = data is not None, data or samples(steps * STEP)
    reference = plain_training(copy.deepcopy(model), data, STEP)
    accelerator, model, optimizer, loader = prepared(options, model, data, batch_size)
    result = train(accelerator, model, optimizer, loader, weighted)
    assert_same(result | {"weights": accelerator.get_state_dict(model)}, reference, tolerance)
    return model, optimizer


def assert_holds_its_share(model, optimizer, parts):
    for name, weight in model.named_parameters():
        assert held(weight) == held(optimizer.state[weight]["exp_avg"]) == weight.numel() // parts, name


@cases.on(2, on_gpus=True)
def test_qwen3_moe_and_mixtral_follow_one_process():
    for kind in ("qwen3_moe", "mixtral"):
        model, optimizer = assert_follows_plain(spread(), mixture(kind), steps=10)
        assert_holds_its_share(model, optimizer, 2)
        experts, seen = model.model.layers[0].mlp.experts, []
        experts.act_fn.register_forward_hook(lambda *_, experts=experts, seen=seen: seen.append(len(experts.down_proj)))
        with torch.no_grad():
            model(samples(1)[0]["input_ids"][None].to(model.device))
        assert set(seen) == {2} and experts.num_experts == 4  # No rank ever gathers the others' experts.


@cases.on(2)
def test_a_hand_written_model_with_experts_and_ranks_that_get_no_token():
    routes = [lambda chosen: chosen, lambda chosen: chosen % 2, lambda chosen: chosen.masked_fill(chosen == 1, -1)]
    for route in routes:
        assert_follows_plain(spread(plan=HandWritten.PLAN, dp_shard_size=2), HandWritten(route))


@cases.on(2)
def test_a_batch_without_labels_adds_nothing_but_its_ranks_experts_still_learn():
    """The last step also leaves rank 1 with a batch of padding."""
    data = samples(11, ragged=True)
    data[1]["labels"][:] = -100
    reference, options = HandWritten(), spread(plan=HandWritten.PLAN, dp_shard_size=2) | {"global_batch_size": STEP}
    expected = plain_training(reference, data, STEP)["weights"]
    accelerator, model, optimizer, loader = prepared(options, HandWritten(), data, 1)
    train(accelerator, model, optimizer, loader, weighted=True)
    assert_weights(accelerator, model, expected)


@pytest.mark.slow
@cases.on(2)
def test_the_auxiliary_loss():
    def balanced():
        return mixture(output_router_logits=True, router_aux_loss_coef=0.5)

    # By default each batch has its own, as in one process that accumulates the same batches.
    reference = balanced()
    optimizer = adamw(reference)
    for index, batch in enumerate(DataLoader(samples(3 * STEP), 2)):
        (reference(**batch).loss / 2).backward()
        if index % 2:
            nn.utils.clip_grad_norm_(reference.parameters(), MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()
    accelerator, model, *rest = prepared(spread(dp_shard_size=2), balanced(), samples(3 * STEP))
    train(accelerator, model, *rest)
    assert_weights(accelerator, model, reference.state_dict())

    data = [each | {"attention_mask": (each["labels"] >= 0).long()} for each in samples(3 * STEP, ragged=True)]
    assert_follows_plain(spread(aux_loss_over_ranks=True, dp_shard_size=2), balanced(), data=data)


@pytest.mark.slow
@cases.on(4)
def test_experts_2_within_fsdp_4():
    for kind in ("qwen3_moe", "mixtral"):
        assert_holds_its_share(*assert_follows_plain(spread(dp_shard_size=4), mixture(kind), steps=10), 4)
    # One expert in each group, which is sharded along its rows, and three, of which no dimension divides.
    assert_follows_plain(spread(dp_shard_size=4), mixture(num_experts=2, num_experts_per_tok=1))
    assert_follows_plain(spread(plan=HandWritten.PLAN, dp_shard_size=4), HandWritten(lambda chosen: chosen % 3, 6))


@pytest.mark.slow
@cases.on(4)
def test_other_layouts():
    assert_holds_its_share(*assert_follows_plain(spread(4, dp_shard_size=4), mixture()), 4)
    assert_holds_its_share(*assert_follows_plain(spread(dp_shard_size=2, dp_replicate_size=2), mixture()), 2)
    assert_follows_plain(spread(4, dp_shard_size=2, cp_size=2), mixture())
    model, _ = assert_follows_plain(spread(dp_shard_size=2, tp_size=2), mixture("qwen2_moe"))
    weight = model.model.layers[0].mlp.experts.down_proj
    assert held(weight) == weight.numel() // 4
    odd = [{name: each[:7] for name, each in sample.items()} for sample in samples(2 * STEP)]
    options = spread(dp_shard_size=2, tp_size=2) | {"gradient_accumulation_steps": 2}
    assert_follows_plain(options, mixture("mixtral"), data=odd, batch_size=1)


@pytest.mark.slow
@cases.on(2)
def test_other_experts_and_their_kernels():
    for model in (mixture("qwen2_moe"), mixture("gpt_oss"), mixture(mlp_only_layers=[0])):
        assert_follows_plain(spread(dp_shard_size=2), model)
    for kernel in ("eager", "batched_mm", "grouped_mm"):
        model = mixture(num_experts_per_tok=1)
        model.set_experts_implementation(kernel)
        for layer in model.model.layers:  # Equal scores send all tokens to one expert, until the first step.
            nn.init.zeros_(layer.mlp.gate.weight)
            layer.mlp.gate.requires_grad_(False)
        assert_follows_plain(spread(dp_shard_size=2), model)


@pytest.mark.slow
@cases.on(2)
def test_with_fsdps_options():
    for options in (
        fsdp(activation_checkpointing=True),
        fsdp(reshard_after_forward=False, forward_prefetch=True),
        fsdp(cpu_offload=True),
        fsdp(auto_wrap_policy="NO_WRAP"),
        fsdp(min_num_params=100, activation_checkpointing=True),
    ):
        accumulating = spread(dp_shard_size=2) | options | {"gradient_accumulation_steps": 2}
        assert_follows_plain(accumulating, mixture("qwen2_moe"), steps=2, batch_size=1)
    for reentrant in (True, False):
        model = mixture(use_cache=False)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert_follows_plain(spread(dp_shard_size=2), model, steps=2)
    recomputing = fsdp(activation_checkpointing=True, transformer_cls_names_to_wrap=["Block"])
    assert_follows_plain(spread(plan=HandWritten.PLAN, dp_shard_size=2) | recomputing, HandWritten(lambda at: at % 2))


@pytest.mark.slow
@cases.on(2, needs=["peft"])
def test_frozen_experts_and_lora():
    from peft import LoraConfig, get_peft_model

    for is_trained in (lambda name: "experts" not in name, lambda name: "1.mlp.experts.down" in name):
        model = mixture()
        for name, weight in model.named_parameters():
            weight.requires_grad_(is_trained(name))
        assert_follows_plain(spread(dp_shard_size=2), model)
    for targets, options in [
        ([], {}),
        (["experts.gate_up_proj", "experts.down_proj"], {"gradient_accumulation_steps": 2}),
    ]:
        config = LoraConfig(r=3, target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False)
        options |= spread(dp_shard_size=2) | fsdp(activation_checkpointing=bool(targets))
        assert_follows_plain(options, get_peft_model(mixture(), config), batch_size=1 if targets else None)
    with pytest.raises(paceline.PacelineError, match="at least two experts on each rank"):
        Accelerator(**spread(dp_shard_size=2)).prepare(get_peft_model(mixture(num_experts=2), config))


@pytest.mark.slow
@cases.on(2, on_gpus=True)
def test_bf16_gives_fsdps_losses():
    losses = [
        train(*prepared(options | {"mixed_precision": "bf16"}, mixture(), samples(2 * STEP)))["losses"]
        for options in (spread(dp_shard_size=2), fsdp())
    ]
    torch.testing.assert_close(*losses, atol=0.05, rtol=0)


@pytest.mark.slow
@cases.on(2)
def test_evaluation_and_generation_with_lengths_that_differ_between_ranks():
    model, reference = Accelerator(**spread(dp_shard_size=2)).prepare(mixture()).eval(), mixture().eval()
    tokens = samples(2)[rank()]["input_ids"][None, : 3 + 4 * rank()]
    with torch.no_grad():
        torch.testing.assert_close(model(tokens).logits, reference(tokens).logits)
    options = {"max_length": 10, "do_sample": False}
    assert torch.equal(model.generate(tokens, **options), reference.generate(tokens, **options))


@pytest.mark.slow
@cases.on(2)
def test_optimize():
    assert_follows_plain(spread() | {"optimize": True}, mixture())


@pytest.mark.slow
@cases.on(4)
def test_the_replica_check_compares_only_the_copies_of_an_expert():
    options = spread(plan=HandWritten.PLAN, dp_replicate_size=2) | {"replica_check_every": 1}
    accelerator, model, *rest = prepared(options, HandWritten(), samples(STEP))
    for is_spoiled in (False, True):
        model.blocks[1].experts.up.detach().to_local().add_(float(is_spoiled and rank() == 3))
        with paceline_warnings() as warnings:
            train(accelerator, model, *rest)
            accelerator.wait_for_everyone()
        alarms = gather_object([each for each in warnings if "replicas" in each])
        assert ["blocks.1.experts.up" in each and "rank 3" in each for each in alarms] == [True] * is_spoiled


@pytest.mark.slow
@cases.on(2)
def test_an_overflow_in_one_ranks_expert_skips_the_step_on_all():
    options = spread(plan=HandWritten.PLAN) | {"mixed_precision": "fp16"}
    accelerator, model, optimizer, loader = prepared(options, HandWritten(), samples(STEP))
    for overflows in (False, True):
        accelerator.backward(model(**next(iter(loader))).loss / 100)
        model.blocks[0].experts.up.grad.to_local()[0, 0, 0] = math.inf if overflows and rank() else 0
        optimizer.step()
        optimizer.zero_grad()
        assert accelerator.optimizer_step_was_skipped == overflows


def assert_resumes_across(layouts, folder):
    """Each layout makes one step, from the checkpoint of the one before."""
    data = samples(len(layouts) * STEP)
    for index, options in enumerate(layouts):
        accelerator, model, *rest = prepared(options, mixture(seed=index), data[index * STEP : (index + 1) * STEP])
        if index:
            accelerator.load_state(folder / str(index - 1))
        train(accelerator, model, *rest)
        accelerator.save_state(folder / str(index))
    expected = plain_training(mixture(), data, STEP)["weights"]
    assert_weights(accelerator, model, expected)
    accelerator.save_model(model, folder / "model")
    accelerator.on_main_process(model.config.save_pretrained)(folder / "model")
    accelerator.wait_for_everyone()
    loaded = AutoModelForCausalLM.from_pretrained(folder / "model")
    torch.testing.assert_close(loaded.state_dict(), expected, atol=1e-5, rtol=0)


@cases.on(2)
def test_checkpoints_move_between_layouts(folder):
    experts = spread(dp_shard_size=2)
    assert_resumes_across([experts, {}, experts, fsdp(), experts], folder)


@pytest.mark.slow
@cases.on(4)
def test_checkpoints_move_between_sizes(folder):
    within = spread(dp_shard_size=4)
    others = [
        spread(4, dp_shard_size=4),
        spread(dp_shard_size=2, tp_size=2),
        spread(dp_shard_size=2, dp_replicate_size=2),
    ]
    assert_resumes_across([within, fsdp(), *others, within, {}, within], folder)


@pytest.mark.slow
@cases.on(2)
def test_weights_on_the_meta_device(folder):
    def empty():
        with init_empty_weights():
            return mixture()

    accelerator, model, *rest = prepared(spread(dp_shard_size=2), empty() if rank() else mixture(), samples(STEP))
    train(accelerator, model, *rest)
    accelerator.save_state(folder)
    accelerator, model, *rest = prepared(spread(dp_shard_size=2), empty(), samples(2 * STEP)[STEP:])
    assert all(each.is_meta for each in model.parameters())
    accelerator.load_state(folder)
    train(accelerator, model, *rest)
    assert_weights(accelerator, model, plain_training(mixture(), samples(2 * STEP), STEP)["weights"])


@cases.on(2)
def test_experts_that_need_all_of_a_tokens_choices_are_refused():
    class Normalising(StackedExperts):
        def forward(self, tokens, weights, indices):
            return super().forward(tokens, weights / weights.sum(-1, keepdim=True), indices)

    class FixedTopK(StackedExperts):
        def forward(self, tokens, weights, indices):
            flat, owners = tokens.flatten(0, 1), torch.arange(indices.numel()) // 2
            results = super().forward(flat[owners], weights.reshape(-1, 1), indices.reshape(-1, 1))
            return torch.zeros_like(flat).index_add(0, owners, results).view_as(tokens)

    for kind, count in [(Normalising, 4), (FixedTopK, 4), (Normalising, 2), (FixedTopK, 2)]:
        model = HandWritten(count=count)
        model.blocks[0].experts = kind(count)
        _, model, _, loader = prepared(spread(plan=HandWritten.PLAN), model, samples(STEP))
        with pytest.raises(paceline.PacelineError, match="do not add up"):
            model(**next(iter(loader)))
    assert_follows_plain(spread(plan=HandWritten.PLAN), HandWritten(count=2), steps=1)


@cases.on(2)
def test_what_cannot_be_spread_is_refused():
    def with_experts(experts):
        return nn.ModuleDict({"experts": experts})

    listed, tied = with_experts(nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])), HandWritten()
    tied.blocks[1].experts.up = tied.blocks[0].experts.up
    for model, options, message in [
        (llama(), {}, "needs a plan, and LlamaForCausalLM carries none"),
        (HandWritten(), {}, r'plan=\["blocks.\*.experts"\]'),
        (HandWritten(), {"plan": "block.*.experts"}, "no such module"),
        (HandWritten(), {"plan": {"blocks.*.experts": "colwise"}}, "the style 'colwise'"),
        (HandWritten(), {"plan": ["blocks.*.experts"]}, r"norm.weight has the shape \(16,\)"),
        (HandWritten(), {"plan": HandWritten.PLAN, "aux_loss_over_ranks": True}, "HandWritten does not use"),
        (tied, {"plan": HandWritten.PLAN}, "are tied"),
        (mixture(num_experts=3), {}, "does not divide the 3 experts"),
        (listed, {}, "list of modules"),
        (listed, {"plan": ["experts"]}, "list of modules"),
        (with_experts(nn.Linear(2, 2)), {"plan": ["experts"]}, r"takes \(input\)"),
    ]:
        with pytest.raises(paceline.PacelineError, match=message):
            Accelerator(**spread(dp_shard_size=2, **options)).prepare(model)
        assert all(type(each) is nn.Parameter and each.numel() for each in model.parameters())
    with pytest.raises(paceline.PacelineError, match="ignored_modules"):
        Accelerator(**spread(dp_shard_size=2) | fsdp(ignored_modules=r".*\.experts")).prepare(mixture())
    with pytest.raises(paceline.PacelineError, match="global_batch_size"):
        Accelerator(**spread(dp_shard_size=2, aux_loss_over_ranks=True), global_batch_size=4).prepare(mixture())
    Accelerator(**spread(dp_shard_size=2)).prepare(mixture(), llama())
