"""Checkpoints that another kind of device wrote."""

import torch
from torch import nn

from paceline import Accelerator


def test_an_optimizer_keeps_its_own_kernel_options(tmp_path):
    def job():
        torch.manual_seed(0)
        accelerator, model = Accelerator(cpu=True), nn.Linear(2, 2)
        return accelerator, *accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

    def step(accelerator, model, optimizer):
        accelerator.backward(model(torch.ones(2)).square().sum())
        optimizer.step()
        optimizer.zero_grad()

    saver, loader = job(), job()
    step(*saver)
    group = saver[2].param_groups[0]
    group.update(capturable=True, foreach=True)  # As for CUDA graphs. The CPU's kernels refuse this.
    saver[0].save_state(tmp_path / "run")
    group.update(capturable=False, foreach=None)
    loader[0].load_state(tmp_path / "run")
    step(*saver)
    step(*loader)
    assert not loader[2].param_groups[0]["capturable"]
    torch.testing.assert_close(loader[1].state_dict(), saver[1].state_dict(), atol=0, rtol=0)
