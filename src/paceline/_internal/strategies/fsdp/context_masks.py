"""Taking a transformers model's masks out of its hands, since it would build them for a part of a sequence.

In place of each mask it gets an empty tensor, whose last size is the mask's number. That reaches the attention layers
as a mask would, also when they run again in the backward pass.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from paceline._internal.core.errors import SettingError, UnsupportedError
from paceline._internal.core.transformers_private.model import attn_implementation
from paceline._internal.strategies.fsdp.masked_attention import Sequences
from paceline._internal.strategies.fsdp.sequence_parts import Parts

IGNORED_LABEL = -100


def attention_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(vars(module).get("is_causal"), bool)]


def text_config(model: Any) -> Any:
    return model.config.get_text_config()


class Masks:
    """The masks of all forward passes in one block.

    Attributes:
        current: What the running attention layer may see, where that is less than all earlier tokens.
        are_off: Whether a model is running on whole sequences, as it would outside the block.
    """

    def __init__(self, parts: Parts) -> None:
        self.current: tuple[Sequences, int | None] | None = None
        self.are_off = False
        self._parts = parts
        self._masks: list[tuple[Sequences, int | None]] = []
        self._latest: dict[nn.Module, Sequences] = {}

    def describe(self, rows: int, mask: Any, position_ids: Any, shift_labels: Any) -> Sequences:
        """As in transformers, positions that start again mean packing only where there is no mask."""
        whole = self._parts.whole
        sequences = Sequences(self._parts.group, self._parts.order)
        if mask is not None:
            if getattr(mask, "ndim", None) != 2:
                raise UnsupportedError(
                    "Context parallelism takes an attention_mask with one value for each token. To pack sequences, "
                    "leave it out, and pass position_ids that start again with each."
                )
            real = whole(mask).bool()
            is_seen = (real[:, 1:] & ~real[:, :-1]).any()  # Causality hides padding on the right from all real tokens.
            if shift_labels is not None:
                is_seen |= (~real & (whole(shift_labels) != IGNORED_LABEL)).any()
            sequences.real = real if is_seen else None
        elif position_ids is not None and position_ids.ndim == 2:
            jumps = (whole(position_ids).diff() != 1).cpu().expand(rows, -1)
            if jumps.any():
                ends = nn.functional.pad(jumps, (1, 1), value=True)
                sequences.documents = [row.nonzero().flatten().diff().tolist() for row in ends]
        return sequences

    @contextmanager
    def intercepted(self, model: nn.Module, layers: list[nn.Module], sequences: Sequences) -> Iterator[bool]:
        """For one forward pass. Yields whether transformers has the registry for that, which came with 4.53."""
        self._latest.update(dict.fromkeys(layers, sequences))
        builders = getattr(sys.modules.get("transformers.masking_utils"), "ALL_MASK_ATTENTION_FUNCTIONS", None)
        with ExitStack() as undo:
            if builders is not None:
                undo.callback(builders.__setitem__, "sdpa", builders["sdpa"])
                builders["sdpa"] = functools.partial(self._stand_in, model, sequences)
            yield builders is not None

    def check(self, model: nn.Module, layers: list[nn.Module]) -> None:
        config = text_config(model)
        kind = attn_implementation(config)
        if kind != "sdpa":
            raise SettingError(f"Context parallelism needs attn_implementation='sdpa', and the model has {kind!r}.")
        kinds = set(getattr(config, "layer_types", None) or ())
        if kinds - {"full_attention", "sliding_attention"} or not all(each.is_causal for each in layers):
            raise _refusal(model, "layers of another kind")
        if getattr(config, "attn_temperature_tuning", False):
            raise _refusal(model, "attention whose temperature follows the position")

    def hook_into(self, model: nn.Module, layer: nn.Module, until: ExitStack) -> None:
        take = functools.partial(self._take, model)
        until.enter_context(layer.register_forward_pre_hook(take, with_kwargs=True))
        until.enter_context(layer.register_forward_hook(self._drop, always_call=True))

    def _stand_in(
        self,
        model: nn.Module,
        sequences: Sequences,
        /,
        local_size: int | None = None,
        allow_is_causal_skip: bool = True,
        **_: Any,
    ) -> Any:
        if not allow_is_causal_skip:
            raise _refusal(model, "a mask of another kind, such as one for images")
        self._masks.append((sequences, local_size))
        return self._parts.positions.new_empty((1, 1, 0, len(self._masks) - 1), dtype=torch.bool)

    def _take(
        self, model: nn.Module, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Any]:
        if self.are_off:
            return args, kwargs
        position = _mask_position(type(layer).forward)
        if position is not None and position < len(args):
            mask, args = args[position], (*args[:position], None, *args[position + 1 :])
        else:
            mask = kwargs.get("attention_mask")
            kwargs = kwargs | {"attention_mask": None} if mask is not None else kwargs
        if isinstance(mask, torch.Tensor) and mask.shape[:3] == (1, 1, 0):
            sequences, window = self._masks[mask.shape[3]]
        elif self._may_have_window(text_config(model)):
            raise _refusal(model, "a window whose mask it builds by itself, as older releases of transformers do")
        else:
            sequences, window = self._latest[layer], None
        self.current = (sequences, window) if sequences.needs_mask(window) else None
        return args, kwargs

    def _drop(self, *_: Any) -> None:
        self.current = None

    def _may_have_window(self, config: Any) -> bool:
        is_full = set(getattr(config, "layer_types", None) or ()) == {"full_attention"}
        window = None if is_full else getattr(config, "sliding_window", None)
        return window is not None and window < self._parts.whole_length


def _refusal(model: nn.Module, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"cp_size takes causal attention, full or in a sliding window, and {type(model).__name__} "
        f"has {what}. Use dp_shard_size or tp_size instead of cp_size."
    )


@functools.cache
def _mask_position(forward: Any) -> int | None:
    names = list(inspect.signature(forward).parameters)[1:]
    return names.index("attention_mask") if "attention_mask" in names else None
