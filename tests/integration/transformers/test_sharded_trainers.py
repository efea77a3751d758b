"""Unmodified transformers, PEFT and TRL. The reference is the same Trainer on DDP."""

import functools
import os
from unittest import mock

import deepspeed  # noqa: F401
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaForCausalLM, PreTrainedTokenizerFast, Trainer, TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from paceline import PacelineError, ParallelismConfig
from paceline.utils import wait_for_everyone
from tests.support.harness import Cases, assert_no_real_accelerate
from tests.support.sharding import VOCABULARY, held, llama, rank, samples, zero_config
from tests.support.versions import forget_training_arguments, needs_transformers, transformers_is_at_least

cases = Cases(__file__)
AUTO = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
SETTINGS = {
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 2,
    "max_steps": 3,
    "learning_rate": 0.01,
    "adam_epsilon": 1e-3,
    "max_grad_norm": 0.5,
    "save_steps": 2,
    "logging_steps": 1,
    "disable_tqdm": True,
    "use_cpu": True,
    "report_to": "none",
}


def zero(stage, **config):
    return {"deepspeed": zero_config(stage, **AUTO, gradient_clipping="auto", **config)}


def fsdp(**config):
    if transformers_is_at_least("5"):
        return {"fsdp": True, "fsdp_config": config}
    return {"fsdp": f"{config.get('reshard_after_forward', 'full_shard')} auto_wrap", "fsdp_config": config}


def reset():
    """transformers keeps its DeepSpeed config in a global, and Trainer leaves FSDP's variables set."""
    unset_hf_deepspeed_config()
    forget_training_arguments()
    os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)


def build(folder, options, lora=False, model=None, variables=()):
    reset()
    os.environ.update(variables)
    if not transformers_is_at_least("5.1") and (kind := options.get("fsdp_config", {}).get("state_dict_type")):
        os.environ["FSDP_STATE_DICT_TYPE"] = kind
    model = llama() if model is None else model
    if lora:
        options = options | {"label_names": ["labels"]}  # Older releases do not find them on a PEFT model.
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    data = samples(16, ragged=True)
    return Trainer(model, TrainingArguments(folder, **SETTINGS | options), train_dataset=data, eval_dataset=data[:5])


def finish(trainer, resume=None):
    """The log and the saved weights."""
    if trainer.is_deepspeed_enabled and not transformers_is_at_least("4.49"):
        # Only later releases keep DeepSpeed from dividing the loss once more than DDP does, on Accelerate too.
        trainer.accelerator.backward = functools.partial(trainer.accelerator.backward, scale_wrt_gas=False)
    trainer.train(resume_from_checkpoint=resume)
    log = [[entry["loss"], entry["grad_norm"]] for entry in trainer.state.log_history if "loss" in entry]
    trainer.save_model()
    wait_for_everyone()
    files = [name for name in os.listdir(trainer.args.output_dir) if name.endswith(".safetensors")]
    return {"log": log, **{name: load_file(os.path.join(trainer.args.output_dir, name)) for name in files}}


def assert_close(result, reference):
    torch.testing.assert_close(result, {name: reference[name] for name in result}, atol=2e-5, rtol=2e-5)


def train_save_and_resume(folder, options, lora):
    reference_trainer = build(folder / "reference", {}, lora)
    reference, evaluated = finish(reference_trainer), reference_trainer.evaluate()["eval_loss"]
    for index, each in enumerate(options):
        trainer = build(folder / str(index), each, lora)
        result = finish(trainer)
        assert len(result) == 2 or each.get("fsdp_config", {}).get("state_dict_type") == "SHARDED_STATE_DICT"
        assert_close(result, reference)
        is_split = sum(map(held, trainer.model.parameters())) < llama().num_parameters() * 0.6
        assert is_split == (each.get("deepspeed", {}).get("zero_optimization", {}).get("stage") != 2)
        assert trainer.evaluate()["eval_loss"] == pytest.approx(evaluated, abs=1e-5)
        resumed = build(folder / f"{index}-again", each, lora)
        assert_close(finish(resumed, str(folder / str(index) / "checkpoint-2")), reference)
    assert_no_real_accelerate()


