"""`global_batch_size`: one result on any number of processes."""

import math

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

from paceline import Accelerator, DataLoaderConfiguration, GradScalerKwargs, SettingError, UsageError
from paceline.utils import GradientAccumulationPlugin, set_seed
from tests.support.harness import Cases, paceline_warnings
from tests.support.toys import Regression, SizedStream, Stream, mlp, regression_loss, scalar, weights_of

cases = Cases(__file__, on_gpus=True)
pytestmark = pytest.mark.gpu
COUNTS = [2, 3, 4]
# Another order of summing changes a gradient g by about 1e-7, and Adam's step by learning rate * 1e-7 / |g|. With
# |g| down to 1e-3 that is 5e-6, in each of 16 steps. Another dropout mask or batch moves a weight by more than 1e-3.
MARGIN = 1e-4


def train(loader=None, dropout=0.3, size=12, order="after", make_optimizer=torch.optim.AdamW, **options):
    accelerator = Accelerator(global_batch_size=size, **options)
    model = mlp(dropout)
    set_seed(0, device_specific=True)
    optimizer = make_optimizer(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    loader = DataLoader(Regression(37), batch_size=4, shuffle=True) if loader is None else loader
    held_out = DataLoader(Regression(11), batch_size=5)
    model, optimizer, loader, held_out, scheduler = accelerator.prepare(model, optimizer, loader, held_out, scheduler)
    steps, seen, losses = [], [], []
    for _ in range(4):
        for batch in loader:
            with accelerator.accumulate(*[model] * (order != "no model")):
                if order == "before":
                    optimizer.zero_grad()
                accelerator.backward(regression_loss(model, batch))
                accelerator.clip_grad_norm_(model.parameters(), 0.8)
                optimizer.step()
                scheduler.step()
                if order != "before":
                    optimizer.zero_grad()
            seen += accelerator.gather_for_metrics(batch["id"]).tolist()
            if accelerator.sync_gradients:
                steps.append(seen)
                seen = []
                if len(steps) % 3 == 0:
                    losses.append(accelerator.mean_over(held_out, lambda batch: regression_loss(model, batch)))
    return {"weights": weights_of(model), "steps": steps, "rate": scheduler.get_last_lr(), "losses": losses}


class Buckets:
    """Batches of varying size, shuffled with the global generator."""

    def __iter__(self):
        return (part.tolist() for part in torch.randperm(37).split([5, 1, 7, 2, 2, 9, 3, 4, 4]))

    def __len__(self):
        return 9


class NoisyDescent(torch.optim.SGD):
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter.data += 0.01 * torch.randn_like(parameter)


def augmented(workers, **options):
    return DataLoader(Regression(37, noise=0.5), batch_size=4, shuffle=True, num_workers=workers, **options)


def undispatched():
    return DataLoaderConfiguration(dispatch_batches=False)


RUNS = {
    "plain": lambda: train(),
    "no dropout": lambda: train(dropout=0),
    "one batch to a step": lambda: train(size=4),
    "one step to an epoch": lambda: train(size=64),
    "zero_grad first": lambda: train(order="before"),
    "accumulate without the model": lambda: train(order="no model"),
    "drop_last": lambda: train(DataLoader(Regression(37), batch_size=4, shuffle=True, drop_last=True)),
    "augmented": lambda: train(augmented(0)),
    "augmented in workers": lambda: train(augmented(2, persistent_workers=True)),
    "dispatched": lambda: train(augmented(0), dataloader_config=DataLoaderConfiguration(dispatch_batches=True)),
    "stream": lambda: train(DataLoader(Stream(Regression(37, noise=0.5)), batch_size=4)),
    "stream in a worker": lambda: train(
        DataLoader(Stream(Regression(37, noise=0.5)), batch_size=4, num_workers=1, persistent_workers=True)
    ),
    "stream read by all": lambda: train(
        DataLoader(Stream(Regression(37, noise=0.5)), batch_size=4), dataloader_config=undispatched()
    ),
    "stream of batches": lambda: train(DataLoader(Stream(list(DataLoader(Regression(37), 5))), batch_size=None)),
    "ragged batch sampler": lambda: train(DataLoader(Regression(37), batch_sampler=Buckets())),
    "weighted sampler": lambda: train(DataLoader(Regression(37), 4, sampler=WeightedRandomSampler([1] * 37, 37))),
    "noisy optimizer": lambda: train(make_optimizer=NoisyDescent),
}


@cases.recorded
def runs():
    return {name: run() for name, run in RUNS.items()}


class TinyLanguageModel(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(20, 8), nn.Linear(8, 20)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1] - 1, tokens.device)
        logits = self.head(self.block(self.embedding(tokens[:, :-1].clamp(min=0)), mask, is_causal=True))
        return cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def sentences():
    generator = torch.Generator().manual_seed(2)
    return [torch.randint(20, (2 + index * 7 % 11,), generator=generator) for index in range(37)]


def padded(rows):
    return nn.utils.rnn.pad_sequence(list(rows), batch_first=True, padding_value=-100)


