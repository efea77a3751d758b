"""The real DeepSpeed, on the CPU."""

import json

import deepspeed
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import LlamaForCausalLM

import paceline
from paceline import Accelerator, DeepSpeedPlugin, DistributedType
from paceline.utils import DeepSpeedSchedulerWrapper, DummyOptim, DummyScheduler, get_active_deepspeed_plugin
from tests.support.callbacks import logged
from tests.support.harness import Cases, paceline_warnings
from tests.support.sharding import (
    Regressor,
    adamw,
    assert_same,
    assert_weights,
    expected,
    fit,
    held,
    layout,
    llama,
    plain_fit,
    rank,
    rows,
    samples,
    train,
    zero,
    zero_config,
)

cases = Cases(__file__)
STAGES = (0, 1, 2, 3)


def prepared(stage, config=None, **arguments):
    accelerator, model = Accelerator(**zero(stage, config, gradient_clipping=0), **arguments), Regressor()
    return accelerator, *accelerator.prepare(model, adamw(model))


def own_rows():
    return rows(4)[rank() :: 2]


@cases.on(2)
def test_a_config_file_with_auto_values_and_the_dummies(folder):
    auto = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    config = zero_config(3, **auto, gradient_clipping=0.1, bf16={"enabled": "auto"})
    config["zero_optimization"]["stage3_prefetch_bucket_size"] = "auto"
    config["optimizer"] = {"type": "AdamW", "params": dict.fromkeys(("lr", "eps", "betas", "weight_decay"), "auto")}
    schedule = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
    config["scheduler"] = {"type": "WarmupDecayLR", "params": schedule}
    file = folder / f"{rank()}.json"
    file.write_text(json.dumps(config))
    accelerator = Accelerator(
        deepspeed_plugin=DeepSpeedPlugin(file, zero3_init_flag=False), gradient_accumulation_steps=2
    )
    model = Regressor()
    optimizer = DummyOptim(model.parameters(), lr=0.01, weight_decay=0.1, eps=1e-3)
    model, optimizer, loader, scheduler = accelerator.prepare(
        model, optimizer, DataLoader(rows(16), 1), DummyScheduler(optimizer, total_num_steps=12, warmup_num_steps=2)
    )
    assert (model.train_batch_size(), model.gradient_accumulation_steps()) == (4, 2)
    assert isinstance(scheduler, DeepSpeedSchedulerWrapper) and scheduler.total_num_steps == 6
    reference = Regressor()
    plain = adamw(reference, weight_decay=0.1)
    decay = deepspeed.runtime.lr_schedules.WarmupDecayLR(plain, 6, 0, 0.01, 2)
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(*batch))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    for batch in DataLoader(rows(16), 4):
        reference(*batch).backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        plain.step()
        decay.step()
        plain.zero_grad()
    assert scheduler.get_last_lr() == decay.get_last_lr()
    assert_weights(accelerator, model, reference.state_dict())