@cases.on(2)
def test_trainer_under_fsdp(folder):
    options = [
        fsdp(),
        fsdp(state_dict_type="SHARDED_STATE_DICT"),
        fsdp(version=1, reshard_after_forward="shard_grad_op"),
    ]
    train_save_and_resume(folder, options, lora=False)


@cases.on(2)
def test_trainer_under_fsdp_with_lora(folder):
    train_save_and_resume(folder, [fsdp(), fsdp(state_dict_type="SHARDED_STATE_DICT")], lora=True)


@cases.on(2)
def test_trainer_under_zero(folder):
    optimizer = {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")}
    train_save_and_resume(folder, [zero(2), zero(3), zero(2, optimizer=optimizer)], lora=False)


@pytest.mark.slow
@cases.on(2)
def test_trainer_under_zero_with_lora(folder):
    train_save_and_resume(folder, [zero(2), zero(3)], lora=True)


@pytest.mark.slow
@cases.on(2)
def test_trainer_under_zero_trains_again_on_a_new_engine(folder):
    reference_trainer = build(folder / "reference", {"save_strategy": "no"})
    first = finish(reference_trainer)
    reference_trainer.optimizer = None  # Under DeepSpeed, Trainer makes a new one too.
    second = finish(reference_trainer)
    for stage in (2, 3):
        trainer = build(folder / str(stage), zero(stage) | {"save_strategy": "no"})
        if stage == 3:
            trainer.evaluate()
            trainer.model_wrapped = trainer.model
        assert_close(finish(trainer), first)
        with pytest.raises(PacelineError, match=r"trainer\.model_wrapped = trainer\.model"):
            trainer.train()
        trainer.model_wrapped = trainer.model
        assert_close(finish(trainer), second)


@cases.on(2)
def test_trainer_on_epochs_that_do_not_divide_into_steps(folder):
    """Each rank has 8 batches. transformers 4.46 then steps in the middle of what it accumulates."""
    uneven, results = {"gradient_accumulation_steps": 3, "max_steps": 4, "save_strategy": "no"}, []
    for index, options in enumerate([{}, fsdp(), zero(2)]):
        trainer = build(folder / str(index), uneven | options)
        results.append(finish(trainer))
        assert_close(results[-1], results[0])
        if not options:
            assert torch.equal(*trainer.accelerator.gather(trainer.model.lm_head.weight.detach()[None]))


@cases.on(2)
def test_trainer_with_the_launchers_settings(folder):
    reference = finish(build(folder / "reference", {}))
    (folder / f"{rank()}.json").write_text('{"zero_optimization": {"stage": "auto", "reduce_bucket_size": "auto"}}')
    zero3 = {"ACCELERATE_DEEPSPEED_ZERO_STAGE": "3", "ACCELERATE_DEEPSPEED_CONFIG_FILE": str(folder / f"{rank()}.json")}
    for index, variables in enumerate([{"ACCELERATE_USE_FSDP": "true"}, {"ACCELERATE_USE_DEEPSPEED": "true", **zero3}]):
        trainer = build(folder / str(index), {}, variables=variables)
        assert_close(finish(trainer), reference)
        assert held(trainer.model.lm_head.weight) == 256
        for name in variables:
            del os.environ[name]


@pytest.mark.slow
@cases.on(2)
def test_trainer_with_split_layers_and_sequences(folder):
    """Two processes that share their batches take as many samples per step as two that do not."""
    needs_transformers("4.57")
    reference, shared = finish(build(folder / "reference", {})), {"gradient_accumulation_steps": 4}
    split = shared | fsdp() | {"parallelism_config": ParallelismConfig(cp_size=2)}
    assert_close(finish(build(folder / "cp", split)), reference)
    if not transformers_is_at_least("5"):
        pytest.skip("cp_size has passed. With tp_size, transformers 4.57's Trainer multiplies the loss by that size.")
    split = shared | fsdp() | {"parallelism_config": ParallelismConfig(tp_size=2)}
    assert_close(finish(build(folder / "tp", split)), reference)
    llama().save_pretrained(folder / "whole")
    wait_for_everyone()
    from transformers.distributed import DistributedConfig

    model = LlamaForCausalLM.from_pretrained(folder / "whole", distributed_config=DistributedConfig(tp_size=2))
    assert_close(finish(build(folder / "loaded split", shared | {"save_strategy": "no"}, model=model)), reference)


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2", pad_token="w2")


def sentence(seed, length):
    return "".join(f" w{10 + (seed * 7 + index * 3) % 22}" for index in range(length))


@cases.on(2)
def test_trl_sft_and_dpo(folder):
    prompts = [sentence(index, 3) for index in range(16)]
    texts = Dataset.from_dict({"text": [sentence(index, 4 + index % 3) for index in range(16)]})
    answers = {
        name: [sentence(index + offset, 3) for index in range(16)] for name, offset in [("chosen", 1), ("rejected", 2)]
    }
    pairs = Dataset.from_dict({"prompt": prompts, **answers})
    for trainer, config, data in [(SFTTrainer, SFTConfig, texts), (DPOTrainer, DPOConfig, pairs)]:
        results = []
        for index, options in enumerate([{}, fsdp(), zero(3)]):
            reset()
            models_ = {"model": llama(), **({"ref_model": llama()} if trainer is DPOTrainer else {})}
            arguments = config(folder / f"{trainer.__name__}{index}", **SETTINGS | options | {"bf16": False})
            results.append(finish(trainer(**models_, args=arguments, train_dataset=data, processing_class=tokenizer())))
            assert_close(results[-1], results[0])
        assert not torch.equal(results[0]["model.safetensors"]["lm_head.weight"], llama().lm_head.weight)


@pytest.mark.slow
@cases.on(2)
def test_trainer_with_deepspeeds_sequence_parallelism(folder):
    """It comes last, because DeepSpeed replaces transformers' attention for the whole process."""
    needs_transformers("5")

    def one_sample_at_a_time(name, options):
        trainer = build(folder / name, options)
        trainer.model_accepts_loss_kwargs = False
        return trainer

    reference = finish(one_sample_at_a_time("reference", {}))
    options = zero(2) | {"parallelism_config": ParallelismConfig(sp_size=2), "gradient_accumulation_steps": 4}
    trainer, lengths = one_sample_at_a_time("split", options), set()
    trainer.model.lm_head.register_forward_hook(lambda _, __, logits: lengths.add(logits.shape[1]))
    assert_close(finish(trainer), reference)
    assert lengths == {4}


@cases.on(2)
def test_trainer_saves_and_resumes_a_sharded_optimizer(folder):
    for name in ("adamw_torch_fused", "adafactor", "adamw_bnb_8bit"):
        place, options = folder / name, {"optim": name}
        plain = build(place / "plain", options)
        reference = finish(plain)
        with mock.patch.dict(os.environ, PACELINE_SHARD_OPTIMIZER="true"):
            trainer = build(place / "divided", options)
            assert_close(finish(trainer), reference)
            assert 0 < len(trainer.optimizer.state) < len(plain.optimizer.state)
            saved = [torch.load(place / each / "checkpoint-2/optimizer.pt") for each in ("divided", "plain")]
            torch.testing.assert_close(saved[0]["state"], saved[1]["state"], atol=0, rtol=0)
            assert saved[0]["param_groups"] == saved[1]["param_groups"]
            resumed = build(place / "resumed", options)
            assert_close(finish(resumed, str(place / "divided/checkpoint-2")), reference)
            assert len(resumed.optimizer.state) == len(trainer.optimizer.state)
