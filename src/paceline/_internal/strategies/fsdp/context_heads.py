"""Which transformers models can run on a part of a sequence, and which have a head that needs all of it."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from torch import nn

from paceline._internal.core.errors import UnsupportedError
from paceline._internal.strategies.fsdp.context_masks import attention_layers, text_config
from paceline._internal.strategies.fsdp.context_positions import mentions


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
    return is_users and is_model and (mentions(type(module).forward, "shift_labels") or not inner_models(module))


def inner_models(module: nn.Module) -> list[nn.Module]:
    """The outermost ones below it."""
    return [
        found for child in module.children() for found in ([child] if is_transformer(child) else inner_models(child))
    ]


def head_needs_whole(model: Any, inputs: Mapping[str, Any]) -> bool:
    """Only a language model that takes shifted labels is known to treat each token by itself."""
    inner = sum(len(attention_layers(each)) for each in inner_models(model))
    if not inner or inner < len(attention_layers(model)):
        return False
    kept = inputs.get("logits_to_keep", inputs.get("num_logits_to_keep"))
    if kept is not None and (not isinstance(kept, int) or kept):
        return True
    kind: Any = next(each for each in type(model).__mro__ if "forward" in vars(each))
    if mentions(kind.forward, "shift_labels") and not kind.__module__.startswith("transformers"):
        return False
    if _predicts_tokens(model):
        return inputs.get("labels") is not None and not mentions(kind.forward, "loss_function")
    is_bare = kind.__module__.startswith("transformers.") and model.base_model is model
    return not is_bare


def may_score_samples(model: Any, width: int) -> bool:
    """Whether a tensor of (samples, width) may belong to whole samples, although there are just as many tokens."""
    if "QuestionAnswering" in type(model).__name__:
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
