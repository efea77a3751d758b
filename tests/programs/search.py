"""Drawing programs until one fails, and shrinking that one."""

import collections
import contextlib
import itertools
import time

from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings

from tests.programs import script
from tests.programs.judge import EXCUSED, FAILS, INVALID, REFUSED, Judge
from tests.programs.program import programs

# A search must not pass because it has excused its programs.
MOST_EXCUSED = 0.25
_SECONDS_TO_SHRINK = 180
_DRAWS_AT_A_TIME = 250


class ProgramFails(AssertionError):
    def __init__(self, program, reason):
        super().__init__(f"This program fails. {reason}\n\n{script.for_a_reader(program)}")
        self.program, self.reason = program, reason


class _Enough(BaseException):
    """Hypothesis counts a program each time that it draws it, so the search keeps a count of its own."""


class Search:
    """Judges programs that differ from each other. `fixed` gives some of their fields a value."""

    def __init__(self, **fixed):
        self.fixed = fixed
        self.verdicts = {}
        self._shrinks_until = None

    def run(self, count, first_seed=0, on_progress=None):
        """Raises `ProgramFails` with the smallest program that it can find."""
        with contextlib.closing(Judge()) as judge:
            for draws in itertools.count():
                before = len(self.verdicts)
                self._draw(judge, count, f"{first_seed}.{draws}")
                assert len(self.verdicts) > before, f"Only {before} programs were found with these fields."
                if on_progress:
                    on_progress(len(self.verdicts))
                if len(self.verdicts) == count:
                    break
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

    def _draw(self, judge, count, draws_seed):
        @seed(draws_seed)
        @settings(
            max_examples=_DRAWS_AT_A_TIME,
            database=None,
            deadline=None,
            phases=[Phase.generate, Phase.shrink],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
            verbosity=Verbosity.quiet,
        )
        @given(programs(**self.fixed))
        def check(program):
            key = program.processes, script.for_a_reader(program)
            if key not in self.verdicts:
                if not self._shrinks_until and len(self.verdicts) == count:
                    raise _Enough
                if self._shrinks_until and time.monotonic() > self._shrinks_until:
                    return
                self.verdicts[key] = judge(program)
            if self.verdicts[key].outcome == FAILS:
                self._shrinks_until = self._shrinks_until or time.monotonic() + _SECONDS_TO_SHRINK
                raise ProgramFails(program, self.verdicts[key].reason)

        with contextlib.suppress(_Enough):
            check()
