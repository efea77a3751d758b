"""A tiny Llama, one training script for every strategy, and the same training in plain PyTorch."""

import functools
import os

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, TensorDataset
from transformers import LlamaConfig, LlamaForCausalLM

from paceline import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin, ParallelismConfig

LENGTH, WIDTH, VOCABULARY = 8, 16, 32
MAX_NORM = 0.5

STRATEGIES = {
    "DDP": dict,
    "FSDP": lambda: {"fsdp_plugin": FullyShardedDataParallelPlugin()},
    "HSDP 2x2": lambda: layout(dp_replicate_size=2, dp_shard_size=2),
    "TP 2": lambda: layout(tp_size=2),
    "TP 2 x FSDP 2": lambda: layout(tp_size=2, dp_shard_size=2),
    "TP 2 x 2 copies": lambda: layout(tp_size=2, dp_replicate_size=2),
    "CP 2": lambda: layout(cp_size=2),
    "CP 2 x FSDP 2": lambda: layout(cp_size=2, dp_shard_size=2),
    "CP 2 x TP 2": lambda: layout(cp_size=2, tp_size=2),
    "ZeRO 0": lambda: zero(0),
    "ZeRO 1": lambda: zero(1),
    "ZeRO 2": lambda: zero(2),
    "ZeRO 3": lambda: zero(3),
    "ZeRO 2 with offload": lambda: zero(2, offload_optimizer_device="cpu"),
    "ZeRO 3 with offload": lambda: zero(3, offload_optimizer_device="cpu", offload_param_device="cpu"),
}


def layout(**sizes):
    return {"parallelism_config": ParallelismConfig(**sizes)}


def zero_config(stage, **rest):
    """DeepSpeed's default buckets take gigabytes."""
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "stage3_param_persistence_threshold": 0}
    return {"zero_optimization": {"stage": stage, **buckets}, **rest}


def zero(stage, config=None, **options):
    plugin = DeepSpeedPlugin(zero_config(stage, **config or {}), **{"zero3_init_flag": False} | options)
    return {"deepspeed_plugin": plugin}


def rank():
    return int(os.environ.get("RANK", 0))


def llama_config(**changes):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 24, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    return LlamaConfig(**sizes | heads | changes)


def llama(seed=0, **changes):
    torch.manual_seed(seed)
    return LlamaForCausalLM(llama_config(**changes))


def adamw(model, **options):
    """With the default epsilon, Adam magnifies rounding in gradients that are nearly zero."""
    return torch.optim.AdamW(model.parameters(), **{"lr": 0.01, "eps": 1e-3} | options)


def samples(count, ragged=False):
    """With `ragged`, each sample has its own number of labels."""
    tokens = torch.randint(VOCABULARY, (count, LENGTH), generator=torch.Generator().manual_seed(1))
    labels = tokens.clone()
    for index in range(count if ragged else 0):
        labels[index, 2 + index % (LENGTH - 1) :] = -100
    return [{"input_ids": ids, "labels": wanted} for ids, wanted in zip(tokens, labels, strict=True)]


def plain_training(model, data, step_size, max_norm=MAX_NORM, optimizer=None):
    optimizer, losses, norms = optimizer or adamw(model), [], []
    for batch in DataLoader(data, step_size):
        loss = model(**batch).loss
        loss.backward()
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), max_norm)))
        losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    return {"weights": model.state_dict(), "losses": losses, "norms": norms}


@functools.cache
def expected(count, step_size, ragged=False, **changes):
    return plain_training(llama(**changes), samples(count, ragged), step_size)


def train(accelerator, model, optimizer, loader, weighted=False, max_norm=MAX_NORM):
    """The script that is the same under every strategy."""
    losses, norms, lengths, window = [], [], set(), []
    for batch in loader:
        buffers = list(batch.values())
        count = (batch["labels"][:, 1:] != -100).sum()
        with accelerator.accumulate(model), accelerator.maybe_context_parallel(buffers, [1] * len(buffers)):
            lengths.add(batch["input_ids"].shape[1])
            loss = model(**batch).loss
            accelerator.backward(loss, **{"weight": count} if weighted else {})
            window.append(accelerator.gather_for_metrics(torch.stack([loss.detach() * count, count])[None]))
            if accelerator.sync_gradients:
                norms.append(float(accelerator.clip_grad_norm_(model.parameters(), max_norm)))
                total, tokens = torch.cat(window).sum(0)
                losses.append(float(total / tokens))
                window.clear()
            optimizer.step()
            optimizer.zero_grad()
    return {"losses": losses, "norms": norms, "lengths": lengths}


def run(options, model=None, count=24, ragged=False, **arguments):
    """Train on steps of 8 samples. Returns the numbers, and the prepared objects."""
    accelerator = Accelerator(**options, **arguments)
    if accelerator.global_batch_size is None:
        config = accelerator.parallelism_config
        accelerator.gradient_accumulation_steps = 8 // (
            config.data_parallel_size if config else accelerator.num_processes
        )
    model = llama() if model is None else model
    model, optimizer, loader = accelerator.prepare(model, adamw(model), DataLoader(samples(count, ragged), 1))
    result = train(accelerator, model, optimizer, loader, weighted=ragged)
    return result | {"weights": accelerator.get_state_dict(model)}, (accelerator, model, optimizer)


def assert_same(result, reference, tolerance=1e-5):
    """A sharded model's weights arrive on the main process only."""
    names = ["losses", "norms"] + ["weights"] * (rank() == 0)
    torch.testing.assert_close(
        {name: result[name] for name in names},
        {name: reference[name] for name in names},
        atol=tolerance,
        rtol=tolerance,
    )


def held(tensor):
    """How many of a tensor's numbers this process stores."""
    return tensor.to_local().numel() if isinstance(tensor, DTensor) else getattr(tensor, "ds_tensor", tensor).numel()


class Regressor(nn.Module):
    """For cases that need no Llama. It returns its loss."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.up, self.down = nn.Linear(4, 6), nn.Linear(6, 1)

    def forward(self, inputs, targets):
        return (self.down(self.up(inputs).tanh()).float() - targets).square().mean()


def rows(count):
    generator = torch.Generator().manual_seed(2)
    return TensorDataset(torch.randn(count, 4, generator=generator), torch.randn(count, 1, generator=generator))


def plain_fit(model, count=12, step_size=4):
    optimizer = adamw(model)
    for batch in DataLoader(rows(count), step_size):
        model(*batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def fit(accelerator, model, reference):
    model, optimizer, loader = accelerator.prepare(model, adamw(model), DataLoader(rows(12), 1))
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(*batch))
            optimizer.step()
            optimizer.zero_grad()
    assert_weights(accelerator, model, reference)


def assert_weights(accelerator, model, reference, tolerance=1e-5):
    weights = accelerator.get_state_dict(model)
    if rank() == 0:
        torch.testing.assert_close(weights, dict(reference), atol=tolerance, rtol=0)
