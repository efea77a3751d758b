"""Whatever a script does with lazy logits, values and gradients are those of plain ones."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from paceline._internal.core.forward_wrappers import wrap_forward
from paceline._internal.optimizations.loss.output_layer import LazyForward, Usage

CLASSES = 50


def flat(logits, labels, **options):
    return cross_entropy(logits.reshape(-1, CLASSES), labels.reshape(-1), **options)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def written_to(logits, labels):
    earlier, view = logits * 2, logits.view(-1, CLASSES)
    logits[..., 0] = -5
    logits /= 3
    return flat(view, labels) + flat(earlier, labels)


def written_through_a_view(logits, labels):
    logits[:, 1].mul_(3)
    return flat(logits, labels)


def reshaped_in_place(logits, labels):
    logits = logits.clone()
    logits.transpose_(1, 2)
    return cross_entropy(logits.tanh(), labels)


def hooked_later(logits, labels):
    loss = cross_entropy((logits / 2).transpose(1, 2), labels)
    logits.register_hook(lambda gradient: gradient.clamp(-0.002, 0.002))
    return loss


def with_a_penalty_on_its_gradient(logits, labels):
    loss = flat(logits, labels)
    return loss + torch.autograd.grad(loss, logits, create_graph=True)[0].square().sum() * 100


def as_a_new_leaf(logits, labels):
    leaf = logits.detach().requires_grad_()
    flat(leaf, labels).backward()
    return (logits * leaf.grad).sum()


def twice(logits, labels):
    loss = flat(logits, labels)
    (3 * loss).backward(retain_graph=True)
    return loss


CHUNKED = {
    "mean": flat,
    "sum over a count": lambda z, y: flat(z, y, reduction="sum") / 7,
    "weighted by position": lambda z, y: (flat(z, y, reduction="none") * torch.arange(y.numel())).sum(),
    "smoothed": lambda z, y: flat(z, y, label_smoothing=0.1),
    "another ignored label": lambda z, y: flat(z, y.clamp(min=0), ignore_index=0),
    "shifted": lambda z, y: flat(z[..., :-1, :].contiguous(), y[:, 1:]),
    "scaled and capped": lambda z, y: flat(3 * torch.tanh(z * 0.5 / 3.0), y),
    "classes second": lambda z, y: cross_entropy(z.permute(0, 2, 1), y, reduction="none")[1:].sum(),
    "last position": lambda z, y: cross_entropy(z[:, -1], y[:, -1]),
    "the module": lambda z, y: nn.CrossEntropyLoss()(z.flatten(0, 1), y.flatten()),
    "two losses": lambda z, y: flat(z, y) + flat(z[:, 2:], y[:, :-2]),
    "no label counts": lambda z, y: flat(z, torch.full_like(y, -100)),
    "two backward passes": twice,
    "a hook": hooked_later,
    "a penalty": with_a_penalty_on_its_gradient,
}
BUILT = {
    "class weights": lambda z, y: flat(z, y, weight=torch.arange(CLASSES).double()),
    "soft labels": lambda z, y: cross_entropy(z[0], z[1].detach().softmax(1)),
    "fewer classes": lambda z, y: cross_entropy(z[..., :40].reshape(-1, 40), y.flatten().clamp(max=39)),
    "a second loss": lambda z, y: flat(z, y) + z.logsumexp(-1).square().mean(),
    "a mask": lambda z, y: cross_entropy(z[y > 5], y[y > 5]),
    "a learnt scale": lambda z, y: flat(z * z[0, 0, 0], y),
    "a function's own backward": lambda z, y: flat(Reversed.apply(z), y),
    "a write": written_to,
    "a write through a view": written_through_a_view,
    "a change of shape in place": reshaped_in_place,
    "a new leaf": as_a_new_leaf,
}


def layer_and_batch(lazy, dtype=torch.float64, bias=True):
    torch.manual_seed(0)
    layer, usage = nn.Linear(8, CLASSES, bias, dtype=dtype), Usage(is_on_trial=True)
    if lazy:
        wrap_forward(layer, LazyForward, layer, usage)
    labels = torch.randint(CLASSES, (3, 20))
    labels[:, 3:9] = -100
    return layer, torch.randn(3, 20, 8, dtype=dtype, requires_grad=True), labels, usage


def results(use, lazy, **options):
    layer, hidden, labels, usage = layer_and_batch(lazy, **options)
    loss = use(layer, hidden, labels)
    loss.backward()
    return [loss, hidden.grad, *(each.grad for each in layer.parameters())], usage


@pytest.mark.parametrize("name", [*CHUNKED, *BUILT])
def test_a_use_gives_the_plain_result(name):
    def use(layer, hidden, labels):
        return (CHUNKED | BUILT)[name](layer(hidden), labels)

    found, usage = results(use, lazy=True)
    torch.testing.assert_close(found, results(use, lazy=False)[0], equal_nan=True, rtol=1e-9, atol=1e-12)
    assert (usage.builds == 0) == (name in CHUNKED)
    assert usage.check is None or usage.check.fault is None


def test_second_derivatives():
    def use(layer, hidden, labels):
        loss = flat(layer(hidden).tanh(), labels)
        return sum(each.square().sum() for each in torch.autograd.grad(loss, [hidden, layer.weight], create_graph=True))

    torch.testing.assert_close(results(use, lazy=True)[0], results(use, lazy=False)[0])


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_activation_checkpointing(reentrant):
    def use(layer, hidden, labels):
        return checkpoint(lambda each: flat(layer(each).tanh(), labels), hidden, use_reentrant=reentrant)

    torch.testing.assert_close(results(use, lazy=True)[0], results(use, lazy=False)[0])


def test_a_frozen_layer_without_a_bias():
    def use(layer, hidden, labels):
        return flat(layer.requires_grad_(False)(hidden), labels)

    torch.testing.assert_close(results(use, True, bias=False)[0], results(use, False, bias=False)[0])


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1), (torch.float16, 1024)])
def test_under_autocast(dtype, scale):
    def use(layer, hidden, labels):
        with torch.autocast("cpu", dtype):
            return flat(layer(hidden).float(), labels) * scale

    (found, usage), (plain, _) = (results(use, lazy, dtype=torch.float32) for lazy in (True, False))
    assert usage.builds == 0
    for ours, theirs in zip(found, plain, strict=True):
        assert ours.dtype == theirs.dtype and (ours - theirs).norm() < 2 * torch.finfo(dtype).eps * theirs.norm()


def test_too_large_a_loss_scale_overflows_as_it_would():
    def use(layer, hidden, labels):
        with torch.autocast("cpu", torch.float16):
            return flat(layer(hidden), labels) * 2.0**30

    assert not results(use, lazy=True, dtype=torch.float32)[0][2].isfinite().all()


READS = {
    "argmax": lambda z: z.argmax(-1),
    "numpy": lambda z: torch.from_numpy(z.detach().numpy()),
    "list": lambda z: torch.tensor(z.tolist(), dtype=z.dtype),
    "item": lambda z: torch.tensor(z[0, 1, 2].item()),
    "pickle": lambda z: pickle.loads(pickle.dumps(z.detach())),
    "copy": lambda z: copy.deepcopy(z.detach()),
    "dlpack": lambda z: torch.from_dlpack(z.detach()),
    "join": lambda z: torch.cat([z, z.data]),
    "text": lambda z: torch.tensor(list(str(z.detach()).encode())),
    "inference mode": torch.inference_mode()(lambda z: z.float().softmax(-1)),
    "compiled": lambda z: torch.compile(lambda each: each.softmax(-1) + 1, backend="aot_eager")(z),
}


@pytest.mark.parametrize("name", READS)
def test_logits_read_after_the_step_are_those_of_the_forward_pass(name):
    def read(lazy):
        layer, hidden, labels, _ = layer_and_batch(lazy)
        logits = layer(hidden)
        flat(logits, labels).backward()
        for each in (hidden, *layer.parameters()):
            each.data.sub_(1)
        return READS[name](logits)

    found = read(lazy=True)
    assert type(found) is torch.Tensor
    torch.testing.assert_close(found, read(lazy=False))


@pytest.mark.parametrize("keeps_logits", [False, True])
def test_the_weight_is_copied_only_for_logits_that_outlive_the_backward_pass(keeps_logits):
    layer, hidden, labels, _ = layer_and_batch(lazy=True)
    address, logits = layer.weight.data_ptr(), layer(hidden)
    loss, weight = flat(logits, labels), logits.source.weight.detach()
    assert torch._C._data_address(weight) == address
    weight = None
    logits = logits if keeps_logits else None
    loss.backward()
    torch.optim.AdamW(layer.parameters(), fused=True).step()
    assert layer.weight.data_ptr() == address


def through_numpy(layer):
    array = layer.weight.detach().numpy()
    return lambda: array.fill(0)


def in_a_flat_buffer(layer):
    buffer = torch.cat([layer.weight.detach().flatten()] * 2)
    layer.weight.data = buffer[: layer.weight.numel()].view_as(layer.weight)
    return buffer.zero_


@pytest.mark.parametrize(
    "writer",
    [
        lambda layer: layer.weight.data.zero_,
        lambda layer: layer.share_memory().weight.data.zero_,
        through_numpy,
        in_a_flat_buffer,
    ],
)
def test_a_write_to_the_weight_before_the_loss_does_not_reach_the_logits(writer):
    layer, hidden, labels, _ = layer_and_batch(lazy=True)
    write, expected = writer(layer), nn.functional.linear(hidden, layer.weight, layer.bias).detach()
    logits = layer(hidden)
    write()
    assert not layer.weight.any()
    torch.testing.assert_close([flat(logits, labels), logits + 0], [flat(expected, labels), expected])


def test_a_retained_gradient():
    def gradient(lazy):
        layer, hidden, labels, _ = layer_and_batch(lazy)
        logits = layer(hidden)
        loss = flat(logits, labels)
        logits.retain_grad()
        loss.backward()
        return logits.grad

    torch.testing.assert_close(gradient(lazy=True), gradient(lazy=False))


@pytest.mark.parametrize("label", [CLASSES, -1])
def test_a_label_out_of_range_is_an_error(label):
    layer, hidden, labels, _ = layer_and_batch(lazy=True)
    labels[1, 1] = label
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        flat(layer(hidden), labels)


def test_copies_of_the_layer_are_plain():
    layer, hidden, _, _ = layer_and_batch(lazy=True)
    for each in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        each.weight.data.zero_()
        assert type(each(hidden)) is torch.Tensor and torch.equal(each(hidden)[0, 0], each.bias)
    assert b"paceline" not in pickle.dumps(layer)
