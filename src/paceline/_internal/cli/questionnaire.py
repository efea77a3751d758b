"""The questions of `paceline config`. The answers become keys that Accelerate reads too."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from rich.prompt import Confirm, Prompt
from rich.text import Text

from paceline._internal.core.resources import usable_cores
from paceline._internal.core.settings import deepspeed, fsdp, nodes, platforms
from paceline._internal.core.settings.parsers import choice, integer, text
from paceline._internal.launch.basic_config import plain_setup
from paceline._internal.launch.hardware import find_accelerators, load_torch
from paceline._internal.launch.rendezvous_config import DEFAULT_PORT

T = TypeVar("T")


def interview() -> dict[str, Any]:
    found, count = find_accelerators()
    print(f"This node has {usable_cores()} CPU cores and {f'{count} {found} devices' if count else 'no accelerator'}.")
    print("Enter takes the answer in parentheses.")
    where = _choose("Where will jobs run?", ["here", "cluster", "tpu", "sagemaker"])
    if where in ("tpu", "sagemaker"):
        content = _ask_tpu() if where == "tpu" else _ask_sagemaker()
        precisions = ["no", "bf16", *["fp16"] * (where != "tpu")]
        return content | {"mixed_precision": _choose("Mixed precision?", precisions), "debug": False, "use_cpu": False}
    cluster = _ask_cluster() if where == "cluster" else {}
    accelerator = found if found not in ("cpu", "cuda") else "gpu"
    device = _choose("On what?", [accelerator, "cpu"], accelerator if count else "cpu")
    per_node = _ask("How many processes on each node?", integer(1), 1 if device == "cpu" else max(1, count))
    ranks = per_node * cluster.get("num_machines", 1)
    content = plain_setup(device, ranks) | cluster
    content |= _ask_strategy(ranks)
    has_bf16 = device != "cpu" and found == "cuda" and load_torch().cuda.get_device_capability()[0] >= 8
    precision = _choose("Mixed precision?", ["no", "bf16", "fp16", "fp8"], "bf16" if has_bf16 else "no")
    content["mixed_precision"] = precision
    if precision == "fp8":
        content["fp8_config"] = {"backend": _choose("With torchao or Transformer Engine?", ["ao", "te"]).upper()}
    if Confirm.ask("Compile models with torch.compile?", default=False):
        content["dynamo_config"] = {"dynamo_backend": "INDUCTOR"}
    return content


def _ask_cluster() -> dict[str, Any]:
    count = _ask("How many nodes?", integer(2), 2)
    content: dict[str, Any] = {"num_machines": count}
    if Confirm.ask("Will srun or mpirun start the launcher on them?", default=False):
        return content
    content["main_process_ip"] = _ask("The name or address of node 0?", _not_empty, "")
    content["main_process_port"] = _ask("Its port?", integer(1, 65535), DEFAULT_PORT)
    if Confirm.ask("Will all nodes use this same file?", default=True):
        return content | {nodes.RDZV_BACKEND.name: "c10d"}
    return content | {"machine_rank": _ask("This node's number, from 0?", integer(0, count - 1), 0)}


def _ask_tpu() -> dict[str, Any]:
    content: dict[str, Any] = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "XLA"}
    if name := _ask("The name of the pod, if jobs are sent to one through gcloud?", text, ""):
        content |= {"tpu_use_cluster": True, "tpu_name": name, "tpu_zone": _ask("Its zone?", _not_empty, "")}
    return content


def _ask_sagemaker() -> dict[str, Any]:
    return {
        "compute_environment": "AMAZON_SAGEMAKER",
        "distributed_type": "DATA_PARALLEL",
        "profile": _ask("The AWS profile, if not the default?", text, "") or None,
        "region": _ask("The region?", _not_empty, "us-east-1"),
        "iam_role_name": _ask("The name or ARN of the job's IAM role?", _not_empty, ""),
        "ec2_instance_type": _ask("The instance type?", _not_empty, "ml.g5.xlarge"),
        "num_machines": _ask("How many instances?", integer(1), 1),
        "image_uri": _ask("The image, if not AWS's own for PyTorch?", text, "") or None,
    }


def _ask_strategy(ranks: int) -> dict[str, Any]:
    print("ddp copies the model to each rank. fsdp and deepspeed shard it. mesh also splits layers or sequences.")
    offered = ["ddp", "fsdp", "deepspeed", *["mesh"] * (ranks > 1)]
    strategy = _choose("Which strategy?", offered, refused={"megatron": platforms.NO_MEGATRON})
    if strategy == "ddp":
        return {}
    if strategy == "deepspeed":
        return {"distributed_type": "DEEPSPEED", "deepspeed_config": _ask_deepspeed()}
    mesh = {"parallelism_config": _ask_mesh(ranks)} if strategy == "mesh" else {}
    return {"distributed_type": "FSDP", "fsdp_config": _ask_fsdp()} | mesh


def _ask_fsdp() -> dict[str, Any]:
    is_by_layer = Confirm.ask("Are the models from transformers?", default=True)
    content = {
        fsdp.VERSION: 2,
        fsdp.RESHARD_AFTER_FORWARD: True,
        fsdp.AUTO_WRAP_POLICY: "TRANSFORMER_BASED_WRAP" if is_by_layer else "SIZE_BASED_WRAP",
        fsdp.CPU_RAM_EFFICIENT_LOADING: is_by_layer,
    }
    if not is_by_layer:
        content[fsdp.MIN_NUM_PARAMS] = _ask("Shard each module with at least how many weights?", integer(0), 1000000)
    content[fsdp.ACTIVATION_CHECKPOINTING] = Confirm.ask("Recompute activations, to save memory?", default=False)
    content[fsdp.OFFLOAD_PARAMS] = Confirm.ask("Keep weights and optimizer state on the CPU?", default=False)
    return {setting.name: value for setting, value in content.items()}


def _ask_deepspeed() -> dict[str, Any]:
    content: dict[str, Any] = {"deepspeed_multinode_launcher": "standard"}
    if path := _ask("The path of DeepSpeed's own JSON config, if you have one?", text, ""):
        return content | {deepspeed.CONFIG_FILE.name: path}
    stage = content["zero_stage"] = _ask("Which ZeRO stage, from 0 to 3?", integer(0, 3), 2)
    for lowest_stage, key, what in ((1, "optimizer", "optimizer state"), (3, "param", "weights")):
        if stage >= lowest_stage:
            place = content[f"offload_{key}_device"] = _choose(f"Offload {what}?", ["none", "cpu", "nvme"])
            if place == "nvme":
                content[f"offload_{key}_nvme_path"] = _ask("To which folder?", _not_empty, "")
    return content


def _ask_mesh(ranks: int) -> dict[str, int]:
    sizes, left = {}, ranks
    for key, what in (("tp", "split each layer"), ("cp", "split each sequence"), ("dp_shard", "shard one copy")):
        divisors = [str(size) for size in range(1, left + 1) if left % size == 0]
        default = str(left) if key == "dp_shard" else "1"
        sizes[key] = int(_choose(f"How many ranks {what}?", divisors, default)) if left > 1 else 1
        left //= sizes[key]
    return {f"parallelism_config_{key}_size": size for key, size in (sizes | {"dp_replicate": left}).items()}


def _choose(
    question: str, words: list[str], default: str | None = None, refused: Mapping[str, str] | None = None
) -> str:
    refused = refused or {}
    note = f" (not supported: {', '.join(refused)})" * bool(refused)
    parse = choice(*words, *refused)
    while (word := _ask(f"{question} {'/'.join(words)}{note}", parse, default or words[0])) in refused:
        print(refused[word])
    return word


def _ask(question: str, parse: Callable[[Any], T], default: object) -> T:
    while True:
        answer = Prompt.ask(Text(question), default=str(default), show_default=default != "")
        try:
            return parse(answer)
        except ValueError as error:
            print(f"The answer must be {error}.")


def _not_empty(answer: str) -> str:
    if not answer.strip():
        raise ValueError("given")
    return answer.strip()