def language_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)


@cases.recorded
def language_models():
    results = {}
    for dropout in (0.0, 0.2):
        accelerator = Accelerator(global_batch_size=10)
        model = TinyLanguageModel(dropout)
        loader = DataLoader(sentences(), batch_size=2, shuffle=True, collate_fn=padded)
        model, optimizer, loader = accelerator.prepare(model, language_optimizer(model), loader)
        for _ in range(4):
            for tokens in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model(tokens), weight=(tokens[:, 1:] != -100).sum())
                    if accelerator.sync_gradients:
                        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                    optimizer.step()
                    optimizer.zero_grad()
        results[dropout] = weights_of(model)
    return results


@pytest.mark.parametrize("processes", COUNTS)
@pytest.mark.parametrize("name", RUNS)
def test_any_count_gives_the_result_of_one_rank(name, processes):
    expected = cases.results(runs, 1)[0][name]
    for result in cases.results(runs, processes):
        assert result[name]["steps"] == expected["steps"]
        torch.testing.assert_close(result[name], expected, atol=MARGIN, rtol=0)


@pytest.mark.parametrize(
    ("name", "twin"),
    [
        ("augmented", "augmented in workers"),
        ("augmented", "dispatched"),
        ("stream", "stream in a worker"),
        ("stream", "stream read by all"),
        ("plain", "zero_grad first"),
    ],
)
def test_how_the_loop_is_written_does_not_matter(name, twin):
    results = cases.results(runs, 2)[0]
    torch.testing.assert_close(results[name], results[twin], atol=MARGIN, rtol=0)
    assert not torch.allclose(results[name]["weights"], results["no dropout"]["weights"], atol=1e-3)


def test_without_dropout_it_is_plain_pytorch_with_the_whole_batch():
    result = cases.results(runs, 2)[0]["no dropout"]
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    for batch in DataLoader(Regression(37), batch_sampler=result["steps"]):
        regression_loss(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.8)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    torch.testing.assert_close(result["weights"], weights_of(model), atol=MARGIN, rtol=0)
    assert [len(step) for step in result["steps"]] == [12, 12, 12, 1] * 4
    epochs = [[index for step in result["steps"][start : start + 4] for index in step] for start in (0, 4, 8, 12)]
    assert all(sorted(epoch) == list(range(37)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 4


@pytest.mark.parametrize("processes", COUNTS)
def test_a_language_model_weighted_by_tokens(processes):
    expected = cases.results(language_models, 1)[0]
    torch.testing.assert_close(cases.results(language_models, processes)[0], expected, atol=MARGIN, rtol=0)


def test_weighting_by_tokens_is_plain_pytorch_with_the_whole_batch():
    model, rows = TinyLanguageModel(0.0), sentences()
    optimizer = language_optimizer(model)
    for epoch in range(4):
        for indices in torch.randperm(37, generator=torch.Generator().manual_seed(epoch)).split(10):
            model(padded(rows[index] for index in indices)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(cases.results(language_models, 2)[0][0.0], weights_of(model), atol=MARGIN, rtol=0)


def step_gradients(values, size, weights=None, backwards=1, batch_size=1, **options):
    """The gradient that each optimizer step gets, for a model whose gradient is its input."""
    accelerator = Accelerator(global_batch_size=size, **options)
    model = scalar()
    rows = list(zip(torch.tensor(values)[:, None], weights or values, strict=True))
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), 0.0), DataLoader(rows, batch_size)
    )
    found = []
    for x, weight in loader:
        with accelerator.accumulate(model):
            for _ in range(backwards):
                accelerator.backward(model(x).mean(), **{"weight": weight} if weights else {})
            if accelerator.sync_gradients:
                found.append(accelerator.clip_grad_norm_(model.parameters(), 100.0).item())
            optimizer.step()
            optimizer.zero_grad()
    assert len(found) == accelerator.steps_per_epoch(loader)
    return found


@cases.on(1, 2, 3)
def test_a_step_is_the_true_weighted_mean():
    scaler = {"mixed_precision": "fp16", "kwargs_handlers": [GradScalerKwargs(init_scale=256.0)]}
    for options in ({}, {"mixed_precision": "bf16"}, scaler):
        close = {"rel": 1e-2 if options else 1e-6}
        assert step_gradients([1.0] * 5, 4, **options) == pytest.approx([1, 1], **close)
        assert step_gradients([1.0, 2.0, 6.0], 4, batch_size=2, **options) == pytest.approx([3], **close)
        assert step_gradients([10.0, 0.0], 2, [1, 9], **options) == pytest.approx([1], **close)
        for backwards in (1, 2):
            found = step_gradients([4.0, 8.0, 2.0, 1.0, 3.0], 4, [1000, 3000, 0, 4000, 7], backwards, **options)
            assert found == pytest.approx([4 * backwards, 3 * backwards], **close)
    assert step_gradients([1.0, 2.0, 5.0], 2, [0, 0, 1]) == [0, 5]
    assert step_gradients([math.nan, 2.0], 2, [0, 3]) == pytest.approx([2])


