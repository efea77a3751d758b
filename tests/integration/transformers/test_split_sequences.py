"""Trainer under `cp_size`, with losses and metrics from outside the model. The reference is plain PyTorch."""

import copy
import functools
import gc

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy
from transformers import Trainer, TrainingArguments
from transformers.modeling_outputs import SequenceClassifierOutput

from paceline import PacelineError, ParallelismConfig
from tests.support import trainer_runs
from tests.support.harness import Cases
from tests.support.sharding import assert_weights
from tests.support.split_sequences import LENGTH, batch_of, model_of
from tests.support.trainers import global_batch_size
from tests.support.versions import forget_training_arguments, needs_transformers, transformers_is_at_least

cases = Cases(__file__)
SETTINGS = {
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 4,
    "max_steps": 1,
    "logging_steps": 1,
    "optim": "sgd",
    "learning_rate": 0.1,
    "max_grad_norm": 0.0,
    "save_strategy": "no",
    "disable_tqdm": True,
    "use_cpu": True,
    "report_to": "none",
}


def samples(batch):
    return [{name: each[row] for name, each in batch.items()} for row in range(4)]


def settings(**changes):
    needs_transformers("4.57")
    gc.freeze()  # Trainer collects garbage at every start.
    forget_training_arguments()
    split = {"parallelism_config": ParallelismConfig(cp_size=2)}
    return SETTINGS | trainer_runs.strategy_options("FSDP") | split | changes


def build(folder, model, batch, given=None, kind=Trainer, **changes):
    arguments = TrainingArguments(str(folder), **settings(**changes))
    return kind(model, arguments, train_dataset=samples(batch), eval_dataset=samples(batch), **given or {})


def assert_takes_step(trainer, reference, loss):
    loss.backward()
    torch.optim.SGD(reference.parameters(), 0.1).step()
    torch.testing.assert_close(trainer.train().training_loss, loss.item(), atol=1e-4, rtol=0)
    assert_weights(trainer.accelerator, trainer.model, reference.state_dict())


def assert_follows_plain(make, model, batch, loss_of=lambda outputs, labels: outputs.loss):
    reference, trainer = copy.deepcopy(model), make(model, batch)
    assert_takes_step(trainer, reference, loss_of(reference(**batch), batch.get("labels")))
    outputs = reference(**batch)
    if transformers_is_at_least("5"):
        expected = loss_of(outputs, batch.get("labels")).item()
        assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, abs=1e-4)
    return trainer, outputs


def mean_loss(outputs, labels, num_items_in_batch=None, **options):
    return cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], **options)


def summed_loss(outputs, labels, num_items_in_batch):
    if num_items_in_batch is None:  # SFTTrainer's evaluation.
        return mean_loss(outputs, labels)
    return mean_loss(outputs, labels, reduction="sum") / num_items_in_batch


def smoothed_loss(outputs, labels):
    return mean_loss(outputs, labels, label_smoothing=0.1)


def adapted():
    lora = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    return get_peft_model(model_of(), lora)


@cases.on(2)
def test_a_loss_function_and_metrics_get_whole_sequences(folder):
    seen, batch = [], batch_of()
    given = {"compute_loss_func": summed_loss, "compute_metrics": lambda prediction: seen.append(prediction) or {}}
    trainer, outputs = assert_follows_plain(
        lambda *task: build(folder, *task, given, include_for_metrics=["inputs"]), model_of(), batch, mean_loss
    )
    is_real, predicted = batch["attention_mask"].bool(), trainer.predict(samples(batch))
    for each in (seen[0], predicted):
        torch.testing.assert_close(torch.tensor(each.predictions)[is_real], outputs.logits[is_real])
        assert each.label_ids.tolist() == batch["labels"].tolist()
    assert seen[0].inputs.tolist() == batch["input_ids"].tolist()
    assert trainer.compute_loss_func is summed_loss


@pytest.mark.slow
@cases.on(2)
def test_each_way_to_count_the_labels(folder):
    def check(**changes):
        for function in (summed_loss, mean_loss):
            make = functools.partial(build, folder, given={"compute_loss_func": function}, **changes)
            assert_follows_plain(make, model_of(), batch_of(), mean_loss)
        make = functools.partial(build, folder, label_smoothing_factor=0.1, **changes)
        assert_follows_plain(make, adapted(), batch_of(), smoothed_loss)

    check()
    check(average_tokens_across_devices=False)
    with global_batch_size(4):
        check()


@pytest.mark.slow
@cases.on(2)
def test_other_heads_and_positions(folder):
    make = functools.partial(build, folder)
    for head in ("SequenceClassification", "TokenClassification", "QuestionAnswering"):
        trainer, outputs = assert_follows_plain(make, model_of(head=head), batch_of(head))
        predicted = trainer.predict(samples(batch_of(head))).predictions
        expected = outputs.logits if "logits" in outputs else torch.stack([outputs.start_logits, outputs.end_logits])
        torch.testing.assert_close(torch.tensor(predicted), expected)
    opt = model_of("opt", ffn_dim=8, word_embed_proj_dim=16, init_std=0.2, tie_word_embeddings=False)
    assert_follows_plain(make, opt, batch_of(side="left"))


