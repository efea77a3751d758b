"""Training in a pipeline gives the numbers of plain PyTorch in one process."""

import copy
import math

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

from paceline import init_empty_weights
from paceline.errors import CollectiveError, SettingError, UnsupportedError, UsageError
from tests.support.harness import Cases, paceline_warnings
from tests.support.pipelines import (
    HandWritten,
    assert_follows_plain,
    assert_gradients,
    batches,
    deep_llama,
    loss_of,
    pipelined,
    plain_steps,
    steps,
)
from tests.support.sharding import adamw, assert_same, held, rank

cases = Cases(__file__, timeout=90)


def pair(model=None, **options):
    """An Accelerator, a model that it has prepared, and a plain copy."""
    accelerator, model = pipelined(**options), model or HandWritten()
    plain = copy.deepcopy(model)
    return accelerator, accelerator.prepare(model), plain


@cases.on(2, on_gpus=True)
def test_a_llama_follows_plain_pytorch():
    model, _ = assert_follows_plain(pipelined(), deep_llama(tie_word_embeddings=True))
    assert model.lm_head.weight is model.model.embed_tokens.weight


@cases.on(2)
def test_a_hand_written_model_follows_plain_pytorch():
    assert_follows_plain(pipelined(), HandWritten())


@cases.on(2, on_gpus=True)
def test_the_interleaved_schedule():
    model, _ = assert_follows_plain(pipelined(schedule="interleaved", num_microbatches=3), HandWritten())
    assert [bool(block.up.weight.numel()) for block in model.blocks] == [index % 2 == rank() for index in range(4)]


@cases.on(4, on_gpus=True)
def test_a_pipeline_of_sharded_stages():
    model, plain = assert_follows_plain(
        pipelined({"dp_shard_size": 2}), deep_llama(tie_word_embeddings=True), batches((8, 5, 2, 8, 3, 8, 2, 7, 8, 8))
    )
    assert sum(map(held, model.model.layers.parameters())) * 4 == sum(map(held, plain.model.layers.parameters()))


@cases.on(2)
def test_each_rank_holds_the_stage_that_the_script_names():
    _, model, plain = pair(deep_llama(), split_points=["model.layers.3"])
    own = {name for name, each in model.named_parameters() if each.untyped_storage().nbytes()}
    last = ("model.layers.3.", "model.norm.", "lm_head.")
    assert own == {name for name, _ in plain.named_parameters() if name.startswith(last) == bool(rank())}


