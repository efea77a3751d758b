import pickle

import torch

from paceline._internal.core.torch_private.storage import (
    STORAGE_LOADER,
    TENSOR_BUILDER,
    base_of,
    count_users,
    is_sole_owner,
)


def test_every_alias_is_noticed():
    tensor = torch.nn.Parameter(torch.ones(4)).detach()
    for make_alias in (torch.Tensor.detach, torch.Tensor.numpy, torch.nn.Parameter, lambda each: each[1:]):
        assert is_sole_owner(tensor)
        alias = make_alias(tensor)
        assert not is_sole_owner(tensor)
        del alias


def test_views_name_their_base_and_aliases_are_counted():
    flat = torch.zeros(4)
    alone = count_users(flat)
    others = [flat[:2], flat.data, flat.numpy()]
    assert base_of(others[0]) is flat and base_of(others[1]) is None
    assert count_users(flat) == alone + 3


def test_a_pickled_tensor_names_its_builders():
    pickled = pickle.dumps(torch.ones(1), protocol=2)
    assert all("\n".join(function).encode() in pickled for function in (STORAGE_LOADER, TENSOR_BUILDER))
