"""A process group whose other ranks do not exist, and what its collectives would send."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves

# How often a ring passes each rank's share of the whole tensor on, by a part of the operator's name.
_ROUNDS = {"allreduce": 2, "allgather": 1, "reducescatter": 1, "alltoall": 1, "broadcast": 1, "send": 1}


class Traffic(NamedTuple):
    """The bytes that this rank sends in one collective, and the ranks that take part."""

    nbytes: int
    ranks: list[int]


@contextlib.contextmanager
def fake_group(rank: int, size: int) -> Iterator[None]:
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()
        # DTensor would take an equal mesh of a later group for this one's. Newer versions cache in C++ too.
        DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()  # type: ignore[attr-defined, unused-ignore]
        getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", lambda: None)()


def is_collective(operator: Any) -> bool:
    return "c10d" in operator.namespace and _kind(operator) is not None


def traffic_of(operator: Any, args: Any, result: Any) -> Traffic:
    names, kind = [each.name for each in operator._schema.arguments], _kind(operator)
    if "process_group" in names:
        group = dist.ProcessGroup.unbox(args[names.index("process_group")])
    else:
        group = args[names.index("group_name")]
        group = dist.distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group  # type: ignore[attr-defined, arg-type]
    ranks = dist.get_process_group_ranks(group)
    whole = max(sum(each.nbytes for each in tree_leaves(part) if isinstance(each, Tensor)) for part in (*args, result))
    if kind == "send":
        return Traffic(whole, [dist.get_rank(), ranks[args[2]]])
    splits = args[names.index("input_split_sizes")] if "input_split_sizes" in names else None
    if splits and sum(splits):  # Ring attention sends all to one neighbour this way.
        return Traffic(whole * (sum(splits) - splits[group.rank()]) // sum(splits), ranks)
    return Traffic(_ROUNDS[str(kind)] * whole * (len(ranks) - 1) // len(ranks), ranks)


def finished(operator: Any, args: Any, kwargs: Any) -> Any:
    """What one of c10d's operators returns, without running it. DDP reads the tensors from the work's future."""
    future: Any = torch.futures.Future()
    future.set_result([each for each in tree_leaves(args[0]) if isinstance(each, Tensor)])
    work = _create_work_from_future(future).boxed()
    return work if len(operator._schema.returns) == 1 else (args[0], work)


def _kind(operator: Any) -> str | None:
    name = operator.__name__.replace("_", "")
    return next((kind for kind in _ROUNDS if kind in name), None)