@pytest.mark.slow
@cases.on(2, needs=["trl"])
def test_sft_trainer(folder):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    needs_transformers("5")
    batch = batch_of()
    data = Dataset.from_list([{"input_ids": [each for each in row if each]} for row in batch["input_ids"].tolist()])
    for given, changes, loss_of in [
        ({}, {}, mean_loss),
        ({"compute_loss_func": summed_loss}, {}, mean_loss),
        ({"compute_loss_func": mean_loss}, {}, mean_loss),
        ({}, {"label_smoothing_factor": 0.1}, smoothed_loss),
    ]:
        arguments = SFTConfig(str(folder), bf16=False, loss_type="nll", **settings(**changes))
        given |= {"args": arguments, "processing_class": trainer_runs.tokenizer()}
        make = lambda model, _: SFTTrainer(model, train_dataset=data, eval_dataset=data, **given)  # noqa: B023, E731
        trainer, _ = assert_follows_plain(make, model_of(), batch, loss_of)
        assert trainer.state.log_history[0]["num_tokens"] == batch["attention_mask"].sum()


@pytest.mark.slow
@cases.on(2, needs=["trl"])
def test_trls_losses_on_pairs(folder):
    import trl

    def build_for(kind, model, **given):
        arguments = getattr(trl, f"{kind}Config")(str(folder), bf16=False, pad_to_multiple_of=4, **settings())
        given |= {"args": arguments, "processing_class": trainer_runs.tokenizer()}
        return getattr(trl, f"{kind}Trainer")(model, train_dataset=trainer_runs.texts_for(kind).take(4), **given)

    needs_transformers("5")
    with pytest.raises(PacelineError, match=r"KTOTrainer\.compute_loss runs the model on other sequences"):
        build_for("KTO", model_of(), ref_model=model_of()).train()

    def rewards(model, batch):
        return model(**batch).logits

    def log_ratios(model, batch):
        def total(each):
            logits = each(batch["input_ids"], batch["attention_mask"]).logits[:, :-1].transpose(1, 2)
            losses = cross_entropy(logits, batch["input_ids"][:, 1:], reduction="none")
            return -(losses * batch["completion_mask"][:, 1:]).sum(1)

        return 0.1 * (total(model) - total(model_of(initializer_range=0.1)))

    for kind, model, given, score in [
        ("Reward", model_of(head="SequenceClassification", num_labels=1), {}, rewards),
        ("DPO", model_of(), {"ref_model": model_of(initializer_range=0.1)}, log_ratios),
    ]:
        reference, trainer = copy.deepcopy(model), build_for(kind, model, **given)
        reference.config.pad_token_id = trainer_runs.tokenizer().pad_token_id
        chosen, rejected = score(reference, trainer.data_collator(list(trainer.train_dataset))).chunk(2)
        assert_takes_step(trainer, reference, -torch.nn.functional.logsigmoid(chosen - rejected).mean())


class Weighting(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        return (weighted_loss(outputs, labels), outputs) if return_outputs else weighted_loss(outputs, labels)


def weighted_loss(outputs, labels):
    return mean_loss(outputs, labels, weight=torch.linspace(1, 5, 32))


class Counting(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(inputs["input_ids"], inputs["attention_mask"])
        total = cross_entropy(outputs.logits.transpose(1, 2), inputs["shift_labels"], reduction="sum")
        loss = total / num_items_in_batch * self.accelerator.num_processes
        return (loss, outputs) if return_outputs else loss


class Masking(Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        inputs["labels"] = without_start(inputs["labels"])
        return super().compute_loss(model, inputs, return_outputs=kwargs.get("return_outputs", False))


def without_start(labels):
    return labels.index_fill(1, torch.arange(5), -100)


class Passing(Trainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs)


class LastToken(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.score = model_of().model, torch.nn.Linear(16, 2)
        self.config, self._no_split_modules = self.body.config, ["LlamaDecoderLayer"]

    def forward(self, input_ids, attention_mask, labels):
        logits = self.score(self.body(input_ids, attention_mask)[0][:, -1])
        return SequenceClassifierOutput(cross_entropy(logits, labels), logits)


def with_router():
    return model_of("mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=1.0)


@cases.on(2)
def test_a_compute_loss_or_a_forward_of_ones_own(folder):
    assert_follows_plain(functools.partial(build, folder, kind=Weighting), model_of(), batch_of(), weighted_loss)
    assert_follows_plain(functools.partial(build, folder), LastToken(), batch_of("SequenceClassification", "left"))


@pytest.mark.slow
@cases.on(2)
def test_other_subclasses(folder):
    def check(kind, model, *loss_of, **changes):
        assert_follows_plain(functools.partial(build, folder, kind=kind, **changes), model, batch_of(), *loss_of)

    check(Counting, model_of())
    check(Masking, model_of(), lambda outputs, labels: mean_loss(outputs, without_start(labels)))
    check(Passing, adapted(), smoothed_loss, label_smoothing_factor=0.1)
    for kind in (Trainer, Passing):
        check(kind, with_router())
        check(kind, with_router(), average_tokens_across_devices=False)
    with global_batch_size(4):
        check(Passing, model_of())
        check(Weighting, model_of(), weighted_loss)


@pytest.mark.slow
@cases.on(4)
def test_subclasses_with_data_shards_and_accumulation(folder):
    needs_transformers("5")
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "per_device_eval_batch_size": 2}
    for kind in (Trainer, Counting, Passing):
        layout = ParallelismConfig(cp_size=2, dp_shard_size=2)
        make = functools.partial(build, folder, kind=kind, parallelism_config=layout, **sizes)
        assert_follows_plain(make, model_of(), batch_of())


@pytest.mark.slow
@cases.on(2)
def test_neftune_adds_the_noise_of_whole_sequences(folder):
    model, seen = model_of(), []
    torch.nn.init.zeros_(model.get_input_embeddings().weight)
    model.model.layers[0].input_layernorm.register_forward_pre_hook(lambda _, args: seen.append(args[0].abs().max()))
    build(folder, model, batch_of(), neftune_noise_alpha=5.0).train()
    assert 0.9 < seen[0].item() / (5.0 / (LENGTH * model.config.hidden_size) ** 0.5) <= 1.0001
