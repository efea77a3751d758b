"""FSDP's options, and models that are awkward to shard. The reference is plain PyTorch on one process."""

import copy
import functools
import os
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy, lambda_auto_wrap_policy
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from transformers import LlamaForCausalLM, Qwen3Config, Qwen3ForCausalLM

import paceline
from paceline import Accelerator, DistributedType, GradientAccumulationPlugin, GradScalerKwargs
from paceline import FullyShardedDataParallelPlugin as Plugin
from paceline.utils import TorchContextParallelConfig, TorchTensorParallelConfig
from tests.support.harness import Cases
from tests.support.sharding import (
    LENGTH,
    Regressor,
    adamw,
    assert_same,
    expected,
    fit,
    held,
    layout,
    llama,
    llama_config,
    plain_fit,
    plain_training,
    rank,
    rows,
    run,
    samples,
    train,
)

cases = Cases(__file__)


def fsdp(**options):
    return {"fsdp_plugin": Plugin(**options)}


def units_of(model):
    return [name for name, module in model.named_modules() if isinstance(module, FSDPModule)]


@cases.on(1, 2)
def test_a_plugin_shards_on_the_cpu():
    result, (accelerator, model, _) = run(fsdp(cpu_offload=True))
    assert_same(result, expected(24, 8))
    assert accelerator.distributed_type == DistributedType.FSDP and accelerator.is_fsdp2
    assert sum(map(held, model.parameters())) == llama().num_parameters() // accelerator.num_processes
    assert os.environ["ACCELERATE_USE_FSDP"].lower() == "true"
    assert Accelerator().distributed_type != DistributedType.FSDP, "one Accelerator changed another"


@cases.on(2)
def test_wrap_policies_choose_the_units_and_not_the_result():
    layers = ["model.layers.0", "model.layers.1"]
    mlps = [f"{layer}.mlp" for layer in layers]
    is_mlp = functools.partial(lambda_auto_wrap_policy, lambda_fn=lambda module: hasattr(module, "up_proj"))
    for options, units in [
        ({}, layers),
        ({"auto_wrap_policy": "no_wrap"}, []),
        ({"auto_wrap_policy": "transformer_based_wrap", "transformer_cls_names_to_wrap": "LlamaMLP"}, mlps),
        ({"auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": 1140}, None),
        ({"auto_wrap_policy": is_mlp, "forward_prefetch": True}, mlps),
        ({"auto_wrap_policy": ModuleWrapPolicy({type(llama().model.layers[0])})}, layers),
    ]:
        result, (_, model, _) = run(fsdp(**options), count=8)
        assert units_of(model) == ["", *(["model", *mlps] if units is None else units)]
        assert_same(result, expected(8, 8))
    with pytest.raises(ValueError, match=r"Lineer.*Did you mean Linear"):
        Accelerator(**fsdp(transformer_cls_names_to_wrap=["Lineer"])).prepare(Regressor())


@cases.on(2)
def test_version_1_strategies_run_on_fsdp2():
    for strategy, parts, reshards in [
        ("FULL_SHARD", 2, True),
        ("SHARD_GRAD_OP", 2, False),
        ("NO_SHARD", 1, False),
        ("HYBRID_SHARD", 2, True),
    ]:
        options = fsdp(fsdp_version=1, sharding_strategy=strategy, limit_all_gathers=False, use_orig_params=False)
        result, (_, model, _) = run(options, count=8)
        assert_same(result, expected(8, 8))
        assert held(model.lm_head.weight) == model.lm_head.weight.numel() // parts
        model(samples(1)[0]["input_ids"][None])
        assert isinstance(model.model.layers[0].mlp.up_proj.weight, DTensor) == reshards


@cases.on(2)
def test_activation_checkpointing_runs_layers_twice_and_keeps_their_names():
    for offloads in (False, True):
        model, calls = llama(), []
        model.model.layers[1].mlp.register_forward_pre_hook(lambda *_, calls=calls: calls.append(1))
        result, _ = run(fsdp(activation_checkpointing=True, activation_checkpointing_offload=offloads), model, 8)
        assert_same(result, expected(8, 8))
        assert len(calls) == 2 * 4
    with pytest.raises(ValueError, match="wrap policy finds none"):
        Accelerator(**fsdp(activation_checkpointing=True)).prepare(Regressor())