@cases.on(2)
def test_only_rank_0_needs_values_and_the_optimizer_may_come_later():
    def groups(model):
        return [
            {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": 0.3 * decays}
            for decays in (True, False)
        ]

    accelerator, plain = pipelined(), deep_llama(tie_word_embeddings=True)
    with init_empty_weights():
        empty = deep_llama(tie_word_embeddings=True)
    model = accelerator.prepare(empty if rank() else copy.deepcopy(plain))
    optimizer = accelerator.prepare(torch.optim.AdamW(groups(model), lr=0.01, eps=1e-3))
    expected = plain_steps(plain, batches()[:3], torch.optim.AdamW(groups(plain), lr=0.01, eps=1e-3))
    assert_same(steps(accelerator, model, optimizer, batches()[:3]), expected)


@cases.on(2)
def test_gradients_follow_what_the_script_does_with_its_losses():
    accelerator, model, plain = pair()
    first, second, third = batches((8, 5, 3))
    for each, backward in ((model, accelerator.backward), (plain, torch.Tensor.backward)):
        loss_of(each, first)
        assert all(parameter.grad is None for parameter in each.parameters())
        backward(loss_of(each, third))
        losses = loss_of(each, first), loss_of(each, second)
        each.zero_grad()
        backward(losses[0].square() - 0.3 * losses[1])
        loss = loss_of(each, third)
        loss /= 4
        loss_of(each, second)
        loss.backward()
    assert_gradients(model, plain)


@cases.on(2)
def test_micro_batches_count_as_the_loss_counts_them():
    def unreduced(logits, labels):
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")

    def for_each_sample(logits, labels):
        return [functional.cross_entropy(x, y) for x, y in zip(logits, labels, strict=True) if (y >= 0).any()]

    weights, usual = torch.linspace(0.1, 2, 32), HandWritten().loss
    for loss in (
        lambda logits, labels: unreduced(logits, labels).sum(),
        lambda logits, labels: unreduced(logits, labels).sum() / 100,
        lambda logits, labels: unreduced(logits, labels).mean(),
        lambda logits, labels: unreduced(logits, labels).sum() / (labels >= 0).sum(),
        lambda logits, labels: unreduced(logits, labels).sum() / (labels >= 0).sum().clamp(min=1),
        lambda logits, labels: functional.cross_entropy(logits.transpose(1, 2), labels, weights) / 2,
        lambda logits, labels: unreduced(logits, labels).mean() + logits.square().mean(),
        lambda logits, labels: torch.stack([usual(logits, labels), usual(logits / 2, labels)]).mean(),
        lambda logits, labels: (unreduced(logits, labels) / (labels >= 0).sum()).sum(),
        lambda logits, labels: unreduced(logits, labels).sum() * (1 / (labels >= 0).sum()),
        lambda logits, labels: ((1.0 / (labels >= 0).sum()) * unreduced(logits, labels)).sum(),
        lambda logits, labels: unreduced(logits, labels).sum() / max(int((labels >= 0).sum()), 1),
        lambda logits, labels: unreduced(logits, labels).sum() / max((labels >= 0).sum(), 1),
        lambda logits, labels: usual(logits, labels) if (labels >= 0).any() else logits.sum() * 0,
        lambda logits, labels: usual(logits, labels) if (labels >= 0).any() else torch.tensor(0.0),
        lambda logits, labels: usual(logits, labels) + 0 * logits.sum(),
        lambda logits, labels: (
            unreduced(logits, labels) / max(int((labels >= 5).sum()), 1) * (labels.flatten() >= 5)
        ).sum(),
        lambda logits, labels: (unreduced(logits, labels) * (1 / labels.numel())).sum(),
        lambda logits, labels: (unreduced(logits, labels) / 2).sum(),
        lambda logits, labels: (logits.square().mean(0) / 2).sum(),
        lambda logits, labels: usual(logits, labels) + 0.01 * weights.norm(),
        lambda logits, labels: unreduced(logits, labels).sum() / ((labels >= -100).sum() + torch.tensor(1e-8)),
        lambda logits, labels: (logits.max() + logits.min(), usual(logits, labels))[1],
        lambda logits, y: torch.stack(found).mean() if (found := for_each_sample(logits, y)) else logits.sum() * 0,
    ):
        model = HandWritten(2)
        model.loss = loss
        accelerator, model, plain = pair(model, num_microbatches=6)
        batch = batches((7,))[0]
        found, expected = loss_of(model, batch), loss_of(plain, batch)
        torch.testing.assert_close(found, expected)
        accelerator.backward(found)
        expected.backward()
        assert_gradients(model, plain, 1e-4)


class Reducing(HandWritten):
    def forward(self, input_ids, labels, reduction):
        logits = super().forward(input_ids)["logits"]
        return functional.cross_entropy(logits.transpose(1, 2), labels, reduction=reduction)


@cases.on(2)
def test_an_argument_may_choose_the_reduction():
    _, model, plain = pair(Reducing(2))
    for reduction in ("mean", "sum"):
        torch.testing.assert_close(*(each(**batches()[0], reduction=reduction) for each in (model, plain)))


@cases.on(2)
def test_the_first_step_under_autocast_reaches_every_weight():
    accelerator, model, _ = pair(HandWritten(2))
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(model, batches()[0])
    accelerator.backward(loss)
    assert not [name for name, each in model.named_parameters() if each.numel() and each.grad is None]


@cases.on(2)
def test_num_items_in_batch_is_honoured():
    data = [each | {"num_items_in_batch": torch.tensor(50)} for each in batches((5, 1, 8))]
    assert_follows_plain(pipelined(), deep_llama(), data)


@cases.on(2)
def test_a_model_without_a_loss_takes_a_loss_function():
    torch.manual_seed(0)
    plain = nn.Sequential(
        nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 5), nn.ReLU(inplace=True), nn.Linear(5, 7), nn.Linear(7, 2)
    )
    data = [(torch.randn(rows, 4), torch.randn(rows, 2)) for rows in (8, 3, 1, 11)]
    accelerator = pipelined()
    model = accelerator.prepare_model(copy.deepcopy(plain), loss_fn=nn.MSELoss())
    found = steps(accelerator, model, accelerator.prepare(adamw(model)), data, lambda m, b: m(b[0], labels=b[1]).loss)
    assert_same(found, plain_steps(plain, data, loss_of=lambda m, b: functional.mse_loss(m(b[0]), b[1])))
    torch.testing.assert_close(model(data[0][0]), plain(data[0][0]))


