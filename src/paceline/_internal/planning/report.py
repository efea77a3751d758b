"""A plan as a table, as JSON, and as a config file."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from rich.console import Console
from rich.table import Table

from paceline._internal.core.config_file import BASE_CONFIG
from paceline._internal.planning.job import Job
from paceline._internal.planning.ledger import Kind
from paceline._internal.planning.planner import Plan
from paceline._internal.planning.search import Outcome

_OPTIMIZERS = {"adamw": "AdamW", "adamw_foreach": "AdamW(foreach=True)", "sgd": "SGD with momentum"}
_QUANTIZATIONS = {"nf4": "load_in_4bit=True", "int8": "load_in_8bit=True"}


def launch_config(job: Job, outcome: Outcome) -> dict[str, Any]:
    layout = outcome.layout
    kind = "FSDP" if layout.uses_fsdp else "NO" if layout.processes == 1 else "MULTI_CPU" if job.cpu else "MULTI_GPU"
    config = BASE_CONFIG | {
        "distributed_type": kind,
        "num_processes": layout.processes,
        "num_machines": math.ceil(layout.processes / job.devices_per_node),
        "use_cpu": job.cpu,
        "mixed_precision": job.mixed_precision,
        "global_batch_size": job.global_batch_size,
    }
    fsdp = {"fsdp_version": 2, "fsdp_activation_checkpointing": layout.activation_checkpointing}
    sizes = layout.sizes | ({"pp_num_microbatches": outcome.parts} if layout.pp > 1 else {})
    optional = {
        "fsdp_config": layout.uses_fsdp and fsdp,
        "parallelism_config": {f"parallelism_config_{name}": size for name, size in sizes.items()},
        "shard_optimizer": layout.shard_optimizer,
        "sync_each_batch": outcome.syncs_each_batch,
        "optimize": list(job.optimize),
    }
    return config | {key: value for key, value in optional.items() if value}


def script_duties(job: Job, outcome: Outcome) -> list[str]:
    """What the plan counts on, and no config file can set."""
    layout = outcome.layout
    quantized = f", and {_QUANTIZATIONS[job.quantization]}" if job.quantization else ""
    duties = [
        f"Give the loader batch_size={outcome.micro_batch * outcome.parts}, and set no gradient_accumulation_steps.",
        f"Load the model with dtype=torch.{job.model_dtype}{quantized}, and use {_OPTIMIZERS[job.optimizer]}.",
    ]
    if job.lora_rank:
        targets = list(job.lora_targets) or "all-linear"
        duties.append(f"Add the adapters with LoraConfig(r={job.lora_rank}, target_modules={targets!r}).")
    if layout.activation_checkpointing and not layout.uses_fsdp:
        duties.append('Call model.gradient_checkpointing_enable({"use_reentrant": False}) before prepare.')
    if layout.cp > 1:
        duties.append("Run the forward and the backward pass inside accelerator.maybe_context_parallel.")
    if layout.processes > job.devices_per_node:
        duties.append("Be launched on each node, with --machine_rank and --main_process_ip.")
    return duties


def as_json(plan: Plan) -> dict[str, Any]:
    fallback = plan.fallback
    return {
        "architecture": plan.architecture,
        "parameters": plan.parameters,
        "usable_bytes": plan.job.room,
        "layouts": [_entry(plan.job, each) for each in plan.outcomes],
        "refused": [
            {"name": layout.name, "activation_checkpointing": layout.activation_checkpointing, "reason": reason}
            for layout, reason in plan.refused.items()
        ],
        "least_num_processes": fallback.layout.processes if fallback and fallback.fits else None,
        "notes": [*plan.notes, shortfall(plan)] if fallback else plan.notes,
    }


def _entry(job: Job, outcome: Outcome) -> dict[str, Any]:
    settings = dataclasses.asdict(outcome.layout)
    return {
        "name": outcome.layout.name,
        "fits": outcome.fits,
        "peak_bytes": outcome.peak_bytes,
        **{f"{kind.name.lower()}_bytes": round(outcome.peak[kind]) for kind in Kind},
        "communicated_bytes": outcome.sent_bytes,
        "cost": outcome.cost,
        "micro_batch_size": outcome.micro_batch,
        "loader_batch_size": outcome.micro_batch * outcome.parts,
        "gradient_accumulation_steps": outcome.accumulation,
        "sync_each_batch": outcome.syncs_each_batch,
        **{name if isinstance(value, bool) else f"{name}_size": value for name, value in settings.items()},
        "config": launch_config(job, outcome),
        "script": script_duties(job, outcome),
    }


def show(plan: Plan) -> None:
    job, best = plan.job, plan.outcomes[0]
    print(f"{job.model}: {plan.architecture}, {plan.parameters:,} parameters, mixed precision {job.mixed_precision}")
    print(f"{job.num_processes} x {_size(job.device_memory)}, of which tensors may take {_size(job.room)}\n")
    table = Table("Layout", "Recomputes", "Fits", box=None, pad_edge=False)
    for heading in ("Batches", "Peak", *(kind.name.title() for kind in Kind), "Sent", "Cost"):
        table.add_column(heading, justify="right")
    for each in plan.outcomes:
        marks = ("yes" if answer else "no" for answer in (each.layout.activation_checkpointing, each.fits))
        batches = f"{each.accumulation * each.parts} of {each.micro_batch}{'*' if each.syncs_each_batch else ' '}"
        sizes = map(_size, (each.peak_bytes, *each.peak, each.sent_bytes))
        table.add_row(each.layout.name, *marks, batches, *sizes, f"{each.cost:.3g}")
    Console(width=160).print(table)
    print("\nSizes are per device. The four parts add up to the peak. Batches, Sent and Cost are per optimizer step.")
    print("Cost orders the layouts that fit: the seconds to compute and to send, on a nominal device.")
    if any(each.syncs_each_batch for each in plan.outcomes):
        print("* With sync_each_batch, since whole gradients would not fit.")
    by_reason: dict[str, dict[str, None]] = {}
    for layout, reason in plan.refused.items():
        by_reason.setdefault(reason, {})[layout.name] = None
    for line in (*(f"Left out, {'; '.join(names)}: {reason}" for reason, names in by_reason.items()), *plan.notes):
        print(line)
    if best.fits:
        print("\nFor the first layout, the script must:", *script_duties(job, best), sep="\n- ")
    else:
        print(f"\n{shortfall(plan)}")


def shortfall(plan: Plan) -> str:
    assert plan.fallback is not None
    layout, peak = plan.fallback.layout, _size(plan.fallback.peak_bytes)
    if plan.fallback.fits:
        return f"Nothing fits. The fewest devices that would do are {layout.processes}: {layout.name} takes {peak}."
    return (
        f"Nothing fits, and no number of these devices would: on {layout.processes}, {layout.name} still takes {peak}. "
        "Use larger devices or a shorter --seq_len, or try --optimize, --lora_rank or --quantization."
    )


def _size(count: float) -> str:
    scale, unit = (1e12, "TB") if count >= 1e12 else (1e9, "GB") if count >= 1e9 else (1e6, "MB")
    return f"{count / scale:.1f} {unit}"