@cases.on(2)
def test_ignored_modules_stay_whole_and_are_still_averaged():
    model = llama(seed=rank())
    for ignored in (r".*layers\.0\.mlp|lm_head", [model.lm_head]):
        result, (_, prepared, _) = run(fsdp(ignored_modules=ignored), llama() if isinstance(ignored, str) else model)
        assert_same(result, expected(24, 8))
        assert type(prepared.lm_head.weight) is nn.Parameter
        torch.testing.assert_close(prepared.lm_head.weight, expected(24, 8)["weights"]["lm_head.weight"])


@cases.on(2)
def test_weights_that_fsdp_cannot_take_train_all_the_same():
    def awkward():
        model = Regressor()
        model.gain = nn.Parameter(torch.tensor(1.5))
        model.offset = nn.Parameter(torch.zeros(1, dtype=torch.float64))
        model.unused = nn.Parameter(torch.tensor(1.0))
        model.up.weight = nn.Parameter(model.up.weight.detach().T.contiguous().T)
        model.up.bias.requires_grad_(False)
        model.down.register_forward_hook(lambda _, __, output: output * model.gain + model.offset.float())
        return model

    fit(Accelerator(**fsdp(), gradient_accumulation_steps=2), awkward(), reference=plain_fit(awkward()))


@cases.on(2)
def test_tied_weights_stay_tied_even_if_the_policy_would_part_them():
    options = fsdp(transformer_cls_names_to_wrap=["Embedding", "Linear"])
    result, (_, model, _) = run(options, llama(tie_word_embeddings=True), 8)
    assert_same(result, expected(8, 8, tie_word_embeddings=True))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert rank() or result["weights"]["lm_head.weight"] is result["weights"]["model.embed_tokens.weight"]


@cases.on(2)
def test_one_rank_loads_and_the_others_start_on_the_meta_device():
    model = llama(tie_word_embeddings=True)
    if rank():
        with torch.device("meta"):
            model = LlamaForCausalLM(llama_config())  # The tie is lost too.
    result, _ = run(fsdp(cpu_ram_efficient_loading=True), model, 8)
    assert_same(result, expected(8, 8, tie_word_embeddings=True))


@cases.on(2)
def test_from_pretrained_with_ram_efficient_loading(folder):
    accelerator = Accelerator(**fsdp(cpu_ram_efficient_loading=True), gradient_accumulation_steps=4)
    llama().save_pretrained(folder)
    paceline.utils.wait_for_everyone()
    model = LlamaForCausalLM.from_pretrained(folder)
    model, optimizer, loader = accelerator.prepare(model, adamw(model), DataLoader(samples(8), 1))
    result = train(accelerator, model, optimizer, loader)
    assert_same(result | {"weights": accelerator.get_state_dict(model)}, expected(8, 8))


@cases.on(2)
def test_param_init_fn_gives_a_meta_model_its_values():
    def initialise(module):
        module.to_empty(device="cpu", recurse=False)
        for parameter in module.parameters(recurse=False):
            nn.init.constant_(parameter, 0.1 + rank())

    with torch.device("meta"):
        model = Regressor()
    reference = Regressor()
    for parameter in reference.parameters():
        nn.init.constant_(parameter, 0.1)
    fit(Accelerator(**fsdp(param_init_fn=initialise), gradient_accumulation_steps=2), model, plain_fit(reference))


@cases.on(2)
def test_processes_with_different_models_are_told_so():
    with pytest.raises(paceline.CollectiveError, match=r"weight is \(2, 2\).*rank 0 and \(3, 2\).*rank 1"):
        Accelerator(**fsdp()).prepare(nn.Linear(2, 2 + rank()))


@cases.on(2)
def test_accumulation_keeps_gradients_sharded_only_if_it_syncs_each_batch():
    for each_batch in (False, True):
        plugin = GradientAccumulationPlugin(num_steps=2, sync_each_batch=each_batch)
        accelerator = Accelerator(**fsdp(), gradient_accumulation_plugin=plugin)
        fit(accelerator, Regressor(), plain_fit(Regressor()))
        model = accelerator.prepare(Regressor())
        with accelerator.accumulate(model):
            accelerator.backward(model(*rows(2).tensors))
        assert isinstance(model.up.weight.grad, DTensor) == each_batch


