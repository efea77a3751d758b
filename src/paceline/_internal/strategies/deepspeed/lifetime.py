"""Letting an engine go when the script has dropped it.

An engine destroys itself when it is collected. But its hooks on the weights are held by autograd, where the garbage
collector cannot see them, and they lead back to the engine. So does a list of DeepSpeed's, at stage 3.
"""

from __future__ import annotations

import importlib
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from paceline._internal.strategies.deepspeed.shared_engine import JoinedModels

# The attribute under which a module keeps the function that removes stage 3's hooks from it.
_STOP_GATHERING = "_paceline_stop_gathering"
# Those of every Accelerator, until they are destroyed.
_engines: weakref.WeakSet[Any] = weakref.WeakSet()


def release_with_last_reference(engine: Any, trains: bool) -> None:
    """A model that outlives its engine still runs: at stage 3 it keeps the hooks that gather its weights."""
    _engines.add(engine)
    module, optimizer = engine.module, engine.optimizer
    running = importlib.import_module("deepspeed.runtime.zero.parameter_offload").FWD_MODULE_STACK
    running[:] = [each for each in running if each is not module]
    if not trains:
        return
    for name, method, takes in (
        ("module_forward_pre_hook", "_forward_prologue", slice(1, None)),
        ("module_forward_post_hook", "_forward_epilogue", slice(0)),
    ):
        if (handle := vars(engine).get(name)) is not None:
            handle.hooks_dict_ref()[handle.id] = _weakly(engine, method, takes)
    if hasattr(optimizer, "unregister_grad_acc_post_hooks") and vars(engine).get("_support_torch_style_backward"):
        optimizer.unregister_grad_acc_post_hooks()
        optimizer.register_grad_acc_post_hook(_weakly(engine, "_backward_post_hook", slice(0)))
    if (gathering := getattr(optimizer, "parameter_offload", None)) is not None:
        for each in module if isinstance(module, JoinedModels) else [module]:
            vars(each)[_STOP_GATHERING] = gathering.destroy
        gathering.destroy = lambda: None


def destroy_engines_of(model: nn.Module, trained: Callable[[Any], set[Any]]) -> None:
    """Destroy the engines that hold this model, and those for which `trained` gives any of its weights."""
    own = set(model.parameters())
    wrapped = list(model.modules())
    for engine in list(_engines):
        if engine.module is model or not own.isdisjoint(trained(engine)):
            _engines.discard(engine)
            engine.destroy()
            wrapped += engine.module.modules()
    for module in wrapped:
        if (stop := vars(module).pop(_STOP_GATHERING, None)) is not None:
            stop()


def living_engines() -> list[Any]:
    return list(_engines)


def is_alive(engine: Any) -> bool:
    return engine in _engines


def _weakly(engine: Any, method: str, takes: slice) -> Callable[..., Any]:
    reference = weakref.ref(engine)

    def hook(*arguments: Any) -> Any:
        alive = reference()
        return None if alive is None else getattr(alive, method)(*arguments[takes])

    return hook
