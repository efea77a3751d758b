"""Fused kernels and bucket views change the speed, and nothing else."""

import itertools

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from paceline import Accelerator, DistributedDataParallelKwargs
from paceline.utils import patch_environment
from tests.support.harness import Cases
from tests.support.toys import Regression, mlp, regression_loss, scalar

cases = Cases(__file__)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **kwargs or {})


def uses_fused_kernel(make, **options):
    accelerator, model = Accelerator(**options), mlp()
    model, optimizer = accelerator.prepare(model, make(model.parameters()))
    for _ in range(2):
        accelerator.backward(model(torch.ones(3)).sum())
        with Operations() as operations:
            optimizer.step()
    return any("_fused_" in name for name in operations.names)


@cases.on(1)
def test_the_kernel_is_chosen_only_where_the_user_left_it_open():
    class Own(AdamW):
        pass

    for make in (Adam, AdamW, Adagrad, lambda parameters: SGD(parameters, momentum=0.9)):
        assert uses_fused_kernel(make)
    for make in (Own, torch.optim.RMSprop, lambda p: AdamW(p, foreach=True), lambda p: AdamW(p, fused=False)):
        assert not uses_fused_kernel(make)
    assert not uses_fused_kernel(AdamW, fast_path=False)
    with patch_environment(paceline_fast_path="false"):
        assert not uses_fused_kernel(AdamW)


class Awkward(nn.Module):
    """Everything that fused kernels get wrong, or refuse."""

    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.kind, self.calls = kind, 0
        values = torch.randn(8, 4, 2, 3, dtype=torch.cfloat if kind == "complex" else None)
        layouts = {
            "bf16": values.real.bfloat16(),
            "transposed": values.transpose(0, 1),
            "channels_last": values.to(memory_format=torch.channels_last),
        }
        self.weight, self.late = nn.Parameter(layouts.get(kind, values)), nn.Parameter(torch.ones(2))
        self.table = nn.Embedding(4, 2, sparse=kind == "sparse")

    def forward(self):
        self.calls += 1
        loss = self.weight.abs().pow(2).sum() + self.table(torch.tensor([1])).sum()
        return loss + self.late.sum() if self.calls > 2 else loss


@cases.on(1)
def test_awkward_parameters_train_as_in_plain_pytorch():
    kinds = ("plain", "bf16", "transposed", "channels_last", "complex", "sparse", "own gradient layout")
    makers = (lambda p: SGD(p, 0.1, momentum=0.9), lambda p: SGD(p, 0.1), lambda p: AdamW(p, 0.1), Adagrad)
    for kind, make in itertools.product(kinds, makers):
        results = []
        for prepares in (False, True):
            model = Awkward(kind)
            optimizer = make(model.parameters())
            if kind == "sparse" and isinstance(optimizer, AdamW):
                continue
            optimizer = Accelerator().prepare(optimizer) if prepares else optimizer
            for _ in range(4):
                model().backward()
                if kind == "own gradient layout":
                    model.weight.grad = model.weight.grad.to(memory_format=torch.channels_last)
                optimizer.step()
                optimizer.zero_grad()
            results.append(model.state_dict())
        if results:
            margin = 0.03 if kind == "bf16" else 1e-5
            torch.testing.assert_close(*results, atol=margin, rtol=margin, msg=kind)


@cases.on(1)
def test_a_saved_state_holds_the_users_choice_and_loads_both_ways():
    model = mlp()
    plain, prepared = AdamW(model.parameters()), Accelerator().prepare(AdamW(model.parameters()))
    model(torch.ones(3)).sum().backward()
    plain.step()
    prepared.load_state_dict(plain.state_dict())
    prepared.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    during = []
    prepared.register_step_post_hook(lambda bare, *_: during.extend(group["fused"] for group in bare.param_groups))
    prepared.step()
    assert during == [True, True]
    assert [group["fused"] for group in prepared.optimizer.state_dict()["param_groups"]] == [None, None]
    assert [group["fused"] for group in prepared.state_dict()["param_groups"]] == [None, None]
    assert prepared.state_dict()["state"][0]["step"] == 2