@cases.on(2)
def test_an_optimizer_follows_the_shards_whenever_it_was_built():
    for kind in (torch.optim.Adagrad, torch.optim.SGD):  # Adagrad has state from the start.
        reference = Regressor()
        optimizer = kind(reference.parameters(), lr=0.1)
        reference(*rows(4).tensors).backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        optimizer.step()
        for order in ("before", "after", "never"):
            accelerator, model = Accelerator(**fsdp()), Regressor()
            listed = list(model.parameters())
            optimizer = kind(listed, lr=0.1)
            optimizer = accelerator.prepare(optimizer) if order == "before" else optimizer
            model = accelerator.prepare(model)
            optimizer = accelerator.prepare(optimizer) if order == "after" else optimizer
            accelerator.backward(model(*rows(4)[rank() :: 2]))
            accelerator.clip_grad_norm_(listed, 0.1)
            optimizer.step()
            torch.testing.assert_close(model.up.weight.full_tensor(), reference.up.weight)
            assert not any(each.numel() for each in listed), "the whole weights must be freed"


@cases.on(2)
def test_clipping_by_other_norms_and_by_value():
    reference, accelerator = Regressor(), Accelerator(**fsdp(ignored_modules="down"))
    model = accelerator.prepare(Regressor())
    reference(*rows(4).tensors).backward()
    accelerator.backward(model(*rows(4)[rank() :: 2]))
    for kind, limit in [(1, 2.0), (float("inf"), 0.05), (3, 100.0)]:
        wanted = nn.utils.clip_grad_norm_(reference.parameters(), limit, kind)
        torch.testing.assert_close(accelerator.clip_grad_norm_(model.parameters(), limit, kind), wanted)
    nn.utils.clip_grad_value_(reference.parameters(), 0.01)
    accelerator.clip_grad_value_(model.parameters(), 0.01)
    torch.testing.assert_close(model.up.weight.grad.full_tensor(), reference.up.weight.grad)


@cases.on(2)
def test_several_models_share_an_optimizer_beside_a_frozen_one():
    def build():
        return Regressor(0), Regressor(1), Regressor(2).requires_grad_(False)

    def step(first, second, frozen, optimizer, backward, batch):
        backward(first(*batch) * frozen(*batch).sign() + 2 * second(*batch))
        optimizer.step()

    plain, sharded = build(), build()
    optimizers = [torch.optim.SGD([*each[0].parameters(), *each[1].parameters()], 0.1) for each in (plain, sharded)]
    step(*plain, optimizers[0], torch.Tensor.backward, rows(4).tensors)
    accelerator = Accelerator(**fsdp())
    step(*accelerator.prepare(*sharded, optimizers[1]), accelerator.backward, rows(4)[rank() :: 2])
    for ours, theirs in zip(sharded, plain, strict=True):
        torch.testing.assert_close(ours.up.weight.full_tensor(), theirs.up.weight)
    first, second = Regressor(), Regressor()
    second.up.weight = first.up.weight
    with pytest.raises(ValueError, match=r"up\.weight also belongs to a model that is sharded"):
        accelerator.prepare(first, second)


@cases.on(2)
def test_evaluating_between_backward_and_step_leaves_no_stale_weights():
    for reshards in (True, False):
        accelerator, model, reference = Accelerator(**fsdp(reshard_after_forward=reshards)), Regressor(), Regressor()
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        batch = rows(4).tensors
        accelerator.backward(model(*batch))
        with torch.no_grad():
            model(*batch)
        optimizer.step()
        reference(*batch).backward()
        torch.optim.SGD(reference.parameters(), 0.1).step()
        torch.testing.assert_close(model(*batch), reference(*batch))


@cases.on(2)
def test_a_filler_with_no_finite_loss_counts_for_nothing():
    """This also covers the one look into FSDP's private state."""
    accelerator, model = Accelerator(**fsdp(), global_batch_size=3), Regressor()
    model, optimizer, loader = accelerator.prepare(model, adamw(model), DataLoader(rows(6), 1))
    for inputs, targets in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(inputs * (torch.nan if accelerator.is_filler else 1), targets))
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model.up.weight.full_tensor(), plain_fit(Regressor(), 6, 3)["up.weight"])


