"""Small models and checkpoints for the tests of this folder."""

import functools
import json

import torch
from safetensors.torch import save_file
from torch import nn

from paceline import dispatch_model, init_empty_weights
from paceline.utils import has_offloaded_params

TOKENS = torch.tensor([[1, 5, 2], [7, 0, 3]])


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(width))
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.register_buffer("shift", torch.rand(width))
        self.register_buffer("ramp", torch.arange(width) / width, persistent=False)

    def forward(self, x):
        return x + self.gain * self.down(self.up(x).relu()) + self.shift + self.ramp


class Net(nn.Module):
    """Has a tie, a parameter beside submodules, and both kinds of buffer."""

    def __init__(self, width=8, depth=3):
        super().__init__()
        self.embed = nn.Embedding(10, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head = nn.Linear(width, 10, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def net(seed=0, **sizes):
    torch.manual_seed(seed)
    return Net(**sizes)


def empty_net(**sizes):
    with init_empty_weights():
        return Net(**sizes)


class Backwards(nn.ModuleList):
    _no_split_modules = ("Sequential",)

    def forward(self, x):
        return functools.reduce(lambda x, block: block(x), reversed(self), x)


def backwards(folder):
    """Three blocks of two equal layers, which run in another order than that of their definition."""
    model = Backwards(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(3))
    expected = model(torch.ones(4))
    dispatch_model(model, {"": "disk"}, offload_dir=folder)
    hooks = {name: layer._hf_hook for name, layer in model.named_modules() if has_offloaded_params(layer)}
    return model, expected, hooks


class Reader(nn.Module):
    """Computes with its children's weights in several ways, and calls only one of the children."""

    def __init__(self, width=8):
        super().__init__()
        self.child, self.other, self.norm = nn.Linear(width, width), nn.Linear(width, width), nn.BatchNorm1d(width)

    def forward(self, x):
        x = nn.functional.linear(x, self.child.weight) @ self.other.weight.T.to(x.dtype)
        x = self.other(x.to(self.other.weight.device)) * self.norm.running_var
        return x + sum(each.mean() for each in self.child.parameters())


def save(model, folder, form="safetensors", shards=1, edit=lambda state: None):
    """`form` is safetensors, bin or legacy. Like transformers, this leaves the tied head out."""
    folder.mkdir(exist_ok=True)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items() if name != "head.weight"}
    edit(state)
    stem, suffix = ("model", "safetensors") if form == "safetensors" else ("pytorch_model", "bin")
    files = {name: f"{stem}{f'-{i % shards}' if shards > 1 else ''}.{suffix}" for i, name in enumerate(state)}
    for file in set(files.values()):
        part = {name: state[name] for name in state if files[name] == file}
        if form == "safetensors":
            save_file(part, folder / file)
        else:
            torch.save(part, folder / file, _use_new_zipfile_serialization=form == "bin")
    if shards > 1:
        (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def assert_runs_like(model, reference, **tolerance):
    for records_gradients in (False, True, False):  # Offloaded weights are loaded in two ways.
        with torch.set_grad_enabled(records_gradients):
            torch.testing.assert_close(model(TOKENS), reference(TOKENS), **tolerance)
