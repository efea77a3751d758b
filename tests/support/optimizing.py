"""Models, batches and a loop for the tests of `optimize`."""

import torch
from torch import nn


class HandWritten(nn.Module):
    def __init__(self, width=16, classes=1000, blocks=2):
        super().__init__()
        self.embedding = nn.Embedding(classes, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(blocks))
        self.head = nn.Linear(width, classes)

    def forward(self, input_ids, labels):
        hidden = self.embedding(input_ids)
        for block in self.blocks:
            hidden = block(hidden)
        logits = self.head(hidden)
        return {
            "loss": nn.functional.cross_entropy(logits.view(-1, logits.size(-1)), labels.view(-1)),
            "logits": logits,
        }


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, hidden):
        return hidden + self.down(nn.functional.gelu(self.up(self.norm(hidden))))


def token_batches(rows=4, lengths=(12, 20, 16)):
    """Every row has as many labels as the others, so that the mean over ranks is the mean over the batch."""
    generator = torch.Generator().manual_seed(0)
    for length in lengths:
        tokens = torch.randint(3, 1000, (rows, length), generator=generator)
        yield {"input_ids": tokens, "labels": tokens.masked_fill(torch.arange(length) < length // 2, -100)}


def train(model, batches, loss_of, accelerator=None, device=None, after_step=lambda: None):
    """Plain PyTorch if there is no accelerator. SGD passes rounding on in proportion, as Adam does not."""
    device = accelerator.device if accelerator else device
    optimizer = torch.optim.SGD([each for each in model.to(device).parameters() if each.requires_grad], 0.1, 0.9)
    if accelerator:
        model, optimizer = accelerator.prepare(model, optimizer)
    torch.manual_seed(1)
    model.train()
    losses = []
    for batch in batches:
        loss = loss_of(model, {name: each.to(device) for name, each in batch.items()})
        accelerator.backward(loss) if accelerator else loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step()
        losses.append(loss.item())
    return losses


def assert_same_weights(model, plain, tolerance=1e-5):
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=tolerance, atol=tolerance)


def decisions(accelerator):
    return {row["name"]: row for row in accelerator.optimization_report()}
