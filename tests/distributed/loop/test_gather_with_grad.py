"""A contrastive model trains to the weights that plain PyTorch gives it on one process."""

import pytest
import torch
from torch.utils.data import DataLoader

from paceline import Accelerator, DataLoaderConfiguration, FullyShardedDataParallelPlugin
from tests.support.contrastive import Towers, contrastive_loss, pairs, plain_weights, sgd
from tests.support.harness import Cases, paceline_warnings

cases = Cases(__file__)


def whole_loss(accelerator, model, batch):
    left, right, scale = model(**batch)
    joined = accelerator.gather({"left": left, "more": [right, batch["left"].long()]}, with_grad=True)
    assert not joined["more"][1].requires_grad
    return contrastive_loss(joined["left"], joined["more"][0], scale), None


def own_rows_loss(accelerator, model, batch):
    left, right, scale = model(**batch)
    ranks = torch.full((len(left),), accelerator.process_index, device=left.device)
    left, right, ranks = accelerator.gather((left, right, ranks), with_grad=True)
    own = ranks == accelerator.process_index
    return contrastive_loss(left, right, scale, own), own.sum()


def check(count, loss_of=whole_loss, accumulation=1, weight=None, batch_size=None, **options):
    """Each step joins 8 samples. Returns the warnings."""
    accelerator, model = Accelerator(gradient_accumulation_steps=accumulation, **options), Towers()
    loader = DataLoader(pairs(count), batch_size or 8 // accelerator.num_processes)
    model, optimizer, loader = accelerator.prepare(model, sgd(model), loader)
    with paceline_warnings() as warned:
        for batch in loader:
            with accelerator.accumulate(model):
                loss, own_weight = loss_of(accelerator, model, batch)
                accelerator.backward(loss, weight=weight or own_weight)
                optimizer.step()
                optimizer.zero_grad()
    weights = accelerator.get_state_dict(model)
    if accelerator.is_main_process:
        expected = plain_weights(count, 8, accumulation)
        torch.testing.assert_close(weights, expected, atol=1e-5, rtol=1e-5, check_device=False)
    return warned


@cases.on(1, 2, on_gpus=True)
def test_the_weights_agree_with_one_process():
    for count in (24, 22, 19):  # In the last round, rank 1 has real samples only, some repeats, or repeats only.
        assert not check(count)
        assert not check(count, own_rows_loss)
        assert not check(count, global_batch_size=8)
        assert not check(count, own_rows_loss, global_batch_size=8)
    assert not check(30, accumulation=2)


@cases.on(2)
def test_other_ways_to_shard_the_model_and_the_data():
    uneven = DataLoaderConfiguration(even_batches=False)
    assert not check(22, dataloader_config=uneven)
    check(19, dataloader_config=uneven, weight=1)
    check(19, fsdp_plugin=FullyShardedDataParallelPlugin())
    check(19, fsdp_plugin=FullyShardedDataParallelPlugin(), global_batch_size=8)
    check(19, batch_size=8, split_batches=True)
    check(19, dataloader_config=DataLoaderConfiguration(dispatch_batches=True))


@cases.on(2)
def test_rows_of_any_length_and_a_rank_that_needs_no_gradient():
    accelerator = Accelerator()
    rank = accelerator.process_index
    rows = torch.ones(1 + rank, 5000, dtype=torch.bfloat16, requires_grad=rank == 0)
    scalar = torch.tensor(3.0, requires_grad=True)
    joined, scalars = accelerator.gather((rows, scalar), with_grad=True)
    (joined.mul_(rank + 1).sum() + scalars[1]).backward()
    assert joined.shape == (3, 5000) and scalar.grad == 2 * rank
    assert rows.grad is None if rank else rows.grad.eq(3).all()
    with torch.no_grad():
        assert not accelerator.gather(rows, with_grad=True).requires_grad


@cases.on(2)
def test_what_differs_from_one_process_gets_a_warning():
    def warnings_of(count, function, **options):
        accelerator = Accelerator(**options)
        with paceline_warnings() as warned:
            for batch in accelerator.prepare(DataLoader(torch.ones(count, 2), 2)):
                accelerator.gather(function(batch), with_grad=True)
        return accelerator.gather_for_metrics(warned)

    for count, function, options, text in (
        (8, torch.clone, {"global_batch_size": 8}, "each rank has 2 batches in a step"),
        (7, torch.flatten, {}, "one row per sample"),
        (6, torch.clone, {"dataloader_config": DataLoaderConfiguration(even_batches=False)}, "weight=1"),
    ):
        (warning,) = warnings_of(count, function, **options)
        assert text in warning
    with pytest.raises(TypeError, match="only tensors"):
        Accelerator().gather(["text"], with_grad=True)
