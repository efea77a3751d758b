"""The private parts of torch's ring attention, which has no entry for the CPU's attention kernel."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import context_parallel

from paceline._internal.core.torch_private.dtensor import is_dtensor

_SEQUENCE = 2


def prepare_ring_attention(method: str) -> None:
    """`method` says how keys and values travel: `allgather` or `alltoall`."""
    _internals().set_rotate_method(method)


def length_before_last_was_dropped(node: Any) -> int | None:
    """The size of dimension 1 of `tensor`, if this node of autograd's graph is that of `tensor[:, :-1]`."""
    # Some releases give the end as an unsigned number.
    is_it = node.name() == "SliceBackward0" and node._saved_dim == 1 and node._saved_end in (-1, 2**64 - 1)
    return int(node._saved_self_sym_sizes[1]) if is_it else None


def shapes_around(node: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the first argument and of the result of the operation that this node belongs to."""
    source, index = node.next_functions[0]
    return tuple(source._input_metadata[index].shape) if source else (), tuple(node._input_metadata[0].shape)


@functools.cache
def _internals() -> Any:
    module = sys.modules[inspect.unwrap(context_parallel).__globals__["__name__"]]  # It moves between versions.
    handlers = module.custom_ops if hasattr(module, "custom_ops") else module.customized_ops
    aten = torch.ops.aten
    handlers.setdefault(aten._scaled_dot_product_flash_attention_for_cpu.default, _on_the_ring)
    handlers.setdefault(aten._scaled_dot_product_flash_attention_for_cpu_backward.default, _on_the_ring)
    return module


def _on_the_ring(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[DTensor, ...]:
    named = dict(zip((each.name for each in operation._schema.arguments), args, strict=False)) | kwargs
    query = named["query"]
    local = {name: value.to_local() if is_dtensor(value) else value for name, value in named.items()}
    group, internals = query.device_mesh.get_group(), _internals()
    if "grad_out" in local:
        ring = functools.partial(internals._templated_ring_attention_backward, grad_out_name="grad_out")
    else:
        ring = internals._templated_ring_attention
    results = ring(group, _SEQUENCE, operation, **local)
    return tuple(DTensor.from_local(each, query.device_mesh, query.placements, run_check=False) for each in results)
