"""Under FSDP, calls that go around the model's `forward`."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.data import DataLoader
from transformers import T5Config, T5ForConditionalGeneration

from paceline import Accelerator, FullyShardedDataParallelPlugin
from tests.support.harness import Cases
from tests.support.sharding import STRATEGIES, adamw, assert_weights, held, llama, rank, rows, samples

cases = Cases(__file__, timeout=200)


def t5():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    config = T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0, initializer_factor=3.0)
    return T5ForConditionalGeneration(config)


def lora(model, kind, *targets):
    return get_peft_model(model, LoraConfig(task_type=kind, r=2, target_modules=list(targets), init_lora_weights=False))


def lora_llama():
    return lora(llama(), "CAUSAL_LM", "q_proj", "v_proj")


@cases.on(2)
def test_generate_gives_the_plain_tokens_before_and_after_a_step():
    data = torch.stack([each["input_ids"] for each in samples(2)])
    own = data[rank()][None]
    # The ranks stop at different lengths.
    options = {"input_ids": own, "max_new_tokens": 3 + 2 * rank(), "do_sample": False, "pad_token_id": 0}
    for build in (t5, lora_llama, lambda: lora(t5(), "SEQ_2_SEQ_LM", "q", "v")):
        # T5's large weights magnify float32's rounding beyond the margin, on some processors.
        accelerator, model, plain = Accelerator(**STRATEGIES["FSDP"]()), build().double(), build().double()
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        assert torch.equal(model.generate(**options), plain.generate(**options))
        accelerator.backward(model(input_ids=own, labels=own).loss)
        optimizer.step()
        plain(input_ids=data, labels=data).loss.backward()
        torch.optim.SGD(plain.parameters(), 0.1).step()
        assert torch.equal(model.generate(**options), plain.generate(**options))
        assert held(model.get_input_embeddings().weight) == 256
        assert_weights(accelerator, model, plain.state_dict())


@cases.on(2)
def test_training_through_submodules_gives_the_plain_weights():
    def by_parts(model, tokens):
        return model.lm_head(model.model(tokens).last_hidden_state).square().mean()

    def encoder_twice(model, tokens):
        first, second = (model.get_encoder()(each).last_hidden_state for each in (tokens, tokens.flip(1)))
        return (first * second).mean()

    def lora_by_parts(model, tokens):
        return by_parts(model.get_base_model(), tokens)

    for build, loss_of in [(llama, by_parts), (t5, encoder_twice), (lora_llama, lora_by_parts)]:
        accelerator = Accelerator(**STRATEGIES["FSDP"](), gradient_accumulation_steps=2)
        model, plain = build(), build()
        model, optimizer, loader = accelerator.prepare(model, adamw(model), DataLoader(samples(8), 1))
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, batch["input_ids"]))
                optimizer.step()
                optimizer.zero_grad()
        optimizer = adamw(plain)
        for batch in DataLoader(samples(8), 4):
            loss_of(plain, batch["input_ids"]).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert_weights(accelerator, model, plain.state_dict(), 1e-4)
    with pytest.raises(RuntimeError, match="DTensor"):
        torch.nn.functional.linear(torch.ones(16), model.lm_head.weight)


class TextTower(nn.Module):
    """Like CLIP, it has methods that compute with its weights, and one that only looks at them."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.positions, self.projection = nn.Parameter(torch.randn(5, 4)), nn.Parameter(torch.randn(3, 6))
        self.layer = nn.Linear(4, 6)

    def encode(self, x):
        hidden = self.layer(x + self.positions.to(x.dtype)[1])
        hidden = hidden + nn.functional.linear(x.to(hidden.dtype), self.layer.weight).tanh()
        return hidden @ self.projection.T

    def as_input(self, x):
        return x.to(self.projection.device)

    def set_projection(self, values):
        self.projection.data.copy_(values)


def train_a_method(options, tolerance=1e-5):
    accelerator, model, plain = Accelerator(**options, gradient_accumulation_steps=2), TextTower(), TextTower()
    optimizer, step_size = torch.optim.SGD(model.parameters(), 0.01), 2 * accelerator.num_processes
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(rows(2 * step_size), 1))
    for inputs, _ in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model.encode(inputs).float().square().mean())
            optimizer.step()
            optimizer.zero_grad()
    optimizer = torch.optim.SGD(plain.parameters(), 0.01)
    for inputs, _ in DataLoader(rows(2 * step_size), step_size):
        plain.encode(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_weights(accelerator, model, plain.state_dict(), tolerance)
    return model


@cases.on(2)
def test_a_method_that_computes_with_weights_trains_like_plain_pytorch():
    train_a_method(STRATEGIES["FSDP"]() | {"mixed_precision": "bf16"}, 5e-3)
    train_a_method({"fsdp_plugin": FullyShardedDataParallelPlugin(cpu_offload=True)})
    train_a_method({"fsdp_plugin": FullyShardedDataParallelPlugin(sharding_strategy="NO_SHARD")})
    model = train_a_method(STRATEGIES["FSDP"]())
    if rank() == 0:
        assert model.as_input(torch.ones(1)).is_cpu
    with pytest.raises(RuntimeError, match="DTensor"):
        model.set_projection(torch.ones(3, 6))  # On a gathered copy it would be lost.
