"""Running one program in all the ways that must agree."""

import itertools
import math
import tempfile
from typing import NamedTuple

from tests.programs import excuses, runs, script
from tests.programs.excuses import OTHER_RANKS, PLAIN, UNBROKEN
from tests.programs.jobs import Job

# Rounding moves the float64 weights by less than 1e-11, and a fault by more than 1e-5.
TOLERANCE = 1e-7
AGREES, WARNED, EXCUSED, REFUSED, INVALID, FAILS = (
    "agrees",
    "agrees, with a true warning",
    "excused by a warning",
    "excused by an error",
    "fails in plain PyTorch too",
    "fails",
)


class Verdict(NamedTuple):
    outcome: str
    reason: str = ""


class _Decided(Exception):
    pass


class Judge:
    def __init__(self):
        self.jobs = {1: Job(1), 2: Job(2), PLAIN: Job(1)}

    def close(self):
        for job in self.jobs.values():
            job.close()

    def __call__(self, program):
        try:
            return _Trial(self.jobs, program).verdict()
        except _Decided as decided:
            return Verdict(*decided.args)


class _Trial:
    def __init__(self, jobs, program):
        self.jobs, self.program, self.script = jobs, program, script.write(program)
        self.warned, self.excused = [], []

    def verdict(self):
        program = self.program
        unbroken = self.run(program.processes)
        plain = self.run_plainly(unbroken)
        self.compare(PLAIN, _difference_from_plain(unbroken, plain) or _repeated_shuffle(plain))
        is_random = unbroken[0].noise or plain.passes  # Otherwise the oracle has taken nothing from the run.
        if program.processes > 1 and program.is_same_on_any_ranks and is_random:
            self.compare(OTHER_RANKS, _difference(unbroken, self.run(1)[0]))
        if program.stop:
            with tempfile.TemporaryDirectory() as folder:
                if self.run(program.processes, folder, stops=True)[0].has_stopped:
                    resumed = self.run(program.resumes_on, folder)
                    self.compare(UNBROKEN, _difference(resumed, unbroken[0]))
        if self.excused:
            return Verdict(EXCUSED, self.excused[0].name)
        return Verdict(WARNED, self.warned[0].name) if self.warned else Verdict(AGREES)

    def run(self, processes, folder=None, stops=False):
        with tempfile.TemporaryDirectory() as empty:
            ranks = self.jobs[processes].run(runs.with_paceline, self.script, folder or empty, stops)
        if crash := next((each.crash for each in ranks if each.crash), None):
            self.run_plainly(ranks)
            raise _Decided(FAILS, f"On {processes} processes it ends without an error of Paceline's.\n{crash}")
        for message in itertools.chain.from_iterable(each.warnings for each in ranks):
            self.warned.append(self.excuse(excuses.WARNINGS, message, "warning"))
        if refusals := [self.excuse(excuses.ERRORS, each.refusal, "error") for each in ranks if each.refusal]:
            raise _Decided(REFUSED, refusals[0].name)
        return ranks

    def run_plainly(self, ranks):
        (plain,) = self.jobs[PLAIN].run(runs.with_plain_pytorch, self.script, ranks)
        if plain.crash and not plain.crash.startswith("Traceback"):
            raise _Decided(FAILS, f"It does not end in plain PyTorch. {plain.crash}")
        if plain.crash or not all(map(math.isfinite, plain.weights)):
            raise _Decided(INVALID, plain.crash.strip().rpartition("\n")[2][:80] or "Its weights are not finite.")
        return plain

    def excuse(self, table, message, kind):
        if (found := excuses.find(table, message, self.program)) is None:
            raise _Decided(FAILS, f"It gets a false or unknown {kind}: {message}")
        return found

    def compare(self, other, difference):
        if difference:
            if not (covering := [each for each in self.warned if other in each.covers]):
                raise _Decided(FAILS, f"It differs from {other}, and no warning says so. {difference}")
            self.excused += covering


def _difference(ranks, expected):
    for rank, run in enumerate(ranks):
        if run.step != expected.step:
            return f"It takes {run.step} steps instead of {expected.step}.{_samples(run, expected)}"
        if not (gap := _gap(run.weights, expected.weights)) <= TOLERANCE:
            return f"The weights of rank {rank} are off by {gap:.1e}.{_samples(run, expected)}"
    return None


def _difference_from_plain(ranks, plain):
    if difference := _difference(ranks, plain):
        return difference
    for rank, run in enumerate(ranks):
        if not _gap(run.metrics, plain.metrics) <= TOLERANCE:
            return f"The evaluations of rank {rank} give {run.metrics} instead of {plain.metrics}."
    return None


def _repeated_shuffle(plain):
    """Two epochs must not begin alike for longer than chance allows."""
    for passes in plain.passes.values():
        orders = [list(dict.fromkeys(itertools.chain.from_iterable(each))) for each in passes]
        for first, second in itertools.combinations(orders, 2):
            if (length := min(len(first), len(second))) >= 9 and first[:length] == second[:length]:
                return f"Two epochs of a shuffled loader have the same order: {first[:length]}."
    return None


def _gap(values, expected):
    if len(values) != len(expected) or not all(map(math.isfinite, values)):
        return math.inf
    return max(
        (abs(value - other) / max(1, abs(other)) for value, other in zip(values, expected, strict=True)), default=0
    )


def _samples(run, expected):
    return f"\nThis rank's batches: {run.seen}\nThose of the other run: {expected.seen}"
