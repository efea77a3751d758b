"""Context parallelism with other heads, other positions and other ways to call a model, against one process."""

import copy
import warnings
from unittest import mock

import pytest
import torch
import transformers
from peft import LoraConfig, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from torch.nn.functional import cross_entropy

import paceline
from paceline import Accelerator, FullyShardedDataParallelPlugin
from paceline._internal.strategies.fsdp import context_warnings
from tests.support.harness import Cases
from tests.support.sharding import layout
from tests.support.split_sequences import LENGTH, batch_of, model_of
from tests.support.versions import transformers_is_at_least

cases = Cases(__file__)


def block(accelerator, batch):
    buffers = [each for each in batch.values() if each.shape[1:] == (LENGTH,)]
    return accelerator.maybe_context_parallel(buffers, [1] * len(buffers))


def by_names(model, batch):
    return model(**batch).loss


def assert_gradients(model, reference):
    found = {name: each.grad.full_tensor() for name, each in model.named_parameters() if each.grad is not None}
    wanted = {name: each.grad for name, each in reference.named_parameters() if each.grad is not None}
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-4)


def assert_follows_plain(model, batch, loss_of=by_names, **sizes):
    accelerator, reference = Accelerator(**layout(**sizes or {"cp_size": 2})), copy.deepcopy(model)
    model, expected = accelerator.prepare(model), loss_of(reference, batch)
    expected.backward()
    with block(accelerator, batch):
        loss = loss_of(model, batch)
        accelerator.backward(loss)
    torch.testing.assert_close(loss, expected)
    assert_gradients(model, reference)


def rope(**parameters):
    if transformers_is_at_least("5"):
        return {"rope_parameters": parameters | {"rope_theta": 1e4}}
    return {"rope_scaling": {"type": parameters.pop("rope_type")} | parameters}


@cases.on(2)
def test_other_heads():
    for head in ("SequenceClassification", "TokenClassification", "QuestionAnswering"):
        assert_follows_plain(model_of(head=head), batch_of(head))


@cases.on(2)
def test_the_outputs_of_other_heads():
    accelerator, batch = Accelerator(**layout(cp_size=2)), batch_of(None) | {"own": torch.arange(LENGTH)[None]}
    for head, name in [("SequenceClassification", "logits"), ("TokenClassification", "logits")]:
        reference = model_of(head=head, num_labels=LENGTH)
        expected = reference(batch["input_ids"], batch["attention_mask"])[name]
        model = accelerator.prepare(reference)
        with block(accelerator, batch), torch.no_grad():
            found = model(batch["input_ids"], batch["attention_mask"])[name]
            torch.testing.assert_close(found, expected[:, batch["own"][0]] if found.ndim == 3 else expected)


