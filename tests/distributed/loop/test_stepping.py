"""Accumulation, weights and schedulers without `global_batch_size`."""

import copy
import pickle

import pytest
import torch
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader

from paceline import Accelerator, DataLoaderConfiguration, SettingError, UsageError
from paceline.utils import GradientAccumulationPlugin, gather
from tests.support.harness import Cases, paceline_warnings
from tests.support.toys import scalar

cases = Cases(__file__, on_gpus=True)


def prepared_scalar(accelerator, rate=1.0):
    model = scalar()
    return accelerator.prepare(model, SGD(model.parameters(), rate))


def value_of(model):
    return next(model.parameters()).item()


def linear_decay(length, steps, **options):
    accelerator = Accelerator(**options)
    model, optimizer = prepared_scalar(accelerator)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: max(0.0, 1 - step / length))
    scheduler, loader = accelerator.prepare(scheduler, DataLoader(torch.ones(steps * accelerator.num_processes, 1)))
    rates = []
    with paceline_warnings() as warnings:
        for x in loader:
            accelerator.backward(model(x).sum())
            optimizer.step()
            scheduler.step()
            rates.append(scheduler.get_last_lr()[0])
    return rates[4], gather(torch.tensor([len(warnings)])).sum().item(), warnings


@cases.on(2)
def test_a_schedule_that_runs_out_is_reported_once():
    rate, count, warnings = linear_decay(10, 10)
    assert (rate, count) == (0.0, 1) and all('scheduler_unit="step"' in text for text in warnings)
    assert linear_decay(20, 10)[:2] == (0.5, 0)
    assert linear_decay(10, 10, scheduler_unit="step")[:2] == (0.5, 0)
    assert linear_decay(10, 10, global_batch_size=2)[:2] == (0.5, 0)


@cases.on(2)
def test_schedules_that_never_reach_zero_run_out_too():
    accelerator = Accelerator()
    for make, runs_out in [
        (lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=5, cycle_momentum=False), True),
        (lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 6, 0.1), True),
        (lambda optimizer: lr_scheduler.LinearLR(optimizer, 0.1, 1.0, 2), False),
    ]:
        _, optimizer = prepared_scalar(accelerator)
        scheduler = accelerator.prepare(make(optimizer))
        with paceline_warnings() as warnings:
            for _ in range(6):
                optimizer.step()
                scheduler.step()
        assert len(warnings) == (runs_out and accelerator.is_main_process)


@cases.on(1, 2)
def test_a_metric_is_reported_once_and_alike_everywhere():
    accelerator = Accelerator()
    _, optimizer = prepared_scalar(accelerator)
    scheduler = accelerator.prepare(lr_scheduler.ReduceLROnPlateau(optimizer, patience=0))
    for loss in (3, 2, 1):
        scheduler.step(loss)
    assert optimizer.param_groups[0]["lr"] == 1
    scheduler.step(metrics=torch.tensor(0.5 + 2 * accelerator.process_index))
    assert optimizer.param_groups[0]["lr"] == (1 if accelerator.num_processes == 1 else 0.1)


@cases.on(1, 2)
def test_two_models_with_a_block_each_both_train():
    for weights in (None, [(1, 3), (3, 1)]):
        accelerator = Accelerator(gradient_accumulation_steps=2)
        pairs = [prepared_scalar(accelerator) for _ in range(2)]
        for index, x in enumerate(torch.tensor([[1.0], [5.0], [1.0], [5.0]])):
            for which, (model, optimizer) in enumerate(pairs):
                with accelerator.accumulate(model):
                    accelerator.backward(model(x).sum(), weight=weights and weights[which][index % 2])
                    optimizer.step()
                    optimizer.zero_grad()
        assert [value_of(model) for model, _ in pairs] == pytest.approx([-8, -4] if weights else [-6, -6])


@cases.on(1)
def test_an_optimizer_that_never_gets_its_turn_is_reported():
    accelerator = Accelerator(gradient_accumulation_steps=2)
    pairs = [prepared_scalar(accelerator) for _ in range(2)]
    with paceline_warnings() as warnings:
        for model, optimizer in pairs * 8:
            with accelerator.accumulate(*(model for model, _ in pairs)):
                accelerator.backward(model(torch.ones(1)).sum())
                optimizer.step()
                optimizer.zero_grad()
    assert len(warnings) == 1 and "does not train" in warnings[0]


@cases.on(1, 2)
def test_zero_grad_first_gets_one_warning():
    for is_first in (True, False):
        accelerator = Accelerator(gradient_accumulation_steps=4)
        model, optimizer = prepared_scalar(accelerator)
        with paceline_warnings() as warnings:
            for _ in range(12):
                with accelerator.accumulate(model):
                    if is_first:
                        optimizer.zero_grad()
                    accelerator.backward(model(torch.ones(1)).sum())
                    optimizer.step()
                    if not is_first:
                        optimizer.zero_grad()
        assert ["thrown away" in text for text in warnings] == [True] * (is_first and accelerator.is_main_process)
        assert value_of(model) == (-0.75 if is_first else -3)


