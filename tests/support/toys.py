"""Small models and data sets that the tests share."""

import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset


def mlp(dropout=0.0, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 1))


class Scalar(nn.Linear):
    def forward(self, input):
        return super().forward(input.to(self.weight.device))


def scalar(value=0.0):
    """A model whose gradient is its input, which may be on any device."""
    model = Scalar(1, 1, bias=False)
    nn.init.constant_(model.weight, value)
    return model


def regression_loss(model, batch):
    return (model(batch["x"]) - batch["y"]).pow(2).mean()


def weights_of(model):
    return torch.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()])


class Regression(Dataset):
    """With `noise`, samples are augmented from all three global generators."""

    def __init__(self, size, noise=0.0):
        self.inputs = torch.randn(size, 3, generator=torch.Generator().manual_seed(1))
        self.noise = noise
        self.loaded = []

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        self.loaded.append(index)
        x = self.inputs[index]
        if self.noise:
            x = x + self.noise * (torch.rand(3) + random.random() + np.random.rand())
        return {"x": x, "y": self.inputs[index].sum(0, keepdim=True), "id": index}


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return (self.items[index] for index in range(len(self.items)))


class SizedStream(Stream):
    def __len__(self):
        return len(self.items)


class GlobalShuffle:
    """A sampler that shuffles with Python's own generator."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(random.sample(range(self.size), self.size))

    def __len__(self):
        return self.size
