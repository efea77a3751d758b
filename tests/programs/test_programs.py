"""Generated programs agree with plain PyTorch, and the search finds the faults that are put in its way."""

import contextlib
import time
import warnings

import pytest

from paceline import Accelerator, PacelineWarning
from paceline._internal.data.iteration import LoaderIteration
from paceline._internal.optim import fused
from tests.programs import jobs
from tests.programs.judge import FAILS, Judge
from tests.programs.program import Program
from tests.programs.search import ProgramFails, Search
from tests.support.harness import Cases

# Each case forks ranks of its own.
cases = Cases(__file__, timeout=800)


def smallest_failure(**fixed):
    with pytest.raises(ProgramFails) as caught:
        Search(**fixed).run(400)
    return caught.value


@cases.on(1)
def test_generated_programs_agree_or_say_what_differs():
    search = Search().run(120)
    assert {processes for processes, _ in search.verdicts} == {1, 2}, search.report()


@cases.on(1)
def test_the_search_finds_a_fused_step_that_ignores_the_layout():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused, "_has_same_strides", lambda value, parameter: True)
        patch.setattr(fused, "_has_kernel", lambda optimizer, parameter: True)
        failure = smallest_failure(processes=1, stop=None, loop="plain", before_step=(), weighted=False)
    assert "differs from plain PyTorch" in failure.reason
    assert "weight.data = weight.data.t().contiguous().t()" in str(failure) and len(failure.program.after_step) == 1


@cases.on(1)
def test_the_search_finds_a_zipped_loader_that_is_never_reshuffled():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LoaderIteration, "counts_as_epoch", property(lambda self: self.trained))
        failure = smallest_failure(processes=1, stop=None, global_batches=1, order="shuffled")
    assert "have the same order" in failure.reason and "in zip(A, B)" in str(failure)


@cases.on(1)
def test_a_false_warning_a_warning_about_something_else_a_traceback_and_a_hang_all_fail():
    def verdict(program, fault):
        backward = Accelerator.backward

        def faulty(self, loss):
            backward(self, fault(loss))

        with pytest.MonkeyPatch.context() as patch, contextlib.closing(Judge()) as judge:
            patch.setattr(Accelerator, "backward", faulty)
            outcome, reason = judge(program)
        assert outcome == FAILS
        return reason

    def warns(text, factor):
        return lambda loss: warnings.warn(text, PacelineWarning, stacklevel=1) or loss * factor

    assert "false or unknown warning" in verdict(Program(), warns("zero_grad() comes before optimizer.step()", 1))
    sliced = Program(global_batches=3, loop="slice")
    assert "no warning says so" in verdict(sliced, warns("The loop left an optimizer step unfinished", 1.001))
    assert "ZeroDivisionError" in verdict(Program(), lambda loss: 1 / 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jobs, "SECONDS_PER_RUN", 1)
        assert "hangs" in verdict(Program(), lambda loss: time.sleep(60))