@cases.on(1, 2)
def test_weights_count_tokens_across_batches_and_ranks():
    for plugin in ({}, {"sync_each_batch": True}):
        steps = 2 // Accelerator().num_processes
        accelerator = Accelerator(gradient_accumulation_plugin=GradientAccumulationPlugin(steps, **plugin))
        model, optimizer = prepared_scalar(accelerator)
        for x, tokens in accelerator.prepare(DataLoader([(torch.tensor([10.0]), 1), (torch.tensor([0.0]), 9)] * 3)):
            with accelerator.accumulate(model):
                accelerator.backward(model(x).mean(), weight=tokens)
                optimizer.step()
                optimizer.zero_grad()
        assert value_of(model) == pytest.approx(-3)


@cases.on(1, 2)
def test_accumulating_by_hand():
    accelerator = Accelerator()
    model, optimizer = prepared_scalar(accelerator)
    x, mean = torch.tensor([1.0 + accelerator.process_index]), (accelerator.num_processes + 1) / 2
    with accelerator.no_sync(model):
        accelerator.backward(model(x).sum(), weight=3)
    accelerator.backward(model(5 * x).sum(), weight=1)
    assert next(model.parameters()).grad.item() == pytest.approx(2 * mean)
    optimizer.zero_grad()
    with accelerator.no_sync(model):
        first, second = model(x).sum(), model(x).sum()
    accelerator.backward(first)
    assert next(model.parameters()).grad.item() == x.item()
    with accelerator.trigger_sync_in_backward(model):
        accelerator.backward(second)
    assert next(model.parameters()).grad == 2 * mean


@cases.on(1)
def test_bad_losses_and_weights_are_refused():
    accelerator = Accelerator(gradient_accumulation_steps=2)
    model, _ = prepared_scalar(accelerator)
    for weight in (-1, float("nan"), torch.ones(2)):
        with pytest.raises(SettingError, match="weight"):
            accelerator.backward(model(torch.ones(1)).sum(), weight=weight)
    with pytest.raises(SettingError, match="labels"):
        accelerator.backward(None)
    with accelerator.accumulate(model):
        accelerator.backward(model(torch.ones(1)).sum(), weight=2)
        with pytest.raises(UsageError, match="different weights"):
            accelerator.backward(model(torch.ones(1)).sum(), weight=3)
    with accelerator.accumulate(model), pytest.raises(UsageError, match="all or none"):
        accelerator.backward(model(torch.ones(1)).sum())


@cases.on(1, 2)
def test_clipping_by_value_and_closures():
    accelerator = Accelerator()
    model, optimizer = prepared_scalar(accelerator)
    accelerator.backward(model(torch.tensor([7.0])).sum())
    accelerator.clip_grad_value_(model.parameters(), 2.0)
    optimizer.step()
    assert value_of(model) == -2

    def closure():
        optimizer.zero_grad()
        accelerator.backward(loss := model(torch.ones(1)).sum())
        return loss

    assert optimizer.step(closure) == -2 and value_of(model) == -3


@cases.on(2)
def test_uneven_inputs_train_with_join_and_without():
    for joins in (True, False):
        accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(even_batches=joins))
        model, optimizer = prepared_scalar(accelerator)
        loader, seen = accelerator.prepare(DataLoader(torch.ones(5, 1))), 0
        with accelerator.join_uneven_inputs([model], even_batches=False) if joins else torch.enable_grad():
            for x in loader:
                accelerator.backward(model(x).sum())
                optimizer.step()
                optimizer.zero_grad()
                seen += not accelerator.is_filler
        assert seen == 3 - accelerator.process_index and value_of(model) == -2.5
        assert len(loader) == (3 if joins else seen)


@cases.on(1, 2)
def test_prepare_takes_anything_in_any_order_and_again():
    accelerator, model = Accelerator(), scalar()
    optimizer = SGD(model.parameters(), 1.0)
    scheduler = accelerator.prepare_scheduler(lr_scheduler.StepLR(optimizer, 1))
    objects = accelerator.prepare(optimizer, "text", None, DataLoader(range(4)), model, scheduler)
    assert objects[1:3] == ("text", None) and objects[5] is scheduler
    assert isinstance(objects[0], torch.optim.Optimizer) and objects[0].optimizer is optimizer
    assert accelerator.prepare(*objects) == objects
    assert accelerator.prepare(optimizer, model) == (objects[0], objects[4])
    assert accelerator.unwrap_model(objects[4]) is model and list(accelerator.get_state_dict(objects[4])) == ["weight"]
    assert accelerator.free_memory(1, 2) == [None, None] and not accelerator._models
    assert accelerator.prepare(*objects) == objects and accelerator._models == [objects[4]]
    frozen = scalar().requires_grad_(False)
    assert accelerator.prepare(frozen) is frozen
    for each in (objects[0], objects[3], scheduler):
        assert type(pickle.loads(pickle.dumps(each))) is type(copy.deepcopy(each)) is type(each)
    with pytest.raises(SettingError, match="2 entries for 1"):
        accelerator.prepare(model, device_placement=[True, False])


@cases.on(1)
def test_free_memory_forgets_the_weights_of_earlier_losses():
    accelerator = Accelerator(gradient_accumulation_steps=2)
    accelerator.backward(accelerator.prepare(scalar())(torch.ones(1)).sum(), weight=3)
    accelerator.free_memory()
    model = accelerator.prepare(scalar())
    with accelerator.accumulate(model):
        accelerator.backward(model(torch.tensor([100.0])).sum())
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
    assert model.weight.grad.item() == pytest.approx(1)
