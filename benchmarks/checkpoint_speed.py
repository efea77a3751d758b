"""How long a save of 800 MB keeps the training loop waiting, and how much memory it takes.

    python benchmarks/checkpoint_speed.py

The state is a model and its AdamW moments. Each way of saving runs in a forked process of its own. While a background
save is written the loop takes small steps, and the longest of them shows whether the writer holds Python's lock.
"""

import argparse
import importlib
import multiprocessing
import os
import resource
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

WAYS = ("accelerate", "accelerate, then sync", "paceline blocking", "paceline background", "bare copy")


def build(library, megabytes):
    layers = max(1, round(megabytes * 1e6 / (3 * 4 * 2048 * 2040)))
    model = torch.nn.ParameterList(torch.full((2048, 2040), 0.5) for _ in range(layers))
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model:
        moments = {name: torch.ones_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.tensor(1.0), **moments}
    accelerator = importlib.import_module(library).Accelerator(cpu=True)
    accelerator.prepare(model, optimizer)
    return accelerator, [p.data for p in model] + [t for each in optimizer.state.values() for t in each.values()]


def longest_step_until(saving):
    longest, matrix = 0.0, torch.ones(64, 64)
    while not saving.done():
        started = time.perf_counter()
        matrix @ matrix
        time.sleep(0.001)
        longest = max(longest, time.perf_counter() - started)
    saving.result()
    return longest


def measure(way, options, folder):
    accelerator, tensors = build("accelerate" if way.startswith("accelerate") else "paceline", options.megabytes)
    before = psutil.Process().memory_info().rss
    copies = [torch.empty_like(each) for each in tensors] if way == "bare copy" else []
    stalls, totals, longest = [], [], 0.0
    for number in range(options.saves):
        os.sync()
        place, started = folder / str(number), time.perf_counter()
        if way == "bare copy":
            for copy, tensor in zip(copies, tensors, strict=True):
                copy.copy_(tensor)
        else:
            saving = accelerator.save_state(place, **({"blocking": False} if "background" in way else {}))
        if way.endswith("sync"):
            os.sync()
        stalls.append(time.perf_counter() - started)
        if "background" in way:
            longest = max(longest, longest_step_until(saving))
        totals.append(time.perf_counter() - started)
        shutil.rmtree(place, ignore_errors=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    size = sum(each.nbytes for each in tensors)
    print(
        f"{way:22} stall {statistics.median(stalls[1:]):.2f} s (first {stalls[0]:.2f} s), "
        f"done after {statistics.median(totals[1:]):.2f} s, {(peak - before) / size:.2f} extra copies of "
        f"{size / 1e6:.0f} MB" + f", longest step meanwhile {longest * 1000:.0f} ms" * ("background" in way),
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=800)
    parser.add_argument("--saves", type=int, default=6, help="at least 2: the first is reported apart")
    parser.add_argument("--folder", help="where to save. Default: the temporary folder")
    options = parser.parse_args()
    for module in ("torch._dynamo", "accelerate", "paceline._api"):
        importlib.import_module(module)
    for way in WAYS:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            child = multiprocessing.get_context("fork").Process(target=measure, args=(way, options, Path(folder)))
            child.start()
            child.join()
            if child.exitcode:
                sys.exit(child.exitcode)


if __name__ == "__main__":
    main()
