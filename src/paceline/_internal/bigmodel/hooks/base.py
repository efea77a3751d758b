"""Running code before and after a module's forward.

Other libraries read `module._hf_hook`, reassign `module._old_forward`, and clone a hook from its attributes, so those
names, and attributes that are named after the constructor's parameters, are part of the interface.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from paceline._internal.core.forward_wrappers import set_forward

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class ModelHook:
    """The base class of all hooks. Override the methods that you need.

    Attributes:
        no_grad: Run the forward without recording gradients.
    """

    no_grad = False

    def init_hook(self, module: nn.Module) -> nn.Module:
        """Called when the hook is attached. Returns the module.

        Args:
            module: The module.
        """
        return module

    def pre_forward(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Arguments:
        """Called before each forward. Returns the arguments for it.

        Args:
            module: The module.
            *args: The positional arguments of the call.
            **kwargs: Its keyword arguments.
        """
        return args, kwargs

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        """Called after each forward. Returns the output for the caller.

        Args:
            module: The module.
            output: What the forward returned.
        """
        return output

    def detach_hook(self, module: nn.Module) -> nn.Module:
        """Called when the hook is removed. Returns the module.

        Args:
            module: The module.
        """
        return module

    def _give_way(self, module: nn.Module) -> None:
        """Another hook takes this one's place. A hook that holds the module's weights must return them."""


class SequentialHook(ModelHook):
    """Several hooks, each called in turn.

    Args:
        *hooks: The hooks, in the order in which they are called.
    """

    def __init__(self, *hooks: ModelHook) -> None:
        self.hooks = hooks
        self.no_grad = any(hook.no_grad for hook in hooks)

    def init_hook(self, module: nn.Module) -> nn.Module:
        for hook in self.hooks:
            module = hook.init_hook(module)
        return module

    def pre_forward(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Arguments:
        for hook in self.hooks:
            args, kwargs = hook.pre_forward(module, *args, **kwargs)
        return args, kwargs

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        for hook in self.hooks:
            output = hook.post_forward(module, output)
        return output

    def detach_hook(self, module: nn.Module) -> nn.Module:
        for hook in self.hooks:
            module = hook.detach_hook(module)
        return module


@dataclass
class _Link:
    """Joins a wrapped forward to its hook. Once cut, the wrapper only passes calls on to `after_cut`."""

    wrapper: Any = None
    after_cut: Callable[..., Any] | None = None


def hooks_of(module: nn.Module) -> Iterator[ModelHook]:
    """The module's own hooks, with chains taken apart."""
    waiting = [vars(module).get("_hf_hook")]
    while waiting:
        hook = waiting.pop(0)
        if isinstance(hook, SequentialHook):
            waiting[:0] = hook.hooks
        elif hook is not None:
            yield hook


def add_hook_to_module(module: nn.Module, hook: ModelHook, append: bool = False) -> nn.Module:
    """Attach a hook to a module, and return the module.

    Args:
        module: The module.
        hook: The hook.
        append: Keep the module's present hook, and run this one after it. By default it is replaced.

    Example:
        ```python
        import torch
        from paceline.hooks import ModelHook, add_hook_to_module

        class Negate(ModelHook):
            def post_forward(self, module, output):
                return -output

        print(add_hook_to_module(torch.nn.ReLU(), Negate())(torch.ones(2)))
        ```
    """
    if not append:
        for old in hooks_of(module):
            if isinstance(old, ModelHook):
                old._give_way(module)
    module = hook.init_hook(module)
    present = vars(module).get("_hf_hook")
    connect(module, SequentialHook(present, hook) if append and present is not None else hook)
    return module


def connect(module: nn.Module, hook: ModelHook) -> None:
    """Route the module's forward through a hook that needs no `init_hook`."""
    state = vars(module)
    state["_hf_hook"] = hook
    if "_old_forward" not in state:
        link = state["_hook_link"] = _Link()
        state["_old_forward"] = module.forward
        # A partial, unlike a closure, follows the module when that is copied or pickled.
        link.wrapper = functools.update_wrapper(functools.partial(_forward, link, module), module.forward, updated=())
        state["forward"] = link.wrapper


def remove_hook_from_module(module: nn.Module, recurse: bool = False) -> nn.Module:
    """Detach the module's hook, if it has one. Offloaded weights come back.

    Args:
        module: The module.
        recurse: Detach the hooks of its submodules too.
    """
    state = vars(module)
    if "_hf_hook" in state:
        state["_hf_hook"].detach_hook(module)
        del state["_hf_hook"]
    if "_old_forward" in state:
        original, link = state.pop("_old_forward"), state.pop("_hook_link", None)
        if link is not None:
            link.after_cut = original
        # Whatever was wrapped around the hook later, such as autocast, stays.
        if link is None or state.get("forward") is link.wrapper:
            set_forward(module, original)
    for name in state.pop("_guarded_methods", ()):
        state.pop(name, None)
    if recurse:
        for child in module.children():
            remove_hook_from_module(child, recurse=True)
    return module


def remove_hook_from_submodules(module: nn.Module) -> None:
    """Detach the hooks of a module and of everything in it.

    Args:
        module: The module.
    """
    remove_hook_from_module(module, recurse=True)


def _forward(link: _Link, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if link.after_cut is not None:
        return link.after_cut(*args, **kwargs)
    hook = module._hf_hook
    args, kwargs = hook.pre_forward(module, *args, **kwargs)
    if hook.no_grad:
        with torch.no_grad():
            output = module._old_forward(*args, **kwargs)
    else:
        output = module._old_forward(*args, **kwargs)
    return hook.post_forward(module, output)
