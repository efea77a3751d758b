"""Whatever a script does to weights, gradients or state, a prepared optimizer gives what a plain one does."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW
from torch.optim.optimizer import register_optimizer_step_post_hook

from paceline import Accelerator, CheckpointError, GradScalerKwargs, SettingError
from paceline._internal.precision.fp8.adam import keep_first_moment_in_8_bits
from tests.support.harness import Cases

cases = Cases(__file__, on_gpus=True)
MAKERS = [
    functools.partial(AdamW, lr=0.1),
    functools.partial(Adam, lr=0.1, amsgrad=True),
    functools.partial(SGD, lr=0.1, momentum=0.9),
    functools.partial(Adagrad, lr=0.1, lr_decay=0.5),
]


def weights_on(device):
    torch.manual_seed(0)
    return [nn.Parameter(torch.randn(shape).to(device)) for shape in ((6, 4), (6, 4), (5,), ())]


def backward(weights):
    sum((each * torch.arange(each.numel()).view(each.shape).to(each)).sin().sum() for each in weights).backward()


def transposed(tensor):
    return tensor.detach().t().contiguous().t()


def moments(optimizer, weight):
    state = optimizer.state[weight]
    return [(state, name) for name in state if name != "step"]


def transpose_weight(optimizer, weights):
    weights[0].data = transposed(weights[0])


def transpose_weight_and_gradient(optimizer, weights):
    weights[0].data, weights[0].grad = transposed(weights[0]), transposed(weights[0].grad)


def transpose_gradient(optimizer, weights):
    weights[0].grad.data = transposed(weights[0].grad)


def transpose_state_in_place(optimizer, weights):
    for state, name in moments(optimizer, weights[0]):
        state[name].data = transposed(state[name])


def put_gaps_into_state(optimizer, weights):
    for state, name in moments(optimizer, weights[2]):
        state[name] = state[name].repeat_interleave(2)[::2]


def count_in_integers(optimizer, weights):
    for state in optimizer.state.values():
        state.update({"step": state["step"].long().cpu()} if "step" in state else {})


def load_integer_counts(optimizer, weights):
    saved = copy.deepcopy(optimizer.state_dict())
    for index, state in saved["state"].items():
        state.update({"step": 3 if index % 2 else torch.tensor(3)} if "step" in state else {})
    optimizer.load_state_dict(saved)


def list_a_weight_twice(optimizer, weights):
    optimizer.param_groups[0]["params"].append(weights[0])


def forget_one_state(optimizer, weights):
    if not isinstance(getattr(optimizer, "optimizer", optimizer), Adagrad):  # It does not make state again.
        del optimizer.state[weights[1]]


def keep_a_note_in_the_state(optimizer, weights):
    optimizer.state[weights[0]]["note"] = "text"


def transpose_gradient_in_a_hook(optimizer, weights):
    optimizer.register_step_pre_hook(lambda *_: transpose_gradient(optimizer, weights))


def transpose_gradient_in_a_replaced_step(optimizer, weights):
    bare = getattr(optimizer, "optimizer", optimizer)
    step = bare.step
    bare.step = functools.wraps(step)(lambda: (transpose_gradient(optimizer, weights), step()))


def step_the_bare_optimizer(optimizer, weights):
    transpose_gradient(optimizer, weights)
    getattr(optimizer, "optimizer", optimizer).step()


def choose_foreach(optimizer, weights):
    optimizer.param_groups[0]["foreach"] = True


CHANGES = [
    *(transpose_weight, transpose_weight_and_gradient, transpose_gradient, transpose_state_in_place),
    *(put_gaps_into_state, count_in_integers, load_integer_counts, list_a_weight_twice, forget_one_state),
    *(keep_a_note_in_the_state, transpose_gradient_in_a_hook, transpose_gradient_in_a_replaced_step),
    *(step_the_bare_optimizer, choose_foreach),
]


def kernels_of(action):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        action()
    return " ".join(each.name for each in profile.events())


@cases.on(1)
def test_a_change_after_three_steps_gives_plain_torchs_weights():
    accelerator = Accelerator()

    def train(make, change, prepares):
        # The reference is on the CPU, because on an accelerator torch refuses some of the changed states.
        weights = weights_on(accelerator.device if prepares else torch.device("cpu"))
        optimizer = accelerator.prepare(make(weights)) if prepares else make(weights)
        for step in range(6):
            backward(weights)
            if step == 3:
                change(optimizer, weights)
            optimizer.step()
            optimizer.zero_grad()
        return weights

    for make in MAKERS:
        for change in CHANGES:
            if change is list_a_weight_twice and accelerator.device.type != "cpu":
                continue  # torch's own multi-tensor kernels race there.
            results = [train(make, change, prepares) for prepares in (True, False)]
            torch.testing.assert_close(*results, atol=1e-3, rtol=0, check_device=False, msg=f"{make}, {change}")


@cases.on(1)
def test_steps_with_and_without_a_closure_may_alternate():
    accelerator, results = Accelerator(), []
    for prepares in (False, True):
        weights = weights_on(accelerator.device)
        optimizer = accelerator.prepare(Adam(weights, 0.1)) if prepares else Adam(weights, 0.1)
        for _ in range(2):
            optimizer.step(functools.partial(backward, weights))
            assert all(state["step"].is_cpu for state in optimizer.state.values())
            assert ("_fused_adam" in kernels_of(optimizer.step)) == prepares
        results.append(weights)
    assert all(state["step"].device == weights[0].device for state in optimizer.state.values())
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


@cases.on(1)
def test_state_from_the_cpu_and_of_another_layout_goes_on_with_the_fused_kernel():
    accelerator, saved = Accelerator(), nn.Parameter(torch.ones(4, 3, 2, 2))
    plain = AdamW([saved], 0.1)
    backward([saved])
    plain.step()
    weight = nn.Parameter(saved.detach().to(accelerator.device, memory_format=torch.channels_last))
    optimizer = accelerator.prepare(AdamW([weight]))
    optimizer.load_state_dict(copy.deepcopy(plain.state_dict()))
    weight.grad = torch.empty_like(weight).copy_(saved.grad)
    assert "_fused_adamw" in kernels_of(optimizer.step)
    plain.step()
    torch.testing.assert_close(weight.cpu(), saved)
    back = Accelerator().prepare(AdamW([saved]))
    back.load_state_dict(optimizer.state_dict())
    assert all(value.is_cpu for value in back.state[saved].values())


@cases.on(1)
def test_state_of_parameters_in_another_order_is_refused_before_anything_is_loaded(folder):
    for make in MAKERS:
        accelerator, other = Accelerator(), Accelerator()
        model, swapped = nn.Linear(4, 6), nn.Linear(4, 6)
        model, optimizer = accelerator.prepare(model, make(model.parameters()))
        swapped, reordered = other.prepare(swapped, make(reversed(list(swapped.named_parameters()))))
        backward(list(model.parameters()))
        optimizer.step()
        accelerator.save_state(folder / "run")
        before = copy.deepcopy((swapped.state_dict(), reordered.state_dict()["state"]))
        message = r"Parameter 0 \(bias\) .* shape \(6,\), but its saved \w+ has \(6, 4\)"
        with pytest.raises(CheckpointError, match=message):
            other.load_state(folder / "run")
        with pytest.raises(SettingError, match=message):
            reordered.load_state_dict(optimizer.state_dict())
        torch.testing.assert_close((swapped.state_dict(), reordered.state_dict()["state"]), before)


@cases.on(1)
def test_state_of_another_size_never_reaches_a_fused_kernel():
    accelerator = Accelerator()
    for make in MAKERS:
        weights = weights_on(accelerator.device)
        optimizer = accelerator.prepare(make(weights))
        for _ in range(3):
            backward(weights)
            optimizer.step()
        for state, name in moments(optimizer, weights[0]):
            state[name] = state[name][:2].clone()
        with pytest.raises(RuntimeError, match="size"):
            optimizer.step()


@cases.on(1)
def test_hooks_see_true_gradients_and_no_step_that_overflowed():
    for register in ("register_step_pre_hook", "register_step_post_hook", None):
        for make in MAKERS:
            accelerator = Accelerator(mixed_precision="fp16", kwargs_handlers=[GradScalerKwargs(init_scale=64)])
            weight, plain = (nn.Parameter(torch.ones(3, device=accelerator.device)) for _ in range(2))
            bare, reference, seen = make([weight]), make([plain]), []
            optimizer, scheduler = accelerator.prepare(bare, torch.optim.lr_scheduler.ExponentialLR(bare, 1.0))
            if register:
                getattr(optimizer, register)(lambda *_: seen.append(weight.grad[0].item()))  # noqa: B023
            for factor in (torch.inf, 2, 3, torch.inf, 4):
                accelerator.backward(weight.sum() * factor)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                assert optimizer.step_was_skipped == (factor == torch.inf)
                if factor != torch.inf:
                    plain.grad = torch.full_like(plain, factor)
                    reference.step()
            assert seen == ([2, 3, 4] if register else []) and scheduler.last_epoch == 3
            torch.testing.assert_close(weight, plain)


@cases.on(1)
def test_the_profiler_and_hooks_for_all_optimizers_see_a_step():
    accelerator, calls = Accelerator(), []
    weights = weights_on(accelerator.device)
    optimizer = accelerator.prepare(AdamW(weights))
    backward(weights)
    assert "Optimizer.step#AdamW.step" in kernels_of(optimizer.step)
    with register_optimizer_step_post_hook(lambda bare, *_: calls.append(bare)):
        optimizer.step()
    assert calls == [optimizer.optimizer]


@cases.on(1)
def test_a_copy_of_an_optimizer_steps_as_the_original(folder):
    accelerator = Accelerator()
    for in_8_bits in (False, True):
        bare = AdamW(weights_on(accelerator.device), 0.1)
        if in_8_bits:
            keep_first_moment_in_8_bits(bare)
        optimizer = accelerator.prepare(bare)
        backward(optimizer.parameters())
        optimizer.step()
        optimizer.zero_grad()
        torch.save(optimizer, folder / "optimizer.pt")
        results, loaded = [], torch.load(folder / "optimizer.pt", weights_only=False)
        for each in [optimizer, copy.deepcopy(optimizer), loaded, copy.deepcopy(bare)]:
            backward(each.param_groups[0]["params"])
            each.step()
            results.append((each.param_groups[0]["params"], each.state_dict()["state"]))
            torch.testing.assert_close(results[-1], results[0], check_device=False)
