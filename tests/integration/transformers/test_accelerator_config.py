"""One configuration for Trainer and for a loop of one's own."""

import copy
import dataclasses
import json
import os
import sys

import pytest
import torch
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments
from transformers.trainer_pt_utils import AcceleratorConfig as PlainConfig

from paceline import Accelerator, SettingError, UsageError
from paceline.integrations.transformers import AcceleratorConfig, create_accelerator
from paceline.utils import (
    AORecipeKwargs,
    DataLoaderConfiguration,
    DistributedDataParallelKwargs,
    DummyOptim,
    DummyScheduler,
    GradScalerKwargs,
    ParallelismConfig,
    is_compiled_module,
)
from tests.support.harness import Cases, paceline_warnings, run
from tests.support.llama import CONVERTED, STEPS, assert_follows_bf16, fp8_layers, llama, plain_losses, prepare, tokens
from tests.support.versions import needs_transformers, transformers_is_at_least

cases = Cases(__file__)
ZERO = {
    "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto", "allgather_bucket_size": 10_000},
    "bf16": {"enabled": "auto"},
    **dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto"),
    "gradient_clipping": "auto",
}


def arguments(folder, **options):
    """Those of `plain_losses`."""
    plain = {"learning_rate": 3e-3, "weight_decay": 0.01, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}
    plain["per_device_train_batch_size"] = 4 // int(os.environ.get("WORLD_SIZE", "1"))
    quiet = {"logging_steps": 1, "disable_tqdm": True, "use_cpu": True, "max_steps": STEPS, "report_to": "none"}
    return TrainingArguments(str(folder), **plain | quiet | options)


def rows():
    return [{"input_ids": row, "labels": row} for row in tokens()]


def trainer_for(args):
    return Trainer(llama(), args, train_dataset=rows())


def train_in_fp8(args, converted=CONVERTED, resume=None):
    trainer = trainer_for(args)
    trainer.train(resume_from_checkpoint=resume)
    assert len(fp8_layers(trainer.model)) == converted
    assert_follows_bf16([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
    return trainer


@cases.on(2)
def test_trainer_in_fp8_from_an_object_with_a_lambda(folder):
    recipe = AORecipeKwargs(module_filter_func=lambda module, name: "mlp" in name)
    args = arguments(folder, accelerator_config=AcceleratorConfig(mixed_precision="fp8", kwargs_handlers=[recipe]))
    trainer = train_in_fp8(copy.deepcopy(args), converted=6)
    assert json.loads(args.to_json_string())["accelerator_config"]["kwargs_handlers"][0]["type"] == "AORecipeKwargs"
    trainer.accelerator.wait_for_everyone()
    saved = torch.load(folder / f"checkpoint-{STEPS}" / "training_args.bin", weights_only=False)
    with pytest.raises(UsageError, match="saved without their module_filter_func"):
        create_accelerator(saved).prepare(llama())


@cases.on(2)
def test_trainer_in_fp8_from_a_dict_resumes_at_level_o2(folder):
    options = {"bf16": True, "save_steps": 5, "accelerator_config": {"fp8_config": {"opt_level": "o2"}}}
    unbroken = train_in_fp8(arguments(folder, **options))
    resumed = train_in_fp8(arguments(folder / "again", **options), resume=str(folder / "checkpoint-5"))
    assert all(state["exp_avg_8bit"].itemsize == 1 for state in resumed.optimizer.state.values())
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), atol=0, rtol=0)


@cases.on(2)
def test_trainer_in_fp8_from_a_file_under_fsdp(folder):
    file = folder / f"{os.getpid()}.json"
    file.write_text(json.dumps({"mixed_precision": "FP8", "even_batches": False, "fp8_config": {"backend": "ao"}}))
    trainer = train_in_fp8(arguments(folder, accelerator_config=str(file), fsdp=True, save_steps=5))
    assert trainer.is_fsdp_enabled and not trainer.accelerator.even_batches
    trainer.accelerator.wait_for_everyone()
    args = arguments(folder / "again", accelerator_config=str(file), fsdp=True, save_strategy="no")
    resumed = train_in_fp8(args, resume=str(folder / "checkpoint-5"))
    assert resumed.state.log_history[STEPS - 1]["loss"] == trainer.state.log_history[STEPS - 1]["loss"]
    assert not fp8_layers(type(llama()).from_pretrained(folder / f"checkpoint-{STEPS}"))


@cases.on(2)
def test_trainer_in_fp8_under_deepspeed(folder):
    args = arguments(folder, accelerator_config={"mixed_precision": "fp8"}, deepspeed=ZERO, save_strategy="no")
    assert train_in_fp8(args).model_wrapped.bfloat16_enabled()


