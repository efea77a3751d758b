import functools
import warnings

import torch
from torch import nn

from paceline._internal.core.torch_private import foreach
from paceline._internal.core.torch_private import optimizer as private
from paceline._internal.core.torch_private.grad_scaler import overflow_flags


def adam(**options):
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    return weight, torch.optim.Adam([weight], **options)


def test_a_step_runs_with_and_without_its_hooks():
    (weight, optimizer), calls = adam(), []
    assert not private.has_step_hooks(optimizer) and not private.has_load_hooks(optimizer)
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
    optimizer.register_load_state_dict_pre_hook(lambda *_: None)
    assert private.has_step_hooks(optimizer) and private.has_load_hooks(optimizer)
    version = private.version_of(weight)
    private.without_step_hooks(torch.optim.Adam.step)(optimizer)
    assert not calls and private.version_of(weight) > version
    private.with_step_hooks(lambda _: calls.append("step"))(optimizer)
    assert calls == ["step", "hook"]
    assert private.without_step_hooks(functools.wraps(torch.optim.Adam.step)(lambda: None)) is None


def test_a_scheduler_marks_its_wrapper_and_reads_the_call():
    _, optimizer = adam()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    assert private.is_schedulers_wrapper(optimizer.step, optimizer)
    assert not private.is_schedulers_wrapper(functools.wraps(optimizer.step)(lambda: None), optimizer)
    setattr(optimizer, private.STEP_CALLED, True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scheduler.step()


def test_a_chain_of_schedulers_has_lists_of_its_own():
    _, optimizer = adam()
    parts = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for _ in range(2)]
    chain = torch.optim.lr_scheduler.SequentialLR(optimizer, parts, [3])
    assert [getattr(chain, name) for name in private.SCHEDULER_CHAIN] == [parts, [3]]


def test_the_scaler_keeps_flags_and_trusts_a_fused_optimizer():
    (weight, optimizer), scaler = adam(fused=True), torch.amp.GradScaler("cpu")
    assert getattr(optimizer, private.SKIPS_OVERFLOW)
    scaler.scale(weight.sum() * torch.inf).backward()
    assert overflow_flags(scaler, optimizer) == []
    scaler.unscale_(optimizer)
    assert overflow_flags(scaler, optimizer) == [1]


def test_profiling_is_noticed():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert private.is_profiling()
    assert not private.is_profiling()


def test_operators_for_many_tensors():
    tensors = [torch.zeros(2), torch.zeros(1)]
    foreach.copy_all(tensors, [torch.ones(2), torch.ones(1)])
    foreach.multiply_all(tensors, torch.tensor(6.0))
    foreach.lerp_all(tensors, [torch.zeros_like(each) for each in tensors], 0.5)
    assert torch.cat(tensors).tolist() == [3, 3, 3]
