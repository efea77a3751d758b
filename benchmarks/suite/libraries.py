"""The four libraries behind one small interface, each used as its manual shows."""

import contextlib
import os

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

ON_CPU = "ACCELERATE_USE_CPU" in os.environ


def imported(library):
    """Accelerate, or Paceline through the drop-in."""
    import accelerate

    assert accelerate.Accelerator.__module__.startswith(library), "Turn the drop-in off: paceline dropin disable"
    return accelerate


def connect(library, turns, **options):
    return {"fabric": WithFabric, "torch": ByHand}.get(library, WithAccelerator)(library, turns, **options)


class WithAccelerator:
    def __init__(self, library, turns, **options):
        self.accelerator = accelerator = imported(library).Accelerator(cpu=ON_CPU, **options)
        assert accelerator.num_processes == turns.ranks
        self.device, self.backward, self.accumulate = accelerator.device, accelerator.backward, accelerator.accumulate
        self.gather = accelerator.gather_for_metrics

    def trainable(self, model, lr):
        return self.accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr))

    def loader(self, dataset, batch_size):
        return self.accelerator.prepare(DataLoader(dataset, batch_size, pin_memory=not ON_CPU))


class WithFabric:
    def __init__(self, library, turns):
        from lightning_fabric import Fabric

        self.fabric = Fabric(accelerator="cpu" if ON_CPU else "gpu", devices=turns.ranks)
        self.fabric.launch()
        self.device, self.backward, self.accumulate = self.fabric.device, self.fabric.backward, contextlib.nullcontext

    def trainable(self, model, lr):
        return self.fabric.setup(model, torch.optim.AdamW(model.parameters(), lr))

    def loader(self, dataset, batch_size):
        return self.fabric.setup_dataloaders(DataLoader(dataset, batch_size, pin_memory=not ON_CPU))

    def gather(self, tensors):
        return [each.flatten() for each in self.fabric.all_gather(tensors)]


class ByHand:
    """Plain PyTorch, with the fused optimizer, DDP's bucket views and one collective for a gather."""

    backward, accumulate = staticmethod(torch.Tensor.backward), contextlib.nullcontext

    def __init__(self, library, turns, shard_optimizer=False):
        self.ranks, self.shards = turns.ranks, shard_optimizer and turns.ranks > 1
        self.device = torch.device("cpu")
        if not ON_CPU:
            self.device = torch.device(torch.accelerator.current_accelerator().type, turns.rank)
            torch.accelerator.set_device_index(turns.rank)
        if self.ranks > 1:
            torch.distributed.init_process_group(torch.distributed.get_default_backend_for_device(self.device))

    def trainable(self, model, lr):
        model.to(self.device)
        if self.ranks > 1:
            model = DistributedDataParallel(model, gradient_as_bucket_view=True)
        if self.shards:
            from torch.distributed.optim import ZeroRedundancyOptimizer

            return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=lr, fused=True)
        return model, torch.optim.AdamW(model.parameters(), lr, fused=True)

    def loader(self, dataset, batch_size):
        sampler = DistributedSampler(dataset, shuffle=False) if self.ranks > 1 else None
        loader = DataLoader(dataset, batch_size, sampler=sampler, pin_memory=not ON_CPU)
        return loader if ON_CPU else _Moved(loader, self.device)

    def gather(self, tensors):
        if self.ranks == 1:
            return tensors
        stacked = torch.stack(tensors, dim=1)
        joined = stacked.new_empty(self.ranks * len(stacked), len(tensors))
        torch.distributed.all_gather(list(joined.chunk(self.ranks)), stacked)
        return joined.unbind(1)


class _Moved:
    def __init__(self, loader, device):
        self.loader, self.device = loader, device

    def __iter__(self):
        return ([each.to(self.device, non_blocking=True) for each in batch] for batch in self.loader)