@cases.on(1)
def test_autograd_still_notices_a_backward_through_changed_weights():
    model = mlp()
    optimizer = Accelerator().prepare(AdamW(model.parameters()))
    loss = model(torch.ones(1, 3)).sum()
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


@cases.on(1)
def test_zero_grad_does_what_the_optimizers_own_would():
    model = mlp()
    bare = AdamW(model.parameters())
    optimizer, calls = Accelerator().prepare(bare), []
    model(torch.ones(3)).sum().backward()
    optimizer.zero_grad(set_to_none=False)
    assert not any(parameter.grad.any() for parameter in model.parameters())
    optimizer.zero_grad()
    assert all(parameter.grad is None for parameter in model.parameters())
    bare.zero_grad = lambda: calls.append("own")
    optimizer.zero_grad()
    assert calls == ["own"]


@cases.on(2)
def test_bucket_views_are_on_unless_the_user_chose():
    def has_views(handler=None, **options):
        return Accelerator(kwargs_handlers=handler and [handler], **options).prepare(mlp()).gradient_as_bucket_view

    assert has_views() and has_views(DistributedDataParallelKwargs(find_unused_parameters=True))
    assert not has_views(fast_path=False)
    assert not has_views(DistributedDataParallelKwargs(gradient_as_bucket_view=False))


@cases.on(2)
def test_an_optimizer_may_keep_a_gradient_for_later():
    class Remembers(SGD):
        kept = ()

        def step(self):
            self.kept += (self.param_groups[0]["params"][0].grad,)

    accelerator, model = Accelerator(), scalar()
    model, optimizer = accelerator.prepare(model, Remembers(model.parameters()))
    for x in (1.0, 2.0, 3.0, 4.0):
        accelerator.backward(model(torch.tensor([x])).sum())
        optimizer.step()
        optimizer.zero_grad()
    assert [gradient.item() for gradient in optimizer.kept] == [1, 2, 3, 4]


@cases.on(1, 2)
def test_a_step_reads_no_value_back():
    """On an accelerator, each of these operations would wait for the device."""
    for options in ({"gradient_accumulation_steps": 2}, {"global_batch_size": 8}, {"mixed_precision": "fp16"}):
        accelerator, model = Accelerator(**options), mlp()
        model, optimizer, loader = accelerator.prepare(model, AdamW(model.parameters()), DataLoader(Regression(16), 2))
        operations = Operations()
        for batch in loader:
            with operations, accelerator.accumulate(model):
                accelerator.backward(regression_loss(model, batch))
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        assert any("_fused_" in name for name in operations.names)
        assert not [name for name in operations.names if name.startswith(("_local_scalar_dense", "nonzero"))], options


@cases.on(2)
def test_a_script_may_keep_a_gradient_and_otherwise_gets_views():
    for keeps in (True, False):
        accelerator, bare = Accelerator(), scalar()
        model, optimizer = accelerator.prepare(bare, SGD(bare.parameters(), 0.0))
        addresses = []
        for _ in range(6):
            kept = []
            for x in (1.0, 5.0):
                optimizer.zero_grad()
                accelerator.backward(model(torch.tensor([x])).sum())
                kept.append(bare.weight.grad.detach() if keeps else bare.weight.grad.clone())
            optimizer.step()
            assert [gradient.item() for gradient in kept] == [1, 5]
        for _ in range(2):
            optimizer.zero_grad()
            accelerator.backward(model(torch.ones(1)).sum())
            addresses.append(bare.weight.grad.data_ptr())
            kept.append(keeps and bare.weight.grad)
        assert (addresses[0] == addresses[1]) != keeps


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.always, self.late, self.last = nn.Linear(3, 300), nn.Linear(3, 3), nn.Linear(300, 1)

    def forward(self, inputs, uses_late):
        return self.last(self.always(self.late(inputs) if uses_late else inputs).tanh()).sum()


