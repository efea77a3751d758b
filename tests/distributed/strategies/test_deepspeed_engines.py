"""Engines that several models share, and the end of an engine's life. The real DeepSpeed, on the CPU."""

import copy
import gc
import itertools
import pickle
import weakref

import deepspeed  # noqa: F401
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from paceline import Accelerator, PacelineError
from paceline.utils import find_executable_batch_size
from tests.support.harness import Cases
from tests.support.sharding import STRATEGIES, Regressor, adamw, assert_weights, fit, plain_fit, rank, rows, zero

cases = Cases(__file__, timeout=200)


def two_models(seed=0):
    torch.manual_seed(seed)
    encoder, head = nn.Sequential(nn.Linear(4, 6), nn.Tanh()), nn.Linear(6, 1)
    groups = [{"params": encoder.parameters()}, {"params": head.parameters(), "lr": 0.03}]
    return encoder, head, torch.optim.AdamW(groups, lr=0.01, eps=1e-3)


def train_both(accelerator, encoder, head, optimizer, batches):
    for inputs, targets in batches:
        with accelerator.accumulate(encoder, head):
            accelerator.backward((head(encoder(inputs)) - targets).square().mean())
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(itertools.chain(encoder.parameters(), head.parameters()), 0.5)
            optimizer.step()
            optimizer.zero_grad()


@cases.on(2)
def test_two_models_under_one_optimizer_train_save_and_resume(folder):
    *plain, optimizer = two_models()
    for inputs, targets in DataLoader(rows(16), 4):
        (plain[1](plain[0](inputs)) - targets).square().mean().backward()
        nn.utils.clip_grad_norm_([*plain[0].parameters(), *plain[1].parameters()], 0.5)
        optimizer.step()
        optimizer.zero_grad()
    batches = list(DataLoader(rows(16), 1))[rank() :: 2]
    for stage in (0, 1, 2, 3):
        for seed in (0, 7):
            accelerator = Accelerator(**zero(stage, gradient_clipping=0), gradient_accumulation_steps=2)
            encoder, head, optimizer = two_models(seed)
            first, optimizer, second = accelerator.prepare(encoder, optimizer, head)
            assert accelerator.unwrap_model(second) is head and second.in_features == 6
            assert accelerator.prepare(first) is first
            if seed == 0:
                train_both(accelerator, first, second, optimizer, batches[:4])
                accelerator.save_state(folder / str(stage))
            else:
                accelerator.load_state(folder / str(stage))
            train_both(accelerator, first, second, optimizer, batches[4:])
            for model, reference in zip((first, second), plain, strict=True):
                assert_weights(accelerator, model, reference.state_dict())
    encoder, _, optimizer = two_models()
    with pytest.raises(PacelineError, match=r"prepare\(first, second, optimizer\)"):
        accelerator.prepare(encoder, optimizer)


@cases.on(2)
def test_free_memory_without_arguments_frees_each_trial_and_leaves_the_reference_model():
    def trial():
        model = Regressor()
        held = [weakref.ref(model), weakref.ref(model.up.weight)]
        model, optimizer, frozen = accelerator.prepare(model, adamw(model), Regressor(1))
        accelerator.backward(model(*rows(4).tensors) + frozen(*rows(4).tensors).detach())
        optimizer.step()
        return held + [weakref.ref(each) for each in (model, model.optimizer, frozen, frozen.module)]

    gc.freeze()  # Collecting is slow with all of torch to look through.
    for stage in (1, 2, 3):
        accelerator, reference = Accelerator(**zero(stage, gradient_clipping=0)), Regressor(2)
        accelerator.prepare(reference)
        for _ in range(4):
            held = trial()
            accelerator.free_memory()
            assert [each() is None for each in held] == [True] * 6, stage
            with torch.no_grad():
                torch.testing.assert_close(reference(*rows(4).tensors), Regressor(2)(*rows(4).tensors))


@cases.on(2)
def test_a_model_that_outlives_its_engine_runs_and_can_train_again():
    gc.freeze()
    for stage in (2, 3):
        accelerator, model = Accelerator(**zero(stage, gradient_clipping=0), gradient_accumulation_steps=2), Regressor()
        held = weakref.ref(accelerator.prepare(model, adamw(model))[0].optimizer)
        accelerator.free_memory()
        assert held() is None
        with torch.no_grad():
            torch.testing.assert_close(model(*rows(4).tensors), Regressor()(*rows(4).tensors))
        fit(accelerator, model, plain_fit(Regressor()))


@cases.on(2)
def test_the_batch_size_search_under_zero():
    def train(batch_size, place):
        def fail_at(here):
            if here == place and batch_size > 2 and accelerator.is_last_process:
                torch.empty(2**60, dtype=torch.uint8)

        accelerator.free_memory()
        model = Regressor()
        model.up.register_forward_hook(lambda *call: call[2].register_hook(lambda _: fail_at("backward")) and None)
        model, optimizer, loader = accelerator.prepare(model, adamw(model), DataLoader(rows(12), batch_size))
        for batch in loader:
            fail_at("forward")
            accelerator.backward(model(*batch))
            fail_at("step")
            optimizer.step()
        assert_weights(accelerator, model, plain_fit(Regressor()))
        return batch_size

    gc.freeze()
    for stage, place in itertools.product((2, 3), ("forward", "backward", "step")):
        accelerator = Accelerator(**zero(stage, gradient_clipping=0))
        assert find_executable_batch_size(train, 3)(place) == 2


@cases.on(2)
def test_a_sharding_accelerator_can_be_copied_until_it_has_a_model():
    sharded_optimizer = {"shard_optimizer": True}
    for options in (
        STRATEGIES["FSDP"](),
        zero(2, gradient_clipping=0),
        zero(3, gradient_clipping=0),
        sharded_optimizer,
    ):
        for duplicate in (lambda each: pickle.loads(pickle.dumps(each)), copy.deepcopy):
            accelerator = Accelerator(**options, gradient_accumulation_steps=2)
            accelerator.prepare(DataLoader(rows(4), 1))
            twin = duplicate(accelerator)
            fit(twin, Regressor(), plain_fit(Regressor()))
            with pytest.raises(PacelineError, match=r"a copy or a pickle .*save_state"):
                duplicate(twin)
    twin = pickle.loads(pickle.dumps(Accelerator(**STRATEGIES["FSDP"](), mixed_precision="fp16")))
    assert twin.scaler.agree(torch.tensor([float(rank())])).item() == 1
