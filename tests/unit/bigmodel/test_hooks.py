"""Where a second device is needed, the meta device plays it."""

import copy
import inspect
import mmap
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from paceline import cpu_offload, cpu_offload_with_hook, disk_offload, dispatch_model
from paceline._internal.bigmodel import prefetch
from paceline.big_modeling import attach_layerwise_casting_hooks
from paceline.hooks import (
    AlignDevicesHook,
    ModelHook,
    SequentialHook,
    add_hook_to_module,
    attach_align_device_hook,
    attach_align_device_hook_on_blocks,
    attach_execution_device_hook,
    remove_hook_from_module,
    remove_hook_from_submodules,
)
from paceline.utils import (
    align_module_device,
    find_tied_parameters,
    has_offloaded_params,
    named_module_tensors,
    retie_parameters,
    set_module_tensor_to_device,
)
from tests.support.big_models import TOKENS, Reader, assert_runs_like, backwards, empty_net, net


class Add(ModelHook):
    def __init__(self, before=0, after=0):
        self.before, self.after = before, after

    def pre_forward(self, module, x):
        return (x + self.before,), {}

    def post_forward(self, module, output):
        return output + self.after


class Double(nn.Module):
    def forward(self, x):
        return 2 * x


def test_hooks_replace_chain_and_leave_no_trace():
    module = Double()
    before = set(vars(module))
    assert add_hook_to_module(module, Add(before=1))(1) == 4
    assert add_hook_to_module(module, Add(after=10))(1) == 12
    assert add_hook_to_module(module, Add(before=2), append=True)(1) == 16
    assert isinstance(module._hf_hook, SequentialHook)
    assert list(inspect.signature(module.forward).parameters) == ["x"]
    module._old_forward = lambda x: 3 * x
    assert module(1) == 19
    module._old_forward = Double.forward.__get__(module)
    assert remove_hook_from_module(module)(1) == 2
    assert set(vars(module)) == before


def test_removing_a_hook_keeps_what_was_wrapped_around_it():
    module = add_hook_to_module(Double(), Add(before=1))
    module.forward = lambda x, inner=module.forward: -inner(x)
    assert remove_hook_from_module(module)(1) == -2
    assert add_hook_to_module(module, Add(before=1))(1) == -4


def test_a_hook_can_turn_gradients_off():
    hook = ModelHook()
    hook.no_grad = True
    layer = add_hook_to_module(add_hook_to_module(nn.Linear(1, 1), Add()), hook, append=True)
    assert not layer(torch.ones(1)).requires_grad


@pytest.mark.parametrize(
    "attach",
    [
        lambda model: cpu_offload(model, offload_buffers=True),
        lambda model: cpu_offload(model, preload_module_classes=["Block"]),
        lambda model: attach_align_device_hook(model, "cpu", offload=True),
        lambda model: attach_align_device_hook(model, "cpu", True, model.state_dict(), True),
        lambda model: attach_align_device_hook(model, "cpu", True, preload_module_classes=["Block"]),
        lambda model: attach_align_device_hook_on_blocks(model, "cpu", True),
        lambda model: attach_align_device_hook_on_blocks(model, {"": "cpu", "blocks.1": "cpu"}, {"blocks.1": True}),
        lambda model: add_hook_to_module(model, AlignDevicesHook("cpu", True, place_submodules=True)),
    ],
)
def test_offloaded_weights_come_for_the_forward_and_return_with_the_hooks_removal(attach):
    model = net()
    model.blocks[1].up.bias.requires_grad_(False)
    attach(model)
    assert_runs_like(model, net())
    assert all(each.is_meta for each in model.blocks[1].parameters())
    remove_hook_from_submodules(model)
    torch.testing.assert_close(model.state_dict(), net().state_dict())
    assert model.head.weight is model.embed.weight
    assert [name for name, each in model.named_parameters() if not each.requires_grad] == ["blocks.1.up.bias"]


def test_replacing_an_offloading_hook_loses_no_weights():
    model = cpu_offload(net())
    add_hook_to_module(model.blocks[0].up, ModelHook())
    assert_runs_like(model, net())


def test_cpu_offload_takes_an_empty_models_weights_from_a_state_dict():
    assert_runs_like(cpu_offload(empty_net(), state_dict=net().state_dict()), net())


