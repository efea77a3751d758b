"""Helpers for code that only some ranks run, shared by `Accelerator` and the state classes."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar

import numpy as np
import torch

from paceline._internal.core.attributes import FixedAttributes
from paceline._internal.core.errors import SettingError
from paceline._internal.core.nested import rebuild
from paceline._internal.runtime import process
from paceline._internal.runtime.distributed import world

Function = Callable[..., Any]


class RankHelpers(FixedAttributes):
    """Holds plain values only: transformers pickles a `PartialState` with its training arguments."""

    _fixed: ClassVar[Mapping[str, str]] = {
        "device": "Choose it before the script starts, with --gpu_ids, --cpu or ACCELERATE_TORCH_DEVICE.",
        "distributed_type": "It follows from the launch, and from the plugins that are passed to Accelerator().",
        "mixed_precision": "Pass Accelerator(mixed_precision=...).",
        **dict.fromkeys(
            ("num_processes", "process_index", "local_process_index"),
            "The launcher decides it: see paceline launch --num_processes.",
        ),
    }

    device: torch.device
    num_processes: int
    process_index: int
    local_process_index: int

    def _set_rank(self, joined: process.DistributedContext) -> None:
        info = joined.rank_info
        vars(self).update(
            device=joined.device, num_processes=info.size, process_index=info.rank, local_process_index=info.local_rank
        )

    @property
    def use_distributed(self) -> bool:
        """Whether there is more than one rank."""
        return self.num_processes > 1

    @property
    def is_main_process(self) -> bool:
        """True on the first rank of the job."""
        return self.process_index == 0

    @property
    def is_local_main_process(self) -> bool:
        """True on the first rank of each node."""
        return self.local_process_index == 0

    @property
    def is_last_process(self) -> bool:
        """True on the last rank of the job."""
        return self.process_index == self.num_processes - 1

    def wait_for_everyone(self) -> None:
        """Return when every rank has called this."""
        if self.use_distributed:
            world.wait_for_everyone()

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print once per node.

        Args:
            *args: What to print.
            **kwargs: The options of Python's `print`.
        """
        if self.is_local_main_process:
            builtins.print(*args, **kwargs)

    def main_process_first(self) -> AbstractContextManager[None]:
        """Run a block on the main process, and on the others when it has finished."""
        return self._in_two_turns(self.is_main_process)

    def local_main_process_first(self) -> AbstractContextManager[None]:
        """Run a block on each node's first rank, and on the others when those have finished."""
        return self._in_two_turns(self.is_local_main_process)

    def on_main_process(self, function: Function | None = None) -> Function:
        """Decorate a function so that it runs on rank 0, and returns `None` elsewhere.

        Args:
            function: The function to decorate.
        """
        return _only_if(self.is_main_process, function)

    def on_local_main_process(self, function: Function | None = None) -> Function:
        """Decorate a function so that it runs on each node's first rank only.

        Args:
            function: The function to decorate.
        """
        return _only_if(self.is_local_main_process, function)

    def on_last_process(self, function: Function) -> Function:
        """Decorate a function so that it runs on the last rank only.

        Args:
            function: The function to decorate.
        """
        return _only_if(self.is_last_process, function)

    def on_process(self, function: Function | None = None, process_index: int | None = None) -> Function:
        """Decorate a function so that it runs on one rank. A job of one rank always runs it.

        Args:
            function: The function to decorate.
            process_index: The rank that runs it.
        """
        if process_index is None:
            raise SettingError("on_process needs to know the rank. Write on_process(process_index=...).")
        return _only_if(not self.use_distributed or self.process_index == process_index, function)

    def on_local_process(self, function: Function | None = None, local_process_index: int | None = None) -> Function:
        """Decorate a function so that it runs on one rank of each node. A job of one rank always runs it.

        Args:
            function: The function to decorate.
            local_process_index: The local rank that runs it.
        """
        if local_process_index is None:
            raise SettingError("on_local_process needs to know the rank. Pass local_process_index=...")
        return _only_if(not self.use_distributed or self.local_process_index == local_process_index, function)

    @contextmanager
    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
        """Give each rank a consecutive part of the inputs, inside a `with` block.

        Args:
            inputs: A list, tuple, tensor, array or `datasets.Dataset`, or a dict of them.
            apply_padding: Shorter parts repeat the last item of `inputs` until all parts have one length.
        """
        yield _split(inputs, self.process_index, self.num_processes, apply_padding) if self.use_distributed else inputs

    @contextmanager
    def _in_two_turns(self, goes_first: bool) -> Iterator[None]:
        if not goes_first:
            self.wait_for_everyone()
        yield
        if goes_first:
            self.wait_for_everyone()


def _only_if(runs_here: bool, function: Function | None) -> Function:
    if function is None:
        return functools.partial(_only_if, runs_here)
    return function if runs_here else functools.wraps(function)(lambda *args, **kwargs: None)


def _has_items(value: object) -> bool:
    return isinstance(value, Sized) and not isinstance(value, (str, bytes, Mapping))


def _split(inputs: Any, rank: int, size: int, pad: bool) -> Any:
    if isinstance(inputs, Mapping):
        lengths = {key: len(value) for key, value in inputs.items() if _has_items(value)}
        if len(set(lengths.values())) > 1:
            raise SettingError(f"Cannot split a dict whose values differ in length ({lengths}). Make them equal.")
        return rebuild(inputs, [_split(value, rank, size, pad) for value in inputs.values()])
    if not _has_items(inputs):
        return inputs
    share, extra = divmod(len(inputs), size)
    start = rank * share + min(rank, extra)
    rows = list(range(start, start + share + (rank < extra)))
    if pad and extra and rank >= extra:
        rows.append(len(inputs) - 1)
    if isinstance(inputs, (torch.Tensor, np.ndarray)):
        return inputs[rows]
    if hasattr(inputs, "column_names"):
        return inputs.select(rows)
    items = [inputs[row] for row in rows]
    return tuple(items) if isinstance(inputs, tuple) else items
