"""Stand-ins for tensors that another stage has.

Every stage runs the model's own `forward` from its start, since that makes the masks and positions that its blocks
need. Whatever depends on another stage's weights is a `RemoteTensor` there. Its shape can be used, but not its values.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from paceline._internal.core.errors import UnsupportedError
from paceline._internal.core.in_place import written_tensors
from paceline._internal.core.torch_private.pytree import tree_leaves, tree_map_only

_READS_VALUES = {"item", "tolist", "numpy", "data_ptr", "equal", "allclose", "nonzero", "is_nonzero", "unique"}
_READS_VALUES |= {"__bool__", "__int__", "__float__", "__index__", "__array__"}
_READS_SHAPE = {f"{kind}_like" for kind in ("zeros", "ones", "full", "rand", "randn", "randint")}
_READS_SHAPE |= {"new_zeros", "new_ones", "new_full", "new_tensor"}
_READS_SHAPE_OF_OTHER = {"to", "type_as", "expand_as", "view_as", "reshape_as"}


class RemoteTensor(torch.Tensor):
    """Whatever is computed from one is remote too.

    Attributes:
        origin: The weight or the block that it comes from.
        zeros: A plain tensor of its shape, which takes no memory.
        value: The real tensor, once that has arrived. From then on it is used instead.
    """

    origin: str
    zeros: torch.Tensor
    value: torch.Tensor | None

    @classmethod
    def of(cls, origin: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> RemoteTensor:
        zeros = torch.zeros((), dtype=dtype, device=device).expand(tuple(shape))
        remote = zeros.as_subclass(cls)
        vars(remote).update(origin=origin, zeros=zeros, value=None)
        return remote

    def refusal(self, use: str) -> UnsupportedError:
        return UnsupportedError(
            f"{use} depends on {self.origin}, which is on another stage of the pipeline. Only the arguments of a "
            "stage's first block pass between stages. If that is a weight, name its module in pp_handler's "
            "shared_modules. If it is a block, as for a skip connection or an auxiliary loss, hand the tensor on "
            "from block to block as an argument, or train without pp_size."
        )

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = with_values((args, kwargs or {}))
        remote = first_remote((args, kwargs))
        if remote is None:
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        written = [each for each in written_tensors(function, args, kwargs) if each is not None]
        if name in _READS_VALUES or not all(isinstance(each, cls) for each in written):
            raise remote.refusal(f"A call of {name} in the model's forward")
        if written:
            return None if name == "__setitem__" else written[0]
        is_known = name in _READS_SHAPE or (name in _READS_SHAPE_OF_OTHER and not isinstance(args[0], cls))
        args, kwargs = tree_map_only(cls, lambda each: each.zeros, (args, kwargs))
        if is_known:
            return function(*args, **kwargs)
        with torch.no_grad():
            result = function(*args, **kwargs)
        return tree_map_only(
            torch.Tensor, lambda each: cls.of(remote.origin, each.shape, each.dtype, each.device), result
        )


def with_value(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, RemoteTensor) and leaf.value is not None else leaf


def with_values(data: Any) -> Any:
    return tree_map_only(RemoteTensor, with_value, data)


def first_remote(data: Any) -> RemoteTensor | None:
    return next((leaf for leaf in tree_leaves(data) if isinstance(leaf, RemoteTensor)), None)


def has_values(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and not isinstance(leaf, RemoteTensor)
