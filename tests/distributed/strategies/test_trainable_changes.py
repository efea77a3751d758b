"""What is trainable changes after `prepare`, under DDP. This also covers the private interfaces of its reducer."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DataLoader

from paceline import Accelerator, DistributedDataParallelKwargs, PacelineError
from tests.support import changing_models as changes
from tests.support.changing_models import CHANGES, Network, assert_trains_as_plain_pytorch, fit
from tests.support.harness import Cases, paceline_warnings
from tests.support.toys import scalar, weights_of

cases = Cases(__file__, on_gpus=True)


def ddp(**options):
    return Accelerator(kwargs_handlers=[DistributedDataParallelKwargs(**options)])


@cases.on(2)
def test_every_change_gives_plain_pytorchs_weights():
    with paceline_warnings() as warnings:
        for change in CHANGES:
            for options in ({}, {"fast_path": False}, {"shard_optimizer": True}):
                assert_trains_as_plain_pytorch(change, Accelerator(**options))
            assert_trains_as_plain_pytorch(change, ddp(find_unused_parameters=True))
            assert_trains_as_plain_pytorch(change, Accelerator(), calls_accelerator=False)
        assert_trains_as_plain_pytorch(changes.unfreeze, ddp(comm_hook="fp16"), margin=1e-3)
        assert_trains_as_plain_pytorch(changes.freeze, ddp(gradient_as_bucket_view=True))
    assert not warnings


@cases.on(2)
def test_a_static_graph_follows_and_a_functional_call_is_no_change():
    def gradient(model, x):
        model.zero_grad()
        model(x).backward()
        return accelerator.gather(model.module.body.bias.grad[None])

    accelerator, bare = ddp(static_graph=True), Network()
    bare.body.requires_grad_(False)
    model, optimizer = accelerator.prepare(bare, torch.optim.SGD(bare.parameters(), 0.1))
    x = torch.full((1, 4), float(accelerator.process_index), device=accelerator.device)
    model(x).backward()
    bare.body.requires_grad_()
    for _ in range(5):
        assert torch.equal(*gradient(model, x))
        optimizer.step()

    model = Accelerator().prepare(scalar(1.0))
    scaled = {"module.weight": model.module.weight * (1 + 2 * accelerator.process_index)}
    output = torch.func.functional_call(model, scaled, torch.ones(1))
    output.backward()
    assert output == 1 + 2 * accelerator.process_index and model.module.weight.grad == 2


@cases.on(2)
def test_a_compiled_model_follows_too():
    assert_trains_as_plain_pytorch(changes.unfreeze, Accelerator(dynamo_backend="eager"))


@cases.on(2)
def test_a_lasting_change_gets_a_new_reducer_and_switching_does_not():
    for change, count in [(changes.unfreeze, 2), (changes.alternate, 1), (changes.alternate_within_steps, 1)]:
        reducers = set()
        fit(change, Accelerator(), after_step=lambda model, seen=reducers: seen.add(model.reducer))
        assert len(reducers) == count


@cases.on(2)
def test_the_state_of_an_unfrozen_layer_is_sharded():
    accelerator = Accelerator(shard_optimizer=True)
    fit(changes.unfreeze_all, accelerator)
    assert sum(accelerator.gather_for_metrics([len(accelerator._optimizers[0].state)], use_gather_object=True)) == 6


@cases.on(2)
def test_a_hook_of_the_scripts_own_is_not_dropped():
    model = Accelerator().prepare(Network())
    model.register_comm_hook(None, allreduce_hook)
    model.module.body.requires_grad_(False)
    with pytest.raises(PacelineError, match="register the hook again"):
        model(torch.ones(1, 4))


@cases.on(2)
def test_a_changed_model_is_freed_and_its_ignored_parameters_stay_local():
    accelerator, bare = Accelerator(), Network()
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(bare, ["head.bias"])
    model, x = accelerator.prepare(bare), torch.full((1, 4), float(accelerator.process_index))
    for trains in (True, False):
        bare.body.requires_grad_(trains)
        accelerator.backward(model(x))
    local, averaged = accelerator.gather((bare.head.bias.grad[None], bare.middle.bias.grad[None]))
    assert not torch.equal(*local) and torch.equal(*averaged)
    held = weakref.ref(bare.middle.weight)
    model, bare = accelerator.free_memory(model, bare)
    gc.collect()
    assert held() is None


@cases.on(2)
def test_a_model_that_is_frozen_for_a_steps_last_batch():
    accelerator, bare = Accelerator(gradient_accumulation_steps=2), [scalar(), scalar()]
    models, x = accelerator.prepare(*bare), torch.full((1,), 4.0 * accelerator.process_index)
    for trains in (True, False):
        bare[0].requires_grad_(trains)
        with accelerator.accumulate(*models):
            accelerator.backward(models[0](x) + models[1](x))
    assert [each.weight.grad.item() for each in bare] == [1, 2]


def adversarial(weighted, accelerator=None):
    """Each model is frozen for the other's loss, and the critic's optimizer gains a parameter of no model."""
    torch.manual_seed(0)
    bare = [nn.Linear(4, 4), nn.Linear(4, 1)]
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in bare]
    rows = torch.randn(24, 4)
    models, loader, scale = bare, DataLoader(rows, 8), nn.Parameter(torch.ones(()))
    if accelerator:
        *models, loader = accelerator.prepare(*bare, DataLoader(rows, 2))
        optimizers, scale = accelerator.prepare(*optimizers), nn.Parameter(torch.ones((), device=accelerator.device))
    optimizers[1].add_param_group({"params": [scale]})
    for x in loader:
        for turn in (1, 0):
            for index, each in enumerate(bare):
                each.requires_grad_(index == turn)
            loss = (models[1](models[0](x)) * scale - turn).square().mean()
            accelerator.backward(loss, weight=3 if weighted else None) if accelerator else loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return torch.cat([*map(weights_of, bare), scale.detach().cpu()[None]])


@cases.on(1, 2)
def test_two_models_that_take_turns_under_global_batch_size():
    for weighted in (False, True):
        torch.testing.assert_close(adversarial(weighted, Accelerator(global_batch_size=8)), adversarial(weighted))


@cases.on(1, 2)
def test_weighting_leaves_gradients_alone_that_are_kept_from_step_to_step():
    for options in ({"global_batch_size": 4}, {"global_batch_size": 4, "mixed_precision": "bf16"}, {}):
        accelerator = Accelerator(**options or {"gradient_accumulation_steps": 4 // Accelerator().num_processes})
        bare = scalar()
        optimizer = torch.optim.SGD(bare.parameters(), 0.0)
        model, optimizer, loader = accelerator.prepare(bare, optimizer, DataLoader(torch.ones(16, 1)))
        found = []
        for x in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(x).mean(), weight=3)
                optimizer.step()
                if accelerator.sync_gradients:
                    found.append(bare.weight.grad.item())
                    if len(found) == 2:
                        optimizer.zero_grad(set_to_none=False)
        assert found == pytest.approx([1, 2, 1, 2], rel=1e-2)
