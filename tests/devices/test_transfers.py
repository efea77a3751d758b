"""Copies between the host and whatever device the Accelerator picks.

On a GPU each case first queues slow kernels, so that the host runs far ahead, and a copy that is not ordered gives
wrong values. On the CPU the same cases check the plain paths.
"""

import contextlib
import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader

from paceline import Accelerator, cpu_offload, disk_offload, init_empty_weights, load_checkpoint_in_model
from paceline._internal.runtime import pinned_memory
from tests.support.big_models import Reader
from tests.support.harness import Cases

cases = Cases(__file__, on_gpus=True)
WIDTH = 768  # A weight has 2.4 MB, which is enough for pinned memory of its own, and for several threads.


def keep_busy(device):
    """Queue about a tenth of a second of work."""
    if device.type in ("cuda", "xpu"):
        square = torch.ones(4096, 4096, device=device)
        for _ in range(40):
            square @ square


def on_another_stream(device):
    api = torch.get_device_module(device)
    return api.stream(api.Stream()) if device.type in ("cuda", "xpu") else contextlib.nullcontext()


@contextlib.contextmanager
def without_waiting(device):
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def layers(count=4):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(count)))


@cases.on(1)
def test_batches_of_an_unpinned_loader_arrive_whole_and_without_a_wait():
    accelerator, rows = Accelerator(), torch.arange(12.0)[:, None].repeat(1, 100_000)
    loader, extremes = accelerator.prepare(DataLoader(rows)), []
    keep_busy(accelerator.device)
    with without_waiting(accelerator.device):
        for stop in (3, 12):  # The first iteration leaves a batch on its way.
            for _, batch in zip(range(stop), loader, strict=False):
                extremes.append(torch.stack(batch.aminmax()))
    assert torch.stack(extremes).tolist() == [[row, row] for row in [*range(3), *range(12)]]


@cases.on(1)
def test_a_background_save_holds_the_state_at_its_call(folder):
    accelerator = Accelerator()
    model, device, saves = accelerator.prepare(layers(3)), accelerator.device, []
    for value in (1, 2, 3):  # The later saves reuse the first one's memory, and begin while it may be written.
        keep_busy(device)
        for each in model.parameters():
            each.data.fill_(value)
        saves.append(accelerator.save_state(folder / str(value), blocking=False))
        model[0].weight.data.fill_(-1)
        model[1].weight.data = torch.empty(0, device=device)
        model[1].weight.data = torch.full((WIDTH, WIDTH), -1.0, device=device)  # It may get the memory just freed.
        with on_another_stream(device):
            model[2].weight.data.fill_(-1)
        if device.type != "cpu":
            torch.accelerator.synchronize()
    for value, save in enumerate(saves, 1):
        saved = load_file(f"{save.result()}/model.safetensors")
        assert len(saved) == 6 and all((each == value).all() for each in saved.values())


@cases.on(1)
def test_load_state_overwrites_what_earlier_kernels_write(folder):
    accelerator, model = Accelerator(), layers(2)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    accelerator.backward(model(torch.randn(2, WIDTH, device=accelerator.device)).sum())
    optimizer.step()
    accelerator.save_state(folder)
    expected = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])
    keep_busy(accelerator.device)
    for each in model.parameters():
        each.data.fill_(-1)
        optimizer.state[each]["exp_avg"].fill_(-1)
    accelerator.load_state(folder)
    found = [model.state_dict(), optimizer.state_dict()["state"]]
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


@cases.on(1)
def test_offloaded_weights_are_pinned_and_each_forward_has_those_of_its_time():
    device, plain = Accelerator().device, layers()
    model, x = cpu_offload(copy.deepcopy(plain), device), torch.randn(2, WIDTH)
    weights = [layer._hf_hook.weights_map["weight"] for layer in model]
    on_device, outputs, expected = x.to(device), [], []
    for _ in range(3):
        expected.append(plain(x))
        keep_busy(device)
        with torch.no_grad():
            outputs.append(model(on_device))
            for each in [*reversed(weights), *(layer.weight for layer in plain)]:
                each.neg_().add_(0.001)
    torch.testing.assert_close(outputs, expected, check_device=False, rtol=1e-3, atol=1e-4)
    assert all(each.is_pinned() for each in weights) == (device.type == "cuda")


@cases.on(1)
def test_checkpoints_and_weights_on_disk_go_through_reused_buffers(folder):
    device, plain, x = Accelerator().device, layers(8), torch.randn(2, WIDTH)
    save_file(plain.state_dict(), folder / "model.safetensors")
    for dtype in (torch.float32, torch.bfloat16):
        with init_empty_weights():
            model = layers(8)
        keep_busy(device)
        load_checkpoint_in_model(model, folder, {"": device}, dtype=dtype)
        with on_another_stream(device):
            loaded = {name: each.cpu() for name, each in model.state_dict().items()}
        torch.testing.assert_close(loaded, copy.deepcopy(plain).to(dtype).state_dict(), rtol=0, atol=0)
    model, on_device = disk_offload(copy.deepcopy(plain), folder / "offloaded", device), x.to(device)
    for mode in (torch.inference_mode, torch.enable_grad):
        keep_busy(device)
        with mode():
            torch.testing.assert_close(model(on_device).cpu(), plain(x), rtol=1e-3, atol=1e-4)


@cases.on(1)
def test_a_refusal_to_pin_leaves_no_error_behind():
    device, plain, x = Accelerator().device, layers(2), torch.randn(2, WIDTH)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pinned_memory, "_FOR_ALL_DEVICES", 2**20)  # The driver knows no such flag.
        output = cpu_offload(copy.deepcopy(plain), device)(x)
    torch.testing.assert_close(output, plain(x), rtol=1e-3, atol=1e-4)


@cases.on(1)
def test_a_parent_reads_an_offloaded_childs_weight():
    plain, x = nn.Sequential(layers(1), Reader(WIDTH)), torch.randn(2, WIDTH)
    model = cpu_offload(copy.deepcopy(plain), Accelerator().device)
    for mode in (torch.no_grad, torch.enable_grad) * 2:
        with mode():
            torch.testing.assert_close(model(x), plain(x), rtol=1e-3, atol=1e-4)
