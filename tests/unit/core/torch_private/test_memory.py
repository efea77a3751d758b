import torch
from torch.utils.checkpoint import checkpoint

from paceline._internal.core.torch_private.memory import OperatorWatch, saving_is_redirected


def test_the_watch_sees_the_results_of_both_passes():
    weight, results = torch.ones(3, requires_grad=True), []
    with OperatorWatch(lambda arguments, result, is_collective: results.append(result)):
        squares = weight * weight
        squares.sum().backward()
    assert any(torch.equal(each, squares) for each in results)
    assert any(torch.equal(each, weight.grad) for each in results)


def test_a_checkpoint_redirects_saving_in_both_of_its_runs():
    seen = []

    def function(tensor):
        seen.append(saving_is_redirected())
        return tensor.exp()

    checkpoint(function, function(torch.ones(2, requires_grad=True)), use_reentrant=False).sum().backward()
    assert seen == [False, True, True]
