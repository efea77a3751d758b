"""How long a save keeps the training loop waiting."""

import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks.suite.libraries import ON_CPU, connect


def stall(turns, library, megabytes):
    """Paceline and plain PyTorch write in the background. The other two have no such call.

    The time runs until the device is idle, so it holds the copies that the save has only queued.
    """
    side = connect(library, turns)
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2040, bias=False) for _ in range(round(megabytes / 50))))
    for parameter in model.parameters():
        torch.nn.init.constant_(parameter, 0.5)
    model, optimizer = side.trainable(model, 1e-3)
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, 10)
    optimizer.step()
    optimizer.zero_grad()
    save, load = {"fabric": _with_fabric, "torch": _by_hand}.get(library, _with_accelerator)(side, model, optimizer)
    for _ in turns:
        folder = tempfile.mkdtemp(dir=".")
        with turns.timing():
            pending = save(f"{folder}/state", background=library == "paceline")
        for tensor in _state_of(model, optimizer):  # Training goes on, and must not leak into the checkpoint.
            tensor.zero_()
        if library in ("paceline", "torch"):
            pending.result()
        load(f"{folder}/state")
        shutil.rmtree(folder)
        os.sync()
        state = _state_of(model, optimizer)
        turns.report(*(tensor.min() for tensor in state), size=sum(tensor.nbytes for tensor in state))


def _state_of(model, optimizer):
    moments = [state[name] for state in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq", "step")]
    return [parameter.detach() for parameter in model.parameters()] + moments


def _with_accelerator(side, model, optimizer):
    def save(place, background):
        return side.accelerator.save_state(place, **({"blocking": False} if background else {}))

    return save, side.accelerator.load_state


def _with_fabric(side, model, optimizer):
    state = {"model": model, "optimizer": optimizer}
    return lambda place, background: side.fabric.save(place, state), lambda place: side.fabric.load(place, state)


def _by_hand(side, model, optimizer):
    """A bare copy into memory that is kept for it, which a thread then writes."""
    tensors, writer = _state_of(model, optimizer), ThreadPoolExecutor(1)
    copies = [torch.empty_like(each, device="cpu", pin_memory=not each.is_cpu) for each in tensors]

    def save(place, background):
        for copy, tensor in zip(copies, tensors, strict=True):
            copy.copy_(tensor, non_blocking=True)
        return writer.submit(write, place, None if ON_CPU else torch.accelerator.current_stream().record_event())

    def write(place, copied):
        if copied is not None:
            copied.synchronize()
        torch.save(copies, place)

    def load(place):
        for tensor, saved in zip(tensors, torch.load(place, mmap=True), strict=True):
            tensor.copy_(saved)

    return save, load
