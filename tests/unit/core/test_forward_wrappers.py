import copy
import inspect

import torch
from torch import nn

from paceline._internal.core.forward_wrappers import ForwardWrapper, has_forward_wrapper, unwrap_forward, wrap_forward


class Noted(ForwardWrapper):
    def __call__(self, names):
        return self.__wrapped__([*names, type(self).__name__])


class First(Noted):
    pass


class Second(Noted):
    pass


class Outermost(Noted):
    stays_outermost = True


def test_wrappers_keep_their_order_and_come_off_in_any():
    module = nn.Identity()
    for kind in (First, First, Outermost, Second):
        wrap_forward(module, kind)
    assert module([]) == ["Outermost", "Second", "First"]
    assert list(inspect.signature(module.forward).parameters) == ["input"]
    unwrap_forward(module, Second)
    assert module([]) == ["Outermost", "First"] and not has_forward_wrapper(module, Second)
    unwrap_forward(module, Outermost)
    unwrap_forward(module, First)
    assert "forward" not in vars(module)


def test_a_scripts_own_forward_comes_back_and_a_copy_runs_its_own_weights():
    module = nn.Linear(1, 1, bias=False)
    wrap_forward(module, ForwardWrapper)
    twin = copy.deepcopy(module)
    nn.init.zeros_(twin.weight)
    assert module(torch.ones(1)) != 0 and twin(torch.ones(1)) == 0
    twin.forward = own = lambda x: x
    wrap_forward(twin, First)
    unwrap_forward(twin, First)
    assert twin.forward is own