@cases.on(2)
def test_bf16_gathers_in_16_bits_and_keeps_fp32_weights():
    model, seen = Regressor().bfloat16(), []
    model.norm = nn.BatchNorm1d(4)
    model.up.register_forward_pre_hook(lambda module, args: seen.append(module.weight.dtype) or model.norm(*args))
    reference = copy.deepcopy(Regressor())
    accelerator = Accelerator(**fsdp(), mixed_precision="bf16")
    model, optimizer = accelerator.prepare(model, adamw(model))
    inputs, targets = rows(8).tensors
    loss = model(inputs, targets)
    accelerator.backward(loss)
    optimizer.step()
    assert seen == [torch.bfloat16]
    assert {loss.dtype, *(each.dtype for each in model.parameters()), model.up.weight.grad.dtype} == {torch.float32}
    assert loss.item() == pytest.approx(reference(nn.BatchNorm1d(4)(inputs), targets).item(), rel=0.03)
    own = fsdp(mixed_precision_policy=MixedPrecisionPolicy(torch.float16))
    assert (
        Accelerator(**own, mixed_precision="bf16").state.fsdp_plugin.mixed_precision_policy.param_dtype == torch.float16
    )


@cases.on(2)
def test_under_fp16_all_skip_a_step_that_overflows_in_one_shard():
    for clips in (False, True):
        handlers = [GradScalerKwargs(init_scale=16)]
        accelerator = Accelerator(**fsdp(ignored_modules="down"), mixed_precision="fp16", kwargs_handlers=handlers)
        model = Regressor()
        model, optimizer = accelerator.prepare(model, adamw(model))
        for overflows in (True, False):
            before = model.up.weight.to_local().clone()
            accelerator.backward(model(*rows(4).tensors))
            if overflows and rank() == 1:
                model.up.weight.grad.to_local()[0, 0] = torch.inf
            if clips:
                accelerator.unscale_gradients()
            optimizer.step()
            optimizer.zero_grad()
            assert accelerator.optimizer_step_was_skipped == overflows
            assert torch.equal(model.up.weight.to_local(), before) == overflows
            assert accelerator.scaler.get_scale() == 8


@cases.on(2)
def test_preparing_again_changes_nothing_and_free_memory_frees():
    accelerator = Accelerator(**fsdp(ignored_modules="down"))
    model = accelerator.prepare(Regressor())
    weight = model.up.weight
    accelerator.free_memory()
    assert accelerator.prepare(model) is model and model.up.weight is weight
    by_hand = fully_shard(Regressor())
    assert accelerator.prepare(by_hand) is by_hand
    alive = weakref.ref(model)
    del model, weight
    accelerator.free_memory()
    assert alive() is None
    with pytest.raises(NotImplementedError, match="needs all of them"), accelerator.join_uneven_inputs([by_hand]):
        pass


@cases.on(2)
def test_the_mesh_and_the_ranks_along_it():
    accelerator = Accelerator(**layout(tp_size=2))
    assert accelerator.torch_device_mesh["tp"].size() == 2
    assert (accelerator.tensor_parallel_rank, accelerator.data_parallel_shard_rank) == (rank(), 0)
    assert accelerator.should_save_model and not accelerator.is_fsdp2
    loader = accelerator.prepare(DataLoader(range(5), 2))
    assert torch.cat([accelerator.gather_for_metrics(batch) for batch in loader]).tolist() == [0, 1, 2, 3, 4]
    accelerator.parallelism_config.tp_size, accelerator.parallelism_config.dp_shard_size = 1, 2
    assert held(accelerator.prepare(Regressor()).up.weight) == 12
    assert accelerator.data_parallel_shard_rank == rank()
    copies = Accelerator(**layout(dp_replicate_size=2))
    assert isinstance(copies.prepare(Regressor()), nn.parallel.DistributedDataParallel)
    assert (copies.data_parallel_rank, copies.should_save_model) == (rank(), rank() == 0)
    with pytest.raises(ValueError, match=r"needs 6 processes, but this run has 2.*fit: tp_size=2; dp_shard_size=2"):
        Accelerator(**layout(tp_size=2, dp_shard_size=3))


