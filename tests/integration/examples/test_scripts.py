"""The example scripts, and two libraries that are built on Accelerate, on two processes."""

import itertools
import json
import math
import os
import re
import signal
from pathlib import Path

import datasets
import diffusers
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.optim.optimizer import register_optimizer_step_post_hook

from paceline import PartialState
from paceline.utils import gather_object
from tests.integration.examples.support import (
    EXAMPLES,
    REVIEWS,
    on_main,
    run_script,
    write_language_model,
    write_reviews,
    write_stripes,
)
from tests.support.harness import Cases, assert_no_real_accelerate, paceline_warnings

cases = Cases(__file__, env={"TQDM_DISABLE": "1"}, timeout=600)


def example(name, *arguments):
    """What the main process printed. An example must not draw a warning."""
    with paceline_warnings() as warnings:
        output = run_script(EXAMPLES / f"{name}.py", *arguments)
    assert not warnings
    assert_no_real_accelerate()
    return gather_object([output])[0]


def logged(folder, name):
    records = map(json.loads, (folder / "logs" / "metrics.jsonl").read_text().splitlines())
    return {record["step"]: record["values"][name] for record in records if "values" in record}


def reviews_and_encoder(folder):
    return [
        *("--csv", on_main(write_reviews, folder / "reviews.csv", ("Review", "Subject", "Mood"))),
        *("--model", on_main(write_language_model, folder / "encoder", "bert")),
        *("--text_column", "review", "--label_column", "mood", "--learning_rate", 5e-3, "--output", folder / "out"),
    ]


def assert_classifies(folder, pair=None):
    classify = transformers.pipeline("text-classification", str(folder))
    results = classify([{"text": f"the film was {word}", "text_pair": pair} for word in ("great", "dull")])
    assert [result["label"] for result in results] == ["happy", "sad"]


@cases.on(2)
def test_text_classification_learns_pairs_from_a_csv_file(folder):
    options = ["--pair_column", "subject", "--epochs", 5, "--global_batch_size", 16]
    output = example("text_classification", *reviews_and_encoder(folder), *options)
    assert "78 texts to train on, 18 held out, in ['happy', 'sad']" in output
    assert logged(folder / "out", "accuracy")[5] == 1
    assert_classifies(folder / "out", pair="film")


@cases.on(2)
def test_the_trainer_example_learns_on_paceline(folder):
    output = example("transformers_trainer", *reviews_and_encoder(folder), "--epochs", 6, "--batch_size", 4)
    assert "Trainer runs on paceline" in output
    assert float(re.search(r"eval_loss': '?([\d.]+)", output)[1]) == pytest.approx(math.log(2), abs=0.2)
    assert_classifies(folder / "out")


@pytest.mark.slow
@cases.on(2)
def test_image_classification_learns_the_digits(folder):
    example("image_classification", "--epochs", 2, "--output", folder)
    assert logged(folder, "accuracy")[2] > 0.9
    assert json.loads((folder / "classes.json").read_text()) == list("0123456789")


def write_image_model(folder):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=16, patch_size=4, num_labels=7, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.25] * 3}))


@pytest.mark.slow
@cases.on(2)
def test_a_pretrained_model_gets_a_new_head_and_learns_a_folder(folder):
    images, model = on_main(write_stripes, folder / "images"), on_main(write_image_model, folder / "vit")
    options = ["--size", 16, "--epochs", 12, "--learning_rate", 1e-2, "--batch_size", 4, "--global_batch_size", 8]
    example("image_classification", "--images", images, "--model", model, "--output", folder, *options)
    weights = load_file(folder / "model.safetensors")
    assert weights["network.classifier.bias"].shape == (2,) and weights["std"].unique().tolist() == [0.25]
    assert logged(folder, "accuracy")[12] == 1 and logged(folder, "loss")[12] < 0.2


@cases.on(2)
def test_a_run_that_is_stopped_twice_ends_like_an_unbroken_one(folder):
    options = ["--images", on_main(write_stripes, folder / "images"), "--size", 8, "--epochs", 4]
    options += ["--batch_size", 2, "--global_batch_size", 4]
    example("image_classification", *options, "--output", folder / "unbroken")
    options += ["--checkpoint_every", 2, "--output", folder / "stopped"]

    def stop_after(steps, number):
        counter = itertools.count(1)

        def signal_one_process(*_):
            if next(counter) == steps and not PartialState().is_main_process:
                os.kill(os.getpid(), number)

        with register_optimizer_step_post_hook(signal_one_process), pytest.raises(SystemExit) as stop:
            example("resumable_training", *options)
        assert stop.value.code == 75

    stop_after(5, signal.SIGTERM)  # The ranks stop one step later.
    stop_after(2, signal.SIGUSR1)  # At the end of an epoch, where a save is due, they stop at once.
    assert "Starting after step 8" in example("resumable_training", *options)
    assert "Starting after step 16" in example("resumable_training", *options)
    stopped, unbroken = (load_file(folder / name / "model.safetensors") for name in ("stopped", "unbroken"))
    torch.testing.assert_close(stopped, unbroken, atol=0, rtol=0)
    assert logged(folder / "stopped", "loss") == logged(folder / "unbroken", "loss")