@cases.on(2)
def test_a_torch_scheduler_survives_the_loss_of_an_empty_group():
    accelerator, model = Accelerator(**zero(2, gradient_clipping=0), scheduler_unit="step"), Regressor()
    optimizer = torch.optim.SGD([{"params": [], "lr": 9.0}, {"params": model.parameters()}], lr=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    accelerator.backward(model(*own_rows()))
    optimizer.step()
    scheduler.step()
    assert [group["lr"] for group in optimizer.param_groups] == [0.05]


@cases.on(2)
def test_the_config_decides_what_the_accelerator_leaves_open():
    accelerator = Accelerator(**zero(2, {"gradient_accumulation_steps": 2, "gradient_clipping": 0}))
    assert (accelerator.distributed_type, accelerator.gradient_accumulation_steps) == (DistributedType.DEEPSPEED, 2)
    fit(accelerator, Regressor(), plain_fit(Regressor()))
    assert Accelerator(**zero(2, {"bf16": {"enabled": True}})).mixed_precision == "bf16"


@cases.on(2)
def test_a_conflict_names_both_sources(folder):
    def plugin(**config):
        file = folder / f"ds{rank()}.json"
        file.write_text(json.dumps(zero_config(2, **config)))
        return DeepSpeedPlugin(file)

    with pytest.raises(ValueError, match=r"steps=2 \(set in code\) contradicts .*steps=4 \(from .*ds\d.json\)"):
        Accelerator(deepspeed_plugin=plugin(gradient_accumulation_steps=4), gradient_accumulation_steps=2)
    with pytest.raises(ValueError, match=r"'no' \(set in code\) contradicts bf16.enabled=True \(from .*json\)"):
        Accelerator(deepspeed_plugin=plugin(bf16={"enabled": True}), mixed_precision="no")
    with pytest.raises(ValueError, match=r"steps=4 \(from .*json\) contradicts global_batch_size=8"):
        Accelerator(deepspeed_plugin=plugin(gradient_accumulation_steps=4), global_batch_size=8)
    for config, message in [
        ({"train_micro_batch_size_per_gpu": 3}, r"batch size, 2, contradicts train_micro.*=3 \(from .*json\)"),
        ({"train_batch_size": 6}, r"2 x 1 accumulated x 2 processes contradicts train_batch_size=6"),
        ({"optimizer": {"type": "Adam"}}, r"AdamW passed to prepare\(\) contradicts optimizer.type='Adam'"),
        ({"prescale_gradients": "auto"}, r"prescale_gradients='auto' .* nothing in this run gives it"),
    ]:
        model = Regressor()
        with pytest.raises(ValueError, match=message):
            Accelerator(deepspeed_plugin=plugin(**config)).prepare(model, adamw(model), DataLoader(rows(4), 2))


@cases.on(2)
def test_what_deepspeed_cannot_do_is_refused():
    accelerator, model, optimizer = prepared(2)
    accelerator.backward(model(*own_rows()))
    other = Regressor()
    for call, message in [
        (lambda: accelerator.clip_grad_value_(model.parameters(), 1), "by value"),
        (lambda: accelerator.clip_grad_norm_(model.parameters(), 1, norm_type=1), "2-norm only"),
        (lambda: accelerator.clip_grad_norm_(model.up.parameters(), 1), "all the gradients"),
        (lambda: optimizer.step(lambda: 0), "closure"),
        (lambda: accelerator.prepare(adamw(other)), "has no model"),
        (lambda: accelerator.prepare(other, adamw(other.up), adamw(other.down)), "one optimizer for each model"),
        (lambda: accelerator.prepare(other, DummyOptim(other.parameters())), "which has none"),
        (lambda: Accelerator().prepare(DummyOptim(other.parameters())), "this run has none"),
    ]:
        with pytest.raises(paceline.PacelineError, match=message):
            call()


@cases.on(2)
def test_the_default_clipping_warns_when_it_acts():
    accelerator, model = Accelerator(**zero(2)), Regressor()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1.0))
    with paceline_warnings() as warnings:
        accelerator.backward(100 * model(*own_rows()))
        optimizer.step()
    moved = [ours - theirs for ours, theirs in zip(model.parameters(), Regressor().parameters(), strict=True)]
    assert nn.utils.get_total_norm(moved).item() == pytest.approx(1.0, rel=1e-4)
    assert len([each for each in warnings if "default norm of 1.0" in each]) == (rank() == 0)


@cases.on(2)
def test_several_backward_passes_before_one_step():
    for stage in STAGES:
        accelerator, model, optimizer = prepared(stage)
        for batch in DataLoader(rows(12), 4):
            for half in (0, 2):
                accelerator.backward(model(*(each[half + rank()][None] for each in batch)) / 2)
            optimizer.step()
            optimizer.zero_grad()
        assert_weights(accelerator, model, plain_fit(Regressor()))


@cases.on(2)
def test_a_script_that_leaves_the_step_to_backward_gets_a_warning():
    def warnings_of(syncs, steps=False, zeroes=False, saves=False):
        accelerator, model, optimizer = prepared(2)
        with paceline_warnings() as warnings:
            for accelerator.sync_gradients in syncs:
                accelerator.backward(model(*own_rows()))
                if steps:
                    optimizer.step()
                if zeroes:
                    optimizer.zero_grad()
            if saves:
                accelerator.get_state_dict(model)
        return len([each for each in warnings if "has not trained" in each])

    for syncs, options in [([False, True] * 3, {}), ([True] * 34, {"zeroes": True}), ([True] * 2, {"saves": True})]:
        assert warnings_of(syncs, **options) == (rank() == 0)
        assert warnings_of(syncs, steps=True, **options) == 0
    assert warnings_of([True] * 8) == 0


@cases.on(2)
def test_zero_grad_drops_a_step_that_the_script_leaves_out():
    for stage in STAGES:
        accelerator, model, optimizer = prepared(stage)
        accelerator.backward(1000 * model(*own_rows()))
        optimizer.zero_grad()
        accelerator.backward(model(*own_rows()))
        optimizer.step()
        assert_weights(accelerator, model, plain_fit(Regressor(), 4))


@cases.on(2)
def test_bf16_takes_the_same_script():
    for stage in STAGES:
        accelerator, model, optimizer = prepared(stage, mixed_precision="bf16")
        reference = Regressor()
        reference(*rows(4).tensors).backward()
        accelerator.backward(model(*own_rows()))
        norm = accelerator.clip_grad_norm_(model.parameters(), 100)
        optimizer.step()
        assert norm.item() == pytest.approx(nn.utils.clip_grad_norm_(reference.parameters(), 100).item(), rel=0.03)
        # Weights of about 0.5 are up to 0.004 apart in bf16, and the step moves them by 0.01.
        assert_weights(accelerator, model, {k: v.bfloat16() for k, v in plain_fit(Regressor(), 4).items()}, 0.005)


