"""How long a save keeps the training loop waiting."""

import os
import shutil
import tempfile

import torch
import torch.distributed.checkpoint as distributed_checkpoint

from benchmarks.suite.libraries import connect


def stall(turns, library, megabytes):
    """Paceline and plain PyTorch write in the background. The other two have no such call."""
    side = connect(library, turns)
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2040, bias=False) for _ in range(round(megabytes / 50))))
    for parameter in model.parameters():
        torch.nn.init.constant_(parameter, 0.5)
    model, optimizer = side.trainable(model, 1e-3)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    save, load = {"fabric": _with_fabric, "torch": _by_hand}.get(library, _with_accelerator)(side, model, optimizer)
    for _ in turns:
        folder = tempfile.mkdtemp(dir=".")
        with turns.timing():
            pending = save(f"{folder}/state", background=library == "paceline")
        with torch.no_grad():  # Training goes on, and must not leak into the checkpoint.
            for parameter in model.parameters():
                parameter.zero_()
        if library in ("paceline", "torch"):
            pending.result()
        load(f"{folder}/state")
        shutil.rmtree(folder)
        os.sync()
        turns.report(*(parameter.detach().mean() for parameter in model.parameters()))


def _with_accelerator(side, model, optimizer):
    def save(place, background):
        return side.accelerator.save_state(place, **({"blocking": False} if background else {}))

    return save, side.accelerator.load_state


def _with_fabric(side, model, optimizer):
    state = {"model": model, "optimizer": optimizer}
    return lambda place, background: side.fabric.save(place, state), lambda place: side.fabric.load(place, state)


def _by_hand(side, model, optimizer):
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    return (
        lambda place, background: distributed_checkpoint.async_save(state, checkpoint_id=place),
        lambda place: distributed_checkpoint.load(state, checkpoint_id=place),
    )
