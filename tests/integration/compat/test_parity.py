"""The same scripts on Paceline and on Accelerate, each in its own processes."""

import itertools

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, WeightedRandomSampler
from transformers import BertConfig, BertForSequenceClassification, get_scheduler

from tests.support.harness import Cases
from tests.support.toys import Regression, SizedStream, mlp, regression_loss, weights_of

cases = Cases(__file__)


def train(loader_options=None, config=None, dataset=None, optimizer_class=torch.optim.AdamW, skip=0, **options):
    from accelerate import Accelerator, DataLoaderConfiguration
    from accelerate.state import AcceleratorState, GradientState
    from accelerate.utils import set_seed

    AcceleratorState._reset_state()
    GradientState._reset_state()
    accelerator = Accelerator(
        cpu=True, gradient_accumulation_steps=3, dataloader_config=DataLoaderConfiguration(**config or {}), **options
    )
    model = mlp(dropout=0.2)
    set_seed(3)
    optimizer = optimizer_class(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.95**step)
    loader = DataLoader(dataset or Regression(37), **{"batch_size": 4, "shuffle": True} | (loader_options or {}))
    scheduler, loader, optimizer, model = accelerator.prepare(scheduler, loader, optimizer, model)
    order, rates, norms = [], [], []
    for epoch in range(3):
        for batch in accelerator.skip_first_batches(loader, skip) if skip and epoch == 2 else loader:
            with accelerator.accumulate(model):
                accelerator.backward(regression_loss(model, batch))
                if accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.7))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            order.append(batch["id"].tolist())
            rates.append(optimizer.param_groups[0]["lr"])
    return {"weights": weights_of(model), "order": order, "rates": rates, "norms": norms, "length": len(loader)}


def seeded():
    return torch.Generator().manual_seed(5)


def in_batches(sampler):
    return {"batch_size": 1, "shuffle": False, "batch_sampler": BatchSampler(sampler, 4, drop_last=False)}


UNSHUFFLED = {"shuffle": False}
LOOPS = {
    "shuffled": lambda: train(),
    "sgd": lambda: train(optimizer_class=lambda parameters, lr: torch.optim.SGD(parameters, lr, momentum=0.9)),
    "own generator": lambda: train({"generator": seeded()}),
    "drop_last": lambda: train({"drop_last": True}),
    "augmented": lambda: train(dataset=Regression(37, noise=0.3)),
    "augmented in workers": lambda: train({"num_workers": 1}, dataset=Regression(37, noise=0.3)),
    "seedable": lambda: train(config={"use_seedable_sampler": True}),
    "data_seed": lambda: train(config={"use_seedable_sampler": True, "data_seed": 11}),
    "split_batches": lambda: train(config={"split_batches": True}),
    "dispatched": lambda: train(config={"dispatch_batches": True}),
    "batch sampler": lambda: train(in_batches(RandomSampler(range(37), generator=seeded()))),
    "weighted sampler": lambda: train(UNSHUFFLED | {"sampler": WeightedRandomSampler([1.0] * 37, 37)}),
    "stream": lambda: train(UNSHUFFLED, dataset=SizedStream(Regression(37))),
    "split stream": lambda: train(UNSHUFFLED, {"split_batches": True}, SizedStream(Regression(37))),
    "sharded stream": lambda: train(UNSHUFFLED, {"dispatch_batches": False}, SizedStream(Regression(37))),
    "skipping": lambda: train(skip=2),
    "epoch scheduler": lambda: train(step_scheduler_with_optimizer=False),
    "bf16": lambda: train(mixed_precision="bf16", optimizer_class=torch.optim.SGD),
}


@cases.recorded
def loops():
    return {name: loop() for name, loop in LOOPS.items()}


@cases.recorded
def tutorial():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state()
    GradientState._reset_state()
    torch.manual_seed(0)
    config = BertConfig(vocab_size=30, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    model = BertForSequenceClassification(config)
    rows = [{"input_ids": torch.randint(30, (5,)), "labels": index % 2} for index in range(21)]
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-4)
    accelerator = Accelerator()
    train_loader, eval_loader, model, optimizer = accelerator.prepare(
        DataLoader(rows, shuffle=True, batch_size=4), DataLoader(rows[:7], batch_size=2), model, optimizer
    )
    schedule = get_scheduler("linear", optimizer, num_warmup_steps=0, num_training_steps=3 * len(train_loader))
    model.train()
    for _ in range(3):
        for batch in train_loader:
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        logits = torch.cat([accelerator.gather_for_metrics(model(**batch).logits) for batch in eval_loader])
    return {"weights": weights_of(model), "logits": logits, "rate": optimizer.param_groups[0]["lr"]}


@cases.recorded(on=[1])
def shards():
    from accelerate.data_loader import BatchSamplerShard, IterableDatasetShard

    found = {}
    grid = itertools.product(range(1, 20), (2, 3, 6), (2, 3), (False, True), (False, True))
    for size, batch_size, processes, drop_last, split in grid:
        if split and batch_size % processes:
            continue
        for rank, even in itertools.product(range(processes), (False, True)):
            shard = BatchSamplerShard(BatchSampler(range(size), batch_size, drop_last), processes, rank, split, even)
            stream = IterableDatasetShard(SizedStream(range(size)), batch_size, drop_last, processes, rank, split)
            found[size, batch_size, processes, drop_last, split, rank, even] = list(shard), list(stream)
    for processes, count, even in itertools.product((2, 3), range(1, 6), (False, True)):
        ragged = [[0, 1, 2], [3], [4, 5], [6, 7, 8], [9]][:count]
        found[processes, count, even] = [
            list(BatchSamplerShard(ragged, processes, rank, even_batches=even)) for rank in range(processes)
        ]
    return found


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_gives_accelerates_weights_rates_and_order(name, processes):
    ours, theirs = cases.results(loops, processes), cases.results(loops, processes, library="accelerate")
    for result, expected in zip(ours, theirs, strict=True):
        assert result[name]["order"] == expected[name]["order"]
        torch.testing.assert_close(result[name], expected[name], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("processes", [1, 2])
def test_the_transformers_tutorial_loop(processes):
    ours = cases.results(tutorial, processes)
    torch.testing.assert_close(ours, cases.results(tutorial, processes, library="accelerate"), atol=1e-5, rtol=0)
    assert ours[0]["rate"] == 0 and len(ours[0]["logits"]) == 7


def test_shards_hold_accelerates_samples():
    assert cases.results(shards, 1) == cases.results(shards, 1, library="accelerate")