@cases.on(2)
def test_the_order_of_precision(folder):
    for flag, in_config, in_environment, expected in [
        (None, None, None, "no"),
        (None, None, "bf16", "bf16"),
        (None, "no", "bf16", "no"),
        (None, "bf16", "fp8", "bf16"),
        ("bf16", None, None, "bf16"),
        ("bf16", "fp16", "fp16", "bf16"),
        ("bf16", "fp8", None, "fp8"),
        ("bf16", None, "fp8", "fp8"),
        ("bf16", "no", "fp8", "bf16"),
        ("fp16", "fp8", "bf16", "fp16"),
    ]:
        os.environ["ACCELERATE_MIXED_PRECISION"] = in_environment or "no"
        config = {"mixed_precision": in_config} if in_config else PlainConfig()
        args = arguments(folder, accelerator_config=config, **{flag: True} if flag else {})
        found = args.mixed_precision, create_accelerator(args).mixed_precision
        assert {*found, trainer_for(args).accelerator.mixed_precision} == {expected}


@cases.on(2)
def test_overruled_precision_gets_a_warning(folder):
    for flag, config, launched, expected in [
        ("bf16", {"mixed_precision": "fp16"}, "no", "bf16=True in the training arguments wins"),
        ("fp16", None, "fp8", "FP8 is off"),
    ]:
        os.environ["ACCELERATE_MIXED_PRECISION"] = launched
        with paceline_warnings() as texts:
            accelerator = trainer_for(arguments(folder, accelerator_config=config, **{flag: True})).accelerator
        assert accelerator.mixed_precision == flag
        assert sum(expected in text for text in texts) == accelerator.is_main_process


@cases.on(2)
def test_precision_that_a_tool_sets_is_kept(folder):
    needs_transformers("5.1")

    class InFP8(Trainer):
        def _build_accelerator_args(self, **kwargs):
            return super()._build_accelerator_args(mixed_precision="fp8", fp8_config={"opt_level": "O1"}, **kwargs)

    for config in (None, {"kwargs_handlers": [DistributedDataParallelKwargs(bucket_cap_mb=1)]}):
        assert InFP8(llama(), arguments(folder, accelerator_config=config)).accelerator.fp8_backend == "MSAMP"
    args = arguments(folder, bf16=True)
    args.mixed_precision = "no"
    assert trainer_for(args).accelerator.mixed_precision == "no"
    args = arguments(folder)
    args.accelerator_config.fp8_config = {"opt_level": "O1"}
    assert trainer_for(args).accelerator.fp8_backend == create_accelerator(args).fp8_backend == "MSAMP"


@cases.on(2)
def test_handlers_reach_trainer_and_the_arguments_win(folder):
    ddp = {"type": "DistributedDataParallelKwargs", "bucket_cap_mb": 1, "broadcast_buffers": False}
    config = {"kwargs_handlers": [{"type": "GradScalerKwargs", "init_scale": 4}, ddp]}
    args = arguments(
        folder, fp16=True, ddp_bucket_cap_mb=2, accelerator_config=json.dumps(config | {"even_batches": "false"})
    )
    for each in (args, dataclasses.replace(args, accelerator_config=args.to_dict()["accelerator_config"])):
        trainer = trainer_for(each)
        accelerator = trainer.accelerator
        model = accelerator.prepare(trainer._wrap_model(trainer.model))  # As `train` does.
        assert accelerator.scaler.get_scale() == 4 and accelerator.even_batches is False
        assert (model.bucket_bytes_cap, model.broadcast_buffers, model.find_unused_parameters) == (2**21, False, True)


def own_loop(accelerator, args, optimizer=None, steps=3):
    """The losses, averaged over each step's batches."""
    model, losses = llama(), []
    optimizer = optimizer(model.parameters()) if optimizer else torch.optim.AdamW(model.parameters(), lr=3e-3)
    loader = DataLoader(rows() * steps, batch_size=args.per_device_train_batch_size)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(accelerator.reduce(loss.detach(), "mean"))
    return model, torch.stack(losses).view(steps, -1).mean(1).tolist()


def assert_trains_like_plain_pytorch(accelerator, args):
    model, losses = own_loop(accelerator, args)
    torch.testing.assert_close(losses, plain_losses(bf16=False)[:3], atol=1e-4, rtol=0)
    return model


