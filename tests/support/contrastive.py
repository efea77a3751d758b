"""Two towers with a learned temperature, and their training in plain PyTorch."""

import torch
from torch import nn
from torch.utils.data import DataLoader


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.left, self.right = nn.Linear(4, 6), nn.Linear(4, 6)
        self.log_scale = nn.Parameter(torch.ones(1))

    def forward(self, left, right):
        return self.left(left).tanh(), self.right(right).tanh(), self.log_scale.exp()


def contrastive_loss(left, right, scale, rows=slice(None)):
    return nn.functional.cross_entropy(scale * left[rows] @ right.T, torch.arange(len(left), device=left.device)[rows])


def pairs(count):
    values = torch.randn(count, 2, 4, generator=torch.Generator().manual_seed(1))
    return [{"left": left, "right": left + right} for left, right in values]


def sgd(model):
    """Unlike Adam, it shows a gradient that is off by a factor."""
    return torch.optim.SGD(model.parameters(), lr=0.3)


def plain_weights(count, batch_size, accumulation=1):
    model = Towers()
    optimizer = sgd(model)
    for number, batch in enumerate(DataLoader(pairs(count), batch_size), 1):
        (contrastive_loss(*model(**batch)) / accumulation).backward()
        if number % accumulation == 0:
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()
