"""An unchanged Trainer under `global_batch_size`, on any number of ranks and against plain PyTorch."""

import random

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from transformers import Trainer, TrainerCallback

from paceline import PacelineError
from tests.support.harness import Cases, paceline_warnings
from tests.support.trainers import (
    GLOBAL_BATCH_SIZE,
    SAMPLES,
    SETTINGS,
    assert_same,
    build,
    collate,
    encoder,
    global_batch_size,
    language_model,
    outcome,
    sequences,
    tokenizer,
)
from tests.support.versions import transformers_is_at_least

cases = Cases(__file__)
BY_LENGTH = (
    {"train_sampling_strategy": "group_by_length"}
    if hasattr(transformers.TrainingArguments, "train_sampling_strategy")
    else {"group_by_length": True}
)
# transformers 4.46 fails to count tokens on several ranks.
TOKENS = {"include_num_input_tokens_seen": "non_padding"} if transformers_is_at_least("4.57") else {}


class Stream(IterableDataset):
    def __iter__(self):
        return iter(sequences())


def next_token_loss(logits, labels, **options):
    return cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), **options)


class IgnoresTheCount(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        labels = inputs.pop("labels")
        return next_token_loss(model(**inputs).logits, labels)


class TakesTheCount(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        loss = next_token_loss(model(**inputs).logits, labels, reduction="sum") / num_items_in_batch
        return loss * (self.accelerator.num_processes if self.args.average_tokens_across_devices else 1)


def summed_loss(outputs, labels, num_items_in_batch):
    return next_token_loss(outputs.logits, labels, reduction="sum") / num_items_in_batch


def with_evaluation(folder):
    extra = {"eval_dataset": sequences(11)}
    return build(folder, language_model(), sequences(), extra=extra, eval_strategy="steps", eval_steps=3, **TOKENS)


def classifier(folder):
    def compute_metrics(result):
        assert len(result.label_ids) == 11
        return {"sum": float(result.predictions @ [1, 2] @ range(11))}

    extra = {"eval_dataset": sequences(11, "classes"), "compute_metrics": compute_metrics}
    return build(folder, encoder(), sequences(labels="classes"), extra=extra, eval_strategy="epoch")


def masking(folder, **options):
    masker = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.2, **options)
    extra = {"data_collator": masker, "eval_dataset": sequences(11, None)}
    model, data = encoder(transformers.BertForMaskedLM), sequences(labels=None)
    return build(folder, model, data, extra=extra, num_train_epochs=1)


WITH_DROPOUT = {
    "language model": with_evaluation,
    "classifier": classifier,
    "masking": masking,
    "masking with a seed": lambda folder: masking(folder, **{"seed": 3} if transformers_is_at_least("4.57") else {}),
    "by length": lambda folder: build(folder, language_model(), sequences(), num_train_epochs=1.3, **BY_LENGTH),
    "stream": lambda folder: build(folder, language_model(), Stream(), max_steps=7),
}
# Each is the mean over a step's labels, so one plain loop is the reference for all.
SAME_LOSS = {
    "model's own": {},
    "ignores the count": {"kind": IgnoresTheCount},
    "takes the count": {"kind": TakesTheCount},
    "function": {"extra": {"compute_loss_func": summed_loss}},
    "not averaged": {"average_tokens_across_devices": False},
    "one batch a step": {"per_device_train_batch_size": GLOBAL_BATCH_SIZE},
}


def tagged_classifier(dropout):
    return encoder(transformers.BertForTokenClassification, dropout)


def tags():
    return [each | {"labels": [token % 2 for token in each["input_ids"]]} for each in sequences()]


WITHOUT_DROPOUT = {
    **{name: (language_model, sequences, options) for name, options in SAME_LOSS.items()},
    "smoothing": (language_model, sequences, {"label_smoothing_factor": 0.2}),
    "classifier": (lambda dropout: encoder(dropout=dropout), lambda: sequences(labels="classes"), {}),
    "tagger": (tagged_classifier, tags, {}),
}


@cases.recorded
def with_dropout(folder):
    with global_batch_size(), paceline_warnings() as warnings:
        results = {name: outcome(make(folder)) for name, make in WITH_DROPOUT.items()}
    assert warnings == []
    return results


@cases.recorded(on=[1, 3])
def without_dropout(folder):
    with global_batch_size():
        return {
            name: outcome(build(folder, model(0.0), data(), max_steps=6, **options))
            for name, (model, data, options) in WITHOUT_DROPOUT.items()
        }


@pytest.mark.parametrize("processes", [2, 3])
@pytest.mark.parametrize("name", WITH_DROPOUT)
def test_weights_and_log_are_those_of_one_rank(name, processes):
    expected = cases.results(with_dropout, 1)[0][name]
    for results in cases.results(with_dropout, processes):
        assert_same(results[name], expected)


def test_the_log_counts_steps_epochs_and_tokens():
    results = cases.results(with_dropout, 3)[0]
    steps = [entry for entry in results["language model"]["log"] if "loss" in entry]
    assert [(entry["step"], round(entry["epoch"], 6)) for entry in steps] == [(n, n / 5) for n in range(1, 11)]
    assert sum("eval_loss" in entry for entry in results["language model"]["log"]) >= 3
    if TOKENS:
        assert steps[-1]["num_input_tokens_seen"] == 2 * sum(len(each["input_ids"]) for each in sequences())
    assert [results[name]["log"][-1]["step"] for name in ("by length", "stream")] == [7, 7]


def plain_training(model, data, smoothing, steps=6):
    optimizer = torch.optim.AdamW(model.parameters(), SETTINGS["learning_rate"], eps=1e-3, weight_decay=0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    orders = [torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(42 + epoch)) for epoch in range(2)]
    losses = []
    for indices in [part for order in orders for part in order.split(GLOBAL_BATCH_SIZE)][:steps]:
        batch = collate([data[index] for index in indices])
        output = model(**batch)
        loss = next_token_loss(output.logits, batch["labels"], label_smoothing=smoothing) if smoothing else output.loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), SETTINGS["max_grad_norm"])
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model.state_dict(), losses