class InjectsGradient(torch.autograd.Function):
    """As the balancing loss of a mixture of experts does."""

    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: gradient + 1)


@cases.on(2, 3)
def test_a_padding_batch_leaves_gradients_statistics_and_metrics_alone():
    accelerator = Accelerator(global_batch_size=2)
    norm = nn.BatchNorm1d(3)
    optimizer = torch.optim.SGD(norm.parameters(), 0.0)
    model, optimizer, loader = accelerator.prepare(norm, optimizer, DataLoader(Regression(2), 2))
    with paceline_warnings() as warnings:
        for batch in loader:
            assert accelerator.is_filler == (accelerator.process_index > 0)
            accelerator.backward(InjectsGradient.apply(model(batch["x"])).sum() * 0)
            assert accelerator.gather_for_metrics(0.5) == [0.5]
            assert accelerator.reduce(torch.ones(())) == accelerator.num_processes
    assert norm.num_batches_tracked == (0 if accelerator.process_index else 1)
    assert norm.running_mean.any() == accelerator.is_main_process
    torch.testing.assert_close(norm.bias.grad * accelerator.num_processes, torch.full_like(norm.bias, 2.0))
    assert ["is_filler" in text for text in warnings] == [True] * accelerator.is_main_process


@cases.on(1, 3)
def test_steps_are_counted_for_every_kind_of_loader():
    accelerator = Accelerator(global_batch_size=12)
    plain = DataLoader(Regression(37), 4)
    assert accelerator.steps_per_epoch(plain) == accelerator.steps_per_epoch(accelerator.prepare(plain)) == 4
    assert accelerator.gradient_accumulation_steps == 3 // accelerator.num_processes
    assert accelerator.steps_per_epoch(accelerator.prepare(DataLoader(SizedStream(range(37)), 4))) == 4
    ragged = accelerator.prepare(DataLoader(Regression(37), batch_sampler=Buckets()))
    state = torch.get_rng_state()
    assert accelerator.steps_per_epoch(ragged) == 3
    assert torch.equal(state, torch.get_rng_state())
    assert len(ragged) == len(list(ragged))
    with pytest.raises(UsageError, match="cannot be counted"):
        accelerator.steps_per_epoch(accelerator.prepare(DataLoader(Stream(range(37)), 4)))


@cases.on(2)
def test_contradictions_name_both_settings():
    def prepare(loader=None, **options):
        accelerator = Accelerator(global_batch_size=8, **options)
        return accelerator.prepare(DataLoader(range(20), 2) if loader is None else loader)

    contradictions = {
        "gradient_accumulation_steps=2": lambda: prepare(gradient_accumulation_steps=2),
        "gradient_accumulation_steps=1": lambda: prepare(gradient_accumulation_plugin=GradientAccumulationPlugin(1)),
        "scheduler_unit='process'": lambda: prepare(scheduler_unit="process"),
        "split_batches=True": lambda: prepare(split_batches=True),
        "even_batches=False": lambda: prepare(dataloader_config=DataLoaderConfiguration(even_batches=False)),
        "batch_size=3": lambda: prepare(DataLoader(range(20), 3)),
        "DistributedSampler": lambda: prepare(DataLoader(range(20), 2, sampler=DistributedSampler(range(20)))),
        "in_order=False": lambda: prepare(DataLoader(range(20), 2, num_workers=1, in_order=False)),
        "SyncBatchNorm": lambda: prepare(nn.SyncBatchNorm(2)),
    }
    for name, attempt in contradictions.items():
        with pytest.raises(SettingError, match=rf"{name}.* contradicts global_batch_size=8 \(set in code\)"):
            attempt()


@cases.on(1)
def test_loops_that_cannot_be_exact_are_told_so():
    def fresh(*loaders):
        accelerator, model = Accelerator(global_batch_size=4), scalar()
        loaders = [DataLoader(torch.ones(8, 1), size) for size in (2, *loaders)]
        return accelerator, *accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1.0), *loaders)

    accelerator, model, optimizer, loader, indivisible, other = fresh(3, 1)
    with pytest.raises(UsageError, match="inside a loop over a prepared loader"):
        accelerator.backward(model(torch.ones(1)).sum())
    with pytest.raises(SettingError, match="batch_size=3 contradicts"):
        [accelerator.backward(model(x).sum()) for x in indivisible]
    with pytest.raises(UsageError, match="Two loaders"):
        [accelerator.backward(model(x).sum()) for x, _ in zip(loader, other, strict=False)]

    accelerator, model, optimizer, loader = fresh()
    with pytest.raises(UsageError, match="weight=0"):
        [accelerator.backward(model(x).sum()) for index, x in enumerate(loader) if index]

    accelerator, model, optimizer, loader = fresh()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with paceline_warnings() as warnings:
        for x in loader:
            accelerator.backward(model(x).sum())
            optimizer.step()
            scheduler.step()
            model.zero_grad()
    assert len(warnings) == 2 and "model.zero_grad()" in warnings[0] and "Pass the scheduler" in warnings[1]
