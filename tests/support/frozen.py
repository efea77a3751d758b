"""A run that trains a small adapter beside a large frozen layer."""

from pathlib import Path

import torch
from torch import nn

from paceline import Accelerator, ProjectConfiguration


class Adapted(nn.Module):
    def __init__(self, adapter_seed=0):
        super().__init__()
        torch.manual_seed(0)
        self.base, self.tied = nn.Linear(511, 256), nn.Linear(511, 256, bias=False)
        self.norm, self.head = nn.BatchNorm1d(256), nn.Linear(256, 1)
        self.tied.weight = self.base.weight
        self.requires_grad_(False)
        torch.manual_seed(adapter_seed)
        self.adapter = nn.Sequential(nn.Linear(511, 1), nn.Linear(1, 256))

    def forward(self, inputs):
        return self.head(self.norm(self.base(inputs) + self.adapter(inputs))).square().mean()


class Run:
    """Every rank has the same samples, so that BatchNorm's statistics do not depend on the layout."""

    def __init__(self, folder, options, adapter_seed=0, change=None, resumes=True, is_on=True):
        self.accelerator = Accelerator(
            project_config=ProjectConfiguration(folder, save_trainable_only=is_on), **options
        )
        self.bare = Adapted(adapter_seed)
        if change:
            change(self.bare)
        optimizer = torch.optim.AdamW(self.bare.parameters(), lr=0.01, eps=1e-2)
        self.model, self.optimizer = self.accelerator.prepare(self.bare, optimizer)
        self.step = self.accelerator.resume().step if resumes else 0

    def train(self, until):
        for step in range(self.step, until):
            inputs = torch.randn(4, 511, generator=torch.Generator().manual_seed(step))
            self.accelerator.backward(self.model(inputs.to(self.accelerator.device)))
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.step = until
        return self

    def weights(self):
        """On the main process."""
        state = self.accelerator.get_state_dict(self.model)
        return {name: each.cpu().clone() for name, each in state.items() if self.accelerator.is_main_process}


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".py")
