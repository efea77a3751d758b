"""Scripts that change what is trainable as they go. Each runs in plain PyTorch too, which is the reference."""

import contextlib

import torch
from torch import nn

STEPS, ROWS = 7, 8


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.middle, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)
        self.adapters = nn.Sequential()

    def forward(self, x):
        return self.head(self.adapters(self.middle(self.body(x).tanh()).tanh())).square().mean()


def new_layer(outputs, device):
    """Its values differ from rank to rank, and rank 0's are the reference's."""
    torch.manual_seed(1 + (torch.distributed.get_rank() if device else 0))
    return nn.Linear(4, outputs).to(device)


def unfreeze(model, optimizer, step, half, device):
    model.body.requires_grad_(step >= 2)


def freeze(model, optimizer, step, half, device):
    model.middle.requires_grad_(step < 2)


def freeze_at_once(model, optimizer, step, half, device):
    model.middle.requires_grad_(step < 0)


def unfreeze_all(model, optimizer, step, half, device):
    model.requires_grad_(step >= 0)
    model.body.requires_grad_(step >= 3)


def alternate(model, optimizer, step, half, device):
    model.body.requires_grad_(step < 0 or step % 2 == 0)
    model.head.requires_grad_(step < 0 or step % 2 == 1)


def alternate_within_steps(model, optimizer, step, half, device):
    alternate(model, optimizer, step if step < 0 else half, half, device)


def replace_head(model, optimizer, step, half, device):
    if (step, half) == (2, 0):
        model.head = new_layer(6, device)
        optimizer.add_param_group({"params": model.head.parameters()})


def add_adapter(model, optimizer, step, half, device):
    if (step, half) == (2, 0):
        model.requires_grad_(False)
        model.adapters.insert(0, new_layer(4, device))
        optimizer.add_param_group({"params": model.adapters.parameters(), "lr": 0.05})


CHANGES = [unfreeze, freeze, freeze_at_once, unfreeze_all, alternate, alternate_within_steps, replace_head, add_adapter]


def fit(change, accelerator=None, after_step=lambda model: None, calls_accelerator=True):
    """Each step has two batches. `change` is called before `prepare`, as step -1, and before each batch."""
    bare = model = Network()
    change(bare, None, -1, 0, None)
    optimizer = torch.optim.AdamW(model.parameters(), 0.02, eps=1e-3, weight_decay=0.5)
    rank, ranks, device, backward = 0, 1, None, torch.Tensor.backward
    if accelerator is not None:
        rank, ranks, device = accelerator.process_index, accelerator.num_processes, accelerator.device
        model, optimizer = accelerator.prepare(model, optimizer)
        backward = accelerator.backward if calls_accelerator else backward
    batches = torch.randn(STEPS, 2, ROWS, 4, generator=torch.Generator().manual_seed(2)).to(device)
    for step, halves in enumerate(batches):
        for half, x in enumerate(halves):
            change(bare, optimizer, step, half, device)
            with accelerator.no_sync(model) if accelerator and not half else contextlib.nullcontext():
                backward(model(x[rank::ranks]))
        optimizer.step()
        optimizer.zero_grad()
        after_step(model)
    return model


def assert_trains_as_plain_pytorch(change, accelerator, margin=1e-5, **options):
    model = fit(change, accelerator, **options)
    state = accelerator.unwrap_model(model, keep_torch_compile=False).state_dict()
    whole = {name: (each.full_tensor() if hasattr(each, "full_tensor") else each).cpu() for name, each in state.items()}
    expected = fit(change).state_dict()
    torch.testing.assert_close(
        whole, dict(expected), atol=margin, rtol=0, msg=lambda text: f"{change.__name__}: {text}"
    )
    return model
