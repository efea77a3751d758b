"""Random numbers that a script draws under `global_batch_size`, at every place in its loop."""

import random
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from paceline import Accelerator
from paceline._internal.checkpoint import rank_state
from paceline.callbacks import Callback
from paceline.utils import set_seed
from tests.support.harness import Cases, paceline_warnings
from tests.support.toys import Regression, mlp, regression_loss, weights_of

cases = Cases(__file__, on_gpus=True)
pytestmark = pytest.mark.gpu
MARGIN = 1e-5  # One draw from another seed moves a weight by about 1e-2.


def noise_like(tensor):
    on_host = torch.randn(()).item() + random.gauss(0, 1) + np.random.randn()
    return 0.01 * (torch.randn_like(tensor) + on_host)


def shake(tensors):
    for tensor in tensors:
        tensor.data += noise_like(tensor)


class Shaker(Callback):
    def __init__(self, model):
        self.model = model

    def on_before_optimizer_step(self, optimizer):
        shake(each.grad for each in self.model.parameters())

    def on_step_end(self, step):
        shake(self.model.parameters())


def train(*places, size=12, samples=29, folder=None, stop_at=None, **options):
    accelerator = Accelerator(global_batch_size=size, project_dir=folder, **options)
    model = mlp(dropout=0.3)
    set_seed(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
    loaders = DataLoader(Regression(samples, noise=0.1), 4, shuffle=True), DataLoader(Regression(9, noise=0.1), 2)
    model, optimizer, loader, held_out = accelerator.prepare(model, optimizer, *loaders)
    if "callback" in places:
        accelerator.add_callback(Shaker(model))
    (first_epoch, steps), latents = accelerator.resume() if folder else (0, 0), []

    def at(place, gradients=False):
        if place in places and accelerator.sync_gradients:
            shake(each.grad if gradients else each for each in model.parameters())

    def evaluate():
        accelerator.mean_over(held_out, lambda batch: regression_loss(model, batch))
        at("evaluation")

    for epoch in range(first_epoch, 3):
        at("epoch start")
        for batch in loader:
            accelerator.backward(regression_loss(model, batch))
            if "second loss" in places:
                latent = noise_like(batch["x"])
                latents.append(accelerator.gather_for_metrics([latent[0, 0].item()], use_gather_object=True))
                loss = model(batch["x"] + latent).square().mean()
                at("between losses", gradients=True)
                accelerator.backward(loss)
            at("gradients", gradients=True)
            optimizer.step()
            optimizer.zero_grad()
            at("weights")
            if accelerator.sync_gradients:
                steps += 1
                if steps % 2:
                    evaluate()
                if steps == stop_at:
                    return accelerator.save_state()
        at("epoch end")
        evaluate()
        if stop_at == f"epoch {epoch}":
            return accelerator.save_state()
    return {"weights": weights_of(model), "latents": [each for part in latents for each in part]}


IN_THE_LOOP = ("second loss", "gradients", "weights", "callback", "evaluation", "epoch end")
RUNS = {
    **{place: lambda place=place: train(place) for place in (*IN_THE_LOOP, "epoch start", "nowhere")},
    "everywhere": lambda: train(*IN_THE_LOOP),
    "one batch to a step": lambda: train(*IN_THE_LOOP, "between losses", size=4),
    "shard_optimizer": lambda: train(*IN_THE_LOOP, shard_optimizer=True),
}


@cases.recorded
def runs():
    with paceline_warnings() as warnings:
        results = {name: run() for name, run in RUNS.items()}
    assert not [each for each in warnings if "evaluation_mode" not in each]
    with paceline_warnings() as warnings:
        results["both purposes"] = train("between losses", "second loss", samples=28)
    assert any("Between two backward calls" in each for each in warnings) == Accelerator().is_main_process
    return results


@pytest.mark.parametrize("processes", [2, 3])
@pytest.mark.parametrize("name", [*RUNS, "both purposes"])
def test_replicas_stay_equal_and_give_the_result_of_one_rank(name, processes):
    (alone,), results = cases.results(runs, 1), cases.results(runs, processes)
    for result in results:
        assert torch.equal(result[name]["weights"], results[0][name]["weights"])
        torch.testing.assert_close(result[name], alone[name], atol=MARGIN, rtol=0)
    assert name == "nowhere" or not torch.allclose(alone[name]["weights"], alone["nowhere"]["weights"], atol=1e-3)


def test_a_second_loss_gets_numbers_of_its_own_for_each_batch_from_the_third_step_on():
    latents = cases.results(runs, 2)[0]["everywhere"]["latents"]
    assert len(latents) == 24 and len(set(latents[6:])) == 18


@cases.on(2)
def test_a_resumed_run_draws_the_same(folder):
    for index, (places, stop_at) in enumerate(
        [(IN_THE_LOOP, 1), (IN_THE_LOOP, 3), (IN_THE_LOOP, 5), (("epoch start", "second loss"), "epoch 0")]
    ):
        train(*places, folder=folder / str(index), stop_at=stop_at)
        resumed = train(*places, folder=folder / str(index))
        torch.testing.assert_close(resumed["weights"], train(*places)["weights"], atol=MARGIN, rtol=0)


@cases.on(2)
def test_a_rank_that_is_new_after_a_resume_draws_as_the_others_do(folder):
    """Rank 1 is made to borrow rank 0's file, as it does where the checkpoint is of one rank."""
    train("epoch start", folder=folder, stop_at="epoch 0")
    restore = rank_state.restore

    def borrowing(run, state, *rest, **options):
        return restore(run, rank_state.borrowed(state) if run.world.rank else state, *rest, **options)

    with patch.object(rank_state, "restore", borrowing):
        resumed = train("epoch start", folder=folder)
    torch.testing.assert_close(resumed, train("epoch start"), atol=MARGIN, rtol=0)
