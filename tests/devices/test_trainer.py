"""transformers' Trainer on the device, against plain PyTorch on the CPU."""

import os

import pytest
import torch
from transformers import Trainer, TrainingArguments

from tests.support.devices import NOT_SIMULATED
from tests.support.harness import Cases, assert_no_real_accelerate, gpu_count
from tests.support.sharding import MAX_NORM, adamw, llama, plain_training, samples

cases = Cases(__file__, on_gpus=True)
STEP, STEPS = 8, 4
FP32_MARGIN = 1e-4  # As in test_sharding.py.
pytestmark = NOT_SIMULATED


def trainer_for(model, folder, **arguments):
    """Each step has all the samples, so their order does not matter."""
    settings = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "use_cpu": not gpu_count()}
    settings |= {
        "learning_rate": 0.01,
        "adam_epsilon": 1e-3,
        "lr_scheduler_type": "constant",
        "max_grad_norm": MAX_NORM,
    }
    settings |= {"max_steps": STEPS, "save_steps": 2, "logging_steps": 1, "disable_tqdm": True, "report_to": []}
    settings["gradient_accumulation_steps"] = STEP // 2 // int(os.environ.get("WORLD_SIZE", 1))
    data = samples(STEP, ragged=True)
    return Trainer(model, TrainingArguments(folder, **settings | arguments), train_dataset=data)


def losses_of(trainer, resume=None):
    trainer.train(resume_from_checkpoint=resume and str(resume))
    assert_no_real_accelerate()
    assert (trainer.accelerator.device.type != "cpu") == (gpu_count() > 0)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def plain(model):
    return plain_training(model, samples(STEP, ragged=True) * STEPS, STEP, optimizer=adamw(model, weight_decay=0))


def assert_trains_and_resumes(build, folder, **arguments):
    expected = plain(build())
    for resume in (None, folder / "checkpoint-2"):
        trainer = trainer_for(build(), folder / "again" if resume else folder, **arguments)
        # Some versions of Trainer round the logged loss to four places.
        assert losses_of(trainer, resume) == pytest.approx(expected["losses"], abs=2 * FP32_MARGIN)
        weights = trainer.accelerator.get_state_dict(trainer.model)
        if trainer.accelerator.is_main_process:
            torch.testing.assert_close(weights, expected["weights"], atol=FP32_MARGIN, rtol=0, check_device=False)
        trainer.accelerator.wait_for_everyone()
    return trainer


@cases.on(1, 2)
def test_it_trains_resumes_and_predicts(folder):
    trainer, held_out = assert_trains_and_resumes(llama, folder), samples(7)
    assert trainer.predict(held_out).label_ids.tolist() == [each["labels"].tolist() for each in held_out]


@cases.on(2)
def test_with_fsdp(folder):
    assert_trains_and_resumes(llama, folder, fsdp="full_shard auto_wrap")


@cases.on(2, needs=["peft"])
def test_with_lora(folder):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    assert_trains_and_resumes(lambda: get_peft_model(llama(), config), folder)


@cases.on(2)
def test_in_bf16(folder):
    losses = losses_of(trainer_for(llama(), folder, bf16=True))
    assert losses == pytest.approx(plain(llama())["losses"], rel=2 * torch.finfo(torch.bfloat16).eps)
