"""What measuring the throughput costs a DistilBERT step.

Step times vary by more than that, so this times the meter's and the reporter's own methods inside real steps. Counting
FLOPs slows a whole step, and is given apart.

PYTHONPATH=. paceline launch --cpu --num_processes 2 benchmarks/throughput.py
"""

import argparse
import statistics
import tempfile
import time

import torch
from torch.utils.data import DataLoader

from benchmarks.suite.workloads.training import encoder, texts
from paceline import Accelerator
from paceline._internal.accelerator.monitoring import reporter_of, throughput_of
from paceline._internal.loop.callbacks.registry import CallbackList
from paceline._internal.runtime.devices import wait_for_stream

WARM_UP = 3


class Stopwatch:
    """Takes the place of some callbacks' methods, and adds up the time in them."""

    def __init__(self, callbacks, owners):
        self.seconds = 0.0
        for event in CallbackList.__annotations__:
            methods = getattr(callbacks, event)
            setattr(callbacks, event, tuple(self.timed(each) if each.__self__ in owners else each for each in methods))

    def timed(self, method):
        def call(*arguments):
            start = time.perf_counter()
            method(*arguments)
            self.seconds += time.perf_counter() - start

        return call


def measure(options, folder):
    accelerator, model = Accelerator(project_dir=folder, report_every=options.every, peak_flops=1e11), encoder()
    steps = WARM_UP + options.steps
    ids, labels = texts(steps * options.sequences * accelerator.num_processes, options.tokens)
    samples = [
        {"input_ids": row, "attention_mask": torch.ones_like(row), "labels": label}
        for row, label in zip(ids, labels, strict=True)
    ]
    optimizer, loader = torch.optim.AdamW(model.parameters(), 2e-5), DataLoader(samples, options.sequences)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    watch = Stopwatch(accelerator._loop.callbacks, (throughput_of(accelerator).meter, reporter_of(accelerator)))
    # A report is where the faster rank waits for the other's optimizer, which it would do in the next step anyway.
    reporter, times, costs, start = reporter_of(accelerator), [], [], time.perf_counter()
    read = reporter.throughput.read

    def read_together(reader):
        before = time.perf_counter()
        accelerator.wait_for_everyone()
        watch.seconds -= time.perf_counter() - before
        return read(reader)

    reporter.throughput.read = read_together
    for batch in loader:
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
        wait_for_stream(accelerator.device)
        times.append(time.perf_counter() - start)
        costs.append(watch.seconds)
        start, watch.seconds = time.perf_counter(), 0.0
    step, cost = statistics.median(times[WARM_UP:]), statistics.mean(costs[WARM_UP:])
    reports = [each for number, each in enumerate(costs, 1) if number > WARM_UP and number % options.every == 0]
    accelerator.print(f"A step: {1000 * step:.0f} ms. The one whose FLOPs were counted: {1000 * times[1]:.0f} ms")
    accelerator.print(f"Measuring a step: {1000 * statistics.median(costs[WARM_UP:]):.3f} ms")
    accelerator.print(f"With its report, once in {options.every} steps: {1000 * statistics.mean(reports):.2f} ms")
    accelerator.print(f"Together: {cost / step:.3%} of the step time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30, help="How many steps to time.")
    parser.add_argument("--every", type=int, default=10, help="The steps between two reports.")
    parser.add_argument("--sequences", type=int, default=4, help="Sequences in a rank's batch.")
    parser.add_argument("--tokens", type=int, default=32, help="Tokens in a sequence.")
    with tempfile.TemporaryDirectory() as run_folder:
        measure(parser.parse_args(), run_folder)
