"""TRL and sentence-transformers under `global_batch_size`, and the warnings that their code can cause."""

import inspect

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import BertModel
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from paceline import PacelineError
from tests.support.harness import Cases, paceline_warnings
from tests.support.trainers import (
    SAMPLES,
    SETTINGS,
    assert_same,
    encoder,
    global_batch_size,
    language_model,
    outcome,
    sentence,
    tokenizer,
)

cases = Cases(__file__)
pytestmark = pytest.mark.slow
# DDP's search for unused parameters fails under the activation checkpointing that TRL 0.26 turns on.
OPTIONS = {"eval_strategy": "epoch", "max_steps": 6, "ddp_find_unused_parameters": False}


def texts(count):
    return Dataset.from_dict({"text": [sentence(index, 3 + index * 5 % 7) for index in range(count)]})


def pairs(count):
    columns = {"prompt": 0, "chosen": 1, "rejected": 2}
    return Dataset.from_dict(
        {
            name: [sentence(row + shift, 2 + (row + shift) % 3) for row in range(count)]
            for name, shift in columns.items()
        }
    )


def sft(folder, dropout=0.1, lora=False, **options):
    model, arguments = language_model(dropout), SFTConfig(str(folder), **SETTINGS | OPTIONS | options)
    adapter = LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"]) if lora else None
    data = {"train_dataset": texts(SAMPLES), "eval_dataset": texts(11)}
    return SFTTrainer(model=model, args=arguments, processing_class=tokenizer(), peft_config=adapter, **data)


def dpo(folder, dropout=0.1, **options):
    arguments = DPOConfig(str(folder), disable_dropout=False, **SETTINGS | OPTIONS | options)
    models = {"model": language_model(dropout), "ref_model": language_model(0.0)}
    data = {"train_dataset": pairs(SAMPLES), "eval_dataset": pairs(11)}
    if arguments.precompute_ref_log_probs:  # TRL passes the results between ranks through the dataset's folder.
        with arguments.main_process_first():
            for name in data if arguments.process_index == 0 else ():
                data[name].save_to_disk(str(folder / name))
        data = {name: Dataset.load_from_disk(str(folder / name)) for name in data}
    return DPOTrainer(**models, args=arguments, processing_class=tokenizer(), **data)


def embedder(folder, **loss_options):
    import sentence_transformers as library
    from sentence_transformers import losses

    place = folder / f"encoder{torch.distributed.get_rank() if torch.distributed.is_initialized() else 0}"
    place.mkdir(exist_ok=True)
    config = encoder(BertModel).config
    config.save_pretrained(place)
    torch.save(encoder(BertModel).state_dict(), place / "pytorch_model.bin")
    tokenizer().save_pretrained(place)
    model = library.SentenceTransformer(str(place), device="cpu", local_files_only=True)
    if not loss_options.keys() <= inspect.signature(losses.MultipleNegativesRankingLoss).parameters.keys():
        pytest.skip("this sentence-transformers has no such loss")
    return library.SentenceTransformerTrainer(
        model,
        library.SentenceTransformerTrainingArguments(str(folder), dataloader_drop_last=True, **SETTINGS),
        train_dataset=pairs(SAMPLES),
        loss=losses.MultipleNegativesRankingLoss(model, **loss_options),
    )


TRAINERS = {
    "sft": sft,
    "sft with lora": lambda folder: sft(folder, lora=True),
    "dpo": dpo,
    "dpo with the reference ahead": lambda folder: dpo(folder, precompute_ref_log_probs=True),
    "embedder": embedder,
}


@cases.recorded
def with_dropout(folder):
    with global_batch_size(), paceline_warnings() as warnings:
        results = {name: outcome(make(folder)) for name, make in TRAINERS.items()}
    assert warnings == []
    return results


@pytest.mark.parametrize("processes", [2, 3])
@pytest.mark.parametrize("name", TRAINERS)
def test_weights_and_log_are_those_of_one_rank(name, processes):
    assert_same(cases.results(with_dropout, processes)[0][name], cases.results(with_dropout, 1)[0][name])


@cases.recorded(on=[3])
def without_dropout(folder):
    with global_batch_size():
        return [outcome(make(folder, 0.0))["weights"] for make in (sft, dpo)]


@cases.recorded(on=[1])
def whole_batches(folder):
    """With no global batch size. transformers 4 would divide by a count that includes each sequence's first label."""
    trainers = [make(folder, 0.0, per_device_train_batch_size=8) for make in (sft, dpo)]
    for trainer in trainers:
        trainer.model_accepts_loss_kwargs = False
    return [outcome(trainer)["weights"] for trainer in trainers]


def test_without_dropout_they_train_as_on_whole_batches():
    assert_same(cases.results(without_dropout, 3)[0], cases.results(whole_batches, 1)[0])


@cases.on(2)
def test_no_warning_arises_from_their_own_code(folder):
    """Without a global batch size the last batches are padded with repeats, and with one by whole batches."""
    for make in (sft, dpo):
        with paceline_warnings() as warnings:
            trainer = make(folder, gradient_accumulation_steps=2, max_steps=-1, num_train_epochs=1)
            trainer.train()
            with global_batch_size():
                exact = make(folder)
            exact.evaluate()
            exact.predict(exact.eval_dataset)
        assert warnings == []
        with paceline_warnings() as warnings:
            trainer.predict(trainer.eval_dataset)
        # DPO's predictions have two rows for a sample, so the user gets the repeats, and is told how not to.
        assert all(make is dpo and "Launch with --global_batch_size" in each for each in warnings)


@cases.on(1)
def test_trainers_that_compare_ranks_are_refused(folder):
    reasons = {"GRPOTrainer": "repeats prompts", "KTOTrainer": "KL divergence", "OnlineDPOTrainer": "a way of its own"}
    for name in filter(set(dir(trl)).__contains__, reasons):
        kind = type("Mine", (getattr(trl, name),), {})
        with global_batch_size(), pytest.raises(PacelineError, match=f"this Mine .*{reasons[name]}"):
            kind.__new__(kind).create_accelerator_and_postprocess()


@cases.on(1)
def test_a_loss_that_gathers_negatives_is_refused(folder):
    with global_batch_size(), pytest.raises(PacelineError, match="gather_across_devices=False"):
        embedder(folder, gather_across_devices=True).train()