@cases.on(2)
def test_accumulate_does_the_accumulation_under_every_strategy(folder):
    in_config = {"accelerator_config": {"gradient_accumulation_kwargs": {"num_steps": 2}}}
    for kind, options in [
        ("MULTI_CPU", {"gradient_accumulation_steps": 2}),
        ("FSDP", {"gradient_accumulation_steps": 2, "fsdp": True}),
        ("DEEPSPEED", {**in_config, "deepspeed": ZERO}),
    ]:
        args = arguments(folder, per_device_train_batch_size=1, **options)
        accelerator = create_accelerator(args)
        assert (accelerator.distributed_type, accelerator.gradient_accumulation_steps) == (kind, 2)
        assert_trains_like_plain_pytorch(accelerator, args)


@cases.on(2)
def test_settings_are_carried_over(folder):
    loading = {"split_batches": True, "dispatch_batches": True, "even_batches": False, "non_blocking": True}
    args = arguments(
        folder,
        data_seed=7,
        accelerator_config=loading | {"fp8_config": {"recipe_name": "rowwise"}},
        ddp_find_unused_parameters=True,
        torch_compile_backend="eager",
        report_to=["tensorboard", "codecarbon"],
    )
    with paceline_warnings() as texts:
        accelerator = create_accelerator(args)
    assert accelerator.dataloader_config == DataLoaderConfiguration(**loading, use_seedable_sampler=True, data_seed=7)
    model, _ = prepare(accelerator)
    assert is_compiled_module(model) and model.find_unused_parameters
    assert all(layer.config.round_scales_to_power_of_2 for layer in fp8_layers(model).values())
    assert len(fp8_layers(model)) == CONVERTED
    accelerator.init_trackers("run")
    accelerator.log({"loss": 1.0}, step=1)
    accelerator.end_training()
    if accelerator.is_main_process:
        assert list(folder.rglob("events.out.*")) and any("codecarbon" in text for text in texts)
    if transformers_is_at_least("4.57"):
        layout = ParallelismConfig(dp_shard_size=2)
        assert create_accelerator(arguments(folder, parallelism_config=layout)).parallelism_config.dp_shard_size == 2


@cases.on(2)
def test_overrides_win(folder):
    config = AcceleratorConfig(kwargs_handlers=[AORecipeKwargs(), GradScalerKwargs(2.0)])
    args = arguments(folder, accelerator_config=config, torch_compile=True)
    accelerator = create_accelerator(
        args, mixed_precision="fp16", dynamo_backend="no", gradient_accumulation_steps=3, split_batches=True
    )
    assert (accelerator.scaler.get_scale(), accelerator.gradient_accumulation_steps) == (2, 3)
    assert accelerator.split_batches and not is_compiled_module(accelerator.prepare(llama()))
    assert create_accelerator(args, fp8_config={"opt_level": "O1"}).fp8_backend == "MSAMP"
    assert create_accelerator(args, global_batch_size=8).global_batch_size == 8
    handlers = [DistributedDataParallelKwargs(static_graph=True)]
    assert create_accelerator(arguments(folder), kwargs_handlers=handlers).prepare(llama()).static_graph


@cases.on(2)
def test_deepspeeds_auto_values_come_from_the_arguments(folder):
    adam = {"type": "AdamW", "params": {"torch_adam": True, **dict.fromkeys(["lr", "betas", "weight_decay"], "auto")}}
    schedule = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto")
    config = ZERO | {"optimizer": adam, "scheduler": {"type": "WarmupDecayLR", "params": schedule}}
    args = arguments(folder, deepspeed=config, bf16=True, warmup_steps=3, max_grad_norm=0.5, adam_beta1=0.8)
    accelerator, model = create_accelerator(args, gradient_accumulation_steps=3), llama()
    filled = accelerator.state.deepspeed_plugin.deepspeed_config
    assert (filled["train_batch_size"], filled["gradient_clipping"], filled["bf16"]) == (12, 0.5, {"enabled": True})
    optimizer = DummyOptim(model.parameters())
    _, optimizer, scheduler = accelerator.prepare(model, optimizer, DummyScheduler(optimizer))
    assert list(optimizer.param_groups[0]["betas"]) == [0.8, 0.999]
    assert (scheduler.scheduler.warmup_num_steps, scheduler.scheduler.total_num_steps) == (3, STEPS)
    with pytest.raises(SettingError, match="gradient_clipping=2"):
        create_accelerator(arguments(folder, deepspeed=ZERO | {"gradient_clipping": 2}))