class Awkward(nn.Module):
    """Its weights are read without a call to the module that holds them."""

    def __init__(self):
        super().__init__()
        self.scales = nn.ParameterList([torch.rand(4)])
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.recurrent = nn.LSTM(4, 4)
        self.normed = self.again = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))

    def forward(self, x):
        return self.again(self.normed(self.recurrent(self.attention(x * self.scales[0]))[0]))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_torchs_awkward_modules_offload(tmp_path, mode):
    model, x = Awkward().eval(), torch.rand(2, 3, 4)
    expected = model(x)
    disk_offload(model, tmp_path)
    with mode():
        torch.testing.assert_close(model(x), expected)
    assert all(each.is_meta for each in model.parameters())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "offload",
    [
        lambda model, folder: cpu_offload(model, offload_buffers=True),
        lambda model, folder: disk_offload(model, folder).double(),
        lambda model, folder: dispatch_model(model, {"": "cpu", "1.child": "disk"}, offload_dir=folder),
        lambda model, folder: copy.deepcopy(disk_offload(model, folder, preload_module_classes=["Sequential"])),
        lambda model, folder: pickle.loads(pickle.dumps(cpu_offload(model))),
        lambda model, folder: attach_align_device_hook(model, "cpu", offload=True) or model,
    ],
)
def test_a_parent_that_reads_an_offloaded_childs_weight_gets_its_values(tmp_path, offload, mode):
    plain = nn.Sequential(nn.Linear(8, 8), Reader())
    model = offload(copy.deepcopy(plain), tmp_path)
    dtype = model[1].child.weight.dtype
    x, plain = torch.randn(2, 8, dtype=dtype), plain.to(dtype)
    with mode():
        torch.testing.assert_close(model(x), plain(x))
        torch.testing.assert_close(model[1](x), plain[1](x))
        torch.testing.assert_close(model[1].forward(x), plain[1](x))
    assert model[1].child.weight.is_meta and model.state_dict()["1.child.weight"].is_meta
    remove_hook_from_submodules(model)
    assert b"paceline" not in pickle.dumps(model)


def test_a_parent_that_reads_a_childs_weight_has_gradients_and_compiles(tmp_path):
    plain, x = Reader(), torch.randn(2, 8, requires_grad=True)
    model, expected = disk_offload(copy.deepcopy(plain), tmp_path), torch.autograd.grad(plain(x).sum(), x)
    for each in (model, torch.compile(model, backend="eager")) * 2:
        torch.testing.assert_close(torch.autograd.grad(each(x).sum(), x), expected)


def test_gradients_flow_through_offloaded_layers(tmp_path):
    model, reference = dispatch_model(net(), {"": "cpu", "blocks": "disk"}, offload_dir=tmp_path), net()
    for each in (model, reference):
        each(TOKENS).sum().backward()
    torch.testing.assert_close(model.embed.weight.grad, reference.embed.weight.grad)


def test_an_offloaded_model_compiles(tmp_path):
    assert_runs_like(torch.compile(disk_offload(net(depth=2), tmp_path), backend="eager"), net(depth=2))


def test_threads_share_an_offloaded_model(tmp_path):
    model, expected = disk_offload(net(), tmp_path), net()(TOKENS)

    def run(records_gradients):
        with torch.set_grad_enabled(records_gradients):
            return model(TOKENS)

    with ThreadPoolExecutor(4) as pool:
        for output in pool.map(run, [True, False] * 50):
            torch.testing.assert_close(output, expected)
    assert all(each.is_meta for each in model.parameters())


class Probe(nn.Linear):
    def forward(self, x, extra):
        self.saw = [each.device.type for each in (self.weight, x, extra["cache"], extra["mask"])]
        return x


@pytest.mark.parametrize("home", ["cpu", "disk", "meta"])
def test_inputs_and_weights_meet_on_the_execution_device(tmp_path, home):
    model = nn.ModuleDict({"resident": nn.Linear(1, 1), "probe": Probe(1, 1)})
    dispatch_model(
        model, {"resident": "meta", "probe": home}, None, None, tmp_path, skip_keys="cache", force_hooks=True
    )
    model["probe"](torch.ones(1), extra={"cache": torch.ones(1), "mask": torch.ones(1)})
    assert model["probe"].saw == ["meta", "meta", "cpu", "meta"]
    assert has_offloaded_params(model["probe"]) == (home != "meta")


def test_execution_hooks_reach_every_module_with_tensors():
    model = nn.Sequential(nn.Sequential(nn.Linear(1, 1)), nn.ReLU())
    attach_execution_device_hook(model, "meta")
    assert [hasattr(each, "_hf_hook") for each in model.modules()] == [True, True, True, False]
    assert model[0][0](torch.ones(1)).is_meta


def test_whole_models_move_when_called():
    first, handle = cpu_offload_with_hook(nn.Linear(1, 1), "cpu")
    second, last = cpu_offload_with_hook(nn.Linear(1, 1), "meta", prev_module_hook=handle)
    assert handle.model is first and not second.weight.is_meta
    assert second(first(torch.ones(1))).is_meta and second.weight.is_meta
    last.remove()
    assert not hasattr(second, "_hf_hook")


