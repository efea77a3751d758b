"""Loops that are legal and unusual."""

import itertools
from unittest.mock import patch

import pytest
import torch
from torch.optim import SGD
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

from paceline import Accelerator, DataLoaderConfiguration, utils
from tests.support.harness import Cases, paceline_warnings
from tests.support.toys import Stream, scalar

cases = Cases(__file__)


def exact_run(size=4, samples=16):
    accelerator, bare = Accelerator(global_batch_size=size), scalar()
    loader = DataLoader(torch.ones(samples, 1), 2)
    return accelerator, bare, *accelerator.prepare(bare, SGD(bare.parameters(), 1.0), loader)


@cases.on(1, 2)
def test_each_optimizer_may_zero_its_gradients_before_its_own_backward():
    accelerator, first, model, optimizer, loader = exact_run()
    second = scalar()
    turns = [(model, optimizer), accelerator.prepare(second, SGD(second.parameters(), 1.0))]
    with paceline_warnings() as warnings:
        for x in loader:
            for model, optimizer in turns:
                optimizer.zero_grad()
                accelerator.backward(model(x).mean())
                optimizer.step()
    assert first.weight == second.weight == -4
    assert ["as in a GAN" in text for text in warnings] == [True] * accelerator.is_main_process


@cases.on(2)
def test_a_batch_may_be_fetched_inside_the_block_whose_models_are_in_a_list():
    accelerator, bare = Accelerator(global_batch_size=8), scalar()
    loader = DataLoader(torch.arange(16.0)[:, None], 2)
    model, optimizer, loader = accelerator.prepare(bare, SGD(bare.parameters(), 1.0), loader)
    batches = iter(loader)
    for _ in range(len(loader)):
        with accelerator.accumulate([model, None]):
            x = next(batches)
            accelerator.backward(model(x).mean())
            optimizer.step()
            optimizer.zero_grad()
    batches.close()
    assert bare.weight == -15


@cases.on(1, 2)
def test_an_unfinished_step_does_not_spill_into_the_next():
    accelerator, bare, model, optimizer, loader = exact_run(size=8)
    with paceline_warnings() as warnings:
        for breaks in (True, False):
            for x in loader:
                accelerator.backward(model(x).mean())
                optimizer.step()
                optimizer.zero_grad()
                if breaks:
                    break
    assert bare.weight == -2 and len(warnings) == accelerator.is_main_process


@cases.on(1, 2)
def test_peeks_leave_randomness_and_position_alone():
    def run(peeks):
        utils.set_seed(0, device_specific=True)
        accelerator, _, model, optimizer, loader = exact_run()
        other, history = accelerator.prepare(DataLoader(range(4))), []
        for _ in range(2):
            for x in loader:
                accelerator.backward(model(x).mean())
                optimizer.step()
                for each in (other, loader) * peeks:
                    next(iter(each))
                state = loader.state_dict()
                history.append((torch.rand(1).item(), state["epoch"], state["consumed"], accelerator.sync_gradients))
        assert len(set(utils.gather_object([torch.rand(1).item()]))) == accelerator.num_processes
        return history

    assert run(peeks=True) == run(peeks=False)


@cases.on(1, 2)
def test_a_peek_that_gets_a_ranks_only_batch_is_no_epoch():
    def orders(peeks):
        utils.set_seed(0)
        loader = Accelerator(global_batch_size=8).prepare(DataLoader(range(8), 4, shuffle=True))
        for _ in range(3):
            if peeks:
                next(iter(loader))
            yield torch.cat(list(loader)).tolist()

    assert list(orders(peeks=True)) == list(orders(peeks=False))


@cases.recorded(on=(1, 2))
def draws_beside_a_cycle():
    utils.set_seed(0)
    accelerator, _, model, optimizer, loader = exact_run()
    other, draws = accelerator.prepare(DataLoader(torch.ones(4, 1), 2)), []
    for x, y in zip(loader, itertools.cycle(other)):
        draws.append(torch.rand(()).item())
        accelerator.backward(model(x + y).mean())
        optimizer.step()
    return draws


def test_the_end_of_a_cycled_loader_leaves_the_batchs_random_numbers_alone():
    (alone,) = cases.results(draws_beside_a_cycle, 1)
    assert cases.results(draws_beside_a_cycle, 2) == [alone[::2], alone[1::2]]


@cases.on(1)
def test_a_new_seed_gives_a_new_run():
    accelerator, orders = Accelerator(global_batch_size=4), []
    for seed in (1, 2, 1):
        utils.set_seed(seed)
        orders.append(torch.cat(list(accelerator.prepare(DataLoader(range(20), 2, shuffle=True)))).tolist())
        accelerator.free_memory()
    assert orders[0] == orders[2] != orders[1]


