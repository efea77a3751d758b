"""Writes `trainer_files`. Run it on two CPU processes, with the first release on `PYTHONPATH`."""

from pathlib import Path

import torch
from torch import nn

from paceline import Accelerator, FullyShardedDataParallelPlugin
from paceline.utils import save_fsdp_model, save_fsdp_optimizer


def main():
    """The model, the rows and the optimizer are those of `tests.support.sharding`."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.up, model.tanh, model.down = nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)
    generator = torch.Generator().manual_seed(2)
    inputs, targets = torch.randn(8, 4, generator=generator), torch.randn(8, 1, generator=generator)
    accelerator = Accelerator(cpu=True, fsdp_plugin=FullyShardedDataParallelPlugin())
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3))
    accelerator.backward((model(inputs[:4]) - targets[:4]).square().mean())
    optimizer.step()
    for form, kind in {"whole": "FULL", "shards": "SHARDED", "ranks": "SHARDED"}.items():
        plugin = FullyShardedDataParallelPlugin(state_dict_type=f"{kind}_STATE_DICT")
        folder = Path("trainer_files") / form
        save_fsdp_model(plugin, accelerator, model, folder, use_dcp=form != "ranks")
        save_fsdp_optimizer(plugin, accelerator, optimizer, model, folder, use_dcp=form != "ranks")


if __name__ == "__main__":
    main()
