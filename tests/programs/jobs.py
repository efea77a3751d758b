"""Ranks that stay alive from one program to the next, and are replaced after a crash or a hang."""

import gc
import multiprocessing
import os
import time
from multiprocessing.connection import wait

import torch
import torch._dynamo  # Making an optimizer imports it, which is slow, so do that before the fork.

from tests.programs.runs import Run
from tests.support.environment import SAFE_ENVIRONMENT, rank_variables

SECONDS_PER_RUN = 60
_SECONDS_AFTER_AN_ERROR = 2


class Job:
    """The ranks are forked at the first run, so they have this process's monkeypatches."""

    def __init__(self, processes):
        self.processes = processes
        self._ranks = {}

    def run(self, function, *arguments):
        """The `Run` that the function has returned on each rank."""
        if not self._ranks:
            self._start()
        for pipe in self._ranks:
            pipe.send((function, arguments))
        runs, deadline = {}, time.monotonic() + SECONDS_PER_RUN
        while waiting := [pipe for pipe in self._ranks if pipe not in runs]:
            if not (ready := wait(waiting, deadline - time.monotonic())):
                break
            for pipe in ready:
                runs[pipe] = self._receive(pipe)
                if runs[pipe].crash or runs[pipe].refusal:
                    deadline = min(deadline, time.monotonic() + _SECONDS_AFTER_AN_ERROR)
        # A launcher ends the other ranks when one fails.
        failed = next((each for each in runs.values() if each.crash or each.refusal), None)
        results = [runs.get(pipe) or failed or Run(crash="The rank hangs.") for pipe in self._ranks]
        if waiting or any(each.crash for each in results):
            self.close()
        return results

    def close(self):
        for pipe, rank in self._ranks.items():
            rank.kill()
            rank.join()
            pipe.close()
        self._ranks = {}

    def _start(self):
        context = multiprocessing.get_context("fork")
        for variables in rank_variables(self.processes):
            ours, theirs = context.Pipe()
            self._ranks[ours] = context.Process(target=_serve, args=(theirs, variables), daemon=True)
            self._ranks[ours].start()
            theirs.close()

    def _receive(self, pipe):
        try:
            return pipe.recv()
        except EOFError:
            self._ranks[pipe].join()
            return Run(crash=f"The rank died with the code {self._ranks[pipe].exitcode}.")


def _serve(pipe, variables):
    os.environ.update(SAFE_ENVIRONMENT | variables, ACCELERATE_USE_CPU="true")
    torch.set_num_threads(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # DDP gives advice there for each model. A `Run` has the errors.
    gc.freeze()  # Or each collection would walk through all of torch.
    parent = multiprocessing.parent_process()
    while pipe in wait([pipe, parent.sentinel]):
        function, arguments = pipe.recv()
        pipe.send(function(*arguments))
