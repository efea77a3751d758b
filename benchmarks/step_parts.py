"""Where the time of a DistilBERT step goes: each part alone, and the whole, in turns.

PYTHONPATH=. paceline launch --cpu --num_processes 2 benchmarks/step_parts.py
"""

import statistics
import time

import torch

from benchmarks.suite.workloads.training import encoder, texts
from paceline import Accelerator

ROUNDS, WARM_UP = 8, 3

accelerator, bare = Accelerator(cpu=True), encoder()
model, optimizer = accelerator.prepare(bare, torch.optim.AdamW(bare.parameters(), 2e-5))
gradients = torch.zeros(bare.num_parameters())


def timed(function, *arguments):
    accelerator.wait_for_everyone()
    started = time.perf_counter()
    function(*arguments)
    accelerator.wait_for_everyone()
    return time.perf_counter() - started


def backward_alone(ids, labels):
    with accelerator.no_sync(model):
        model(ids, labels=labels).loss.backward()
    optimizer.zero_grad()


def backward_under_ddp(ids, labels):
    accelerator.backward(model(ids, labels=labels).loss)


for shape in ((4, 32), (8, 64)):
    rounds, batch = [], texts(*shape)
    for _ in range(WARM_UP + ROUNDS):
        parts = {"forward and backward": timed(backward_alone, *batch)}
        parts["all-reduce"] = timed(torch.distributed.all_reduce, gradients)
        under_ddp = timed(backward_under_ddp, *batch)
        parts["optimizer"] = timed(optimizer.step)
        rounds.append(parts | {"whole step": under_ddp + parts["optimizer"] + timed(optimizer.zero_grad)})
    medians = {name: statistics.median(each[name] for each in rounds[WARM_UP:]) for name in rounds[0]}
    accelerator.print(shape, ", ".join(f"{name} {seconds:.2f} s" for name, seconds in medians.items()))
