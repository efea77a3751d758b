import torch

from paceline._internal.core.torch_private.tensor_guards import guard_tensors


def test_a_guard_notices_every_change_of_kind():
    check = guard_tensors([torch.ones(()), torch.ones(3, 3)])
    same = torch.zeros(3, 3)
    assert check(torch.zeros(()), same)
    others = [same.t(), same.double(), same.to("meta"), same.to_sparse(), same[:2], same[None], same.flatten()]
    others += [torch.nn.Parameter(same, requires_grad=False), torch.zeros(3, 6)[:, :3], None, 1]
    assert not any(check(torch.zeros(()), other) for other in others)
    same.data = same.t()
    assert not check(torch.zeros(()), same)


def test_only_dense_tensors_are_guarded():
    assert guard_tensors([None]) is guard_tensors([torch.ones(2).to_sparse()]) is None
    assert guard_tensors([])()
