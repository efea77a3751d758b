"""A simulation: prepare a large model, on the meta device, as rank 0 of 1,024 fake processes.

The model is a Llama of 70 billion parameters or, with --experts, a Qwen3-MoE of 235 billion.

The shard shapes are real. The memory is computed from them, for bf16 mixed precision and AdamW. It leaves out
activations, which depend on the batch, and the allocator's and the communication library's own memory.
"""

import argparse
import math

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig, LlamaForCausalLM, Qwen3MoeConfig, Qwen3MoeForCausalLM

from paceline import Accelerator, ParallelismConfig

RANKS = 1024
LAYOUTS = {
    "FSDP 1024": {"dp_shard_size": 1024},
    "HSDP 16 x 64": {"dp_replicate_size": 16, "dp_shard_size": 64},
    "TP 8 x FSDP 128": {"tp_size": 8, "dp_shard_size": 128},
}
EXPERT_LAYOUTS = {
    "FSDP 1024": {"dp_shard_size": 1024},
    "Experts 8 within FSDP 1024": {"dp_shard_size": 1024, "ep_size": 8},
    "Experts 64 within FSDP 1024": {"dp_shard_size": 1024, "ep_size": 64},
    "Experts 64 within TP 4 x FSDP 256": {"dp_shard_size": 256, "tp_size": 4, "ep_size": 64},
}


def llama():
    widths = {"vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=80, num_attention_heads=64, num_key_value_heads=8, **widths))


def mixture():
    widths = {"vocab_size": 151936, "hidden_size": 4096, "moe_intermediate_size": 1536, "head_dim": 128}
    counts = {"num_hidden_layers": 94, "num_attention_heads": 64, "num_key_value_heads": 4, "num_experts": 128}
    return Qwen3MoeForCausalLM(Qwen3MoeConfig(num_experts_per_tok=8, **widths, **counts))


def prepare(sizes, build=llama):
    if not dist.is_initialized():
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    with torch.device("meta"):
        model = build()
    accelerator = Accelerator(cpu=True, mixed_precision="bf16", parallelism_config=ParallelismConfig(**sizes))
    return accelerator.prepare(model, torch.optim.AdamW(model.parameters()))


def gathered_size(parameters):
    """How many numbers a process holds of these weights once FSDP has gathered them."""
    axes = [dict(zip(each.device_mesh.mesh_dim_names, each.device_mesh.shape, strict=True)) for each in parameters]
    splits = [sizes.get("tp", 1) * sizes.get("ep", 1) for sizes in axes]
    return sum(math.ceil(each.numel() / split) for each, split in zip(parameters, splits, strict=True))


def predict(model):
    """Bytes of lasting state, and of what a backward pass holds beside it."""
    # An fp32 weight, its gradient, and Adam's two moments.
    lasting = 16 * sum(each.to_local().numel() for each in model.parameters())
    layers = [list(each.parameters()) for each in model.modules() if isinstance(each, FSDPModule) and each is not model]
    in_layers = {each for layer in layers for each in layer}
    root = gathered_size([each for each in model.parameters() if each not in in_layers])
    layer = max(map(gathered_size, layers))
    # A unit has bf16 weights, bf16 gradients, and their fp32 copy for the reduction. One more layer is prefetched.
    return lasting, 8 * (root + layer) + 2 * layer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", action="store_true", help="Prepare the mixture of experts.")
    layouts, build, shown = (
        (EXPERT_LAYOUTS, mixture, "experts.gate_up_proj")
        if parser.parse_args().experts
        else (LAYOUTS, llama, "up_proj.weight")
    )
    print(f"| Layout | Shard of an `{shown}` | Lasting state | Gathered, at most | Sum |\n|---|---|---|---|---|")
    for name, sizes in layouts.items():
        model, _ = prepare(sizes, build)
        shape = " x ".join(map(str, model.model.layers[0].mlp.get_parameter(shown).to_local().shape))
        lasting, gathered = (each / 1e9 for each in predict(model))
        print(f"| {name} | {shape} | {lasting:.1f} GB | {gathered:.1f} GB | {lasting + gathered:.1f} GB |")
