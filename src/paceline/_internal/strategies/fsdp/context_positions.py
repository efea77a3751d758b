"""The positions that a transformers model would give the tokens of a part if it saw the whole sequences."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from paceline._internal.strategies.fsdp.sequence_parts import Parts

_FROM_TOKENS = "create_position_ids_from_input_ids"

# It takes the parts, the tokens or their embeddings, and the mask. It returns the positions of whole sequences.
Counting = Callable[[Parts, Tensor, Tensor | None], Tensor]


def own_counting(model: nn.Module) -> Counting | None:
    """How the model numbers its tokens, if not simply from 0."""
    for module in model.modules():
        kind, padding = type(module), vars(module).get("padding_idx")
        if padding is not None:
            # transformers 4 has the function beside the class.
            is_beside = kind.__name__.endswith("Embeddings") and _FROM_TOKENS in vars(sys.modules[kind.__module__])
            if is_beside or hasattr(kind, _FROM_TOKENS):
                return functools.partial(_after_padding_index, padding)
        if "embed_positions" in dict(module.named_children()) and mentions(kind.forward, "cumsum"):
            return _along_mask
    return None


def mentions(function: Any, name: str) -> bool:
    """Whether a function's own code has this attribute, variable or string."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and name in (*code.co_names, *code.co_varnames, *code.co_consts)


def has_string(function: Any, string: str) -> bool:
    """Unlike a variable of that name, a string is likely to be a key that the function looks up."""
    return string in getattr(getattr(inspect.unwrap(function), "__code__", None), "co_consts", ())


def _after_padding_index(padding: int, parts: Parts, tokens: Tensor, mask: Tensor | None) -> Tensor:
    """RoBERTa and its relatives."""
    if tokens.is_floating_point():
        return torch.arange(1, parts.whole_length + 1, device=tokens.device)[None] + padding
    is_real = parts.whole(tokens) != padding
    return torch.where(is_real, is_real.cumsum(1) + padding, padding)


def _along_mask(parts: Parts, tokens: Tensor, mask: Tensor | None) -> Tensor:
    """OPT."""
    if mask is None:
        return torch.arange(parts.whole_length, device=tokens.device)[None]
    is_real = parts.whole(mask).bool()
    return torch.where(is_real, is_real.cumsum(1) - 1, -1)


def share_largest_position(module: nn.Module, parts: Parts, until: ExitStack) -> None:
    """Some rotary embeddings choose their frequencies by the largest position. They get it as one more token."""
    kinds = vars(module).get("rope_type") or "default"
    kinds = set(kinds.values()) if isinstance(kinds, dict) else {kinds}
    if kinds == {"default"} or "Rotary" not in type(module).__name__:
        return
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    if "position_ids" not in names:
        return

    def add(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[()], dict[str, Any]]:
        named = dict(zip(names, args, strict=False)) | kwargs
        positions = named["position_ids"]
        largest = parts.of_all_ranks(positions.max()).max().expand(*positions.shape[:-1], 1)
        return (), named | {"position_ids": torch.cat([positions, largest], -1)}

    def remove(_: nn.Module, args: Any, output: Any) -> Any:
        return output[..., :-1, :] if isinstance(output, Tensor) else tuple(each[..., :-1, :] for each in output)

    until.enter_context(module.register_forward_pre_hook(add, with_kwargs=True))
    until.enter_context(module.register_forward_hook(remove))
