"""Counting the FLOPs of the operators that really run, with torch's formulas."""

from __future__ import annotations

import re
import sys
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils.flop_counter import flop_registry

from paceline._internal.core.torch_private.compiler import is_in_backward

# Operators that do a model's main work. If one has no formula, a total without it would be wrong.
_MAIN_WORK = re.compile(r"attn|attention|gemm|gemv|matmul|mm$|mm_|_mm|conv(?!ert)|rnn|lstm|(?<!i)linear\b|scan")
_ATTENTION = re.compile(r"aten::_scaled_dot_product_\w+")
_NEEDS_VALUES = re.compile(r"_(flash|efficient)_attention_(for|back)ward|varlen")  # Their formulas read the device.
_Key, _excluded = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard


class FlopWatch(TorchDispatchMode):
    """Unlike `FlopCounterMode`, it decomposes no operator, which would change the rounding, and hooks no module.

    Attributes:
        total: The FLOPs of this rank's own tensors, without those that activation checkpointing repeats.
        is_complete: Every operator that matters had a formula.
        is_paused: Operators run uncounted.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.total, self.is_complete, self.is_paused = 0, True, False

    def start(self) -> None:
        # A compiled function that is first called under a mode would be marked as one never to compile.
        self._stance = torch.compiler.set_stance("force_eager")
        self.__enter__()  # type: ignore[no-untyped-call]

    def stop(self) -> bool:
        """Returns False if a later mode is still open. This one then counts nothing, and needs another call."""
        self.is_paused = True
        if sys.modules["torch._dynamo.eval_frame"]._stance is self._stance.stance:
            self._stance.__exit__(None, None, None)
        if _get_current_dispatch_mode() is not self or is_in_backward():
            return False
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(each.__torch_dispatch__ is not Tensor.__torch_dispatch__ for each in types):
            return NotImplemented  # The subclass turns it into operators on plain tensors, which come back here.
        # A mode turns these keys off, so a kernel that makes a conjugate or negative view would read it as a plain one.
        with _excluded(_Key.Conjugate, False), _excluded(_Key.Negative, False), _excluded(_Key.ZeroTensor, False):
            result = func(*args, **kwargs or {})
        if not self.is_paused and _MAIN_WORK.search(func.name().partition(".")[0]) and not _is_recomputing():
            first = next((each for each in args if isinstance(each, Tensor)), None)
            if first is not None and not first.is_meta and not isinstance(first, FakeTensor):
                flops = _flops_of(func, args, kwargs or {}, result)
                self.total += flops or 0
                self.is_complete &= flops is not None
        return result


def has_compiled_code() -> bool:
    """Whether `torch.compile` has traced anything in this process. Under a mode, such code would run eagerly."""
    return bool(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0))


def _flops_of(func: Any, args: Any, kwargs: Any, result: Any) -> int | None:
    name = func.name().partition(".")[0]
    if _ATTENTION.fullmatch(name):
        # torch has no formula for the CPU's kernel, and counts what a GPU's kernel recomputes in its backward pass.
        is_backward = "backward" in name
        query, key, value = args[is_backward : is_backward + 3]
        scores = query.numel() // query.shape[-1] * key.shape[-2]
        return int(2 * scores * (query.shape[-1] + value.shape[-1]) * (1 + is_backward))
    if name in ("aten::_grouped_mm", "aten::_scaled_grouped_mm"):
        left, right = args[:2]
        return int(2 * (right.numel() * left.shape[-2] if left.ndim > right.ndim else left.numel() * right.shape[-1]))
    if name in ("aten::addmm_", "aten::baddbmm_"):
        return int(2 * args[1].numel() * args[2].shape[-1])
    formula = flop_registry.get(getattr(func, "overloadpacket", None))
    if formula is None or _NEEDS_VALUES.search(name):
        return None
    try:
        return int(formula(*args, **kwargs, out_val=result))
    except Exception:  # A formula that does not know this overload must not end the training.
        return None


def _is_recomputing() -> bool:
    if not is_in_backward():
        return False
    hooks, node = torch._C._autograd._top_saved_tensors_default_hooks(False), torch._C._current_autograd_node()
    is_reentrant = node is not None and "Checkpoint" in node.name()
    return is_reentrant or (hooks is not None and "recomputation" in getattr(hooks[1], "__qualname__", ""))
