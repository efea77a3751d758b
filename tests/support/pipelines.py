"""Models and loops for the tests of pipelines, with the same training in plain PyTorch."""

import copy

import torch
from torch import nn
from torch.nn import functional

from paceline import Accelerator, ParallelismConfig
from paceline.parallelism_config import TorchPipelineParallelConfig
from tests.support.sharding import MAX_NORM, VOCABULARY, WIDTH, adamw, llama, rank


def pipelined(sizes=None, accelerator=None, **options):
    config = ParallelismConfig(**{"pp_size": 2} | (sizes or {}), pp_handler=TorchPipelineParallelConfig(**options))
    return Accelerator(parallelism_config=config, **accelerator or {})


def deep_llama(**changes):
    return llama(**{"num_hidden_layers": 4} | changes)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH)

    def forward(self, hidden, embedded):
        return self.down(functional.gelu(self.up(self.norm(hidden + embedded).cumsum(1))))


class HandWritten(nn.Module):
    """It has a head that is assigned first and tied, a bare weight, and a residual connection outside its blocks."""

    def __init__(self, blocks=4):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.norm = nn.Linear(WIDTH, VOCABULARY, bias=False), nn.LayerNorm(WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))
        self.embedding, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Parameter(torch.randn(16, WIDTH))
        self.embedding.weight = self.head.weight

    def forward(self, input_ids, labels=None):
        hidden = embedded = self.embedding(input_ids) + self.positions[: input_ids.shape[1]]
        for block in self.blocks:
            hidden = hidden + block(hidden, embedded)
        logits = self.head(self.norm(hidden))
        return {"logits": logits} | ({} if labels is None else {"loss": self.loss(logits, labels)})

    def loss(self, logits, labels):
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def batches(rows=(8, 5, 1, 8, 3, 8, 2, 7, 8, 8), seed=0):
    """Their lengths vary, and so does each sample's number of labels, which may be none."""
    generator, made = torch.Generator().manual_seed(seed), []
    for index, count in enumerate(rows):
        tokens = torch.randint(VOCABULARY, (count, 5 + index % 4), generator=generator)
        labels = tokens.clone()
        for row in range(1, count):
            labels[row, (3 * row) % tokens.shape[1] :] = -100
        made.append({"input_ids": tokens, "labels": labels})
    return made


def loss_of(model, batch):
    return model(**batch)["loss"]


def plain_steps(model, data, optimizer=None, loss_of=loss_of):
    optimizer, losses, norms = optimizer or adamw(model), [], []
    for batch in data:
        loss = loss_of(model, batch)
        loss.backward()
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)))
        losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    return {"weights": model.state_dict(), "losses": losses, "norms": norms}


def steps(accelerator, model, optimizer, data, loss_of=loss_of):
    """Data-parallel ranks share out each batch, and weight their losses by their tokens."""
    config, losses, norms = accelerator.parallelism_config, [], []
    shards = config.data_parallel_size if config else accelerator.num_processes
    shard = accelerator.torch_device_mesh["dp"].get_local_rank() if config else rank()
    for batch in data:
        if shards == 1:
            loss = loss_of(model, batch)
            accelerator.backward(loss)
        else:
            batch = {name: each.tensor_split(shards)[shard] for name, each in batch.items()}
            loss, count = loss_of(model, batch), (batch["labels"][:, 1:] != -100).sum()
            accelerator.backward(loss, weight=count)
            total, tokens = accelerator.reduce(torch.stack([loss.detach().nan_to_num() * count, count]), "sum")
            loss = total / tokens
        norms.append(float(accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)))
        losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    return {"weights": accelerator.get_state_dict(model), "losses": losses, "norms": norms}


def assert_follows_plain(accelerator, model, data=None, tolerance=1e-5, loss_of=loss_of):
    """Returns the prepared model, and the plain one."""
    data, plain = data or batches(), copy.deepcopy(model)
    expected = plain_steps(plain, data, loss_of=loss_of)
    model, optimizer = accelerator.prepare(model, adamw(model))
    data = [{name: each.to(accelerator.device) for name, each in batch.items()} for batch in data]
    found = steps(accelerator, model, optimizer, data, loss_of)
    names = ["losses", "norms"] + ["weights"] * (rank() == 0)
    torch.testing.assert_close(
        *({n: each[n] for n in names} for each in (found, expected)), atol=tolerance, rtol=tolerance
    )
    return model, plain


def assert_gradients(model, plain, tolerance=1e-5):
    """Of the weights that this rank holds."""
    found = {name: each.grad for name, each in model.named_parameters() if each.numel()}
    wanted = {name: plain.get_parameter(name).grad for name in found}
    torch.testing.assert_close(found, wanted, atol=tolerance, rtol=tolerance)