@cases.on(2)
def test_settings_given_twice_are_refused(folder):
    config = {"gradient_accumulation_kwargs": {"num_steps": 2}}
    with pytest.raises(SettingError, match="num_steps=2 in accelerator_config contradicts gradient_accumulation_steps"):
        create_accelerator(arguments(folder, accelerator_config=config, gradient_accumulation_steps=4))
    own = "activation_checkpointing" if transformers_is_at_least("5") else "gradient_checkpointing"
    args = arguments(folder, fsdp=True, fsdp_config={"activation_checkpointing": True}, **{own: True})
    with pytest.raises(SettingError, match="activation_checkpointing in FSDP contradicts"):
        create_accelerator(args)


@cases.on(2)
def test_bad_configs_are_refused_with_the_choices(folder):
    for config, message in [
        ({"mixed_precision": "fp4"}, "one of no, fp8, fp16, bf16"),
        ({"fp8_config": {"backend": "nope"}}, "one of AO, TE, MSAMP"),
        ({"fp8_config": {"backend": "AO"}, "mixed_precision": "fp16"}, "contradicts"),
        ({"mixed_precision": "fp8", "fp8config": {}}, "Did you mean fp8_config"),
        ({"kwargs_handlers": ["AORecipeKwargs"]}, "is one of AORecipeKwargs"),
        ({"kwargs_handlers": [{"type": "GradScalerKwargs", "scale": 1}]}, "Its options are init_scale"),
    ]:
        with pytest.raises(SettingError, match=message):
            arguments(folder, accelerator_config=config)


def hand_written_accelerator(args):
    """What people copy out of Trainer."""
    import accelerate
    from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

    loading = accelerate.DataLoaderConfiguration(use_seedable_sampler=args.accelerator_config.use_seedable_sampler)
    accelerator = accelerate.Accelerator(
        deepspeed_plugin=args.deepspeed_plugin,
        log_with="wandb",
        dataloader_config=loading,
        gradient_accumulation_steps=args.gradient_accumulation_steps,
    )
    if (fsdp := getattr(accelerator.state, "fsdp_plugin", None)) is not None:
        fsdp.limit_all_gathers = args.fsdp_config.get("limit_all_gathers", fsdp.limit_all_gathers)
        fsdp.activation_checkpointing = args.fsdp_config.get("activation_checkpointing", fsdp.activation_checkpointing)
    zero = getattr(accelerator.state, "deepspeed_plugin", None)
    if zero is not None and getattr(args, "hf_deepspeed_config", None) is None:
        zero.hf_ds_config = HfTrainerDeepSpeedConfig(zero.hf_ds_config.config)
        zero.deepspeed_config = zero.hf_ds_config.config
        zero.hf_ds_config.trainer_config_process(args)
    assert type(accelerator) is Accelerator
    return accelerator


def train_by_hand(folder, kind, **options):
    args = arguments(folder, per_device_train_batch_size=1, gradient_accumulation_steps=2, **options)
    accelerator = hand_written_accelerator(args)
    assert accelerator.distributed_type == kind
    return assert_trains_like_plain_pytorch(accelerator, args)


@cases.on(2)
def test_a_hand_written_set_up_under_ddp(folder):
    train_by_hand(folder, "MULTI_CPU")


@cases.on(2)
def test_a_hand_written_set_up_under_fsdp(folder):
    os.environ["ACCELERATE_USE_FSDP"] = "true"
    options = {"limit_all_gathers": True, "activation_checkpointing": True}
    model, calls = train_by_hand(folder, "FSDP", fsdp=True, fsdp_config=options), []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    model(input_ids=tokens(), labels=tokens()).loss.backward()
    assert len(calls) == 2  # Once more in the backward pass.


@cases.on(2)
def test_a_hand_written_set_up_under_deepspeed(folder):
    train_by_hand(folder, "DEEPSPEED", deepspeed=ZERO)
    file = folder / f"{os.getpid()}.json"
    file.write_text(json.dumps(ZERO))
    os.environ.update(ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_DEEPSPEED_CONFIG_FILE=str(file))
    assert train_by_hand(folder, "DEEPSPEED").train_micro_batch_size_per_gpu() == 1


def test_on_accelerate_trainer_is_untouched_and_the_added_options_are_refused(tmp_path):
    script = (
        "from tests.integration.transformers.test_accelerator_config import *\n"
        "print(type(trainer_for(arguments('.', bf16=True)).accelerator).__module__, flush=True)\n"
        "trainer_for(arguments('.', accelerator_config={'mixed_precision': 'fp8'}))\n"
    )
    result = run(sys.executable, "-c", script, cwd=tmp_path, check=False)
    assert result.stdout.split()[-1] == "accelerate.accelerator"
    assert "UsageError: This accelerator_config needs Trainer to run on Paceline" in result.stderr
