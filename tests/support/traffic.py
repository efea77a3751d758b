"""Counting the bytes that are handed to gloo."""

from collections import Counter

import torch
from torch import nn

ITEM_SIZES = {"float": 4, "c10::BFloat16": 2, "unsigned char": 1}


def traffic_of(action):
    """The bytes of input to each kind of collective."""
    with torch.profiler.profile(record_shapes=True) as profile:
        action()
    traffic = Counter()
    for event in profile.profiler.kineto_results.events():
        if event.name().startswith("gloo:"):
            traffic[event.name()] += torch.Size(event.shapes()[0]).numel() * ITEM_SIZES[event.dtypes()[0]]
    return traffic


def wide_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128), nn.Linear(128, 127))


def gradients_and_traffic(accelerator):
    """Of the second backward pass. After the first, DDP also sends the order of its buckets."""
    model = accelerator.prepare(wide_model())
    inputs = torch.randn(16, 128, generator=torch.Generator().manual_seed(accelerator.process_index))
    accelerator.backward(model(inputs).square().mean())
    model.zero_grad()
    loss = model(inputs).square().mean()
    traffic = traffic_of(lambda: accelerator.backward(loss))
    gradients = [getattr(p.grad, "full_tensor", p.grad.clone)() for p in model.parameters()]
    return torch.cat([each.flatten() for each in gradients]), traffic
