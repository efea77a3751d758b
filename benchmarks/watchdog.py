"""What the watchdog costs a training step, on two CPU processes. Linux only.

Step times vary by more than the watchdog costs, so this also adds up its own work: the CPU time of its threads, and
the bookkeeping around each of Paceline's collectives. The second figure is the finer one.
"""

import argparse
import os
import statistics
import subprocess
import sys
import threading
import time
import timeit


def make_step(accelerator):
    import torch

    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4)))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-4))
    inputs = torch.randn(64, 512)

    def step():
        start = time.perf_counter()
        loss = (model(inputs) - inputs).square().mean()
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        accelerator.gather(loss.detach())
        return time.perf_counter() - start

    return step


def cpu_time_of_watchdog():
    threads = [each for each in threading.enumerate() if each.name == "paceline-watchdog"]
    assert len(threads) == 2, "The watchdog is not running."
    return sum(time.clock_gettime(time.pthread_getcpuclockid(each.ident)) for each in threads)


def measure(arguments):
    from paceline import Accelerator
    from paceline._internal.runtime import process
    from paceline._internal.runtime.distributed import init_process_group
    from paceline._internal.runtime.watchdog import collective_log
    from paceline._internal.runtime.watchdog.watchdog import stop_watchdog

    accelerator = Accelerator(cpu=True)
    step, world = make_step(accelerator), process.current().world
    for _ in range(20):
        step()
    times, thread_seconds, collectives = {"off": [], "on": []}, 0.0, 0
    for _ in range(arguments.rounds):
        stop_watchdog()
        times["off"] += [step() for _ in range(arguments.steps)]
        init_process_group.adopt_group(process.rank_info(), process.current().device)
        times["on"] += [step() for _ in range(arguments.steps)]
        thread_seconds += cpu_time_of_watchdog()
        collectives += sum(operations[-1][0] for operations in collective_log.recent_operations().values())
    stop_watchdog()

    def keep_books():
        with world._entering("exchange"):
            pass

    bookkeeping = timeit.timeit(keep_books, number=100_000) / 100_000
    share = (thread_seconds + collectives * bookkeeping) / sum(times["on"])
    for state, each in times.items():
        accelerator.print(f"Watchdog {state}: median step {1000 * statistics.median(each):.2f} ms, of {len(each)}")
    accelerator.print(f"Its threads: {1000 * thread_seconds / sum(times['on']):.2f} ms of CPU time per second")
    accelerator.print(f"Its bookkeeping: {1e6 * bookkeeping:.1f} microseconds per collective")
    accelerator.print(f"Together: {share:.3%} of the step time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4, help="How often to switch the watch off and on.")
    parser.add_argument("--steps", type=int, default=100, help="Steps in each state in each round.")
    options = parser.parse_args()
    if "RANK" in os.environ:
        measure(options)
    else:
        launch = [sys.executable, "-m", "paceline", "launch", "--cpu", "--num_processes", "2"]
        sys.exit(subprocess.call([*launch, *sys.argv]))
