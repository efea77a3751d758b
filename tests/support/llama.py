"""A tiny Llama, and a loop that trains it."""

import functools

import torch
from transformers import LlamaConfig, LlamaForCausalLM

STEPS = 8
# How far an FP8 run's loss may be from the bf16 run's, at every step. The loss falls by more than 0.8 meanwhile.
MARGIN = 0.03
# Seven linear layers in each of two blocks, less the model's first. The last one is the head.
CONVERTED = 13


def llama(layers=2):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, use_cache=False, **sizes))


def tokens(rows=4):
    """Counting sequences, which are quick to learn."""
    return (torch.arange(rows)[:, None] * 5 + torch.arange(8)) % 32


def fp8_layers(model):
    return {name: layer for name, layer in model.named_modules() if type(layer).__name__ == "Float8Linear"}


def prepare(accelerator, model=None):
    model = model or llama()
    return accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=3e-3))


def train(accelerator, model, optimizer, steps=STEPS, batch=None):
    """The loss of each step, over all processes."""
    if batch is None:
        batch = tokens().chunk(accelerator.num_processes)[accelerator.process_index]
    losses = []
    for _ in range(steps):
        loss = model(input_ids=batch, labels=batch).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(accelerator.reduce(loss.detach(), "mean").item())
    return losses


@functools.cache
def plain_losses(bf16=True, steps=STEPS):
    """The same training in plain PyTorch, on one process."""
    model, losses = llama(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(steps):
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = model(input_ids=tokens(), labels=tokens()).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def assert_follows_bf16(losses):
    expected = plain_losses()
    assert expected[0] - expected[-1] > 0.8
    torch.testing.assert_close(losses, expected[: len(losses)], atol=MARGIN, rtol=0)