@cases.on(2)
def test_zero3_init_shards_a_model_while_it_loads(folder):
    llama().save_pretrained(folder)
    paceline.utils.wait_for_everyone()
    reference = expected(8, 8)
    accelerator = Accelerator(**zero(3, zero3_init_flag=True), gradient_accumulation_steps=4)
    plugin = accelerator.state.deepspeed_plugin
    with plugin.zero3_init_context_manager(enable=False):
        assert not hasattr(LlamaForCausalLM.from_pretrained(folder).lm_head.weight, "ds_id")
    model = LlamaForCausalLM.from_pretrained(folder)
    assert held(model.lm_head.weight) == 256
    model, optimizer, loader = accelerator.prepare(model, adamw(model), DataLoader(samples(8), 1))
    result = train(accelerator, model, optimizer, loader)
    assert_same(result | {"weights": accelerator.get_state_dict(model)}, reference)
    Accelerator(**zero(2))
    assert not hasattr(LlamaForCausalLM.from_pretrained(folder).lm_head.weight, "ds_id")


@cases.on(2)
def test_several_plugins_in_one_run():
    plugins = {name: zero(stage, gradient_clipping=0)["deepspeed_plugin"] for name, stage in [("a", 2), ("b", 3)]}
    accelerator = Accelerator(deepspeed_plugins=plugins)
    first, second = Regressor(), Regressor(1)
    first, first_optimizer = accelerator.prepare(first, adamw(first))
    accelerator.state.select_deepspeed_plugin("b")
    assert get_active_deepspeed_plugin(accelerator.state) is accelerator.state.get_deepspeed_plugin("b")
    assert [plugin.selected for plugin in plugins.values()] == [False, True]
    second, second_optimizer = accelerator.prepare(second, adamw(second))
    teacher = accelerator.prepare(Regressor(2))
    assert [each.zero_optimization_stage() for each in (first, second, teacher)] == [2, 3, 3]
    with torch.no_grad():
        torch.testing.assert_close(teacher(*own_rows()), Regressor(2)(*own_rows()))
    for seed, (model, optimizer) in enumerate([(first, first_optimizer), (second, second_optimizer)]):
        accelerator.backward(model(*own_rows()))
        optimizer.step()
        assert_weights(accelerator, model, plain_fit(Regressor(seed), 4))
    with pytest.raises(ValueError, match="no DeepSpeed plugin 'c'. Use one of: a, b"):  # noqa: RUF043
        accelerator.state.select_deepspeed_plugin("c")


@cases.on(2)
def test_an_engine_that_the_script_keeps_trains_on_after_free_memory():
    for stage in (2, 3):
        accelerator, model, optimizer = prepared(stage)
        accelerator.free_memory()
        accelerator.backward(model(*own_rows()))
        optimizer.step()
        assert_weights(accelerator, model, plain_fit(Regressor(), 4))


@cases.on(2)
def test_a_model_can_be_given_a_new_engine():
    accelerator, engine, _ = prepared(2, gradient_accumulation_steps=2)
    accelerator.free_memory()
    fit(accelerator, engine.module, plain_fit(Regressor()))


@cases.on(2)
def test_stage_3_gathers_for_saving_unless_that_is_turned_off():
    accelerator, model = Accelerator(**zero(3, zero3_save_16bit_model=False)), Regressor()
    model, _ = accelerator.prepare(model, adamw(model))
    with pytest.raises(ValueError, match="zero3_save_16bit_model"):
        accelerator.get_state_dict(model)


@cases.on(2)
def test_callbacks_get_one_step_for_its_accumulated_batches():
    accelerator, model, optimizer = prepared(2, gradient_accumulation_steps=2)
    log = logged(accelerator)
    for _ in range(2):
        with accelerator.accumulate(model):
            accelerator.backward(model(*own_rows()))
            optimizer.step()
    assert log.events == ["backward", "backward", "update", 1] and not log.steps[0].skipped


@cases.on(2)
def test_a_run_passes_from_zero_through_other_layouts_and_back(folder):
    layouts = [zero(3), layout(pp_size=2), zero(2), layout(dp_shard_size=2), zero(3)]
    data = samples(2 * len(layouts))
    for step, options in enumerate(layouts):
        accelerator, model = Accelerator(**options), llama(seed=step)
        loader = DataLoader(data[2 * step : 2 * step + 2], 2 if step == 1 else 1)
        model, optimizer, loader = accelerator.prepare(model, adamw(model), loader)
        if step:
            accelerator.load_state(folder)
        train(accelerator, model, optimizer, loader)
        accelerator.save_state(folder)
    assert_weights(accelerator, model, expected(len(data), 2)["weights"])
