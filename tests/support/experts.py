"""Tiny mixtures of experts: transformers' and one written by hand."""

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_outputs import CausalLMOutput

from paceline import ParallelismConfig
from paceline.parallelism_config import TorchExpertParallelConfig
from tests.support.sharding import VOCABULARY, WIDTH

EXPERTS = 4
_OWN_NAMES = {
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": 8},
    "qwen2_moe": {"num_experts": EXPERTS, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
    "mixtral": {"num_local_experts": EXPERTS},
    "gpt_oss": {"num_local_experts": EXPERTS},
}


def mixture(kind="qwen3_moe", seed=0, **changes):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 8, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4, "initializer_range": 0.2}
    config = AutoConfig.for_model(kind, **sizes | heads | {"num_experts_per_tok": 2} | _OWN_NAMES[kind] | changes)
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config)


def spread(ep_size=2, plan=None, aux_loss_over_ranks=False, **sizes):
    handler = TorchExpertParallelConfig(plan, aux_loss_over_ranks)
    return {"parallelism_config": ParallelismConfig(ep_size=ep_size, ep_handler=handler, **sizes)}


class StackedExperts(nn.Module):
    """Its weights come before its indices, it scales before a nonlinearity, and its experts share a norm."""

    def __init__(self, count):
        super().__init__()
        self.n_experts, self.norm = count, nn.LayerNorm(WIDTH)
        self.up = nn.Parameter(torch.randn(count, WIDTH, 5) / 4)
        self.down = nn.Parameter(torch.randn(count, 5, WIDTH) / 4)
        self.register_buffer("gain", 1 + torch.arange(count) / count)

    def forward(self, tokens, weights, indices):
        output = torch.zeros_like(tokens)
        for expert in range(self.n_experts):
            *at, choice = torch.where(indices == expert)
            if len(choice):
                hidden = (self.norm(tokens[tuple(at)]) @ self.up[expert] * weights[(*at, choice)][:, None]).tanh()
                output = output.index_put(
                    at, (hidden @ self.down[expert] * self.gain[expert]).to(output), accumulate=True
                )
        return output


class Block(nn.Module):
    def __init__(self, count, route):
        super().__init__()
        self.router, self.experts, self.route = nn.Linear(WIDTH, count), StackedExperts(count), route

    def forward(self, hidden):
        weights, indices = self.router(hidden).softmax(-1).topk(2)
        output = self.experts(hidden, weights, indices=self.route(indices))
        output += hidden
        return output


class HandWritten(nn.Module):
    """`route` changes the router's choices."""

    PLAN = {"blocks.*.experts": "ep_dispatch_experts", "blocks.*.experts.norm": "replicated_with_grad_allreduce"}  # noqa: RUF012

    def __init__(self, route=lambda indices: indices, count=EXPERTS):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.Sequential(Block(count, route), Block(count, route))

    def forward(self, input_ids, labels):
        logits = self.head(self.blocks(self.embed(input_ids)))[:, :-1].flatten(0, 1)
        wanted = labels[:, 1:].flatten()
        # Unlike torch's mean, this one has gradients of NaN where there is no label.
        loss = nn.functional.cross_entropy(logits, wanted.clamp(min=0), reduction="none") * (wanted >= 0)
        return CausalLMOutput(loss=loss.sum() / (wanted >= 0).sum())
