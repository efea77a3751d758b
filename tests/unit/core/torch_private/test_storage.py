import torch

from paceline._internal.core.torch_private.storage import is_sole_owner


def test_every_alias_is_noticed():
    tensor = torch.nn.Parameter(torch.ones(4)).detach()
    for make_alias in (torch.Tensor.detach, torch.Tensor.numpy, torch.nn.Parameter, lambda each: each[1:]):
        assert is_sole_owner(tensor)
        alias = make_alias(tensor)
        assert not is_sole_owner(tensor)
        del alias
