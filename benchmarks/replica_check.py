"""What comparing the replicas costs a training step, on two processes.

Step times vary by more than the check costs, so this times the check itself: a whole comparison, with a wait for the
device that training does not make, and the bookkeeping of the steps in between.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
import timeit


def measure(arguments):
    import torch

    from paceline import Accelerator
    from paceline._internal.core.settings.training import REPLICA_CHECK_EVERY
    from paceline._internal.loop.callbacks.replica_check import ReplicaCheck
    from paceline._internal.runtime.devices import wait_for_stream

    accelerator, width = Accelerator(replica_check_every=0), arguments.width
    layer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, arguments.layers, enable_nested_tensor=False)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-4))
    inputs = torch.randn(2, arguments.tokens // 2, width, device=accelerator.device)

    def step():
        accelerator.backward((model(inputs) - inputs).square().mean())
        optimizer.step()
        optimizer.zero_grad()

    def median_seconds(function):
        times = []
        for _ in range(3 + arguments.rounds):
            accelerator.wait_for_everyone()
            start = time.perf_counter()
            function()
            wait_for_stream(accelerator.device)
            times.append(time.perf_counter() - start)
        return statistics.median(times[3:])

    step_seconds = median_seconds(step)
    comparison = median_seconds(ReplicaCheck(accelerator._loop, 1).after_optimizer_step)
    idle = ReplicaCheck(accelerator._loop, sys.maxsize).after_optimizer_step
    bookkeeping = min(timeit.repeat(idle, number=2000, repeat=3)) / 2000
    every = REPLICA_CHECK_EVERY.default
    size = sum(each.numel() for each in model.parameters())
    accelerator.print(f"A step of {size / 1e6:.1f} million parameters: {1000 * step_seconds:.2f} ms")
    accelerator.print(f"A comparison: {1000 * comparison:.2f} ms, once in {every} steps")
    accelerator.print(f"Any other step: {1e6 * bookkeeping:.1f} microseconds")
    accelerator.print(f"Together: {(comparison / every + bookkeeping) / step_seconds:.3%} of the step time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=512, help="The Transformer's hidden size.")
    parser.add_argument("--layers", type=int, default=4, help="Its number of layers.")
    parser.add_argument("--tokens", type=int, default=128, help="Tokens in a rank's batch.")
    parser.add_argument("--rounds", type=int, default=20, help="How often to time each part.")
    parser.add_argument("--gpus", action="store_true", help="Use two GPUs instead of the CPU.")
    options = parser.parse_args()
    if "RANK" in os.environ:
        measure(options)
    else:
        launch = [sys.executable, "-m", "paceline", "launch", *["--cpu"] * (not options.gpus), "--num_processes", "2"]
        sys.exit(subprocess.call([*launch, *sys.argv]))