@cases.on(2)
def test_tensor_parallelism_by_a_plan_of_ones_own_with_dropout():
    def options(plan):
        return layout(tp_size=2, tp_handler=TorchTensorParallelConfig(plan=plan))

    model = Regressor()
    fit(
        Accelerator(**options({"up": "colwise", "down": "rowwise"}), gradient_accumulation_steps=4),
        model,
        plain_fit(Regressor()),
    )
    assert (held(model.up.weight), held(model.down.weight)) == (12, 3)
    model = Regressor(rank())
    Accelerator(**options({"up": "colwise", "down": "rowwise"})).prepare(model)
    assert len(set(paceline.utils.gather_object([torch.rand(1).item()]))) == 1, "dropout masks would differ"
    for plan, message in [
        (None, "needs a plan"),
        ({"upp": "colwise"}, "no such module"),
        ({"up": "colwize"}, "Did you mean colwise"),
        ({"down": "colwise"}, "does not divide the 1 features of down"),
    ]:
        with pytest.raises(paceline.PacelineError, match=message):
            Accelerator(**options(plan)).prepare(Regressor())
    with pytest.raises(ValueError, match="does not divide num_key_value_heads=1"):
        Accelerator(**layout(tp_size=2)).prepare(llama(num_key_value_heads=1))


@cases.on(2)
def test_tensor_parallelism_with_per_head_norms_padding_and_frozen_weights():
    def qwen():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4, "pad_token_id": 3}
        model = Qwen3ForCausalLM(Qwen3Config(vocab_size=33, num_attention_heads=4, num_key_value_heads=2, **sizes))
        model.model.layers[0].mlp.up_proj.requires_grad_(False)
        return model

    for options in (layout(tp_size=2), layout(tp_size=2) | fsdp()):
        assert_same(run(options, qwen(), 16)[0], plain_training(qwen(), samples(16), 8))


@cases.on(2)
def test_context_parallelism_in_a_model_of_ones_own_with_weighted_parts():
    """This also covers the private parts of torch's ring attention."""

    def loss_of(model, inputs, wanted):
        heads = model(inputs).unflatten(-1, (3, 2, 2)).permute(2, 0, 3, 1, 4)
        outputs = nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        return (outputs.square().sum(-1) * wanted).sum() / wanted.sum().clamp(min=1)

    for method, wanted in [("allgather", [1, 1, 1, 0, 0, 0, 0, 1]), ("alltoall", [0, 0, 1, 1, 1, 0, 0, 0])]:
        torch.manual_seed(0)
        reference, inputs, wanted = nn.Linear(4, 12), torch.randn(1, LENGTH, 4), torch.tensor([wanted])
        accelerator = Accelerator(**layout(cp_size=2, cp_handler=TorchContextParallelConfig(method)))
        model, whole = accelerator.prepare(copy.deepcopy(reference)), inputs.clone()
        loss_of(reference, inputs, wanted).backward()
        with accelerator.maybe_context_parallel([inputs, wanted], [1, 1], {wanted}):
            accelerator.backward(loss_of(model, inputs, wanted), weight=wanted.sum())
        torch.testing.assert_close(model.weight.grad.full_tensor(), reference.weight.grad)
        assert torch.equal(inputs, whole) and wanted.shape == (1, LENGTH // 2)


@cases.on(2)
def test_context_parallelism_refuses_what_it_would_get_wrong():
    accelerator = Accelerator(**layout(cp_size=2) | fsdp(activation_checkpointing=True))
    model, tokens = accelerator.prepare(llama()), torch.arange(LENGTH)[None]

    def forward(split, **whole):
        split = {name: value.clone() for name, value in split.items()}
        with accelerator.maybe_context_parallel(list(split.values()), [1] * len(split)):
            loss = model(**split, **whole).loss
            accelerator.backward(loss)
        return loss

    labels = torch.where(tokens < 5, tokens, -100)
    padded = {"input_ids": tokens, "labels": labels, "attention_mask": (tokens < 5).long()}
    torch.testing.assert_close(forward(padded), llama()(**padded).loss)
    for split, whole, message in [
        ({"input_ids": tokens[:, :6]}, {}, "multiple of 4"),
        ({"input_ids": tokens}, {"labels": tokens}, "labels has not been split"),
    ]:
        with pytest.raises(paceline.PacelineError, match=message):
            forward(split, **whole)