@cases.on(1)
def test_a_zero_weight_that_is_never_read_still_keeps_nan_out():
    """The patch stands in for a weight on an accelerator."""
    accelerator, bare, model, _, loader = exact_run(samples=4)
    with patch("paceline._internal.loop.coordinator.known_value", return_value=None):
        for x, mask in zip(loader, torch.tensor([0.0, 1.0]), strict=True):
            accelerator.backward((model(x).mean() * mask) / mask, weight=mask)
    assert bare.weight.grad == 1


@cases.on(2)
def test_an_evaluation_loader_that_idles_is_pointed_out():
    accelerator = exact_run()[0]
    loader, calls = accelerator.prepare(DataLoader(torch.ones(16), 4)), []
    with paceline_warnings() as warnings:
        accelerator.mean_over(loader, lambda x: calls.append(x) or 1)
        assert (len(calls), len(list(loader))) == (2, 4)
    assert ["evaluation_mode=True" in text for text in warnings] == [True] * accelerator.is_main_process
    assert len(accelerator.prepare_data_loader(DataLoader(torch.ones(16), 4), evaluation_mode=True)) == 2


@cases.on(2)
def test_the_second_loader_of_a_zip_is_not_taken_for_an_idle_evaluation():
    accelerator, _, model, optimizer, loader = exact_run(size=2)
    other = accelerator.prepare(DataLoader(torch.ones(16, 1), 2))
    with paceline_warnings() as warnings:
        for x, y in zip(loader, other, strict=True):
            accelerator.backward(model(x + y).mean())
            optimizer.step()
    assert not warnings


@cases.on(1, 2)
def test_weighting_leaves_alone_what_a_script_puts_into_a_gradient_after_zero_grad():
    for set_to_none in (True, False):
        accelerator, bare, model, optimizer, loader = exact_run(size=12, samples=36)
        for x in loader:
            accelerator.backward(model(x).mean(), weight=3)
            optimizer.step()
            optimizer.zero_grad(set_to_none)
            if accelerator.sync_gradients:
                bare.weight.grad = torch.ones_like(bare.weight) if set_to_none else bare.weight.grad.add_(1)
        assert bare.weight.item() == pytest.approx(-5)


@cases.on(2)
def test_the_user_stays_in_charge_of_a_sampler():
    accelerator, sampler = Accelerator(), WeightedRandomSampler([1, 1, 1], 8)
    loader = accelerator.prepare(DataLoader(range(3), 2, sampler=sampler))
    sampler.weights = torch.tensor([0.0, 0.0, 1.0])
    assert torch.cat(list(loader)).tolist() == [2] * 4
    sampler = DistributedSampler(range(2))
    loader, epochs = accelerator.prepare(DataLoader(range(2), sampler=sampler)), []
    for epoch in range(4):
        sampler.set_epoch(epoch)
        epochs += [sampler.epoch for _ in loader]
        list(loader)
    assert epochs == [0, 1, 2, 3]


@cases.on(2)
def test_results_that_come_as_tuples_or_as_one_record_per_sample():
    accelerator, ids, boxes = Accelerator(), [], []
    for batch in accelerator.prepare(DataLoader(range(5), 2, collate_fn=tuple)):
        ids += accelerator.gather_for_metrics(batch)
        boxes += accelerator.gather_for_metrics([{"boxes": torch.ones(index, 4)} for index in batch])
    assert ids == [len(record["boxes"]) for record in boxes] == [0, 1, 2, 3, 4]


@cases.on(2)
def test_free_functions_keep_uneven_ranks_in_step():
    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(even_batches=False))
    loader = accelerator.prepare(DataLoader(range(5), 2))
    assert [index for batch in loader for index in utils.gather_object(batch.tolist())] == [0, 1, 2, 3, 4]


@cases.on(2)
def test_the_main_rank_may_read_another_loader_alone():
    accelerator = Accelerator()
    training, samples = accelerator.prepare(DataLoader(range(8)), DataLoader(range(8)))
    samples = iter(samples)
    for index, x in enumerate(training):
        if index == 2 and accelerator.is_main_process:
            next(samples)
        assert accelerator.gather(x).tolist() == [2 * index, 2 * index + 1]
    samples.close()


@cases.on(2)
def test_text_is_not_split_and_views_are_sent_small():
    accelerator = Accelerator()
    with accelerator.split_between_processes({"prompt": "a cat", "seeds": [0, 1], "steps": 5}) as own:
        assert own == {"prompt": "a cat", "seeds": [accelerator.process_index], "steps": 5}
    sizes = [x.untyped_storage().nbytes() for x in accelerator.prepare(DataLoader(Stream(torch.ones(4, 9)), None))]
    assert sizes == pytest.approx([144] * 2 if accelerator.is_main_process else [36] * 2)
