"""A run with a `WeightAverage`, and the same average by hand in plain PyTorch."""

from types import SimpleNamespace

import torch

from paceline import Accelerator
from paceline.callbacks import WeightAverage
from tests.support.checkpoints import Net

DECAY = 0.6


def samples(step):
    return torch.arange(12) * (step + 1) // 2


def build(seed=0):
    torch.manual_seed(seed)
    model = Net()
    return model, torch.optim.AdamW(model.parameters(), lr=0.1, eps=1e-3)


def by_hand(steps, change=None):
    model, optimizer = build()
    average = {name: each.clone() for name, each in model.state_dict().items()}
    for step in range(steps):
        if change:
            change(model, step)
        model(samples(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        average = {name: DECAY * average[name] + (1 - DECAY) * each for name, each in model.state_dict().items()}
    weights = {name: each.clone() for name, each in model.state_dict().items()}
    model.load_state_dict(average)
    return SimpleNamespace(weights=weights, average=average, loss=model(samples(0)).detach())


def assert_close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0, check_device=False)


class Run:
    """The average is added before `prepare` if `is_early`, after `resume` if `is_late`, and otherwise between them."""

    def __init__(self, options, seed=0, device=None, is_early=False, is_late=False, is_added=True, change=None, **rest):
        accelerator = self.accelerator = Accelerator(**options, **rest)
        model, optimizer = build(seed)
        self.change, self.step = change or (lambda *_: None), 0
        self.change(model, 0)
        if is_early:
            accelerator.add_callback(average := WeightAverage(model, DECAY, device=device))
        self.model, self.optimizer = accelerator.prepare(model, optimizer)
        self.average = average if is_early else WeightAverage(self.model, DECAY, device=device)
        if not is_early and not is_late:
            accelerator.add_callback(self.average)
        if accelerator.project_dir:
            self.step = accelerator.resume().step
        if is_late and is_added:
            accelerator.add_callback(self.average)

    def train(self, until):
        accelerator = self.accelerator
        for step in range(self.step, until):
            self.change(accelerator.unwrap_model(self.model), step)
            own = samples(step)[accelerator.process_index :: accelerator.num_processes]
            accelerator.backward(self.model(own.to(accelerator.device)))
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.step = until
        return self

    @torch.no_grad()
    def evaluate(self):
        return self.model(samples(0).to(self.accelerator.device))

    def weights(self):
        return {name: each.clone() for name, each in self.accelerator.get_state_dict(self.model).items()}

    def averaged(self):
        with self.average.applied():
            return self.accelerator.get_state_dict(self.model)  # Not a clone: it must outlast the block.

    def check(self, steps, change=None):
        expected, average, weights = by_hand(steps, change), self.averaged(), self.weights()
        if self.accelerator.is_main_process:
            assert_close((average, weights), (expected.average, expected.weights))
