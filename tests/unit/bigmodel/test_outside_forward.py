"""Offloaded weights that are used outside any forward, or loaded anew."""

import copy
import io

import pytest
import torch
from torch import nn

from paceline import (
    Accelerator,
    PacelineError,
    cpu_offload,
    disk_offload,
    dispatch_model,
    load_checkpoint_and_dispatch,
    load_checkpoint_in_model,
)
from paceline._internal.bigmodel.mmap_tensors import is_mapped
from paceline.hooks import attach_align_device_hook, remove_hook_from_submodules
from tests.support.big_models import TOKENS, assert_runs_like, empty_net, net, save
from tests.support.harness import paceline_warnings

MAP = {"embed": "disk", "head": "disk", "blocks": "disk", "blocks.0": "cpu"}
OFFLOADS = {
    "cpu": lambda folder: cpu_offload(net(), offload_buffers=True),
    "disk": lambda folder: disk_offload(net(), folder / "offload"),
    "mapped": lambda folder: load_checkpoint_and_dispatch(empty_net(), save(net(), folder / "first"), MAP),
    "hooks": lambda folder: attach_align_device_hook(model := net(), "cpu", offload=True) or model,
}
X = torch.arange(16.0).view(2, 8)
USES = [
    lambda model: nn.functional.linear(X.to(model.head.weight.dtype), model.head.weight),
    lambda model: X @ model.head.weight.data.T[:, 2:5],
    lambda model: X @ model.head.weight.chunk(2)[1].detach().t(),
    lambda model: torch.addmm(model.blocks[1].up.bias, X, mat2=model.state_dict()["blocks.1.up.weight"].T),
    lambda model: nn.functional.embedding(TOKENS, model.embed.weight),
    lambda model: sum(each.square().sum() for each in model.parameters()),
    lambda model: torch.cat([model.head.weight, X]).double(),
    lambda model: torch.zeros(10, 8).copy_(model.head.weight),
    lambda model: (model.head.weight[0, 0].item(), model.head.weight.detach().numpy(), model.head.weight.tolist()),
    lambda model: copy.deepcopy(model.state_dict()),
]


@pytest.fixture(params=OFFLOADS)
def model(request, tmp_path):
    return OFFLOADS[request.param](tmp_path)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_computation_outside_any_forward_gives_the_plain_value(model, mode):
    plain = net()
    with mode():
        for use in USES:
            torch.testing.assert_close(use(model), use(plain))
    assert_runs_like(model, plain)


def test_the_weight_still_looks_like_a_parameter_on_the_meta_device(model):
    weight = model.head.weight
    assert isinstance(weight, nn.Parameter) and weight is model.embed.weight and weight.shape == (10, 8)
    assert weight.is_meta and weight.device.type == "meta" and weight.data.is_meta and "meta" in repr(weight)
    assert (weight + torch.empty(8, device="meta")).is_meta and nn.Parameter(weight.data).is_meta
    model.requires_grad_(False).double()
    model.head.weight = model.embed.weight
    assert not weight.requires_grad and weight.dtype == torch.float64
    assert_runs_like(model, net().double())
    remove_hook_from_submodules(model)
    assert type(model.head.weight) is nn.Parameter and model.head.weight is model.embed.weight


def test_a_cast_through_data_as_peft_makes_it(model):
    for each in model.parameters():
        each.data = each.data.to(torch.float64)
    assert model.head.weight.is_meta and model.head.weight.dtype == torch.float64
    assert_runs_like(model, net().double())


def test_torch_save_of_the_state_dict_holds_the_values(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), net().state_dict())


def test_a_change_that_would_be_lost_is_refused(model):
    weight = model.head.weight
    for change in (
        lambda: weight.data.mul_(2),
        lambda: weight.data.__iadd__(1),
        lambda: weight.data.__setitem__(0, X[0]),
        lambda: setattr(weight, "data", weight.data * 2),
        lambda: nn.init.normal_(weight),
        lambda: nn.init.zeros_(weight),
        lambda: torch.add(X, 1, out=weight.data[:2]),
    ):
        with pytest.raises(PacelineError, match="remove_hook_from_submodules"):
            change()


def test_a_model_that_is_loaded_to_disk_and_not_dispatched_has_its_values(tmp_path):
    load_checkpoint_in_model(model := empty_net(), save(net(), tmp_path), MAP)
    assert_runs_like(model, net())
    torch.testing.assert_close(USES[0](model), USES[0](net()))


def assert_offloaded_like(model, reference):
    assert_runs_like(model, reference)
    torch.testing.assert_close(USES[0](model), USES[0](reference))
    assert model.head.weight.is_meta and model.head.weight is model.embed.weight


@pytest.mark.parametrize("form", ["safetensors", "bin", "legacy"])
def test_a_checkpoint_loads_into_an_offloaded_model(model, tmp_path, form):
    def is_on_disk():
        return is_mapped(model.head._hf_hook.weights_map["weight"])

    assert_runs_like(model, net())
    was_on_disk, twin, before = is_on_disk(), copy.deepcopy(model), model.head.weight.clone()
    load_checkpoint_in_model(model, save(net(1), tmp_path / "1", form, shards=2), strict=True)
    assert_offloaded_like(model, net(1))
    assert is_on_disk() == was_on_disk and torch.equal(before, net().head.weight)
    assert_runs_like(twin, net())
    load_checkpoint_and_dispatch(model, save(net(2), tmp_path / "2", form), MAP, offload_folder=tmp_path / "offload")
    assert_offloaded_like(model, net(2))
    load_checkpoint_in_model(model, save(net(3), tmp_path / "3", form), MAP, tmp_path / "offload", torch.float64)
    assert_offloaded_like(model, net(3).double())
    assert model.head._hf_hook.weights_map["weight"].dtype == torch.float64
    load_checkpoint_in_model(model, tmp_path / "1", {"": "disk"}, tmp_path / "offload")
    assert_offloaded_like(dispatch_model(model, {"": "disk"}, offload_dir=tmp_path / "offload"), net(1).double())


@pytest.mark.parametrize("device_map", [None, MAP])
def test_a_refused_or_partial_checkpoint_leaves_the_other_weights(model, tmp_path, device_map):
    options = {"device_map": device_map, "offload_folder": tmp_path / "offload"}
    with pytest.raises(PacelineError, match="has the shape"):
        load_checkpoint_and_dispatch(model, save(net(1, width=4), tmp_path / "narrow"), **options)
    assert_offloaded_like(model, net())
    with pytest.raises(IndexError), torch.no_grad():
        model(TOKENS + 100)  # This leaves weights in their modules.
    partial = save(net(1), tmp_path / "partial", edit=lambda state: state.pop("embed.weight"))
    with paceline_warnings() as warned:
        load_checkpoint_and_dispatch(model, partial, **options)
    reference = net(1)
    reference.embed.weight.data = net().embed.weight.data
    assert_offloaded_like(model, reference)
    assert ["lacks embed.weight" in text for text in warned] == [True]


@pytest.mark.parametrize("safe", [True, False])
def test_save_state_and_load_state(model, tmp_path, safe):
    plain, accelerator = Accelerator(cpu=True), Accelerator(cpu=True)
    plain.prepare(net(1))
    plain.save_state(tmp_path / "plain", safe_serialization=safe)
    model = accelerator.prepare(model.requires_grad_(False))
    accelerator.save_state(tmp_path / "own", safe_serialization=safe)
    for name, seed in [("plain", 1), ("own", 0)]:
        accelerator.load_state(tmp_path / name)
        assert_offloaded_like(model, net(seed))
