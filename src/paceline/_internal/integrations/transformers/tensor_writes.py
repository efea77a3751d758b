"""Catching the tensor files that transformers, PEFT and DeepSpeed write during one save."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import safetensors.torch
import torch

from paceline._internal.checkpoint.trainer_format.deferred import DeferredWrites, deferring
from paceline._internal.core.nested import tensors_in
from paceline._internal.core.transformers_private.saving import WRITERS
from paceline._internal.integrations.transformers.overrides import (
    are_done_before_super,
    overrides_of,
    package_of,
    replaced,
)
from paceline._internal.strategies.unwrap import extract_model_from_parallel

_MODEL_MODULES = ("transformers.modeling_utils", "peft.peft_model")
# These never read back what they have just written. Anyone else's files are written at once.
_CALLERS = (*_MODEL_MODULES, "transformers.trainer", "deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine")


def can_defer(trainer: Any) -> bool:
    """False if code of the script's own may expect a file to be there, or the weights do not fit in memory."""
    model = extract_model_from_parallel(trainer.model, keep_torch_compile=False)
    return (
        all(are_done_before_super(overrides_of(trainer, name)) for name in WRITERS)
        and (not hasattr(model, "save_pretrained") or package_of(model.save_pretrained) in ("transformers", "peft"))
        and "disk" not in (getattr(model, "hf_device_map", None) or {}).values()
    )


@contextmanager
def deferred_to(writes: DeferredWrites) -> Iterator[None]:
    modules = [sys.modules[name] for name in _MODEL_MODULES if hasattr(sys.modules.get(name), "safe_save_file")]
    with ExitStack() as stack:
        stack.callback(deferring.reset, deferring.set(writes))
        for module, name in [
            (torch, "save"),
            (safetensors.torch, "save_file"),
            *((m, "safe_save_file") for m in modules),
        ]:
            stack.enter_context(replaced(module, name, _deferred(getattr(module, name))))
        yield


def _deferred(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def save_later(*args: Any, **kwargs: Any) -> Any:
        writes, caller = deferring.get(), sys._getframe(1).f_globals.get("__name__")
        if writes is None or caller not in _CALLERS or len(args) < 2 or not writes.covers(args[1]):
            return save(*args, **kwargs)
        if not tensors_in(args[0]):  # Under ZeRO-3 Trainer writes such a file, and deletes it again.
            return save(*args, **kwargs)
        rest = args[1:]
        return writes.add(args[0], lambda copy, _: save(copy, *rest, **kwargs))

    return save_later
