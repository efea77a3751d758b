"""Splitting sequences over ranks, with torch's ring attention where no mask is needed."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor.experimental import context_parallel
from torch.nn.attention import SDPBackend, sdpa_kernel

from paceline._internal.core.errors import SettingError, UnsupportedError
from paceline._internal.core.torch_private.context_parallel import prepare_ring_attention
from paceline._internal.core.transformers_private.model import attn_implementation
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.runtime.distributed.mesh import Mesh
from paceline._internal.strategies.fsdp.masked_attention import Sequences
from paceline._internal.strategies.fsdp.router_loss import MeanOverRanks, balanced_over

_IGNORED_LABEL = -100
_RING_KERNELS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
_EFFICIENT_KERNEL_BLOCK = 32  # CUDA's memory-efficient kernel pads its log-sum-exp to a multiple of this.


@contextmanager
def split_sequences(
    mesh: Mesh,
    method: str,
    models: Sequence[nn.Module],
    buffers: Sequence[torch.Tensor],
    dims: Sequence[int],
    keep: Iterable[torch.Tensor],
) -> Iterator[None]:
    group = mesh.group("cp")
    dims_of = _checked(buffers, dims, group.size)
    first, dim = next(iter(dims_of.items()))
    positions = torch.arange(first.shape[dim], device=first.device)
    for buffer in dims_of:
        # torch resizes each in place, which would spoil other views of its memory, such as the dataset.
        buffer.data = buffer.detach().clone(memory_format=torch.contiguous_format)
    prepare_ring_attention(method)
    plain_attention = nn.functional.scaled_dot_product_attention
    with ExitStack() as stack:
        stack.enter_context(sdpa_kernel(_RING_KERNELS))
        ring = context_parallel(
            mesh["cp"],
            buffers=[*dims_of, positions],
            buffer_seq_dims=[*dims_of.values(), 0],
            no_restore_buffers={*keep, positions},
        )
        ring.__enter__()
        # It is not told of an exception, after which torch 2.9 would leave ring attention in place for good.
        stack.callback(ring.__exit__, None, None, None)
        ring_attention = nn.functional.scaled_dot_product_attention
        attention = _Attention(plain_attention, ring_attention, group.size)
        vars(nn.functional)["scaled_dot_product_attention"] = attention
        stack.callback(setattr, nn.functional, "scaled_dot_product_attention", ring_attention)
        for model in (found for each in models for found in _transformers_in(each)):
            _CausalModel(model, group, positions, attention).hook_into(stack)
        yield


def _attend(
    ring_attention: Callable[..., torch.Tensor],
    size: int,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    **kwargs: Any,
) -> torch.Tensor:
    """Meets the limits of the memory-efficient kernel, where torch cannot fall back on its math kernel."""
    if _needs_efficient_kernel(query):
        if query.shape[-2] % (2 * _EFFICIENT_KERNEL_BLOCK):
            multiple = 2 * _EFFICIENT_KERNEL_BLOCK * size
            raise SettingError(
                f"In fp32, or on a GPU older than Ampere, cp_size={size} needs sequences whose length is a multiple of "
                f"{multiple}, and theirs is {query.shape[-2] * size}. Pad on the right to a multiple of {multiple}."
            )
        if kwargs.pop("enable_gqa", False):  # That kernel takes grouped heads only from torch 2.14 on.
            key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    return ring_attention(query, key, value, **kwargs)


def _needs_efficient_kernel(query: torch.Tensor) -> bool:
    """CUDA's other two take only half precision, on Ampere or later."""
    if not query.is_cuda or torch.version.hip:
        return False
    is_fp32 = query.dtype == torch.float32 and not torch.is_autocast_enabled("cuda")
    return is_fp32 or torch.cuda.get_device_capability(query.device) < (8, 0)


def _transformers_in(module: nn.Module) -> Iterator[nn.Module]:
    if hasattr(getattr(module, "config", None), "get_text_config"):
        yield module
    else:
        yield from (found for child in module.children() for found in _transformers_in(child))


def _checked(buffers: Sequence[torch.Tensor], dims: Sequence[int], size: int) -> dict[torch.Tensor, int]:
    if not buffers or len(buffers) != len(dims):
        raise SettingError(
            f"maybe_context_parallel got {len(buffers)} buffers and {len(dims)} buffer_seq_dims. "
            "Pass every tensor that has a sequence dimension, and that dimension for each."
        )
    dims_of = {buffer: dim % buffer.ndim for buffer, dim in zip(buffers, dims, strict=True)}
    lengths = sorted({buffer.shape[dim] for buffer, dim in dims_of.items()})
    if len(lengths) > 1:
        raise SettingError(f"The buffers have sequences of different lengths, {lengths}. Check buffer_seq_dims.")
    if lengths[0] % (2 * size):
        raise SettingError(
            f"cp_size={size} cuts each sequence into {2 * size} pieces, and its length is {lengths[0]}. "
            f"Pad on the right to a multiple of {2 * size}."
        )
    return dims_of


