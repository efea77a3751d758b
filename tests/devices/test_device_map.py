"""Models that are spread over the device, the CPU and the disk."""

import contextlib
import copy

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import LlamaForCausalLM

from paceline import Accelerator, cpu_offload, disk_offload, init_empty_weights, load_checkpoint_and_dispatch
from tests.support.big_models import TOKENS, net
from tests.support.devices import NOT_SIMULATED
from tests.support.harness import Cases
from tests.support.sharding import llama

cases = Cases(__file__, on_gpus=True)
WIDTH, DEPTH = 1024, 10
LAYER_BYTES, ACTIVATION_BYTES = 4 * WIDTH**2, 2**20


def stack():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.LayerNorm(WIDTH)) for _ in range(DEPTH))
    )


def budgets(device, size):
    return {"cpu": size} if device.type == "cpu" else {device.index: size, "cpu": size}


@contextlib.contextmanager
def within(budget, device):
    if device.type == "cpu":
        yield
        return
    memory = torch.get_device_module(device)
    before = memory.memory_allocated()
    memory.reset_peak_memory_stats()
    yield
    peak = memory.max_memory_allocated() - before
    assert peak <= budget + ACTIVATION_BYTES


@cases.on(1)
@torch.no_grad()
def test_a_device_map_gives_the_plain_output_inside_its_budget(folder):
    device, plain, inputs = Accelerator().device, stack(), torch.randn(4, WIDTH)
    save_file(plain.state_dict(), folder / "model.safetensors")
    copy.deepcopy(plain[0]).to(device)(inputs.to(device))  # cuBLAS takes its workspace now.
    with init_empty_weights():
        model = stack()
    budget = 3 * LAYER_BYTES + 2**16
    with within(budget, device):
        model = load_checkpoint_and_dispatch(model, folder, "auto", max_memory=budgets(device, budget))
        assert set(model.hf_device_map.values()) == {*budgets(device, budget), "disk"}
        for _ in range(3):  # Later calls fetch ahead, in the order of the first.
            # Each layer sums 1,024 terms, for an error of about 1e-6 in values of about 1.
            torch.testing.assert_close(model(inputs), plain(inputs), atol=1e-4, rtol=0)


@cases.on(1)
def test_offloading_every_module_keeps_ties_and_buffers(folder):
    device = Accelerator().device
    for model in (cpu_offload(net(), device), disk_offload(net(), folder, device)):
        for records_gradients in (False, True, False):
            with torch.set_grad_enabled(records_gradients):
                torch.testing.assert_close(model(TOKENS).cpu(), net()(TOKENS), atol=1e-4, rtol=1e-5)


@NOT_SIMULATED
@cases.on(1)
def test_transformers_generates_through_a_device_map(folder):
    device, plain = Accelerator().device, llama(num_hidden_layers=8, hidden_size=64).eval()
    plain.save_pretrained(folder)
    budget = budgets(device, 4 * plain.num_parameters() * 3 // 8)
    model = LlamaForCausalLM.from_pretrained(
        folder, device_map="auto", max_memory=budget, offload_folder=folder / "off"
    )
    assert set(model.hf_device_map.values()) == {*budget, "disk"}
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    found, expected = model.generate(TOKENS.to(device), **options), plain.generate(TOKENS, **options)
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-3, rtol=0, check_device=False)
