"""A strategy of a user's own, written with public names only."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from paceline import (
    Accelerator,
    DistributedDataParallelKwargs,
    FullyShardedDataParallelPlugin,
    GradScalerKwargs,
    PacelineWarning,
    ParallelismConfig,
    SettingError,
    UsageError,
)
from paceline.local_sgd import LocalSGD
from paceline.strategies import CustomStrategy
from tests.support.harness import Cases

cases = Cases(__file__)
MAX_NORM = 0.5


def largest_half(tensor):
    return tensor * (tensor.abs() >= tensor.abs().median())


class TopHalf(CustomStrategy):
    """Each rank sends the larger half of each gradient, and carries the rest over to the next step."""

    def __init__(self):
        self.residuals, self.calls = {}, 0

    def prepare_model(self, model):
        self.residuals |= {parameter: torch.zeros_like(parameter) for parameter in model.parameters()}

    def reduce_gradients(self, parameters):
        self.calls += 1
        for parameter in parameters:
            residual = self.residuals[parameter].add_(parameter.grad)
            parameter.grad.copy_(largest_half(residual))
            residual -= parameter.grad
            dist.all_reduce(parameter.grad)
            parameter.grad /= dist.get_world_size()

    def state_dict(self):
        return {"residuals": list(self.residuals.values())}

    def load_state_dict(self, state):
        for residual, saved in zip(self.residuals.values(), state["residuals"], strict=True):
            residual.copy_(saved)

    def teardown(self):
        self.residuals.clear()


class Mean(CustomStrategy):
    def reduce_gradients(self, parameters):
        for parameter in parameters:
            dist.all_reduce(parameter.grad)
            parameter.grad /= dist.get_world_size()


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).double()


def rows(count):
    generator = torch.Generator().manual_seed(1)
    return TensorDataset(*(torch.randn(count, width, generator=generator).double() for width in (4, 3)))


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def loss_of(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def plain_top_half(count):
    """One process plays both ranks. A step is two batches of each."""
    model, batches = network(), list(DataLoader(rows(count), 2))
    optimizer = sgd(model)
    residuals = [[torch.zeros_like(each) for each in model.parameters()] for _ in range(2)]
    for first in range(0, len(batches), 4):
        sent = []
        for rank in range(2):
            model.zero_grad()
            (sum(loss_of(model, batch) for batch in batches[first + rank : first + 4 : 2]) / 2).backward()
            totals = [residual + each.grad for residual, each in zip(residuals[rank], model.parameters(), strict=True)]
            sent.append([largest_half(total) for total in totals])
            residuals[rank] = [total - part for total, part in zip(totals, sent[rank], strict=True)]
        for parameter, *parts in zip(model.parameters(), *sent, strict=True):
            parameter.grad = sum(parts) / 2
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
    return model.state_dict()


def plain(count, step_size):
    model = network()
    optimizer = sgd(model)
    for batch in DataLoader(rows(count), step_size):
        loss_of(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def train(strategy, count=48, seed=0, **arguments):
    """Each rank builds other weights, and those of rank 0 count."""
    accelerator = Accelerator(strategy=strategy, **arguments)
    model = network(seed + accelerator.process_index)
    model, optimizer, loader = accelerator.prepare(model, sgd(model), DataLoader(rows(count), 2))
    if accelerator.project_dir is not None:
        accelerator.resume()
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, batch))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.end_training()
    return accelerator, model


@cases.on(2)
def test_it_trains_as_plain_pytorch_and_resumes_with_each_ranks_own_state(folder):
    arguments = {"gradient_accumulation_steps": 2, "project_dir": folder, "checkpoint_every": 4}
    first, second = TopHalf(), TopHalf()
    _, unbroken = train(first, **arguments)
    torch.testing.assert_close(unbroken.state_dict(), plain_top_half(48))
    accelerator, resumed = train(second, seed=7, **arguments)
    assert (first.calls, second.calls) == (6, 2)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), atol=0, rtol=0)
    own = second.state_dict()["residuals"][0]
    assert not torch.equal(*accelerator.gather(own[None]))
    accelerator.free_memory()
    assert not second.residuals


@cases.on(1, 2)
def test_a_plain_mean_gives_the_same_result_on_any_number_of_ranks():
    _, model = train(Mean(), count=22, global_batch_size=8)
    torch.testing.assert_close(model.state_dict(), plain(22, 8))


@cases.on(2)
def test_gradients_of_a_plain_backward_a_closure_and_an_unused_layer_are_reduced():
    accelerator, reference = Accelerator(strategy=Mean()), nn.ModuleList([network(0), network(1), network(2)])
    model, rank = copy.deepcopy(reference), accelerator.process_index
    model, optimizer = accelerator.prepare(model, sgd(model))
    plain_optimizer, batches = sgd(reference), list(DataLoader(rows(4), 2))
    for has_closure in (False, True):
        (sum(loss_of(reference[each], batches[each]) for each in range(2)) / 2).backward()
        plain_optimizer.step()
        if has_closure:
            optimizer.step(lambda: loss_of(model[rank], batches[rank]).backward())
        else:
            loss_of(model[rank], batches[rank]).backward()
            optimizer.step()
        assert model[2][0].weight.grad is None
        torch.testing.assert_close(model.state_dict(), reference.state_dict())
        model.zero_grad()
        reference.zero_grad()


@cases.on(2)
def test_all_ranks_skip_an_overflow_of_a_plain_backward_that_is_clipped():
    handlers = [GradScalerKwargs(init_scale=64)]
    accelerator, model = Accelerator(strategy=Mean(), mixed_precision="fp16", kwargs_handlers=handlers), nn.Linear(1, 1)
    model, optimizer = accelerator.prepare(model, sgd(model))
    before = copy.deepcopy(model.state_dict())
    accelerator.scaler.scale(model(torch.tensor([60000.0 * accelerator.process_index])).sum()).backward()
    accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
    optimizer.step()
    assert optimizer.step_was_skipped and accelerator.scaler.get_scale() == 32
    torch.testing.assert_close(model.state_dict(), before)


@cases.on(2)
def test_after_free_memory_a_model_must_be_prepared_again():
    accelerator, model = Accelerator(strategy=TopHalf()), network()
    model, optimizer = accelerator.prepare(model, sgd(model))
    accelerator.free_memory()
    accelerator.backward(loss_of(model, rows(2)[accelerator.process_index]))
    with pytest.raises(UsageError, match=r"to prepare\(\) again"):
        optimizer.step()
    model, optimizer = accelerator.prepare(model, optimizer)
    optimizer.step()
    weights = accelerator.gather(model[0].weight.detach()[None])
    assert torch.equal(*weights) and not torch.equal(weights[0], network()[0].weight)


@cases.on(2)
def test_nothing_is_reduced_under_local_sgd():
    strategy, model = TopHalf(), network()
    accelerator = Accelerator(strategy=strategy)
    model, optimizer = accelerator.prepare(model, sgd(model))
    with LocalSGD(accelerator, model, local_sgd_steps=2):
        accelerator.backward(loss_of(model, rows(2)[accelerator.process_index]))
        optimizer.step()
    assert strategy.calls == 0


@cases.on(2)
def test_state_of_another_number_of_ranks_is_left_out_with_a_warning(folder):
    accelerator, model = train(TopHalf(), count=8)
    accelerator.save_state(folder / "run")
    if accelerator.is_main_process:  # What a job of three ranks would have recorded.
        (folder / "run/paceline_manifest.json").unlink()
        for file in (folder / "run").glob("random_states_*"):
            content = torch.load(file, weights_only=False)
            content["paceline"]["strategy"]["ranks"] = 3
            torch.save(content, file)
    accelerator.wait_for_everyone()
    strategy = TopHalf()
    other = Accelerator(strategy=strategy)
    loaded = other.prepare(network(5))
    if other.is_main_process:
        with pytest.warns(PacelineWarning) as caught:
            other.load_state(folder / "run")
        assert any("saved on 3 ranks, and this job has 2" in str(each.message) for each in caught)
    else:
        other.load_state(folder / "run")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    assert not any(each.any() for each in strategy.residuals.values())


@cases.on(1)
def test_an_accelerator_pickles_with_its_strategy():
    accelerator, model = train(TopHalf(), count=4)
    twin, twin_model = pickle.loads(pickle.dumps((accelerator, model)))
    assert twin.prepare(twin_model) is twin_model
    torch.testing.assert_close(twin.get_state_dict(twin_model), model.state_dict())


@cases.on(1)
def test_what_cannot_work_is_refused():
    for name, options in {
        "FSDP": {"fsdp_plugin": FullyShardedDataParallelPlugin()},
        "parallelism_config": {"parallelism_config": ParallelismConfig()},
        "shard_optimizer": {"shard_optimizer": True},
        "DistributedDataParallelKwargs": {"kwargs_handlers": [DistributedDataParallelKwargs()]},
    }.items():
        with pytest.raises(SettingError, match=f"strategy=Mean contradicts {name}"):
            Accelerator(strategy=Mean(), **options)
    for wrong in (Mean, "fsdp"):
        with pytest.raises(SettingError, match="must be an instance"):
            Accelerator(strategy=wrong)

    class Forgetful(Mean):
        def state_dict(self):
            return {"count": 1}

    class Replacing(Mean):
        def prepare_model(self, model):
            model[0].weight = nn.Parameter(model[0].weight.detach())

    with pytest.raises(SettingError, match="both state_dict and load_state_dict"):
        Accelerator(strategy=Forgetful())
    with pytest.raises(UsageError, match="replaced its parameters"):
        Accelerator(strategy=Replacing()).prepare(network())
