"""The job's model on the meta device, and a batch for it."""

from __future__ import annotations

import contextlib
import inspect
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from paceline._internal.bigmodel.estimate import empty_model
from paceline._internal.bigmodel.meta_init import init_empty_weights
from paceline._internal.core.errors import SettingError, UnsupportedError
from paceline._internal.core.packages import require
from paceline._internal.planning.job import Job
from paceline._internal.planning.quantized import quantize
from paceline._internal.strategies.fsdp.expert_plan import has_experts
from paceline._internal.strategies.parallelism_config import ParallelismConfig


def build_model(job: Job) -> nn.Module:
    transformers = require("transformers", "plan")
    model: Any = _load(job)
    if "input_ids" not in inspect.signature(model.forward).parameters or _main_input(model) != "input_ids":
        raise UnsupportedError(
            f"{type(model).__name__} reads {_main_input(model)}, and plan knows only batches of --seq_len tokens. "
            "`paceline estimate-memory` gives the size of its weights."
        )
    if type(model).__name__ not in (model.config.architectures or ()):
        model = _with_head(model, transformers, job.trust_remote_code)
    for weight in model.parameters():  # Buffers keep their type, as they do in `from_pretrained`.
        if weight.is_floating_point():
            weight.data = weight.data.to(getattr(torch, job.model_dtype))
    if job.quantization:
        quantize(model, 8 if job.quantization == "int8" else 4)
    adapted: nn.Module = _with_lora(model, job) if job.lora_rank else model
    return adapted.train()


def transformers_model(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def count_experts(model: nn.Module) -> int:
    """The largest `ep_size` that suits every layer."""
    stacked = [each for name, each in model.named_modules() if name.endswith(".experts")]
    counts = [len(weight) for each in stacked for weight in each.parameters() if weight.ndim == 3]
    return math.gcd(*counts) if counts and has_experts(model, ParallelismConfig()) else 1


def make_batch(model: nn.Module, job: Job, size: int) -> dict[str, Tensor]:
    """Every token has a label, which takes most memory."""
    inner = transformers_model(model)
    tokens, name = torch.ones(size, job.seq_len, dtype=torch.int64), type(inner).__name__
    batch, takes = {"input_ids": tokens}, inspect.signature(inner.forward).parameters
    if job.padded:
        batch["attention_mask"] = (torch.arange(job.seq_len) < job.seq_len - 1).long().repeat(size, 1)
    if inner.config.is_encoder_decoder:
        batch["decoder_input_ids"] = tokens.clone()
    if "labels" in takes and not name.endswith(("Classification", "MultipleChoice")):
        batch["labels"] = tokens.clone()
    return batch


def loss_of(outputs: Any) -> Tensor:
    """A model that is given no labels has small outputs, of which any loss takes the same memory."""
    loss: Tensor | None = getattr(outputs, "loss", None)
    return outputs[0].mean() if loss is None else loss


def _main_input(model: Any) -> str:
    return getattr(model, "main_input_name", "images")


def _load(job: Job) -> nn.Module:
    path = Path(job.model).expanduser()
    if path.is_dir() and not (path / "config.json").is_file():
        is_adapter = (path / "adapter_config.json").is_file()
        cure = "Name its base model, with --lora_rank." if is_adapter else "Name the folder that has one."
        raise SettingError(f"{path} {'holds an adapter, and ' * is_adapter}has no config.json. {cure}")
    if not path.exists() and (path.is_absolute() or job.model.startswith(".") or job.model.count("/") > 1):
        raise SettingError(f"There is no file or folder {path}. Give a folder with a config.json, or a hub name.")
    try:
        return empty_model(str(path) if path.exists() else job.model, None, job.trust_remote_code)
    except SettingError as error:
        if "trust_remote_code=True" not in str(error):
            raise
        raise SettingError(
            f"{job.model} brings its own modelling code, which plan would have to run. "
            "If you have read it and trust it, add --trust_remote_code."
        ) from None


def _with_head(model: Any, transformers: Any, trust_remote_code: bool) -> Any:
    """A configuration that names no known architecture is taken for a language model's."""
    config = model.config
    heads = ["Seq2SeqLM"] if config.is_encoder_decoder else ["ImageTextToText", "MaskedLM", "CausalLM"]
    for head in heads:
        with init_empty_weights(include_buffers=True), contextlib.suppress(ValueError):  # It has no such head.
            return getattr(transformers, f"AutoModelFor{head}").from_config(config, trust_remote_code=trust_remote_code)
    return model


def _with_lora(model: nn.Module, job: Job) -> Any:
    peft = require("peft", "--lora_rank")
    config = peft.LoraConfig(r=job.lora_rank, target_modules=list(job.lora_targets) or "all-linear")
    try:
        with init_empty_weights():
            return peft.get_peft_model(model, config)
    except ValueError as error:
        names = sorted({name.rpartition(".")[2] for name, each in model.named_modules() if isinstance(each, nn.Linear)})
        cure = f"Give --lora_targets some of its linear layers, such as {' '.join(names)}."
        raise SettingError(f"PEFT cannot adapt this model: {str(error).splitlines()[0][:200]} {cure}") from None