@pytest.mark.parametrize("name", WITHOUT_DROPOUT)
def test_without_dropout_it_is_a_plain_loop_on_whole_batches(name):
    model, data, options = WITHOUT_DROPOUT[name]
    weights, losses = plain_training(model(0.0), data(), options.get("label_smoothing_factor"))
    for processes in (1, 3):
        result = cases.results(without_dropout, processes)[0][name]
        assert_same(dict(result["weights"]), dict(weights))
        # transformers 4 logs four decimals.
        assert [entry["loss"] for entry in result["log"] if "loss" in entry] == pytest.approx(losses, abs=1e-4)


@cases.on(2)
def test_dropout_is_that_of_a_loop_of_ones_own(folder):
    from accelerate import Accelerator

    with global_batch_size():
        result = outcome(build(folder, language_model(), sequences(), lr_scheduler_type="constant", num_train_epochs=1))
        model, accelerator = language_model(), Accelerator()
    transformers.set_seed(42)
    optimizer = torch.optim.AdamW(model.parameters(), SETTINGS["learning_rate"], eps=1e-3, weight_decay=0)
    loader = DataLoader(sequences(), batch_size=2, shuffle=True, collate_fn=collate)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss, weight=batch["labels"][:, 1:].ne(-100).sum())
            accelerator.clip_grad_norm_(model.parameters(), SETTINGS["max_grad_norm"])
            optimizer.step()
            optimizer.zero_grad()
    assert_same(result["weights"], dict(accelerator.get_state_dict(model)))


