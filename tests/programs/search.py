"""Drawing programs until one fails, and shrinking that one."""

import collections
import contextlib
import hashlib
import itertools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings

from tests.programs import script
from tests.programs.judge import EXCUSED, FAILS, INVALID, REFUSED, Judge
from tests.programs.program import programs

# A search must not pass because it has excused its programs.
MOST_EXCUSED = 0.25
_SECONDS_TO_SHRINK = 180
_PROGRAMS_AT_A_TIME = 250


class ProgramFails(AssertionError):
    def __init__(self, program, reason):
        super().__init__(program, reason)
        self.program, self.reason = program, reason

    def __str__(self):
        return f"This program fails. {self.reason}\n\n{script.for_a_reader(self.program)}"


class _Enough(BaseException):
    """Hypothesis counts a program each time that it draws it, so the search keeps a count of its own."""


class Search:
    """Judges programs that differ from each other. `fixed` gives some of their fields a value."""

    def __init__(self, **fixed):
        self.fixed = fixed
        self.verdicts = {}

    def run(self, count, first_seed=0, workers=1, on_progress=None):
        """Raises `ProgramFails` with the smallest program that it can find."""
        seeds = (f"{first_seed}.{each}" for each in itertools.count())
        with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
            while missing := min(count - len(self.verdicts), workers * _PROGRAMS_AT_A_TIME):
                shares = [len(range(worker, missing, workers)) for worker in range(min(workers, missing))]
                before = len(self.verdicts)
                for found in list(pool.map(self._judge_more, shares, seeds)):
                    self.verdicts |= found
                assert len(self.verdicts) > before, f"Only {before} programs were found with these fields."
                if on_progress:
                    on_progress(len(self.verdicts))
        assert self.share(EXCUSED, REFUSED, INVALID) <= MOST_EXCUSED, f"Too many are excused.\n{self.report()}"
        return self

    def share(self, *outcomes):
        return sum(each.outcome in outcomes for each in self.verdicts.values()) / len(self.verdicts)

    def report(self):
        processes = collections.Counter(processes for processes, _ in self.verdicts)
        rows = [f"{len(self.verdicts)} programs: {processes[1]} on one process, and {processes[2]} on two."]
        for verdict, count in collections.Counter(self.verdicts.values()).most_common():
            rows.append(f"{count:6} {count / len(self.verdicts):6.1%}  {': '.join(filter(None, verdict))}")
        return "\n".join(rows)

    def _judge_more(self, count, draws_seed):
        """The verdicts on up to `count` new programs."""
        found, shrinks_until = {}, None

        @seed(draws_seed)
        @settings(
            max_examples=2 * _PROGRAMS_AT_A_TIME,
            database=None,
            deadline=None,
            phases=[Phase.generate, Phase.shrink],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
            verbosity=Verbosity.quiet,
        )
        @given(programs(**self.fixed))
        def check(program):
            nonlocal shrinks_until
            key = program.processes, hashlib.sha256(script.for_a_reader(program).encode()).digest()
            if key in self.verdicts:
                return
            if key not in found:
                if not shrinks_until and len(found) == count:
                    raise _Enough
                if shrinks_until and time.monotonic() > shrinks_until:
                    return
                found[key] = judge(program)
            if found[key].outcome == FAILS:
                shrinks_until = shrinks_until or time.monotonic() + _SECONDS_TO_SHRINK
                raise ProgramFails(program, found[key].reason)

        with contextlib.closing(Judge()) as judge, contextlib.suppress(_Enough):
            check()
        return found
