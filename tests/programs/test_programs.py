"""Generated programs agree with plain PyTorch, and the search finds the faults that are put in its way."""

import pytest

from paceline._internal.data.iteration import LoaderIteration
from paceline._internal.optim import fused
from tests.programs.search import ProgramFails, Search
from tests.support.harness import Cases

# Each case forks ranks of its own.
cases = Cases(__file__, timeout=800)


def smallest_failure(**fixed):
    with pytest.raises(ProgramFails) as caught:
        Search(**fixed).run(400)
    return caught.value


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