class Pooling(transformers.LlamaPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.body, self.score = transformers.LlamaModel(config), torch.nn.Linear(config.hidden_size, 2)

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.body(input_ids, attention_mask)[0]
        return cross_entropy(self.score((hidden * attention_mask[..., None]).mean(1)), labels)


class ShiftingByItself(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels):
        logits, shift_labels = super().forward(input_ids, attention_mask).logits, labels[:, 1:]
        return cross_entropy(logits[:, :-1].transpose(1, 2), shift_labels)


class WithLastToken(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels, **options):
        logits = super().forward(input_ids, attention_mask).logits
        return self.loss_function(logits, labels, 32, **options) + logits[:, -1].square().mean()


class ByToken(Pooling):
    def forward(self, input_ids, **options):
        return self.score(self.body(input_ids, **options)[0]).flatten()


class AttendingByItself(Pooling):
    def forward(self, input_ids, attention_mask, labels):
        hidden = self.body(input_ids, attention_mask)[0][:, None]
        return torch.nn.functional.scaled_dot_product_attention(hidden, hidden, hidden, is_causal=True)


@pytest.mark.slow
@cases.on(2)
def test_a_head_with_attention_of_its_own_is_refused():
    accelerator, batch = Accelerator(**layout(cp_size=2)), batch_of()
    with pytest.raises(paceline.PacelineError, match="attention by itself"), block(accelerator, batch):
        AttendingByItself(model_of().config)(**batch)


@pytest.mark.slow
@cases.on(2)
def test_rarer_heads():
    head, config = "SequenceClassification", model_of().config
    assert_follows_plain(Pooling(config), batch_of(head), lambda model, batch: model(**batch))
    for kind in (ShiftingByItself, WithLastToken):
        assert_follows_plain(kind(config), batch_of(), lambda model, batch: model(**batch))
    assert_follows_plain(model_of(), batch_of(None), lambda model, batch: model(**batch, logits_to_keep=3)[0].mean())
    assert_follows_plain(model_of("gpt2", head), batch_of(head, "left"))
    assert_follows_plain(get_peft_model(model_of(head=head), lora("SEQ_CLS")), batch_of(head))
    for classes in (LENGTH // 2, LENGTH):
        labels = (torch.arange(4 * classes).view(4, classes) % 3 == 0).float()
        assert_follows_plain(model_of(head=head, num_labels=classes), batch_of(head) | {"labels": labels})
    recomputing = model_of(head="QuestionAnswering")
    recomputing.gradient_checkpointing_enable()
    assert_follows_plain(recomputing, batch_of("QuestionAnswering"))


@pytest.mark.slow
@cases.on(2)
def test_a_head_of_ones_own_without_labels_runs_on_the_part():
    accelerator, reference = Accelerator(**layout(cp_size=2)), ByToken(model_of().config)
    batch = {"input_ids": batch_of()["input_ids"], "targets": torch.linspace(0, 1, 8 * LENGTH).view(4, LENGTH, 2)}
    model = accelerator.prepare(copy.deepcopy(reference))
    (reference(batch["input_ids"]) - batch["targets"].flatten()).square().mean().backward()
    with accelerator.maybe_context_parallel(list(batch.values()), [1, 1]):
        accelerator.backward((model(batch["input_ids"]) - batch["targets"].flatten()).square().mean())
    assert_gradients(model, reference)


@cases.on(2)
def test_pooling_over_a_part_warns():
    accelerator, batch = Accelerator(**layout(cp_size=2)), batch_of(None)
    model = accelerator.prepare(model_of())
    wrong = [
        lambda logits: logits.mean(1).sum(),
        lambda logits: logits[:, -1].sum(),
        lambda logits: logits[torch.arange(4), torch.arange(4)].sum(),
        lambda logits: logits.max(1).values.sum(),
        lambda logits: logits[..., 0].sum(1).sigmoid().mean(),
    ]
    right = [
        lambda logits: logits.square().mean(),
        lambda logits: (logits.logsumexp(-1).sum(1) / LENGTH).mean(),
        lambda logits: logits[batch["attention_mask"].bool()].sum(),
        lambda logits: logits.gather(2, batch["input_ids"][..., None]).sum(),
    ]
    for loss_of in wrong + right:
        with mock.patch.object(context_warnings, "_warnings") as said, block(accelerator, batch):
            accelerator.backward(loss_of(model(**batch).logits))
        assert {each.args[0] for each in said.once.call_args_list} == ({"pool"} if loss_of in wrong else set())


@pytest.mark.slow
@cases.on(4)
def test_a_head_on_four_parts_and_on_split_layers():
    for sizes in ({"cp_size": 4}, {"cp_size": 2, "tp_size": 2}):
        assert_follows_plain(model_of(head="TokenClassification"), batch_of("TokenClassification"), **sizes)


def lora(task):
    return LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, task_type=task)


@cases.on(2)
def test_frequencies_that_depend_on_the_length():
    assert_follows_plain(model_of(max_position_embeddings=8, **rope(rope_type="dynamic", factor=4.0)), batch_of())


@pytest.mark.slow
@cases.on(2)
def test_models_that_count_positions_in_their_own_way():
    factors = {"short_factor": [1.0] * 2, "long_factor": [4.0] * 2}
    factors |= {"original_max_position_embeddings": 12} if transformers_is_at_least("5") else {}
    long = model_of("phi3", original_max_position_embeddings=12, **rope(rope_type="longrope", **factors))
    assert_follows_plain(long, batch_of())
    if transformers_is_at_least("5"):  # Before that, these build their masks by themselves or are refused.
        assert_follows_plain(model_of("roberta", is_decoder=True), batch_of(side="left"))
        assert_follows_plain(model_of("biogpt"), batch_of(side="left"))
    assert_follows_plain(model_of("opt", ffn_dim=8, word_embed_proj_dim=16, init_std=0.2), batch_of(side="left"))


@cases.on(2)
def test_other_ways_to_call_a_model():
    def by_position(model, batch):
        return model(batch["input_ids"], batch["attention_mask"], labels=batch["labels"], return_dict=False)[0]

    assert_follows_plain(model_of(), batch_of(side="left"), by_position)
    accelerator, teacher, batch = Accelerator(**layout(cp_size=2)), model_of(), batch_of(side="left")
    model, whole, own = accelerator.prepare(model_of()), copy.deepcopy(batch), torch.arange(LENGTH)[None]
    loss, hidden = teacher(**batch).loss, teacher.model(batch["input_ids"]).last_hidden_state
    unseen, prompt = model_of(), torch.arange(3, 8)[None]
    generated = teacher.generate(prompt, max_new_tokens=2, do_sample=False)
    with block(accelerator, batch | {"own": own}), torch.no_grad():
        for each in (teacher(**batch), teacher(**whole), model.forward(**batch), unseen.forward(**batch)):
            torch.testing.assert_close(each.loss, loss)
        torch.testing.assert_close(model.model(batch["input_ids"]).last_hidden_state, hidden[:, own[0]])
        with pytest.raises(paceline.PacelineError, match="has not been split"):
            teacher(batch["input_ids"][:, :-1])
        with pytest.raises(paceline.PacelineError, match="not among the buffers"):
            teacher(torch.arange(LENGTH // 2)[None])
        assert teacher.generate(prompt, max_new_tokens=2, do_sample=False).equal(generated)
    assert "forward" not in vars(teacher) and "__call__" not in vars(transformers.PreTrainedModel)
    torch.testing.assert_close(teacher(**batch).loss, loss)


@cases.on(2)
def test_a_shift_of_ones_own():
    accelerator, reference, batch = Accelerator(**layout(cp_size=2)), model_of(), batch_of()
    model = accelerator.prepare(model_of())
    reference(**batch).loss.backward()
    targets = torch.nn.functional.pad(batch.pop("labels")[:, 1:], (0, 1), value=-100)
    with block(accelerator, batch | {"targets": targets}), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        logits, count = model(**batch).logits, (targets != -100).sum()
        loss = cross_entropy(logits.transpose(1, 2), targets, reduction="sum") / count.clamp(min=1)
        accelerator.backward(loss, weight=count)
        assert_gradients(model, reference)
        for cut in (lambda logits: logits[..., :-1], lambda logits: logits[:-1], lambda logits: logits[:, 1:]):
            accelerator.backward(cut(model(**batch).logits).mean())
        assert not any("wrong labels" in str(each.message) for each in caught)
        for _ in range(2):
            logits = model(**batch).logits.double()[..., :-1, :]
            accelerator.backward(cross_entropy(logits.transpose(1, 2), batch["input_ids"][:, 1:]))
    assert sum("wrong labels" in str(each.message) for each in caught) == accelerator.is_main_process


def backward_after_the_block(model, batch, **options):
    accelerator = Accelerator(**layout(cp_size=2), **options)
    model = accelerator.prepare(model)
    with block(accelerator, batch):
        loss = model(**batch).loss
    accelerator.backward(loss)
    return model


@pytest.mark.slow
@cases.on(2)
def test_backward_after_the_block():
    reference = model_of()
    reference(**batch_of(side="left")).loss.backward()
    assert_gradients(backward_after_the_block(model_of(), batch_of(side="left")), reference)
    reentrant, by_fsdp = model_of(), {"fsdp_plugin": FullyShardedDataParallelPlugin(activation_checkpointing=True)}
    reentrant.gradient_checkpointing_enable({"use_reentrant": True})
    for model, side, options in [(model_of(), "right", {}), (reentrant, "left", {}), (model_of(), "left", by_fsdp)]:
        with pytest.raises(paceline.PacelineError, match="into the `with` block"):
            backward_after_the_block(model, batch_of(side=side), **options)


@pytest.mark.slow
@cases.on(2)
def test_prompt_learning_is_refused():
    accelerator, batch = Accelerator(**layout(cp_size=2)), batch_of()
    for kind, prepare in [(PromptTuningConfig, accelerator.prepare), (PrefixTuningConfig, lambda model: model)]:
        model = prepare(get_peft_model(model_of(), kind(task_type="CAUSAL_LM", num_virtual_tokens=LENGTH // 2)))
        with pytest.raises(paceline.PacelineError, match="Prompt learning"), block(accelerator, batch):
            model(**batch)
