"""How many bytes tensors, modules and layers take."""

from __future__ import annotations

import enum
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from paceline._internal.bigmodel.tensors import ClassNames, as_dtype, is_named, join, named_module_tensors
from paceline._internal.core.transformers_private.model import no_split_modules


class CustomDtype(enum.Enum):
    """Element types that torch lacks, for counting bytes."""

    FP8 = "fp8"
    INT4 = "int4"
    INT2 = "int2"


DtypeLike = str | torch.dtype | CustomDtype
SpecialDtypes = Mapping[str, DtypeLike] | None
_CUSTOM_SIZES = {"fp8": 1, "int4": 0.5, "int2": 0.25}


def dtype_byte_size(dtype: DtypeLike) -> float:
    """The bytes of one element.

    Args:
        dtype: A torch dtype, its name, or a `CustomDtype`.
    """
    if isinstance(dtype, CustomDtype):
        return _CUSTOM_SIZES[dtype.value]
    if isinstance(dtype, str) and dtype in _CUSTOM_SIZES:
        return _CUSTOM_SIZES[dtype]
    return as_dtype(dtype).itemsize


@dataclass(frozen=True)
class Scale:
    """Weighs tensors as they will be once loaded. `dtype` applies to floating-point ones."""

    dtype: DtypeLike | None = None
    special_dtypes: SpecialDtypes = None

    def __call__(self, name: str, tensor: Tensor) -> int:
        each: float = tensor.element_size()
        if self.special_dtypes and name in self.special_dtypes:
            each = dtype_byte_size(self.special_dtypes[name])
        elif getattr(tensor, "bnb_quantized", True) is False:  # Four bits, and a scale for each block.
            each = 0.5 + (1 if vars(tensor)["compress_statistics"] else 4) / vars(tensor)["blocksize"]
        elif getattr(tensor, "has_fp16_weights", True) is False:  # Eight bits, and a scale for each row.
            return tensor.numel() + 4 * len(tensor)
        elif self.dtype is not None and tensor.is_floating_point():
            each = dtype_byte_size(self.dtype)
        return math.ceil(tensor.numel() * each)


def compute_module_sizes(
    model: nn.Module, dtype: DtypeLike | None = None, special_dtypes: SpecialDtypes = None, buffers_only: bool = False
) -> dict[str, int]:
    """The bytes of every module and tensor, by name. A tied tensor counts under its first name only.

    Args:
        model: The model.
        dtype: Count floating-point tensors as if they had this dtype.
        special_dtypes: Other dtypes for single tensors, by the tensor's name.
        buffers_only: Count the buffers, and no parameters.
    """
    scale, sizes = Scale(dtype, special_dtypes), defaultdict[str, int](int)
    for name, tensor in model.named_buffers() if buffers_only else named_module_tensors(model, recurse=True):
        size, parts = scale(name, tensor), name.split(".")
        for depth in range(len(parts) + 1):
            sizes[".".join(parts[:depth])] += size
    return sizes


def compute_module_total_buffer_size(
    model: nn.Module, dtype: DtypeLike | None = None, special_dtypes: SpecialDtypes = None
) -> int:
    """The bytes of all buffers.

    Args:
        model: The model.
        dtype: Count floating-point tensors as if they had this dtype.
        special_dtypes: Other dtypes for single tensors, by the tensor's name.
    """
    return compute_module_sizes(model, dtype, special_dtypes, buffers_only=True)[""]


def get_max_layer_size(
    modules: Iterable[tuple[str, Any]], module_sizes: Mapping[str, int], no_split_module_classes: ClassNames
) -> tuple[int, list[str]]:
    """The size of the largest layer, and the names of all that large. A layer is a module that cannot be split.

    Args:
        modules: Pairs of a name and a module or tensor.
        module_sizes: What `compute_module_sizes` returned.
        no_split_module_classes: Names of classes that must stay whole on one device, such as blocks with a residual
            connection.
    """

    def layers(named: Iterable[tuple[str, Any]]) -> Iterator[str]:
        for name, each in named:
            inner = list(each.named_children()) if isinstance(each, nn.Module) else []
            if inner and not is_named(each, no_split_module_classes):
                yield from layers((join(name, key), child) for key, child in inner)
            else:
                yield name

    sizes = {name: module_sizes.get(name, 0) for name in layers(modules)}
    largest = max(sizes.values(), default=0)
    return largest, [name for name, size in sizes.items() if size == largest]


def calculate_maximum_sizes(model: nn.Module) -> tuple[int, tuple[int, list[str]]]:
    """The model's size in bytes, and what `get_max_layer_size` returns for it.

    Args:
        model: The model.
    """
    sizes = compute_module_sizes(model)
    parts = [*model.named_parameters(recurse=False), *model.named_children(), *model.named_buffers(recurse=False)]
    return sizes[""], get_max_layer_size(parts, sizes, no_split_modules(model))