@cases.on(2, on_gpus=True)
def test_evaluation_gives_every_rank_the_outputs():
    accelerator, model, plain = pair(deep_llama())
    for batch, mode in zip(batches((5, 1, 8)), (torch.inference_mode, torch.no_grad, torch.no_grad), strict=True):
        batch["attention_mask"] = (
            torch.arange(batch["labels"].shape[1]) >= torch.arange(len(batch["labels"]))[:, None] % 3
        ).long()
        with mode():
            found = model.eval()(**{name: each.to(accelerator.device) for name, each in batch.items()})
            expected = plain.eval()(**batch)
        assert type(found) is type(expected)
        torch.testing.assert_close(
            (found.loss, found.logits), (expected.loss, expected.logits), atol=1e-5, rtol=1e-5, check_device=False
        )


@cases.on(2)
def test_what_a_pipeline_cannot_give_is_an_error():
    accelerator, model, _ = pair(deep_llama())
    batch = batches()[0]
    output = model(**batch)
    for call, message in (
        (lambda: output.logits.square().mean(), "returns nothing else"),
        (lambda: accelerator.backward(model(batch["input_ids"]).logits.mean()), "gradients flow only from the loss"),
        (lambda: accelerator.backward(output.loss, inputs=list(model.parameters())), "inputs"),
        (lambda: model.generate(batch["input_ids"]), "cannot generate"),
        (lambda: model.model(batch["input_ids"]), "outside the forward"),
        (lambda: model(**batch, output_hidden_states=True), "every layer"),
        (lambda: model(**batch, output_router_logits=True), "auxiliary loss"),
        (lambda: model(inputs_embeds=torch.ones(2, 3, 16, requires_grad=True)), "requires a gradient"),
    ):
        with pytest.raises(UnsupportedError, match=message):
            call()
    accelerator.backward(output.loss, retain_graph=True)
    with pytest.raises(UsageError, match="backward once"):
        accelerator.backward(output.loss)
    with pytest.raises(UsageError, match="save_state"):
        copy.deepcopy(model)


@cases.on(2)
def test_outputs_can_be_read_while_training_but_take_no_second_loss():
    accelerator, model, plain = pair(return_outputs=True)
    output = model(**batches()[0])
    torch.testing.assert_close(output["logits"], plain(**batches()[0])["logits"])
    with pytest.raises(UnsupportedError, match="gradients flow only from the loss"):
        accelerator.backward(output["loss"] + output["logits"].square().mean())


class SkipConnection(HandWritten):
    def forward(self, input_ids, labels):
        hidden, earlier = self.embedding(input_ids), []
        for block in self.blocks:
            earlier.append(hidden := block(hidden, hidden))
        return {"loss": self.loss(self.head(hidden + earlier[0]), labels)}


class WeightForEveryBlock(HandWritten):
    def forward(self, input_ids, labels):
        hidden = self.embedding(input_ids)
        for block in self.blocks:
            hidden = block(self.norm(hidden), hidden)
        return {"loss": self.loss(self.head(hidden), labels)}


