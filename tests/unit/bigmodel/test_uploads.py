"""Offloading and loading on a double of an asynchronous device, which the CPU plays.

Gradients stay on, since without them the CPU uses offloaded weights in place.
"""

import copy
import functools
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Lock

import pytest
import torch
from torch import nn

from paceline import cpu_offload, disk_offload, load_checkpoint_in_model
from paceline._internal.bigmodel.prefetch import Uploader
from paceline._internal.runtime import pinned_memory
from paceline.hooks import remove_hook_from_submodules
from tests.support.async_device import async_device
from tests.support.big_models import TOKENS, assert_runs_like, backwards, empty_net, net, save


@pytest.fixture
def device():
    with async_device() as double:
        yield double


def offloaded_layers(**options):
    plain = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(4)))
    model = cpu_offload(copy.deepcopy(plain), **options)
    # On the CPU the model's scope holds the weights too, to use them in place. It does not on an accelerator.
    model._hf_hook.scopes = model._hf_hook.scopes[1:]
    return model, plain, torch.randn(8)


def test_weights_are_pinned_once_and_cross_the_link_once_in_a_forward(device):
    model, plain, x = offloaded_layers()
    for _ in range(3):
        device.copies.clear()
        torch.testing.assert_close(model(x), plain(x))
        assert device.copies == [(256, True)] * 4
    assert len(device.registered) == 4 and not device.allocated
    remove_hook_from_submodules(model)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize(("ram", "refuses", "pinned"), [(1200, False, 2), (0, False, 0), (10**6, True, 0)])
def test_weights_that_cannot_be_pinned_go_through_the_buffers(device, monkeypatch, ram, refuses, pinned):
    monkeypatch.setattr(pinned_memory, "total_ram", lambda: ram)
    device.refuses = refuses
    model, plain, x = offloaded_layers()
    for _ in range(2):
        torch.testing.assert_close(model(x), plain(x))
    assert len(device.registered) == pinned


@pytest.mark.parametrize("is_called_whole", [True, False])
def test_changes_between_calls_are_seen(device, is_called_whole):
    model, plain, x = offloaded_layers()
    held = [layer._hf_hook.weights_map["weight"] for layer in model]
    for _ in range(3):
        output = model(x) if is_called_whole else functools.reduce(lambda y, layer: layer(y), model, x)
        torch.testing.assert_close(output, plain(x))
        device.synchronize()
        for weight in [*held, *plain.parameters()]:
            weight.data.add_(0.1)


def test_a_call_returns_only_when_the_device_has_read_the_weights(device):
    model, _, x = offloaded_layers()
    device.is_eager = False  # The output is then of no use.
    model(x)
    assert device.host_waits == 1 and not any(stream.queue for pool in device.pools.values() for stream in pool)


def test_changes_after_a_failed_call_are_seen(device):
    model, plain, x = offloaded_layers()
    model(x)
    with pytest.raises(RuntimeError, match="mat"):
        model(torch.ones(3))
    device.synchronize()
    for each in (model[1]._hf_hook.weights_map["weight"], plain[1].weight.data):
        each.add_(1)
    torch.testing.assert_close(model(x), plain(x))


def test_a_state_dict_that_the_script_keeps_is_neither_copied_nor_left_behind(device):
    state = {f"{index}.weight": torch.randn(8, 8) for index in range(4)}
    model, plain, x = offloaded_layers(state_dict=state)
    for _ in range(2):
        plain.load_state_dict(state)
        torch.testing.assert_close(model(x), plain(x))
        state["0.weight"] *= 2
    assert not device.registered


def test_weights_on_disk_arrive_whole(device, tmp_path):
    assert_runs_like(disk_offload(net(), tmp_path), net())
    assert device.copies and not device.registered


def test_a_parent_shares_the_copy_that_is_on_its_way(device):
    class Parent(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x) @ self[1].weight)

    plain, x = Parent(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)), torch.randn(8)
    model = cpu_offload(copy.deepcopy(plain))
    torch.testing.assert_close(model(x), plain(x))
    assert sum(size for size, _ in device.copies) == sum(each.nbytes for each in plain.parameters())


def test_prefetching_stays_within_the_room_of_one_layer(device, tmp_path):
    model, expected, hooks = backwards(tmp_path)
    prefetcher, seen = hooks["0.0"].prefetcher, []

    def watch(layer, forward, x):
        is_copy = layer.weight.data_ptr() != layer._hf_hook.weights_map["weight"].data_ptr()
        seen.append((is_copy, len(prefetcher.uploader.pending)))
        return forward(x)

    for layer in map(model.get_submodule, hooks):
        layer._old_forward = functools.partial(watch, layer, layer._old_forward)
    for _ in range(3):
        torch.testing.assert_close(model(torch.ones(4)), expected)
    assert prefetcher.room == 2 * 80
    assert max(count for _, count in seen) == 1
    assert seen[-6:] == [(True, 1)] * 5 + [(True, 0)]


def test_threads_take_turns_at_the_uploader(device, tmp_path, monkeypatch):
    model, expected, _ = backwards(tmp_path)
    inside, keep = Lock(), Uploader._keep

    def keep_alone(uploader, steps):
        assert inside.acquire(blocking=False)
        time.sleep(0.001)
        keep(uploader, steps)
        inside.release()

    monkeypatch.setattr(Uploader, "_keep", keep_alone)
    with ThreadPoolExecutor(4) as pool:
        for output in pool.map(model, [torch.ones(4)] * 8):
            torch.testing.assert_close(output, expected)


@pytest.mark.parametrize(("build", "dtype"), [(empty_net, None), (empty_net, torch.float64), (lambda: net(1), None)])
def test_a_checkpoint_is_on_the_device_when_loading_returns(tmp_path, build, dtype):
    folder, model = save(net(), tmp_path), build()
    with async_device() as device:
        load_checkpoint_in_model(model, folder, {"": "cpu"}, dtype=dtype)
    assert device.copies
    torch.testing.assert_close(model(TOKENS), net()(TOKENS), check_dtype=False, rtol=1e-5, atol=1e-5)
