"""Step time and peak memory per process of a small Llama under each strategy, on CPU processes (Linux).

With --paired, Paceline's FSDP and hand-written FSDP2 take turns step by step in the same processes instead, so that a
noisy machine slows both alike.
"""

import argparse
import os
import resource
import statistics
import time

os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", ACCELERATE_USE_CPU="true")

import psutil
import torch
import torch.distributed as dist
from forked_ranks import launch
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

from paceline import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin, ParallelismConfig

BY_HAND = "FSDP2 by hand"
SEQUENCES, TOKENS, WARM_UP_STEPS = 4, 32, 2


def layout(**sizes):
    return lambda: {"parallelism_config": ParallelismConfig(**sizes)}


def zero(stage):
    options = {"stage": stage, "reduce_bucket_size": "auto", "allgather_bucket_size": 2_000_000}
    options |= dict.fromkeys(("stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"), "auto")
    return lambda: {"deepspeed_plugin": DeepSpeedPlugin({"zero_optimization": options}, zero3_init_flag=False)}


STRATEGIES = {
    "DDP": (2, dict),
    BY_HAND: (2, None),
    "FSDP": (2, lambda: {"fsdp_plugin": FullyShardedDataParallelPlugin()}),
    "TP 2": (2, layout(tp_size=2)),
    "CP 2": (2, layout(cp_size=2)),
    "ZeRO 1": (2, zero(1)),
    "ZeRO 2": (2, zero(2)),
    "ZeRO 3": (2, zero(3)),
    "HSDP 2x2": (4, layout(dp_replicate_size=2, dp_shard_size=2)),
    "TP 2 x FSDP 2": (4, layout(tp_size=2, dp_shard_size=2)),
}


def build_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 4, "num_attention_heads": 8}
    return LlamaForCausalLM(LlamaConfig(vocab_size=2048, use_cache=False, **sizes))


def step_by_hand():
    model = build_model()
    for layer in model.model.layers:
        fully_shard(layer)
    fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(tokens):
        tokens = tokens[dist.get_rank() :: dist.get_world_size()]
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def step_on_paceline(options):
    accelerator, model = Accelerator(**options), build_model()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    mesh = accelerator.torch_device_mesh
    shard, shards = (
        (mesh["dp"].get_local_rank(), mesh["dp"].size()) if mesh else (dist.get_rank(), dist.get_world_size())
    )

    def step(tokens):
        tokens = tokens[shard::shards]
        with accelerator.accumulate(model), accelerator.maybe_context_parallel([tokens], [1]):
            loss = model(tokens, labels=tokens).loss
            accelerator.backward(loss)
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    return step


def measure(names, count):
    rank, processes = dist.get_rank(), dist.get_world_size()
    before = psutil.Process().memory_info().rss
    steps = {name: step_by_hand() if name == BY_HAND else step_on_paceline(STRATEGIES[name][1]()) for name in names}
    times, losses = {name: [] for name in names}, {}
    for index in range(WARM_UP_STEPS + count):
        for name in names if index % 2 else reversed(names):
            tokens = torch.randint(2048, (SEQUENCES, TOKENS), generator=torch.Generator().manual_seed(index))
            dist.barrier()
            start = time.perf_counter()
            losses[name] = steps[name](tokens)
            dist.barrier()
            times[name] += [time.perf_counter() - start] * (index >= WARM_UP_STEPS)
    peak = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if rank == 0:
        for name in names:
            memory = f"{peak.item() / 1e6:.0f} MB" if len(names) == 1 else f"last loss {losses[name]:.5f}"
            print(f"| {name} | {processes} | {statistics.median(times[name]) * 1000:.0f} ms | {memory} |", flush=True)
        if len(names) == 2:
            ratios = [ours / theirs for theirs, ours in zip(*times.values(), strict=True)]
            low, middle, high = statistics.quantiles(ratios)
            print(f"Paceline / by hand, step by step: median {middle:.3f}, quartiles {low:.3f} and {high:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paired", action="store_true")
    parser.add_argument("--steps", type=int, help="Timed steps. Default: 5, or 60 with --paired.")
    arguments = parser.parse_args()
    if arguments.paired:
        launch(2, measure, [BY_HAND, "FSDP"], arguments.steps or 60)
        return
    # Imported before the fork, so that they count as no strategy's memory.
    import deepspeed  # noqa: F401
    import transformers.integrations.deepspeed  # noqa: F401

    print("| Strategy | Processes | Step | Peak memory above the imports |\n|---|---|---|---|", flush=True)
    for name in STRATEGIES:
        launch(STRATEGIES[name][0], measure, [name], arguments.steps or 5)


if __name__ == "__main__":
    main()
