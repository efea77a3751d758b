"""How the cost of prepare, resume and gather_for_metrics grows at ten times the size, and memory over 10,000 steps.

paceline launch --num_processes 2 benchmarks/scaling.py
"""

import gc
import shutil
import statistics
import tempfile
import time

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from paceline import Accelerator, PartialState
from paceline.utils import broadcast_object_list

ROUNDS = 5


def build(layers=2, width=32, samples=64, batch_size=16):
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    loader = DataLoader(TensorDataset(torch.ones(1, width).expand(samples, width)), batch_size, shuffle=True)
    return model, torch.optim.AdamW(model.parameters()), loader


def seconds_of(function):
    PartialState().wait_for_everyone()
    started = time.perf_counter()
    function()
    if PartialState().device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - started


def step(accelerator, model, optimizer, inputs):
    with accelerator.accumulate(model):
        accelerator.backward(model(inputs).pow(2).mean())
        optimizer.step()
        optimizer.zero_grad()


def preparing(folder, **size):
    accelerator, objects = Accelerator(), build(**size)
    return seconds_of(lambda: accelerator.prepare(*objects))


def resuming(folder, **size):
    """From a checkpoint in the middle of an epoch, until the next batch is there."""
    accelerator = Accelerator(project_dir=folder)
    model, optimizer, loader = accelerator.prepare(*build(**size))
    for (inputs,) in accelerator.skip_first_batches(loader, len(loader) // 2 - 1):
        step(accelerator, model, optimizer, inputs)
        accelerator.save_state()
        break
    accelerator = Accelerator(project_dir=folder)
    model, optimizer, loader = accelerator.prepare(*build(**size))

    def resume():
        assert accelerator.resume().step == 1
        next(iter(loader))

    return seconds_of(resume)


def gathering(folder, batches, batch_size):
    accelerator = Accelerator()
    samples = batches * batch_size * accelerator.num_processes - 1
    loader = accelerator.prepare(DataLoader(range(samples), batch_size))
    logits, seen = torch.ones(batch_size, 100, device=accelerator.device), []
    seconds = sum(seconds_of(lambda: seen.append(len(accelerator.gather_for_metrics(logits)))) for _ in loader)
    assert sum(seen) == samples
    return seconds


# What is timed, what grows, and the two sizes.
CASES = [
    (preparing, "5M to 50M parameters, in 10 tensors", {"layers": 5, "width": 1000}, {"layers": 5, "width": 3162}),
    (preparing, "200 to 2,000 tensors", {"layers": 100}, {"layers": 1000}),
    (preparing, "100,000 to 1M samples", {"samples": 10**5}, {"samples": 10**6}),
    (resuming, "5M to 50M parameters, in 10 tensors", {"layers": 5, "width": 1000}, {"layers": 5, "width": 3162}),
    (resuming, "200 to 2,000 tensors", {"layers": 100}, {"layers": 1000}),
    (resuming, "100,000 to 1M samples", {"samples": 10**5}, {"samples": 10**6}),
    (gathering, "100 to 1,000 batches", {"batches": 100, "batch_size": 16}, {"batches": 1000, "batch_size": 16}),
    (
        gathering,
        "16 to 160 samples a batch, 100 batches",
        {"batches": 100, "batch_size": 16},
        {"batches": 100, "batch_size": 160},
    ),
]
NAMES = {preparing: "`prepare`", resuming: "`resume`", gathering: "`gather_for_metrics`"}


def in_fresh_folder(function, **options):
    state = PartialState()
    (folder,) = broadcast_object_list([tempfile.mkdtemp() if state.is_main_process else None])
    result = function(folder, **options)
    state.wait_for_everyone()
    if state.is_main_process:
        shutil.rmtree(folder)
    gc.collect()
    return result


def long_run(folder, steps=10_000):
    """Resident memory and live Python objects, with every promise switched on."""
    accelerator = Accelerator(
        global_batch_size=16 * PartialState().num_processes, project_dir=folder, checkpoint_every=500
    )
    model, optimizer, loader = accelerator.prepare(*build(samples=100 * accelerator.global_batch_size))
    marks = {}
    for epoch in range(1, steps // 100 + 1):
        for (inputs,) in loader:
            step(accelerator, model, optimizer, inputs)
        accelerator.gather_for_metrics(inputs)
        if epoch * 100 in (steps // 10, steps // 2, steps):
            accelerator.end_training()
            gc.collect()
            marks[epoch * 100] = psutil.Process().memory_info().rss, len(gc.get_objects())
    return marks


def main():
    say = PartialState().print
    say("| Call | What grows | Before | After | Factor |\n|---|---|---|---|---|")
    for function, growth, *sizes in CASES:
        rounds = [[in_fresh_folder(function, **size) for size in sizes] for _ in range(ROUNDS)]
        small, large = (1000 * statistics.median(column) for column in zip(*rounds, strict=True))
        say(f"| {NAMES[function]} | {growth} | {small:,.1f} ms | {large:,.1f} ms | {large / small:.1f} |")
    for steps, (resident, objects) in in_fresh_folder(long_run).items():
        say(f"After {steps:,} steps: {resident / 1e6:.1f} MB resident, {objects:,} Python objects")


if __name__ == "__main__":
    main()