@cases.on(3)
def test_callbacks_draw_alike_and_do_not_disturb_dropout(folder):
    class Drawing(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            drawn.append((random.random(), torch.rand(()).item()))

        on_step_end = on_step_begin

        def on_substep_end(self, *args, **kwargs):
            substeps.append(torch.rand(()))

    drawn, substeps = [], []
    with global_batch_size():
        plain = outcome(build(folder, language_model(), sequences(), max_steps=2))
        trainer = build(folder, language_model(), sequences(), extra={"callbacks": [Drawing()]}, max_steps=2)
        assert len(trainer.get_train_dataloader()) == 5
        assert_same(outcome(trainer), plain)
    assert len(set(drawn)) == 4 and len(substeps) == 2
    assert trainer.accelerator.gather_for_metrics([drawn], use_gather_object=True) == [drawn] * 3


@cases.on(1)
def test_the_scripts_own_accumulation_is_replaced_with_a_warning_if_it_differs(folder):
    def train(**options):
        with global_batch_size(), paceline_warnings() as warnings:
            result = outcome(build(folder, language_model(), sequences(), max_steps=2, **options))
        return result, warnings

    expected, _ = train()
    in_config = {"accelerator_config": {"gradient_accumulation_kwargs": {"num_steps": 3}}}
    for options, count in [
        ({"gradient_accumulation_steps": 4}, 0),
        ({"gradient_accumulation_steps": 3}, 1),
        (in_config, 1),
    ]:
        result, warnings = train(**options)
        assert_same(result, expected)
        assert len(warnings) == count and all("replaces gradient_accumulation_steps=3" in each for each in warnings)


@cases.on(2)
def test_the_search_for_a_batch_size_keeps_the_global_one(folder):
    def run_out_above_two(model, args, inputs):
        if len(inputs["input_ids"]) > 2:
            torch.empty(2**60, dtype=torch.uint8)

    with global_batch_size():
        expected = outcome(build(folder, language_model(0.0), sequences(), max_steps=2))
        model, options = language_model(0.0), {"per_device_train_batch_size": 5, "auto_find_batch_size": True}
        model.register_forward_pre_hook(run_out_above_two, with_kwargs=True)
        assert_same(outcome(build(folder, model, sequences(), max_steps=2, **options))["weights"], expected["weights"])


@cases.on(2)
def test_what_cannot_be_exact_is_refused_before_the_weights_change(folder):
    class Unprepared(Trainer):
        def get_train_dataloader(self):
            return DataLoader(self.train_dataset, batch_size=2, collate_fn=collate)

    class ShardsItself(Trainer):
        def _get_train_sampler(self, *args):
            return DistributedSampler(self.train_dataset)

    class PreparesAhead(Trainer):
        def train(self, **options):
            self.loader = self.accelerator.prepare(Unprepared.get_train_dataloader(self))
            return super().train(**options)

        def get_train_dataloader(self):
            return self.loader

    class OwnBackward(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = model(**inputs).loss
            loss.backward()
            return loss.detach()

    refused = {
        "batch_size=3 contradicts global_batch_size=8": {"per_device_train_batch_size": 3},
        "split_batches=True contradicts": {"accelerator_config": {"split_batches": True}},
        "DataLoader that was not prepared": {"kind": Unprepared},
        "shards itself": {"kind": ShardsItself},
        "prepared ahead of time": {"kind": PreparesAhead},
        r"must call self\.accelerator\.backward": {"kind": OwnBackward},
    }
    if "train_sampling_strategy" in BY_LENGTH:
        refused["forms batches by the number of ranks"] = {"train_sampling_strategy": "batch_rebalance"}
    for reason, options in refused.items():
        model = language_model()
        with global_batch_size(), pytest.raises(PacelineError, match=reason):
            build(folder, model, sequences(), **options).train()
        assert_same(model.state_dict(), language_model().state_dict())


@cases.on(2)
def test_predictions_that_include_repeats_get_advice_that_works(folder):
    def predict():
        extra = {"preprocess_logits_for_metrics": lambda logits, labels: logits.flatten()}
        trainer = build(folder, encoder(), None, extra=extra)
        with paceline_warnings() as warnings:
            predictions = trainer.predict(sequences(11, "classes")).predictions
        return len(predictions), warnings

    count, warnings = predict()
    assert count == 24
    assert ["--global_batch_size" in each for each in warnings] == [True] * (torch.distributed.get_rank() == 0)
    with global_batch_size():
        assert predict() == (22, [])
