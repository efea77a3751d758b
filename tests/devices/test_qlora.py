"""LoRA on a quantised model."""

import bitsandbytes  # noqa: F401
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import BitsAndBytesConfig, GPT2Config, GPT2LMHeadModel

from paceline import Accelerator, init_empty_weights
from paceline.utils import BnbQuantizationConfig, load_and_quantize_model
from tests.support.big_models import TOKENS
from tests.support.devices import NOT_SIMULATED
from tests.support.harness import Cases

cases = Cases(__file__, on_gpus=True)
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
CONFIGS = {
    "int8": BnbQuantizationConfig(load_in_8bit=True, torch_dtype="fp32"),
    "nf4": BnbQuantizationConfig(**NF4, bnb_4bit_compute_dtype="fp32"),
}


def gpt2():
    torch.manual_seed(0)
    dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=10, n_positions=8, n_embd=64, n_layer=2, n_head=2, **dropouts))


def train_lora(base):
    accelerator = Accelerator()
    torch.manual_seed(0)
    # from_pretrained leaves a model in evaluation mode, where bitsandbytes computes in bf16 on a CPU with AVX-512 BF16.
    model = get_peft_model(base, LoraConfig(r=4, target_modules=["c_attn", "c_fc"])).train()
    assert "bnb" in type(model.base_model.model.transformer.h[0].mlp.c_fc).__module__
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.3))
    batch, losses = TOKENS.chunk(accelerator.num_processes)[accelerator.process_index].to(accelerator.device), []
    for _ in range(4):
        loss = model(batch, labels=batch).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(accelerator.reduce(loss.detach(), "mean").item())
    return losses


@cases.recorded
def lora_losses(folder):
    accelerator = Accelerator()
    gpt2().save_pretrained(folder)  # Only the main process writes.
    accelerator.wait_for_everyone()
    losses = {}
    for kind in ("int8", "nf4"):
        with init_empty_weights():
            model = gpt2()
        losses[kind] = train_lora(load_and_quantize_model(model, CONFIGS[kind], folder))
    config = BitsAndBytesConfig(**NF4)
    model = GPT2LMHeadModel.from_pretrained(folder, quantization_config=config, device_map={"": accelerator.device})
    return losses | {"nf4 by transformers": train_lora(model)}


@NOT_SIMULATED
@pytest.mark.gpu
def test_lora_trains_alike_on_one_and_two_processes():
    (alone,), (first, second) = cases.results(lora_losses, 1), cases.results(lora_losses, 2)
    assert first == second
    # Both quantisers give the same bytes, and these layers compute in fp32, where a loss of 2 rounds by 2e-7.
    assert alone["nf4"] == pytest.approx(alone["nf4 by transformers"], abs=1e-5)
    assert first["nf4"] == pytest.approx(alone["nf4"], abs=1e-5)
    # int8 rounds the activations too, to 1 part in 127, and picks its outliers from the rank's own batch.
    assert first["int8"] == pytest.approx(alone["int8"], rel=1 / 127)
    assert all(losses[-1] < losses[0] - 0.05 for losses in alone.values())
