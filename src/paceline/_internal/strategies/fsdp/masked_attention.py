"""Causal attention over split sequences that are packed, padded or seen through a sliding window.

Ring attention knows no mask. Here an all-to-all gives each rank whole sequences for some of the heads. Each document
is then a causal attention of its own, which needs no mask, and a window needs one of a size that the window sets.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from paceline._internal.runtime.distributed.group import Group
from paceline._internal.strategies.fsdp.all_to_all import exchange

# cuDNN builds a kernel for each new shape, and every document brings one.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
_TILE = 1024  # How many queries share a window's mask.
_ALIGNMENT = 8  # CUDA's kernels want a head's size to be a multiple of this.
# Their product hides a key from every query. Each fits fp16.
_QUERY_MARK, _HIDDEN_KEY_MARK = 64.0, -30_000.0


@dataclass
class Sequences:
    """The whole sequences of one forward pass.

    Attributes:
        order: For each position, its place among the ranks' parts when those are laid end to end.
        documents: For each row, the lengths of the documents that are packed into it.
        real: Where the tokens are not padding, if any padding must be hidden.
    """

    group: Group
    order: Tensor
    documents: list[list[int]] | None = None
    real: Tensor | None = None
    _bands: dict[tuple[Any, ...], Tensor] = field(default_factory=dict)

    def needs_mask(self, window: int | None) -> bool:
        return self.documents is not None or self.real is not None or (window or math.inf) < len(self.order)

    def attend(
        self,
        kernel: Callable[..., Tensor],
        window: int | None,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        dropout_p: float,
        scale: float | None,
    ) -> Tensor:
        """`kernel` is torch's own `scaled_dot_product_attention`. The tensors are (batch, heads, part, features)."""
        if torch.is_autocast_enabled(query.device.type):
            dtype = torch.get_autocast_dtype(query.device.type)
            query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        heads, features, window = query.shape[1], value.shape[-1], window or len(self.order)
        kernel = functools.partial(
            kernel, dropout_p=dropout_p, scale=query.shape[-1] ** -0.5 if scale is None else scale
        )
        causal = functools.partial(self._causal, kernel, window)
        query, key, value = self._whole_sequences(query, key, value)
        if self.real is not None:
            query, key, value = _hiding(self.real, query, key, value)
        with sdpa_kernel(_KERNELS):
            if self.documents is None:
                output = causal(query, key, value)
            else:
                rows = zip(self.documents, query.unbind(), key.unbind(), value.unbind(), strict=True)
                output = torch.stack([_by_document(causal, *row) for row in rows])
        if self.real is not None:  # As torch has it, a query that sees no key gives zeros.
            seen = self.real.cumsum(1)
            seen = seen - nn.functional.pad(seen, (window, 0))[:, : seen.shape[1]]
            output = output[..., :features] * (seen > 0)[:, None, :, None]
        return self._own_part(output)[:, :heads]

    def _whole_sequences(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        size, heads = self.group.size, query.shape[1]
        # Keys are repeated only as far as it takes to give each rank those of its queries.
        key_heads = heads if heads % size else math.lcm(key.shape[1], size)
        parts = [query, _with_heads(key, key_heads), _with_heads(value, key_heads)]
        if heads % size:
            parts = [nn.functional.pad(each, (0, 0, 0, 0, 0, -heads % size)) for each in parts]
        ones = [1] * size
        arrived = exchange(self.group, ones, ones, *(each.unflatten(1, (size, -1)).movedim(1, 0) for each in parts))
        query, key, value = (each.movedim(0, 2).flatten(2, 3).index_select(2, self.order) for each in arrived)
        # CUDA's kernel for masks and for fp32 takes no grouped heads.
        return query, _with_heads(key, query.shape[1]), _with_heads(value, query.shape[1])

    def _own_part(self, output: Tensor) -> Tensor:
        ones = [1] * self.group.size
        by_rank = output.index_select(2, self.order.argsort()).unflatten(2, (self.group.size, -1)).movedim(2, 0)
        return exchange(self.group, ones, ones, by_rank)[0].movedim(0, 1).flatten(1, 2)

    def _causal(self, kernel: Callable[..., Tensor], window: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if query.shape[2] <= window:
            return kernel(query, key, value, is_causal=True)
        # A slice's gradient has the size of what was sliced, so tiles are cut from pairs of blocks, not from the whole.
        queries, keys, values = (each.split(window, 2) for each in (query, key, value))
        outputs = [kernel(queries[0], keys[0], values[0], is_causal=True)]
        for index in range(1, len(queries)):
            near = [torch.cat(each[index - 1 : index + 1], 2) for each in (keys, values)]
            for start, tile in zip(itertools.count(0, _TILE), queries[index].split(_TILE, 2)):
                seen = [each[:, :, start : start + window + tile.shape[2]] for each in near]
                outputs.append(kernel(tile, *seen, attn_mask=self._band(tile, window)))
        return torch.cat(outputs, 2)

    def _band(self, queries: Tensor, window: int) -> Tensor:
        """For keys that begin one window before the queries. All layers share it, as each keeps it for backward."""
        count = queries.shape[2]
        kind = count, window, queries.dtype
        if kind not in self._bands:
            # The kernel would copy a mask whose rows are not aligned.
            hidden = queries.new_full((count, math.ceil((window + count) / 16) * 16), -math.inf)
            self._bands[kind] = (hidden.tril() + hidden.triu(window + 1))[:, : window + count]
        return self._bands[kind]


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    return tensor if tensor.shape[1] == heads else tensor.repeat_interleave(heads // tensor.shape[1], 1)


def _hiding(real: Tensor, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Further features that give padding a score of almost minus infinity, so that the kernel needs no mask."""
    marks = ((~real).to(key.dtype) * _HIDDEN_KEY_MARK)[:, None, :, None].expand(*key.shape[:-1], _ALIGNMENT)
    query = nn.functional.pad(query, (0, _ALIGNMENT), value=_QUERY_MARK)
    return query, torch.cat([key, marks], -1), nn.functional.pad(value, (0, _ALIGNMENT))


def _by_document(causal: Callable[..., Tensor], lengths: list[int], *row: Tensor) -> Tensor:
    """Neighbours of one length make a batch. Collators pad a packed row with many documents of one token."""
    runs = [(length, len(list(run))) for length, run in itertools.groupby(lengths)]
    pieces = zip(runs, *(each.split([length * count for length, count in runs], 1) for each in row), strict=True)
    batches = (
        [each.unflatten(1, (count, length)).transpose(0, 1) for each in parts] for (length, count), *parts in pieces
    )
    return torch.cat([causal(*batch).transpose(0, 1).flatten(1, 2) for batch in batches], 1)
