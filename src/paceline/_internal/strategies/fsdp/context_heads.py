"""Which transformers models can run on a part of a sequence, and which have a head that needs all of it."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from typing import Any

from torch import nn

from paceline._internal.core.errors import UnsupportedError
from paceline._internal.strategies.fsdp.context_masks import attention_layers, text_config
from paceline._internal.strategies.fsdp.context_positions import has_string, mentions


def loaded_class(module: str, name: str) -> Any:
    """None if the script has not imported it, and so has no such model."""
    return getattr(sys.modules.get(module), name, None)


def is_peft_wrapper(module: nn.Module) -> bool:
    return isinstance(module, loaded_class("peft.peft_model", "PeftModel") or ())


def is_transformer(module: nn.Module) -> bool:
    if isinstance(module, loaded_class("transformers.modeling_utils", "PreTrainedModel") or ()):
        return True
    if not hasattr(vars(module).get("config"), "get_text_config") or type(module).forward is nn.Module.forward:
        return False
    # A module of the user's that has such a config counts if it takes shifted labels, or if nothing inside it does.
    is_users = not type(module).__module__.startswith(("transformers", "peft."))
    is_model = mentions(type(module).forward, "input_ids")
    return is_users and is_model and (asks_for_parts(module) or not inner_models(module))


def inner_models(module: nn.Module) -> list[nn.Module]:
    """The outermost ones below it."""
    return [
        found for child in module.children() for found in ([child] if is_transformer(child) else inner_models(child))
    ]


def is_above_all_attention(model: nn.Module) -> bool:
    """Whether the transformers models inside it do all the work that mixes tokens in layers of attention."""
    inner = sum(len(attention_layers(each)) for each in inner_models(model))
    return 0 < inner >= len(attention_layers(model))


def has_own_forward(model: nn.Module) -> bool:
    """Code that comes with a checkpoint lies in `transformers_modules`, and keeps to transformers' habits."""
    return not _forward_class(model).__module__.startswith(("transformers", "peft."))


def asks_for_parts(model: nn.Module) -> bool:
    """Whether its `forward` takes shifted labels. Many that shift by themselves have a variable of that name."""
    forward = _forward_class(model).forward
    return takes(model, "shift_labels") or has_string(forward, "shift_labels")


def takes(model: nn.Module, name: str) -> bool:
    return name in inspect.signature(_forward_class(model).forward).parameters


def head_needs_whole(model: Any, inputs: Mapping[str, Any]) -> bool:
    """Only a language model that takes shifted labels is known to treat each token by itself."""
    if not is_above_all_attention(model):
        return False
    if keeps_some_logits(inputs):
        return True
    if has_own_forward(model):
        return not asks_for_parts(model)
    kind = _forward_class(model)
    if _predicts_tokens(model):
        return inputs.get("labels") is not None and not mentions(kind.forward, "loss_function")
    is_bare = kind.__module__.startswith("transformers.") and model.base_model is model
    return not is_bare


def keeps_some_logits(inputs: Mapping[str, Any]) -> bool:
    kept = inputs.get("logits_to_keep", inputs.get("num_logits_to_keep"))
    return kept is not None and (not isinstance(kept, int) or kept != 0)


def _forward_class(model: nn.Module) -> Any:
    return next(each for each in type(model).__mro__ if "forward" in vars(each))


def may_score_samples(model: Any, width: int) -> bool:
    """Whether a tensor of (samples, width) may belong to whole samples, although there are just as many tokens."""
    if "QuestionAnswering" in type(model).__name__ or has_own_forward(model):
        return True
    configs = model.config, text_config(model)
    widths = [getattr(each, name, None) for each in configs for name in ("num_labels", "hidden_size")]
    return width in widths and not _predicts_tokens(model) and "TokenClassification" not in type(model).__name__


def _predicts_tokens(model: Any) -> bool:
    return getattr(model, "get_output_embeddings", lambda: None)() is not None


def check_adapters(model: Any) -> None:
    """Takes PEFT's wrapper."""
    config = model.active_peft_config
    if config.is_prompt_learning:
        cause = "Prompt learning would put its virtual tokens before each rank's part of a sequence"
    elif getattr(config, "alora_invocation_tokens", None):
        cause = "Activated LoRA would look for its invocation tokens in each rank's part of a sequence"
    else:
        return
    raise UnsupportedError(f"{cause}. Use plain LoRA, or dp_shard_size or tp_size instead of cp_size.")
