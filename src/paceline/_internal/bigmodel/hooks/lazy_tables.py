"""Giving a forward the values of an offloaded weight that it reads from another module, as in `self.child.weight`.

Only the child's own call loads its weights, and several of torch's kernels compute with a meta tensor without an error.
So the child's tables of parameters and buffers look up the values when a forward asks. Other code gets the placeholder.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch import Tensor, nn

from paceline._internal.bigmodel.hooks.uncompiled import uncompiled
from paceline._internal.bigmodel.tensors import Slot
from paceline._internal.core.torch_private import module as private

# Takes a tensor's name and placeholder.
Fetch = Callable[[str, Tensor], Tensor]
_HOOKS = __name__.rpartition(".")[0]
_OWN_MODULES, _HOOK_CALLER = _HOOKS.rpartition(".")[0], f"{_HOOKS}.base"


class LazyTable(dict[str, Any]):
    fetch: Fetch
    prefix: str

    def __getitem__(self, key: str) -> Any:
        tensor = dict.__getitem__(self, key)
        return uncompiled(_resolve)(self, key, tensor) if tensor is not None and tensor.is_meta else tensor

    def items(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
        """What `parameters()` and `buffers()` read. It fetches no more than the caller takes."""
        return ((key, self[key]) for key in self)

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyTable, (), vars(self), None, iter(dict.items(self))


def make_lazy(slot: Slot, fetch: Fetch) -> None:
    table = LazyTable(dict.items(slot.table))
    table.fetch, table.prefix = fetch, slot.name.removesuffix(slot.key)
    private.replace_table(slot.owner, slot.table, table)


def make_plain(module: nn.Module) -> None:
    for table in (private.parameter_table(module), private.buffer_table(module)):
        if isinstance(table, LazyTable):
            private.replace_table(module, table, dict(dict.items(table)))


def _resolve(table: LazyTable, key: str, placeholder: Tensor) -> Tensor:
    return table.fetch(table.prefix + key, placeholder) if _is_in_forward() else placeholder


def _is_in_forward() -> bool:
    """Asking the stack costs nothing until a placeholder is read, and it needs no hook on the module that reads."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        if code.co_name == private.CALL_FRAME_NAME or (code.co_name == "forward" and code.co_varnames[:1] == ("self",)):
            return True
        # Code that manages the weights, and does not compute with them, must see what the module really holds.
        is_ours = module.startswith(_OWN_MODULES) and module not in (__name__, _HOOK_CALLER)
        if is_ours or code.co_name in private.TENSOR_MANAGING_METHODS:
            return False
        frame = frame.f_back
    return False