class _Attention:
    """What the block has in place of `scaled_dot_product_attention`.

    Attributes:
        mask: What the running attention layer may see, where that is less than all earlier tokens.
    """

    def __init__(self, plain: Callable[..., torch.Tensor], ring: Callable[..., torch.Tensor], size: int) -> None:
        self._plain, self._ring, self._size = plain, ring, size
        self.mask: tuple[Sequences, int | None] | None = None

    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> torch.Tensor:
        if attn_mask is not None or not is_causal:
            raise UnsupportedError(
                "Under cp_size, scaled_dot_product_attention takes is_causal=True and no attn_mask, which would cover "
                "one rank's part of a sequence only. Use dp_shard_size or tp_size for other kinds of attention."
            )
        if self.mask is not None:
            sequences, window = self.mask
            return sequences.attend(self._plain, window, query, key, value, dropout_p, options.get("scale"))
        return _attend(self._ring, self._size, query, key, value, dropout_p=dropout_p, is_causal=True, **options)


class _CausalModel:
    """A transformers model takes its part for a whole sequence: it counts from 0, shifts labels, and builds a mask.

    In place of each mask it gets an empty tensor, whose last size is the mask's number in `_masks`. That reaches the
    attention layers as a mask would, also when they run again in the backward pass.
    """

    def __init__(self, model: nn.Module, group: Group, positions: torch.Tensor, attention: _Attention) -> None:
        self._group, self._positions, self._attention = group, positions, attention
        self._attentions = [module for module in model.modules() if isinstance(vars(module).get("is_causal"), bool)]
        self._model = model
        self._averages_loss = False
        self._masks: list[tuple[Sequences, int | None]] = []
        self._during_forward = ExitStack()

    def hook_into(self, stack: ExitStack) -> None:
        if not self._attentions:
            if getattr(self._model, "main_input_name", None) == "input_ids":
                stack.enter_context(self._model.register_forward_pre_hook(_refuse_call))
            return
        self._check_attention()
        stack.enter_context(balanced_over(self._model, self._group))
        stack.enter_context(self._model.register_forward_pre_hook(self._complete_inputs, with_kwargs=True))
        stack.enter_context(self._model.register_forward_hook(self._finish, always_call=True))
        for module in self._attentions:
            stack.enter_context(module.register_forward_pre_hook(self._take_mask, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(self._drop_mask, always_call=True))

    def _check_attention(self) -> None:
        config: Any = self._model.config
        config = config.get_text_config()
        kind = attn_implementation(config)
        if kind != "sdpa":
            raise SettingError(f"Context parallelism needs attn_implementation='sdpa', and the model has {kind!r}.")
        kinds = set(getattr(config, "layer_types", None) or ())
        if kinds - {"full_attention", "sliding_attention"} or not all(each.is_causal for each in self._attentions):
            raise self._refusal("layers of another kind")
        window = getattr(config, "sliding_window", None) if kinds != {"full_attention"} else None
        self._may_have_window = window is not None and window < len(self._positions) * self._group.size

    def _refusal(self, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"cp_size takes causal attention, full or in a sliding window, and {type(self._model).__name__} "
            f"has {what}. Use dp_shard_size or tp_size instead of cp_size."
        )

    def _complete_inputs(self, model: nn.Module, args: Any, given: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        kwargs, local = dict(given), len(self._positions)
        tokens = args[0] if args else kwargs.get("input_ids")
        tokens = kwargs["inputs_embeds"] if tokens is None else tokens
        for name, value in {"The input": tokens, **kwargs}.items():
            is_sequence = name in ("The input", "labels", "shift_labels", "position_ids")
            if is_sequence and value is not None and value.shape[1] != local:
                raise SettingError(f"{name} has not been split. Put it in the buffers of maybe_context_parallel.")
        labels = kwargs.get("labels")
        if labels is not None and labels.ndim == 2 and kwargs.get("shift_labels") is None:
            shifted = nn.functional.pad(self._whole(labels)[:, 1:], (0, 1), value=_IGNORED_LABEL)
            kwargs["shift_labels"] = shifted[:, self._positions].contiguous()
        mask = kwargs.pop("attention_mask", None)
        self._sequences = self._describe(len(tokens), mask, kwargs.get("position_ids"), kwargs.get("shift_labels"))
        if kwargs.get("position_ids") is None:
            kwargs["position_ids"] = self._positions[None]
        if self._intercept_masks():
            # Without a mask, transformers would take the jump in this rank's positions for the start of a document.
            mask = tokens.new_ones(tokens.shape[:2], dtype=torch.bool) if mask is None else mask
            kwargs["attention_mask"] = mask if mask.shape[1] == local else mask[:, self._positions]
        self._averages_loss = kwargs.get("shift_labels") is not None and kwargs.get("num_items_in_batch") is None
        if self._averages_loss:
            count = self._group.all_reduce((kwargs["shift_labels"] != _IGNORED_LABEL).sum())
            kwargs["num_items_in_batch"] = count / self._group.size
        return args, kwargs

    def _describe(self, rows: int, mask: Any, position_ids: Any, shift_labels: Any) -> Sequences:
        """As in transformers, positions that start again mean packing only where there is no mask."""
        sequences = Sequences(self._group, self._order)
        if mask is not None:
            if getattr(mask, "ndim", None) != 2:
                raise UnsupportedError(
                    "Context parallelism takes an attention_mask with one value for each token. To pack sequences, "
                    "leave it out, and pass position_ids that start again with each."
                )
            real = self._whole(mask).bool()
            is_seen = (real[:, 1:] & ~real[:, :-1]).any()  # Causality hides padding on the right from all real tokens.
            if shift_labels is not None:
                is_seen |= (~real & (self._whole(shift_labels) != _IGNORED_LABEL)).any()
            sequences.real = real if is_seen else None
        elif position_ids is not None and position_ids.ndim == 2:
            jumps = (self._whole(position_ids).diff() != 1).cpu().expand(rows, -1)
            if jumps.any():
                ends = nn.functional.pad(jumps, (1, 1), value=True)
                sequences.documents = [row.nonzero().flatten().diff().tolist() for row in ends]
        return sequences

    def _intercept_masks(self) -> bool:
        """Until the forward pass ends. transformers has had this registry since 4.53."""
        builders = getattr(sys.modules.get("transformers.masking_utils"), "ALL_MASK_ATTENTION_FUNCTIONS", None)
        if builders is not None:
            self._during_forward.callback(builders.__setitem__, "sdpa", builders["sdpa"])
            builders["sdpa"] = self._stand_in_for_mask
        return builders is not None

    def _stand_in_for_mask(self, local_size: int | None = None, allow_is_causal_skip: bool = True, **_: Any) -> Any:
        if not allow_is_causal_skip:
            raise self._refusal("a mask of another kind, such as one for images")
        self._masks.append((self._sequences, local_size))
        return self._positions.new_empty((1, 1, 0, len(self._masks) - 1), dtype=torch.bool)

    def _take_mask(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        position = _mask_position(type(module).forward)
        if position is not None and position < len(args):
            mask, args = args[position], (*args[:position], None, *args[position + 1 :])
        else:
            mask = kwargs.get("attention_mask")
            kwargs = kwargs | {"attention_mask": None} if mask is not None else kwargs
        if isinstance(mask, torch.Tensor) and mask.shape[:3] == (1, 1, 0):
            sequences, window = self._masks[mask.shape[3]]
        elif self._may_have_window:
            raise self._refusal("a window whose mask it builds by itself, as older releases of transformers do")
        else:
            sequences, window = self._sequences, None
        self._attention.mask = (sequences, window) if sequences.needs_mask(window) else None
        return args, kwargs

    def _drop_mask(self, *_: Any) -> None:
        self._attention.mask = None

    @functools.cached_property
    def _order(self) -> torch.Tensor:
        return self._group.all_gather(self._positions).flatten().argsort()

    def _whole(self, part: torch.Tensor) -> torch.Tensor:
        if part.shape[1] != len(self._positions):
            return part
        return torch.cat(self._group.all_gather(part).unbind(), dim=1)[:, self._order]

    def _finish(self, model: nn.Module, args: Any, output: Any) -> None:
        self._during_forward.close()
        if self._averages_loss and getattr(output, "loss", None) is not None:
            output.loss = MeanOverRanks.apply(output.loss, self._group)  # type: ignore[no-untyped-call]


def _refuse_call(model: nn.Module, args: Any) -> None:
    raise UnsupportedError(
        f"{type(model).__name__} has no attention that ring attention can replace, so each process would see only "
        "its part of a sequence. Use dp_shard_size or tp_size instead of cp_size."
    )


@functools.cache
def _mask_position(forward: Any) -> int | None:
    names = list(inspect.signature(forward).parameters)[1:]
    return names.index("attention_mask") if "attention_mask" in names else None
