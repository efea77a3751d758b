"""A small Llama in a pipeline of CPU processes: each rank's share of the weights, and the time of a step.

Paceline and a hand-written pipeline on torch's `Schedule1F1B` take turns step by step in the same processes, so that a
noisy machine slows both alike.
"""

import argparse
import os
import statistics
import time

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", ACCELERATE_USE_CPU="true")

import torch
import torch.distributed as dist
from forked_ranks import launch
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from transformers import LlamaConfig, LlamaForCausalLM

from paceline import Accelerator, ParallelismConfig
from paceline.parallelism_config import TorchPipelineParallelConfig

VOCABULARY, LAYERS, SEQUENCES, TOKENS, MICROBATCHES, WARM_UP_STEPS = 2048, 4, 8, 64, 4, 2
LAYOUTS = {2: [{"pp_size": 2}], 4: [{"pp_size": 4}, {"pp_size": 2, "dp_shard_size": 2}, {"pp_size": 2, "tp_size": 2}]}


def build_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": LAYERS, "num_attention_heads": 8}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **sizes))


class HalfLlama(nn.Module):
    def __init__(self, model, is_first):
        super().__init__()
        self.rotary = model.model.rotary_emb
        self.before = model.model.embed_tokens if is_first else nn.Identity()
        self.layers = model.model.layers[: LAYERS // 2] if is_first else model.model.layers[LAYERS // 2 :]
        self.after = nn.Identity() if is_first else nn.Sequential(model.model.norm, model.lm_head)

    def forward(self, hidden):
        hidden = self.before(hidden)
        positions = self.rotary(hidden, torch.arange(hidden.shape[1])[None])
        for layer in self.layers:
            hidden = layer(hidden, position_embeddings=positions)
        return self.after(hidden)


def step_by_hand():
    model, rank = build_model(), dist.get_rank()
    half, loss_of = HalfLlama(model, rank == 0), model.loss_function
    stage = PipelineStage(half, rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, MICROBATCHES, lambda logits, labels: loss_of(logits, labels, VOCABULARY))
    optimizer = torch.optim.AdamW(half.parameters(), fused=True)

    def step(tokens):
        losses = []
        schedule.step(*[tokens] * (rank == 0), target=tokens, losses=losses, return_outputs=False)
        square = nn.utils.get_total_norm([each.grad for each in half.parameters()]).square()
        totals = torch.stack([square, torch.stack(losses).detach().mean() if losses else torch.zeros(())])
        dist.all_reduce(totals)
        nn.utils.clip_grads_with_norm_(half.parameters(), 1.0, totals[0].sqrt())
        optimizer.step()
        optimizer.zero_grad()
        return totals[1].item()

    return step


def step_on_paceline():
    handler = TorchPipelineParallelConfig(num_microbatches=MICROBATCHES)
    accelerator, model = Accelerator(parallelism_config=ParallelismConfig(pp_size=2, pp_handler=handler)), build_model()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

    def step(tokens):
        loss = model(tokens, labels=tokens).loss
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def compare_steps(count):
    steps = {"By hand": step_by_hand(), "Paceline": step_on_paceline()}
    times, losses = {name: [] for name in steps}, {}
    for index in range(WARM_UP_STEPS + count):
        tokens = torch.randint(VOCABULARY, (SEQUENCES, TOKENS), generator=torch.Generator().manual_seed(index))
        for name in steps if index % 2 else reversed(steps):
            dist.barrier()
            start = time.perf_counter()
            losses[name] = steps[name](tokens)
            dist.barrier()
            times[name] += [time.perf_counter() - start] * (index >= WARM_UP_STEPS)
    if dist.get_rank() == 0:
        for name in steps:
            print(f"| {name} | {statistics.median(times[name]) * 1000:.0f} ms | last loss {losses[name]:.5f} |")
        low, middle, high = statistics.quantiles(ours / theirs for theirs, ours in zip(*times.values(), strict=True))
        print(f"Paceline / by hand, step by step: median {middle:.3f}, quartiles {low:.3f} and {high:.3f}", flush=True)


def measure_shares():
    for sizes in LAYOUTS[dist.get_world_size()]:
        model = build_model()
        whole = sum(each.nbytes for each in model.parameters())
        model = Accelerator(parallelism_config=ParallelismConfig(**sizes)).prepare(model)
        parts = (each.to_local() if isinstance(each, DTensor) else each for each in model.parameters())
        shares = [None] * dist.get_world_size()
        dist.all_gather_object(shares, f"{sum(each.untyped_storage().nbytes() for each in parts) / whole:.0%}")
        if dist.get_rank() == 0:
            print(f"| {sizes} | {', '.join(shares)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40, help="Timed steps. With 0, only the shares are measured.")
    steps = parser.parse_args().steps
    for processes in LAYOUTS:
        launch(processes, measure_shares)
    if steps:
        launch(2, compare_steps, steps)


if __name__ == "__main__":
    main()
