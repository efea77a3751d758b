"""A small run whose every part can be compared."""

import copy
import os
import random
import resource
import signal
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Net(nn.Module):
    def __init__(self, width=6, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(7, width)
        self.hidden = nn.Linear(width, width)
        self.drop = nn.Dropout(dropout)
        self.head = nn.Linear(width, 7, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("offset", torch.randn(width))

    def forward(self, samples):
        hidden = self.drop(torch.tanh(self.hidden(self.embed(samples % 7)) + self.offset))
        return nn.functional.cross_entropy(self.head(hidden), samples * 3 % 7)


class Numbers(Dataset):
    def __init__(self, length):
        self.length, self.read = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read.append(index)
        return index


class Box:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Trap:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.makedirs, (self.path, 0o777, True)


class Job:
    """Built through `import accelerate` where the harness has chosen the library, and on Paceline elsewhere."""

    def __init__(self, seed=0, library=None, model=None, samples=24, batch_size=2, box=False, **options):
        if library is None:
            import paceline as library
        library.utils.set_seed(seed)
        self.accelerator = library.Accelerator(cpu=True, **options)
        model = model() if model else Net()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-4)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
        self.data, self.seen = Numbers(samples), []
        loader = DataLoader(self.data, batch_size=batch_size, shuffle=True)
        self.model, self.optimizer, self.scheduler, self.loader = self.accelerator.prepare(
            model, optimizer, scheduler, loader
        )
        self.box = Box(seed)
        if box:
            self.accelerator.register_for_checkpointing(self.box)

    def work(self, batch):
        with self.accelerator.accumulate(self.model):
            self.accelerator.backward(self.model(batch))
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        self.seen.append(batch.tolist())

    def train(self, batches=2):
        for index in range(batches):
            self.work(torch.arange(4) + index + self.accelerator.process_index)
        return self

    def weights(self):
        state = self.accelerator.unwrap_model(self.model).state_dict()
        return whole({name.removeprefix("_orig_mod."): value for name, value in state.items()})

    def state(self):
        return {
            "model": self.weights(),
            "optimizer": whole(self.optimizer.state_dict()["state"]),
            "rate": self.optimizer.param_groups[0]["lr"],
            "schedule": self.scheduler.state_dict()["last_epoch"],
        }


def whole(state):
    if isinstance(state, dict):
        return {name: whole(value) for name, value in state.items()}
    return state.full_tensor().clone() if hasattr(state, "full_tensor") else copy.deepcopy(state)


def draws():
    return [random.random(), float(np.random.rand()), torch.rand(()).item()]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def flip_a_byte(path, position=-20):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def on_main(job, action):
    job.accelerator.wait_for_everyone()
    if job.accelerator.is_main_process:
        action()
    job.accelerator.wait_for_everyone()


def leftovers(folder):
    return [str(path) for path in folder.rglob(".paceline*")]


@contextmanager
def as_its_own_machine(folder):
    """Relative paths now lead each process to a disk of its own."""
    before = os.getcwd()
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


@contextmanager
def no_room_beyond(size, is_here):
    """The kernel refuses to let any file of this process grow further, as on a full disk."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]) if is_here else limits)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
