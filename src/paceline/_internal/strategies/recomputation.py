"""Running a block again in the backward pass, in place of keeping its activations.

The second run starts from the state that the first one found, and what it changes is thrown away. So a norm's running
statistics move once, dropout draws the same numbers, and a key-value cache gets each key once.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from paceline._internal.core.errors import UnsupportedError
from paceline._internal.core.forward_wrappers import Forward
from paceline._internal.core.torch_private.module import buffer_table, parameter_table, submodule_table
from paceline._internal.core.torch_private.optimizer import version_of
from paceline._internal.runtime import rng

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def run_recomputed(
    block: nn.Module,
    forward: Forward,
    arguments: Arguments,
    offloads: bool,
    run_again: Callable[[Callable[[], Any]], Any] = lambda run: run(),
) -> Any:
    """Call `forward`, which is the block's. With `offloads`, its inputs wait for the backward pass on the CPU."""
    args, kwargs = arguments
    given: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
    tensors = {key: each for key, each in given.items() if isinstance(each, Tensor)}
    # Masks and positions are shared by all blocks, so it would gain nothing to offload them.
    saved = [key for key, each in tensors.items() if each.requires_grad]
    seen: list[Tensor] = []
    others = _copy({key: each for key, each in given.items() if key not in saved}, seen.append)
    versions = [version_of(each) for each in seen]
    state = _State(block, next((each.device for each in tensors.values() if not each.is_cpu), None))
    first, count = [arguments], len(args)

    def run(*inputs: Tensor) -> Any:
        if first:
            args, kwargs = first.pop()
            return forward(*args, **kwargs)
        if versions != [version_of(each) for each in seen]:
            raise UnsupportedError(
                f"{type(block).__name__} cannot be recomputed, because one of its inputs has been changed in place. "
                "If that is a cache, pass use_cache=False."
            )
        values = _copy(others) | dict(zip(saved, inputs, strict=True))
        positional = [values.pop(index) for index in range(count)]
        with state.revisited():
            return run_again(lambda: forward(*positional, **values))

    with _saving(offloads):
        return checkpoint(run, *(given[key] for key in saved), use_reentrant=False, preserve_rng_state=False)


def run_recomputed_in_graph(forward: Forward, arguments: Arguments, offloads: bool) -> Any:
    """The same for torch's compiler, which cannot follow a change of state. An empty cache is left out."""
    args, kwargs = arguments
    if any(each.get_seq_length() for each in (*args, *kwargs.values()) if hasattr(each, "get_seq_length")):
        return forward(*args, **kwargs)
    args = tuple(None if hasattr(each, "get_seq_length") else each for each in args)
    kwargs = {name: None if hasattr(each, "get_seq_length") else each for name, each in kwargs.items()}
    with _saving(offloads):
        return checkpoint(lambda *inputs: forward(*inputs, **kwargs), *args, use_reentrant=False)


def _saving(offloads: bool) -> contextlib.AbstractContextManager[Any]:
    pins = torch.accelerator.is_available()
    return torch.autograd.graph.save_on_cpu(pin_memory=pins) if offloads else contextlib.nullcontext()


def _copy(value: Any, note: Callable[[Tensor], None] = lambda _: None) -> Any:
    """Of lists, dicts and transformers' caches, which a block may add to. The tensors in them are shared."""
    if isinstance(value, Tensor):
        if not value.is_inference():
            note(value)
    elif type(value) in (list, tuple):
        return type(value)(_copy(each, note) for each in value)
    elif type(value) is dict:
        return {key: _copy(each, note) for key, each in value.items()}
    elif hasattr(type(value), "get_seq_length") or type(value).__module__ == "transformers.cache_utils":
        value = copy.copy(value)
        vars(value).update(_copy(vars(value), note))
    return value


class _State:
    """A block's attributes and buffers, and the random generators, as they are now."""

    def __init__(self, block: nn.Module, device: torch.device | None) -> None:
        self._device, self._random = device, rng.capture(device)
        self._modules = {module: _attributes(module, vars(module)) for module in block.modules()}
        self._buffers = {module: _cloned(buffer_table(module)) for module in self._modules}
        values = itertools.chain.from_iterable(each.values() for each in self._modules.values())
        self._generators = {each: each.get_state() for each in values if type(each) is torch.Generator}

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            undo.enter_context(rng.preserved(self._device))
            rng.restore(self._random, self._device)
            for generator, state in self._generators.items():
                undo.callback(generator.set_state, generator.get_state())
                generator.set_state(state)
            for module, attributes in self._modules.items():
                for table, content in (
                    (vars(module), _attributes(module, attributes)),
                    (buffer_table(module), _cloned(self._buffers[module])),
                ):
                    undo.callback(_refill, table, dict(table))
                    _refill(table, content)
            yield


def _attributes(module: nn.Module, attributes: dict[str, Any]) -> dict[str, Any]:
    """FSDP and ZeRO put the gathered weights into the live tables."""
    live = {id(table(module)) for table in (parameter_table, buffer_table, submodule_table)}
    return {
        name: each.copy() if type(each) in (list, dict, set) and id(each) not in live else each
        for name, each in attributes.items()
    }


def _cloned(buffers: dict[str, Any]) -> dict[str, Any]:
    """Masks can be large, and never change."""
    return {
        name: each.clone() if type(each) is Tensor and each.dtype != torch.bool else each
        for name, each in buffers.items()
    }


def _refill(table: dict[str, Any], content: dict[str, Any]) -> None:
    table.update(content)
    for name in table.keys() - content.keys():
        del table[name]