@cases.on(2)
def test_models_that_cannot_be_cut_are_refused_on_every_rank():
    def with_loss(loss):
        model = HandWritten()
        model.loss = loss
        return model

    def balance(logits):
        shares = functional.one_hot(logits.argmax(-1), logits.shape[-1]).float().mean((0, 1))
        return len(shares) * (shares * logits.softmax(-1).mean((0, 1))).sum()

    keeper, loose = HandWritten(), nn.Parameter(torch.ones(()))
    keeper.blocks[0].register_forward_hook(lambda block, _, output: setattr(block, "aux_loss", output.mean()))
    usual, time_first = HandWritten().loss, HandWritten()
    time_first.blocks[0].register_forward_hook(lambda _, __, output: output.cumsum(0))
    for model, message in (
        (time_first, "depends on the other rows"),
        (with_loss(lambda x, _: x[..., 0].sigmoid().sum() / (x.sigmoid().sum() + 1e3)), "neither a sum"),
        (with_loss(lambda logits, labels: usual(logits, labels) + 1e-8 * logits.square().sum()), "neither a sum"),
        (with_loss(lambda x, y: x.square().sum() * (2 / (y >= -100).sum())), "neither a sum"),
        (with_loss(lambda x, y: x.square().sum() * (1 / int((y >= -100).sum()))), "neither a sum"),
        (with_loss(lambda logits, labels: usual(logits, labels) + 0.01 * balance(logits)), "neither a sum"),
        (with_loss(lambda logits, labels: usual(logits, labels) + 1e-6 * logits.norm()), "neither a sum"),
        (with_loss(lambda x, _: x.square().sum() + 1e-3 * torch.ones(3).norm()), "neither a sum"),
        (with_loss(lambda x, _: (x / math.sqrt(x.numel())).square().sum()), "neither a sum"),
        (SkipConnection(), "depends on blocks.0"),
        (WeightForEveryBlock(), "depends on norm.weight.*shared_modules"),
        (keeper, "keeps aux_loss"),
        (with_loss(lambda logits, labels: usual(logits * loose, labels)), "was not in the model"),
        (with_loss(lambda x, _: functional.cross_entropy(x[:, 0] @ x[:, 1].T, torch.arange(len(x)))), "neither a sum"),
        (with_loss(lambda logits, _: logits.square().mean().sqrt()), "neither a sum"),
        (with_loss(lambda logits, labels: usual(logits, labels) + logits.square().mean()), "neither a sum"),
    ):
        with pytest.raises(UnsupportedError, match=message):
            pipelined().prepare(model)(**batches()[0])
    assert_follows_plain(pipelined(shared_modules=["norm"]), WeightForEveryBlock(), batches()[:2])


@cases.on(2)
def test_stages_must_get_the_same_batch():
    _, model, _ = pair()
    with pytest.raises(CollectiveError, match="different batches"):
        model(**batches(seed=rank())[0])
    with pytest.raises(SettingError, match=r"Did you mean blocks\.2"):
        pair(split_points=["block.2"])


@cases.on(2)
def test_saving_one_stage_as_if_it_were_the_model_is_not_silent(folder):
    accelerator, model, plain = pair(deep_llama())
    with paceline_warnings() as texts:
        torch.save(model.state_dict(), folder / f"{rank()}.pt")
    assert texts and all("accelerator.get_state_dict(model)" in each for each in texts)
    with pytest.raises(UsageError, match="get_state_dict"):
        {name: each.detach().cpu() for name, each in model.state_dict().items()}
    if rank() == 0:
        with pytest.raises(UsageError, match="save_pretrained takes"):
            model.save_pretrained(folder / "refused")
    accelerator.wait_for_everyone()
    with paceline_warnings() as texts:
        model.load_state_dict(torch.load(folder / f"{rank()}.pt", weights_only=True))
        model.load_state_dict(copy.deepcopy(model.state_dict()))
        accelerator.save_state(folder / "state")
        accelerator.load_state(folder / "state")
        model.save_pretrained(folder / "whole", rank() == 0, accelerator.get_state_dict(model))
    accelerator.wait_for_everyone()
    assert not texts
    torch.testing.assert_close(type(plain).from_pretrained(folder / "whole").state_dict(), plain.state_dict())


@cases.on(2)
def test_a_part_of_the_model_is_saved_whole(folder):
    accelerator, model, plain = pair(deep_llama())
    for name in ("model", "model.layers.0", "lm_head"):
        accelerator.save_model(model.get_submodule(name), folder / name)
        accelerator.wait_for_everyone()
        saved = load_file(folder / name / "model.safetensors")
        torch.testing.assert_close(saved, dict(plain.get_submodule(name).state_dict()))
    with pytest.raises(UsageError, match="get_state_dict"):
        [each.cpu() for each in model.model.state_dict().values()]
    model.model.load_state_dict(deep_llama(seed=1).model.state_dict())
    whole = accelerator.get_state_dict(model.model)
    if rank() == 0:
        torch.testing.assert_close(whole, dict(deep_llama(seed=1).model.state_dict()))
    else:
        with pytest.raises(UsageError, match="each rank loads its own stage"):
            model.load_state_dict(whole, strict=False)
