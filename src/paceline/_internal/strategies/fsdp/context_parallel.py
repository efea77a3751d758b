"""Splitting sequences over ranks, with torch's ring attention."""

from __future__ import annotations

import functools
import inspect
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
        nn.functional.scaled_dot_product_attention = functools.partial(_attend, ring_attention, group.size)
        stack.callback(setattr, nn.functional, "scaled_dot_product_attention", ring_attention)
        for model in (found for each in models for found in _transformers_in(each)):
            _CausalModel(model, group, positions).hook_into(stack)
        yield


def _attend(
    ring_attention: Callable[..., torch.Tensor],
    size: int,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *args: Any,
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
    return ring_attention(query, key, value, *args, **kwargs)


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


class _Mean(torch.autograd.Function):
    """The mean over ranks. Its gradient is right however each rank goes on to weight it."""

    @staticmethod
    def forward(context: Any, value: torch.Tensor, group: Group) -> torch.Tensor:
        context.group = group
        return group.all_reduce(value.clone()) / group.size

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return context.group.all_reduce(gradient.clone()) / context.group.size, None


class _CausalModel:
    """A transformers model takes its part for a whole sequence: it counts from 0, shifts labels, and builds a mask."""

    def __init__(self, model: nn.Module, group: Group, positions: torch.Tensor) -> None:
        self._group, self._positions = group, positions
        self._attentions = [module for module in model.modules() if isinstance(vars(module).get("is_causal"), bool)]
        self._model = model
        self._averages_loss = False

    def hook_into(self, stack: ExitStack) -> None:
        if not self._attentions:
            if getattr(self._model, "main_input_name", None) == "input_ids":
                stack.enter_context(self._model.register_forward_pre_hook(_refuse_call))
            return
        self._check_attention()
        stack.enter_context(self._model.register_forward_pre_hook(self._complete_inputs, with_kwargs=True))
        stack.enter_context(self._model.register_forward_hook(self._average_loss))
        for module in self._attentions:
            stack.enter_context(module.register_forward_pre_hook(_without_mask, with_kwargs=True))

    def _check_attention(self) -> None:
        config: Any = self._model.config
        config = config.get_text_config()
        kind = attn_implementation(config)
        if kind != "sdpa":
            raise SettingError(f"Context parallelism needs attn_implementation='sdpa', and the model has {kind!r}.")
        kinds = set(getattr(config, "layer_types", None) or ()) or {"full_attention"}
        window = None if hasattr(config, "layer_types") else getattr(config, "sliding_window", None)
        is_windowed = window is not None and window < len(self._positions) * self._group.size
        if is_windowed or kinds != {"full_attention"} or not all(each.is_causal for each in self._attentions):
            raise UnsupportedError(
                f"Ring attention is full and causal, and {type(self._model).__name__} has layers of another kind. "
                "Use dp_shard_size or tp_size instead of cp_size."
            )

    def _complete_inputs(self, model: nn.Module, args: Any, given: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        kwargs, local = dict(given), len(self._positions)
        tokens = args[0] if args else kwargs.get("input_ids")
        tokens = kwargs.get("inputs_embeds") if tokens is None else tokens
        for name, value in {"The input": tokens, **kwargs}.items():
            is_sequence = name in ("The input", "labels", "shift_labels", "position_ids")
            if is_sequence and value is not None and value.shape[1] != local:
                raise SettingError(f"{name} has not been split. Put it in the buffers of maybe_context_parallel.")
        self._check_plain(kwargs.pop("attention_mask", None), kwargs.get("position_ids"))
        if kwargs.get("position_ids") is None:
            kwargs["position_ids"] = self._positions[None]
        labels = kwargs.get("labels")
        if labels is not None and labels.ndim == 2 and kwargs.get("shift_labels") is None:
            shifted = nn.functional.pad(self._whole(labels)[:, 1:], (0, 1), value=_IGNORED_LABEL)
            kwargs["shift_labels"] = shifted[:, self._positions].contiguous()
        self._averages_loss = kwargs.get("shift_labels") is not None and kwargs.get("num_items_in_batch") is None
        if self._averages_loss:
            count = self._group.all_reduce((kwargs["shift_labels"] != _IGNORED_LABEL).sum())
            kwargs["num_items_in_batch"] = count / self._group.size
        return args, kwargs

    def _check_plain(self, mask: torch.Tensor | None, position_ids: torch.Tensor | None) -> None:
        if mask is not None and (mask.ndim != 2 or (self._whole(mask).long().diff() > 0).any()):
            raise UnsupportedError("Ring attention takes no mask but the causal one. Pad on the right only.")
        if position_ids is not None and position_ids.ndim == 2 and (self._whole(position_ids).diff() != 1).any():
            raise UnsupportedError("Ring attention cannot keep packed sequences apart. Give each sequence a row.")

    def _whole(self, part: torch.Tensor) -> torch.Tensor:
        if part.shape[1] != len(self._positions):
            return part
        order = self._group.all_gather(self._positions).flatten().argsort()
        return torch.cat(self._group.all_gather(part).unbind(), dim=1)[:, order]

    def _average_loss(self, model: nn.Module, args: Any, output: Any) -> None:
        if self._averages_loss and getattr(output, "loss", None) is not None:
            output.loss = _Mean.apply(output.loss, self._group)  # type: ignore[no-untyped-call]


def _refuse_call(model: nn.Module, args: Any) -> None:
    raise UnsupportedError(
        f"{type(model).__name__} has no attention that ring attention can replace, so each process would see only "
        "its part of a sequence. Use dp_shard_size or tp_size instead of cp_size."
    )


@functools.cache
def _mask_position(forward: Any) -> int | None:
    names = list(inspect.signature(forward).parameters)[1:]
    return names.index("attention_mask") if "attention_mask" in names else None


def _without_mask(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    position = _mask_position(type(module).forward)
    if position is not None and position < len(args):
        return (*args[:position], None, *args[position + 1 :]), kwargs
    return args, kwargs | {"attention_mask": None} if "attention_mask" in kwargs else kwargs