@cases.on(2)
def test_an_offloaded_model_writes_what_one_in_memory_does(folder):
    model = on_main(write_language_model, folder / "llama", "llama")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    prompt = tokenizer("the film was", return_tensors="pt", return_token_type_ids=False)
    tokens = transformers.AutoModelForCausalLM.from_pretrained(model).generate(**prompt, max_new_tokens=6)
    expected = tokenizer.decode(tokens[0], skip_special_tokens=True)
    assert len(expected.split()) > 3
    for budget, devices in (("cpu=1KB", {"disk"}), ("cpu=220KB", {"cpu", "disk"}), ("cpu=1GB", {"cpu"})):
        options = ["--model", model, "--prompt", "the film was", "--tokens", 6, "--max_memory", budget]
        places, text = example("big_model_inference", *options).splitlines()
        assert set(re.findall(r"'(\w+)'", places)) == devices and text == expected


@cases.on(2)
def test_qlora_lowers_the_held_out_loss_and_saves_adapters_only(folder):
    model = on_main(write_language_model, folder / "llama", "llama")
    table = on_main(write_reviews, folder / "reviews.csv", ("prompt", "subject", "answer"))
    output = example("qlora", "--model", model, "--csv", table, "--learning_rate", 1e-2, "--output", folder / "out")
    before, after = map(float, re.findall(r"Held-out loss .*: ([\d.]+)", output))
    assert after < before / 2
    assert all("lora_" in name for name in load_file(folder / "out" / "adapter_model.safetensors"))
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(folder / "out")
    assert all(weight.any() for name, weight in loaded.named_parameters() if "lora_B" in name)


@cases.on(2)
def test_sentence_transformers_trains_and_resumes(folder):
    encoder = on_main(write_language_model, folder / "encoder", "bert")
    texts, subjects, _ = zip(*REVIEWS, strict=True)
    pairs = datasets.Dataset.from_dict({"anchor": texts, "positive": subjects})

    def train(name, resume=None):
        transformers.set_seed(0)
        model = SentenceTransformer(str(encoder), device="cpu")
        settings = SentenceTransformerTrainingArguments(
            str(folder / name),
            num_train_epochs=2,
            per_device_train_batch_size=6,
            learning_rate=3e-3,
            save_steps=11,
            use_cpu=True,
            disable_tqdm=True,
            ddp_find_unused_parameters=True,  # BERT's pooler.
        )
        trainer = SentenceTransformerTrainer(model, settings, pairs, pairs, MultipleNegativesRankingLoss(model))
        assert type(trainer.accelerator).__module__.startswith("paceline.") and trainer.accelerator.num_processes == 2
        before = trainer.evaluate()["eval_loss"]
        trainer.train(resume_from_checkpoint=resume)
        return model, before, trainer.evaluate()["eval_loss"]

    model, before, after = train("unbroken")
    assert after < before
    assert model.similarity(model.encode(texts), model.encode(subjects)).diagonal().mean() > 0.5
    torch.testing.assert_close(*gather_object([model.state_dict()]), atol=0, rtol=0)
    resumed, *_ = train("resumed", resume=str(folder / "unbroken" / "checkpoint-11"))
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), atol=1e-5, rtol=0)
    assert_no_real_accelerate()


@cases.on(2)
def test_a_diffusers_script_saves_through_hooks_logs_and_resumes(folder):
    script, checkpoint = Path(__file__).with_name("diffusion_training.py"), folder / "unbroken" / "checkpoint-3"
    run_script(script, "--output_dir", folder / "unbroken")
    run_script(script, "--output_dir", folder / "resumed", "--resume_from_checkpoint", checkpoint)
    PartialState().wait_for_everyone()
    assert_no_real_accelerate()
    assert diffusers.utils.is_accelerate_available()
    saved = {path.name for path in checkpoint.iterdir()}
    assert {"unet", "unet_ema"} <= saved and "model.safetensors" not in saved

    def results(name):
        events = EventAccumulator(str(folder / name / "logs" / "diffusion")).Reload()
        assert events.Images("digits")
        unet = diffusers.DDPMPipeline.from_pretrained(folder / name).unet
        return unet.state_dict(), {event.step: event.value for event in events.Scalars("loss")}

    (weights, losses), (resumed_weights, resumed_losses) = results("unbroken"), results("resumed")
    assert list(losses) == [1, 2, 3, 4, 5, 6] and resumed_losses == {step: losses[step] for step in (4, 5, 6)}
    torch.testing.assert_close(resumed_weights, weights, atol=0, rtol=0)
