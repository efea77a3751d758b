"""DDP's gradient compression, against the exact average."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from paceline import Accelerator, DDPCommunicationHookType, DistributedDataParallelKwargs, SettingError
from tests.support.harness import Cases

cases = Cases(__file__)


def mean_gradients(steps=1, **options):
    """Over some backward passes of one batch, with many buckets."""
    torch.manual_seed(0)
    accelerator = Accelerator(kwargs_handlers=[DistributedDataParallelKwargs(bucket_cap_mb=0.004, **options)])
    model = accelerator.prepare(nn.Sequential(*(nn.Linear(32, 32) for _ in range(6))))
    inputs, found = torch.randn(2, 8, 32)[accelerator.process_index], []
    for _ in range(steps):
        model.zero_grad()
        accelerator.backward(model(inputs).square().sum())
        found.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    assert torch.equal(*accelerator.gather(found[-1][None]))
    return torch.stack(found).mean(0), found[-1]


def error(found, exact):
    return (found - exact).norm() / exact.norm()


@cases.on(2)
def test_half_precision_hooks_and_wrappers():
    exact, _ = mean_gradients()
    for option in ("comm_hook", "comm_wrapper"):
        for kind, dtype in ((DDPCommunicationHookType.FP16, torch.float16), ("BF16", torch.bfloat16)):
            found, _ = mean_gradients(**{option: kind})
            assert torch.equal(found, found.to(dtype).float())
            assert 0 < error(found, exact) < torch.finfo(dtype).eps


@cases.on(2)
def test_powersgd_compresses_and_makes_up_for_it_over_time():
    exact, _ = mean_gradients()
    state = {"matrix_approximation_rank": 2, "start_powerSGD_iter": 2}
    for hook, wrapper in (("power_sgd", "no"), ("batched_power_sgd", "no"), ("power_sgd", "bf16")):
        mean, last = mean_gradients(40, comm_hook=hook, comm_wrapper=wrapper, comm_state_option=state)
        assert error(last, exact) > 0.05 and error(mean, exact) < error(last, exact) / 2
    with pytest.raises(SettingError, match=r"PowerSGD refuses.*'rank'"):
        mean_gradients(comm_hook="power_sgd", comm_state_option={"rank": 2})


@cases.on(2)
def test_a_kept_gradient_stays_while_a_hook_holds_a_bucket_that_ddp_has_replaced():
    accelerator, buffers, kept = Accelerator(), [], []
    model = accelerator.prepare(nn.Linear(2, 1))

    def hook(state, bucket):
        buffers.append(bucket.buffer())
        return allreduce_hook(None, bucket)

    model.register_comm_hook(None, hook)
    for step in range(4):
        model.zero_grad()
        accelerator.backward(model(torch.full((2,), float(step))).sum())
        kept.append(model.module.weight.grad)
    assert [each.tolist() for each in kept] == [[[step, step]] for step in range(4)]


@cases.on(2)
def test_powersgd_recovers_from_an_overflow():
    for hook, wrapper in (("power_sgd", "no"), ("batched_power_sgd", "no"), ("power_sgd", "bf16")):
        torch.manual_seed(0)
        options = {"comm_hook": hook, "comm_wrapper": wrapper, "comm_state_option": {"start_powerSGD_iter": 2}}
        accelerator = Accelerator(kwargs_handlers=[DistributedDataParallelKwargs(**options)])
        model, inputs = accelerator.prepare(nn.Linear(32, 32)), torch.randn(2, 8, 32)[accelerator.process_index]
        for step in range(7):
            model.zero_grad()
            factor = torch.inf if step == 4 and accelerator.is_main_process else 1
            accelerator.backward(model(inputs).square().sum() * factor)
            gradient = model.module.weight.grad
            assert gradient.isfinite().all() == (step != 4)
        assert gradient.any() and torch.equal(*accelerator.gather(gradient[None]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"comm_hook": "fp8"}, "one of no, fp16, bf16, power_sgd, batched_power_sgd"),
        ({"comm_wrapper": DDPCommunicationHookType.POWER_SGD}, "comm_wrapper is 'power_sgd'.*one of no, fp16, bf16"),
        ({"comm_hook": "fp16", "comm_state_option": {"matrix_approximation_rank": 2}}, "is for PowerSGD"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(SettingError, match=message):
        DistributedDataParallelKwargs(**options)
