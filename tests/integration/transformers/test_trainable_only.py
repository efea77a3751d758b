"""`save_trainable_only` under ZeRO, with PEFT and bitsandbytes, and under Trainer."""

import os
from unittest import mock

import deepspeed  # noqa: F401
import peft
import pytest
import torch
from transformers import BitsAndBytesConfig, LlamaForCausalLM

from paceline import Accelerator, CheckpointError, ProjectConfiguration
from tests.support.frozen import Adapted, Run, size_of
from tests.support.harness import Cases
from tests.support.sharding import STRATEGIES, layout, llama, samples, zero
from tests.support.trainer_runs import assert_same, assert_whole, build, launched_with, listed, on, remove, train

cases = Cases(__file__, env={"PACELINE_SAVE_TRAINABLE_ONLY": "true"})
pytestmark = pytest.mark.slow
LORA = {"r": 2, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}


def zero_options(stage):
    return zero(stage, {"train_micro_batch_size_per_gpu": 4}, gradient_clipping=0)


def spoil(model):
    next(model.parameters()).data[-1, -1] += 1e-3


@cases.on(2)
def test_zero(folder):
    for stage in (2, 3):
        run = Run(folder / str(stage), zero_options(stage)).train(2)
        assert size_of(run.accelerator.save_state()) < 0.5 * Adapted().base.weight.nbytes
        expected = run.train(4).weights()
        for options in (zero_options(stage), zero_options(5 - stage), STRATEGIES["FSDP"]()):
            resumed = Run(folder / str(stage), options, adapter_seed=1).train(4).weights()
            torch.testing.assert_close(resumed, expected, atol=1e-5, rtol=0)
        with pytest.raises(CheckpointError, match=r"base\.weight differs"):
            Run(folder / str(stage), zero_options(stage), change=spoil)
        weight = run.bare.base.weight
        getattr(weight, "ds_tensor", weight).data.mul_(0.5)
        run.accelerator.save_state()
        assert_same(Run(folder / str(stage), zero_options(stage)).weights(), run.weights())


@cases.on(2)
def test_tensor_and_pipeline_parallelism(folder):
    def prepared(options):
        accelerator, model = Accelerator(project_dir=folder, **options), llama().requires_grad_(False)
        model.model.norm.requires_grad_(True)
        return accelerator, accelerator.prepare(model)

    accelerator, model = prepared(layout(tp_size=2))
    model.model.norm.weight.detach().mul_(2)
    accelerator.save_state()
    accelerator, model = prepared(layout(pp_size=2))
    accelerator.resume()
    accelerator.save_state()
    accelerator, model = prepared({})
    accelerator.resume()
    assert model.module.model.norm.weight.eq(2).all()
    assert len(list(folder.glob("checkpoints/*/paceline_frozen.json"))) == 2


@cases.on(1, needs=["bitsandbytes"])
def test_qlora(folder):
    def run(base, seed):
        accelerator = Accelerator(project_config=ProjectConfiguration(folder / "run"))
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = LlamaForCausalLM.from_pretrained(folder / base, quantization_config=config, device_map="cpu")
        torch.manual_seed(seed)
        model = peft.get_peft_model(model, peft.LoraConfig(**LORA)).train()
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        for step in range(accelerator.resume().step, 3):
            accelerator.backward(model(**{name: each[None] for name, each in samples(3)[step].items()}).loss)
            optimizer.step()
            optimizer.zero_grad()
            if step == 1:
                assert size_of(accelerator.save_state()) < 0.03 * size_of(folder / base)
        return [each.detach() for each in model.parameters() if each.requires_grad]

    for seed, base in enumerate(("base", "other")):
        llama(seed, hidden_size=256, intermediate_size=1024).save_pretrained(folder / base)
    assert_same(run("base", 0), run("base", 1))
    with pytest.raises(CheckpointError, match="differs"):
        run("other", 0)


def partly_frozen(folder, strategy, has_lora=False, change=None, **options):
    trainer = build(folder, strategy=strategy, **options)
    if change:
        change(trainer.model)
    if has_lora:
        trainer.model = trainer.model_wrapped = peft.get_peft_model(trainer.model, peft.LoraConfig(**LORA))
    else:
        trainer.model.requires_grad_(False).model.layers[0].self_attn.requires_grad_(True)
    return trainer


@cases.on(2)
def test_trainer_resumes_and_refuses_another_base(folder):
    kinds = [(name, False) for name in ("DDP", "FSDP in shards", "ZeRO 2", "ZeRO 3")] + [("DDP", True), ("FSDP", True)]
    for strategy, has_lora in kinds:
        run = folder / f"{strategy} {has_lora}"
        with launched_with(checkpoint_every=2):
            expected = train(partly_frozen(run, strategy, has_lora))
        files = listed(run / "checkpoint-2")
        assert "paceline_frozen.json" in files and "model.safetensors" not in files, files
        assert has_lora == any("fsdp" in name or "adapter_model" in name for name in files), files
        assert_whole(run / "checkpoint-2")
        remove(run / "checkpoint-4", run / "checkpoint-5")
        with pytest.raises(CheckpointError, match=r"embed_tokens\.weight differs"):
            train(partly_frozen(run, strategy, has_lora, spoil), resume=True)
        with mock.patch.dict(os.environ, PACELINE_SAVE_TRAINABLE_ONLY="false"):
            assert_same(train(partly_frozen(run, strategy, has_lora), resume=True), expected)


@cases.on(2)
def test_trainer_keeps_a_layer_that_was_frozen_later_and_loads_the_best(folder):
    def run(resume=None):
        freeze = on("on_step_begin", lambda state: layer.requires_grad_(state.global_step < 2))
        best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": False}
        trainer = partly_frozen(folder, "DDP", callbacks=[freeze], eval_strategy="steps", eval_steps=2, **best)
        layer = trainer.model.model.layers[0].self_attn.o_proj
        train(trainer, resume)
        assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.state.best_metric, abs=1e-6)
        return trainer.model.state_dict()

    assert_same(run(), run(str(folder / "checkpoint-4")))