@cases.on(2, on_gpus=True)
def test_a_script_may_begin_to_keep_gradients_at_any_step():
    def train(fast_path, keep, first, set_to_none=True, late_from=0, **options):
        handler = DistributedDataParallelKwargs(**options)
        accelerator, bare, kept = Accelerator(fast_path=fast_path, kwargs_handlers=[handler]), Branches(), []
        model, optimizer = accelerator.prepare(bare, SGD(bare.parameters(), 0.01, foreach=False))
        for step in range(9):
            inputs = torch.full((3,), step + accelerator.process_index / 2, device=accelerator.device)
            if step % 3 == 1:
                with accelerator.no_sync(model):
                    accelerator.backward(model(-inputs, step >= late_from))
            accelerator.backward(model(inputs, step >= late_from))
            if step >= first and accelerator.is_main_process:
                kept.append(keep(bare.last.weight.grad))
            optimizer.step()
            optimizer.zero_grad(set_to_none or step == 6)
        return kept, bare.state_dict()

    for keep, first, options in [
        (lambda gradient: gradient, 0, {}),
        (lambda gradient: gradient, 5, {}),
        (lambda gradient: gradient.detach()[0, :2], 5, {"bucket_cap_mb": 0.001}),
        (lambda gradient: gradient.cpu().numpy(), 4, {"comm_hook": "fp16"}),
        (lambda gradient: gradient.data, 4, {"set_to_none": False}),
        (lambda gradient: gradient, 2, {"find_unused_parameters": True, "late_from": 5}),
        (lambda gradient: gradient, 5, {"find_unused_parameters": True, "late_from": 2}),
    ]:
        torch.testing.assert_close(train(True, keep, first, **options), train(False, keep, first, **options))


@cases.on(2, on_gpus=True)
def test_a_tensor_that_is_still_the_gradient_goes_on_being_it():
    def own_tensors(weights):
        for each in weights:
            each.grad = torch.zeros_like(each)
        return [each.grad for each in weights]

    def one_flat_tensor(weights):
        sizes = [each.numel() for each in weights]
        flat = weights[0].new_zeros(sum(sizes))
        for each, part in zip(weights, flat.split(sizes), strict=True):
            each.grad = part.view_as(each)
        return [flat]

    def gradients(weights):
        return [each.grad for each in weights]

    def aliases(weights):
        return [each.grad.detach() for each in weights]

    def train(fast_path, hold, first, frozen_from=None):
        accelerator, bare, held = Accelerator(fast_path=fast_path, gradient_accumulation_steps=2), Branches(), []
        model, optimizer = accelerator.prepare(bare, SGD(bare.parameters(), 0.01, foreach=False))
        for batch in range(10 if frozen_from is None else 16):
            if batch == frozen_from:  # DDP gets new buckets a few steps later.
                bare.late.requires_grad_(False)
            if batch == first:
                held = hold(list(bare.parameters()))
            with accelerator.accumulate(model):
                inputs = torch.full((3,), batch + accelerator.process_index / 2, device=accelerator.device)
                accelerator.backward(model(inputs, True))
                for each in held:
                    each.clamp_(-0.01, 0.01)
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
        return bare.state_dict()

    for hold, firsts in {
        own_tensors: (0, 2, 6),
        one_flat_tensor: (0, 2, 6),
        gradients: (1, 2),
        aliases: (1, 2),
    }.items():
        for first in firsts:
            torch.testing.assert_close(train(True, hold, first), train(False, hold, first), msg=f"{hold}, {first}")
    torch.testing.assert_close(train(True, gradients, 2, frozen_from=4), train(False, gradients, 2, frozen_from=4))


@cases.on(2, on_gpus=True)
def test_a_script_that_keeps_no_gradient_never_has_a_second_copy_of_them():
    for set_to_none in (True, False):
        accelerator, bare = Accelerator(), mlp()
        model, optimizer = accelerator.prepare(bare, AdamW(bare.parameters()))
        for step in range(5):
            if step % 2 == 0:
                with accelerator.no_sync(model):
                    accelerator.backward(model(torch.ones(3, device=accelerator.device)).sum())
            accelerator.backward(model(torch.ones(3, device=accelerator.device)).sum())
            assert len({each.grad.untyped_storage().data_ptr() for each in bare.parameters()}) == 1
            optimizer.step()
            optimizer.zero_grad(set_to_none)
