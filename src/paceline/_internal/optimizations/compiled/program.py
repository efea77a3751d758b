"""The compiled program that a model's blocks share, and falling back from it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from paceline._internal.core.forward_wrappers import Forward
from paceline._internal.core.torch_private import compiler
from paceline._internal.optimizations.compiled.blocks import Block
from paceline._internal.optimizations.compiled.call import Call, Shapes
from paceline._internal.optimizations.trial.comparison import describe

BACKEND = "inductor"
MOST_GRAPHS = 24
NOT_RUN: Any = object()
# Takes a traced graph, its compiled form and the arguments of their first call. It tells how they disagree, if they do.
Check = Callable[[Forward, Forward, Sequence[Any]], str | None]


class _CompiledOnlyError(Exception):
    """Ends a call whose arguments have no values."""


class _DisagreementError(Exception):
    """Ends each call of a graph that has failed its check."""


class Program:
    """A block is one graph, so a failure to compile comes before anything has run, and the plain code can take over.

    Attributes:
        failure: Why nothing more is compiled. The graphs so far stay in use, since a recomputation may need them.
    """

    def __init__(self, is_dynamic: bool, options: dict[str, Any], check: Check) -> None:
        _keep_cache_between_runs()
        self.failure: str | None = None
        self.graphs, self._check = 0, check
        # Otherwise inductor would draw other random numbers than the plain code does.
        self._options = options | {"fallback_random": True}
        self._compiled = torch.compile(_run, backend=self._compile, dynamic=is_dynamic, fullgraph=True)
        self._settings = compiler.tracing_settings()
        self._kinds: set[object] = set()
        self._may_run, self._has_run = True, False

    def run(self, block: Block, forward: Forward, call: Call, example: Shapes) -> Any:
        """The block's outputs, or `NOT_RUN`. A new graph is tuned for the sizes of `example`."""
        is_new = call.shapes not in block.compiled_calls
        if is_new and self.failure:
            return NOT_RUN
        with self._settings():
            if is_new:
                self._compile_for(example, block, forward, call)
            self._has_run = False
            try:
                outputs = self._compiled(forward, *call.arguments)
            except Exception as error:
                if self._has_run:  # Such as the end of a recomputation, or a lack of memory.
                    raise
                block.compiled_calls.discard(call.shapes)
                self.failure = self.failure or _reason(error)
                return NOT_RUN
        block.compiled_calls.add(call.shapes)
        return outputs

    def _compile_for(self, example: Shapes, block: Block, forward: Forward, call: Call) -> None:
        """The first sizes that a graph sees decide the order of its sums. All ranks and resumed runs use the same."""
        kind = block.place, call.kind()
        if kind not in self._kinds and call.shapes != example:
            self._may_run = False
            try:
                with contextlib.suppress(Exception):  # If these sizes do not fit together, the real ones serve.
                    self._compiled(forward, *call.resized(example))
            finally:
                self._may_run = True
        self._kinds.add(kind)

    def _compile(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Forward:
        if self.graphs >= MOST_GRAPHS:
            raise NotImplementedError(f"the blocks need more than {MOST_GRAPHS} different graphs")
        compiled = compiler.compile_graph(BACKEND, graph, inputs, self._options)
        self.graphs += 1
        findings: list[str | None] = []

        def run(*tensors: Any) -> Any:
            if not self._may_run:
                raise _CompiledOnlyError
            if not findings:
                findings.append(self._check(graph, compiled, tensors))
            if findings[0]:
                raise _DisagreementError(findings[0])
            self._has_run = True
            return compiled(*tensors)

        return run


def _run(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


def _reason(error: BaseException) -> str:
    if isinstance(error, _DisagreementError):
        return f"a new graph has failed its check, since {error}"
    while inner := getattr(error, "inner_exception", None):
        error = inner
    return f"compiling failed with {describe(error)}"


def _keep_cache_between_runs() -> None:
    """Inductor's own folder is a temporary one, which a restart or a job scheduler empties."""
    default = os.path.abspath(compiler.temporary_cache_folder())
    if os.path.abspath(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or default) == default:
        with contextlib.suppress(OSError, RuntimeError):  # There may be no home folder to write to.
            folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "paceline" / "inductor"
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
