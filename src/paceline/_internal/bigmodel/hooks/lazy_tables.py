"""Giving the values of an offloaded weight to code that reads it from outside its module, as in `self.child.weight`.

Only the child's own call loads its weights, and several of torch's kernels compute with a meta tensor without an error.
So the child's tables of parameters and buffers look up the values when a forward asks. Other code gets an
`OffloadedWeight`, and only code that manages the weights gets the placeholder.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Literal, cast

from torch import Tensor, nn

from paceline._internal.bigmodel.errors import WeightsError
from paceline._internal.bigmodel.hooks.uncompiled import uncompiled
from paceline._internal.bigmodel.lazy_weights import OffloadedWeight
from paceline._internal.bigmodel.mmap_tensors import require_unchanged, sources_of
from paceline._internal.bigmodel.tensors import Replacements, Slot
from paceline._internal.core.torch_private import module as private

# Takes a tensor's name and placeholder.
Fetch = Callable[[str, Tensor], Tensor]
_HOOKS = __name__.rpartition(".")[0]
_OWN_MODULES, _HOOK_CALLER = _HOOKS.rpartition(".")[0], f"{_HOOKS}.base"
_lazy_weights = Replacements()


class LazyTable(dict[str, Any]):
    fetch: Fetch
    prefix: str

    @functools.cached_property
    def lazy_weights(self) -> dict[str, OffloadedWeight]:
        """Kept alive, since libraries find tied weights by their `id`."""
        return {}

    def __setitem__(self, key: str, tensor: Any) -> None:
        """A library may tie weights by assigning one that it has read."""
        is_read = type(tensor) is OffloadedWeight and type(tensor.placeholder) is nn.Parameter
        super().__setitem__(key, tensor.placeholder if is_read else tensor)

    def __getitem__(self, key: str) -> Any:
        tensor = dict.__getitem__(self, key)
        return uncompiled(_resolve)(self, key, tensor) if tensor is not None and tensor.is_meta else tensor

    def items(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
        """What `parameters()` and `buffers()` read. It fetches no more than the caller takes."""
        return ((key, self[key]) for key in self)

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyTable, (), {"fetch": self.fetch, "prefix": self.prefix}, None, iter(dict.items(self))


def make_lazy(slot: Slot, fetch: Fetch) -> None:
    table = LazyTable(dict.items(slot.table))
    table.fetch, table.prefix = fetch, slot.name.removesuffix(slot.key)
    private.replace_table(slot.owner, slot.table, table)


def make_plain(module: nn.Module) -> None:
    for table in (private.parameter_table(module), private.buffer_table(module)):
        if isinstance(table, LazyTable):
            private.replace_table(module, table, dict(dict.items(table)))


def _resolve(table: LazyTable, key: str, placeholder: Tensor) -> Tensor:
    reader, name = _reader(), table.prefix + key
    if reader == "forward":
        return table.fetch(name, placeholder)
    # Libraries tell quantised weights by their classes.
    if reader == "manager" or type(placeholder) not in (Tensor, nn.Parameter):
        return placeholder
    weight = table.lazy_weights.get(key)
    if weight is None or weight.placeholder is not placeholder:
        read = functools.partial(_values_of, table.fetch, name, placeholder)
        made = _lazy_weights.of(placeholder, lambda: OffloadedWeight.of(placeholder, read))
        weight = table.lazy_weights[key] = cast(OffloadedWeight, made)
        weight.read = read  # The model may have been dispatched anew.
    return weight


def _values_of(fetch: Fetch, name: str, placeholder: Tensor) -> Tensor:
    values = fetch(name, placeholder)
    if values.is_meta:
        raise WeightsError(f"{name} is on the meta device, and nothing has its values. Load its weights first.")
    require_unchanged(sources_of([values]))
    return values


def _reader() -> Literal["forward", "manager", "other"]:
    """Asking the stack costs nothing until a placeholder is read, and it needs no hook on the module that reads."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        if code.co_name == private.CALL_FRAME_NAME or (code.co_name == "forward" and code.co_varnames[:1] == ("self",)):
            return "forward"
        if code.co_name == private.STATE_DICT_METHOD:
            return "other"
        # Code that manages the weights, and does not compute with them, must see what the module really holds.
        is_ours = module.startswith(_OWN_MODULES) and module not in (__name__, _HOOK_CALLER)
        if is_ours or code.co_name in private.TENSOR_MANAGING_METHODS:
            return "manager"
        frame = frame.f_back
    return "other"