def test_align_module_device_holds_the_weights_through_calls_and_errors(tmp_path):
    layer = disk_offload(net(), tmp_path).blocks[0].up
    with pytest.raises(ZeroDivisionError), align_module_device(layer):
        layer(torch.ones(8))
        torch.testing.assert_close(layer.weight, net().blocks[0].up.weight)
        raise ZeroDivisionError
    assert layer.weight.is_meta
    plain = nn.Linear(1, 1)
    weight = plain.weight
    with align_module_device(plain, "meta"):
        assert plain.weight.is_meta
    assert plain.weight is weight


def test_setting_a_tensor():
    model = empty_net()
    set_module_tensor_to_device(model, "blocks.0.gain", "cpu", torch.ones(8, dtype=torch.float64))
    gain = model.blocks[0].gain
    assert (type(gain), gain.dtype, gain.requires_grad) == (nn.Parameter, torch.float32, True)
    set_module_tensor_to_device(model, "blocks.0.shift", "cpu", torch.ones(8), dtype=torch.float16)
    assert (type(model.blocks[0].shift), model.blocks[0].shift.dtype) == (torch.Tensor, torch.float16)
    for name, value, message in [
        ("blocks.1.gain", None, "Pass `value`"),
        ("blocks.1.gain", torch.ones(3), r"\(8,\) in the model, but its value has \(3,\)"),
        ("blocks.1.gian", torch.ones(8), "Did you mean blocks.1.gain"),
    ]:
        with pytest.raises(ValueError, match=message):
            set_module_tensor_to_device(model, name, "cpu", value)


def test_ties_are_found_restored_and_reused():
    model = net()
    ties = find_tied_parameters(model)
    assert ties == [["embed.weight", "head.weight"]]
    set_module_tensor_to_device(model, "embed.weight", "meta")
    retie_parameters(model, ties)
    assert model.embed.weight is model.head.weight and not model.embed.weight.is_meta
    copies = {model.head.weight.data_ptr(): {}}
    for name in ties[0]:
        set_module_tensor_to_device(model, name, "meta", tied_params_map=copies)
    assert model.embed.weight is model.head.weight and model.embed.weight.is_meta
    names = [name for name, _ in named_module_tensors(model.blocks[0], remove_non_persistent=True)]
    assert names == ["gain", "shift"]


def test_layerwise_casting_stores_small_and_computes_large():
    model, reference = net(), net()
    attach_layerwise_casting_hooks(model, torch.float8_e4m3fn, torch.float32, skip_modules_pattern=["blocks.[12]"])
    for layer in (reference.blocks[0].up, reference.blocks[0].down):
        layer.to(torch.float8_e4m3fn).float()
    assert_runs_like(model, reference)
    small = {name.rpartition(".")[0] for name, each in model.named_parameters() if each.dtype != torch.float32}
    assert small == {"blocks.0.up", "blocks.0.down"}


@pytest.mark.skipif(not hasattr(mmap, "MADV_WILLNEED"), reason="this system has no read-ahead advice")
def test_read_ahead_learns_the_order_and_rests_when_nothing_is_read(tmp_path, monkeypatch):
    """The count of disk reads is a double. The advice goes to the real system."""
    reads, advised, advise = iter(range(1000)), [], prefetch._advise
    monkeypatch.setattr(prefetch, "_disk_reads", lambda: next(reads, 0))
    monkeypatch.setattr(prefetch, "_advise", lambda tensors: (advise(tensors), advised.extend(tensors)))
    model, _, hooks = backwards(tmp_path)
    names = {hook.weights_map["weight"].data_ptr(): name for name, hook in hooks.items()}

    def advised_in(forwards):
        advised.clear()
        for _ in range(forwards):
            model(torch.ones(4))
        hooks["0.0"].prefetcher.read_ahead._worker.submit(int).result()
        return [names[each.data_ptr()] for each in advised if each.ndim == 2]

    advised_in(2)
    assert advised_in(1) == ["1.0", "1.1", "0.0", "0.1", "2.0", "2.1"]
    reads = iter(())
    advised_in(2)
    assert advised_in(1) == []


def test_a_weight_tied_to_another_devices_is_not_staged(tmp_path):
    model = dispatch_model(net(), {"": "disk", "embed": "meta"}, "cpu", offload_dir=tmp_path)
    hook = model.head._hf_hook
    assert hook.prefetcher.steps[hook].tensors == []


def test_prefetching_can_be_turned_off(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PACELINE_OFFLOAD_PREFETCH", "false")
        assert all(hook.prefetcher is None for hook in backwards(tmp_path)[2].values())
