"""Collecting a run's state on the training thread, and writing it on any."""

from __future__ import annotations

import io
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from paceline._internal.checkpoint import dcp, frozen, names, rank_state, serialization
from paceline._internal.checkpoint.errors import all_ranks_succeed, run_on_all_ranks
from paceline._internal.checkpoint.staging import Stager
from paceline._internal.checkpoint.training_state import TrainingState
from paceline._internal.checkpoint.transaction import Transaction
from paceline._internal.core.errors import UnsupportedError
from paceline._internal.runtime import process
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.strategies.unwrap import extract_model_from_parallel


@dataclass
class Contents:
    """What this rank writes, by file or folder name.

    Attributes:
        states: Still to be serialised.
        finished: Small files, serialised already.
        plans: For each sharded folder, how its `parts` fit into the whole.
    """

    step: int
    states: dict[str, Any] = field(default_factory=dict)
    finished: dict[str, bytes] = field(default_factory=dict)
    plans: dict[str, Any] = field(default_factory=dict)
    parts: dict[str, list[torch.Tensor]] = field(default_factory=dict)
    stager: Stager | None = None

    def detach(self, stager: Stager) -> None:
        """Stop sharing memory with the run."""
        self.states, self.parts = stager.take((self.states, self.parts))
        self.stager = stager

    def write(self, transaction: Transaction, group: Group, afterwards: Callable[[], None]) -> None:
        with transaction.discarded_on_error():
            if self.stager is not None:
                transaction.run(group, "copy", self.stager.wait)
            for folder, plan in self.plans.items():
                path, parts = transaction.staged / folder, self.parts[folder]
                transaction.run(group, "shards", lambda: dcp.write(path, plan, parts, group))  # noqa: B023
            transaction.run(group, "write", lambda: self._write_files(transaction))
            transaction.commit(group, self.step, afterwards)

    def _write_files(self, transaction: Transaction) -> None:
        for name, data in self.finished.items():
            transaction.path_for(name).write_bytes(data)
        for name, state in self.states.items():
            save = serialization.save_safetensors if name.endswith(".safetensors") else serialization.save_pickled
            save(state, transaction.path_for(name))


class Collector:
    """The ranks of `group` collect together."""

    def __init__(self, run: TrainingState, group: Group, transaction: Transaction, safe_serialization: bool) -> None:
        self._group = group
        self._run, self._transaction, self._safe_serialization = run, transaction, safe_serialization
        self._contents = Contents(run.loop.steps)
        self._left_out: dict[int, frozen.LeftOut] = {}

    def collect(self, engine_options: dict[str, Any], trainable_only: bool = False) -> Contents:
        run, transaction = self._run, self._transaction
        self._left_out = frozen.left_out_of_all(run, self._group) if trainable_only else {}
        engines = run.models("engine")
        if engines or run.models("dtensor") or any(map(run.access.is_sharded, run.optimizers())):
            transaction.require_room_for_shards()
        if engine_options and not engines:
            process.warn(f"save_state does not use {', '.join(engine_options)}: such options are for DeepSpeed.")
        weights = [run.access.get_model_state(model) for model in run.replicated_models()]
        given = dict(zip(run.models("replicated"), weights, strict=True))
        if run.save_hooks:
            run_on_all_ranks(self._group, "save_state (hooks)", lambda: self._call_hooks(weights))
            transaction.run(self._group, "beside", transaction.deliver_files_beside)
        for index, state in given.items():
            # Hooks get whole state dicts, and may take some over.
            is_saved, unchanged = any(state is each for each in weights), self._left_out.get(index, {})
            self._left_out[index] = {name: unchanged[name] for name in unchanged if is_saved and name in state}
            for name in self._left_out[index]:
                del state[name]
        if any(map(self._left_out.get, engines)):
            engine_options = engine_options | {"exclude_frozen_parameters": True}
        for index, model in engines.items():
            # An engine may communicate, so it begins only if the step before has succeeded everywhere.
            folder = transaction.staged / names.engine(index)
            transaction.run(self._group, "engine", partial(folder.mkdir, exist_ok=True))
            with frozen.hidden(engines, self._left_out):
                transaction.run(self._group, "engine", partial(run.access.save_engine, model, folder, **engine_options))
        own = all_ranks_succeed(self._group, "save_state (collect)", lambda: self._collect(weights))
        by_rank = {self._group.rank: own}
        if transaction.is_scattered:
            # Every copy gets them all, so that it is enough for any node.
            of_all_ranks = self._group.all_gather_object("save_state (processes)", own)
            by_rank = dict(enumerate(of_all_ranks)) if transaction.is_writer else {}
        self._contents.finished.update({names.rank_state_file(rank): data for rank, data in by_rank.items()})
        return self._contents

    def _call_hooks(self, weights: list[dict[str, Any]]) -> None:
        models = [extract_model_from_parallel(model) for model in self._run.loop.prepared.models]
        for hook in list(self._run.save_hooks.values()):
            hook(models, weights, str(self._transaction.staged))

    def _collect(self, weights: list[dict[str, Any]]) -> bytes:
        """Returns the content of this rank's own file."""
        run = self._run
        for index, model in run.models("dtensor").items():
            state = frozen.without(run.access.get_model_state(model), self._left_out.get(index, ()))
            self._add_sharded(names.sharded_model(index), "model", state)
        if self._transaction.is_writer and any(self._left_out.values()):
            self._contents.finished[frozen.FILE] = frozen.to_bytes(self._left_out)
        for index, optimizer in enumerate(run.optimizers()):
            state, outline = run.access.get_optimizer_state(optimizer, self._group, self._transaction.writers)
            if outline is None:
                self._add(names.optimizer(index), state)
            else:
                self._add_sharded(names.sharded(names.optimizer(index)), "state", state, outline)
        for index, scheduler in enumerate(run.loop.prepared.schedulers):
            self._add(names.scheduler(index), scheduler.state_dict())
        for index, each in enumerate(run.custom):
            self._add(names.custom(index), run.access.get_object_state(each))
        for name, callback in run.loop.callbacks.with_state().items():
            self._add(names.callback(name), run.access.get_object_state(callback))
        if run.scaler is not None:
            self._add(names.SCALER, run.scaler.state_dict())
        for index, state in run.numbered(weights).items():
            self._add_weights(index, state)
        return _serialised(rank_state.capture(run))

    def _add_weights(self, index: int, state: dict[str, Any]) -> None:
        require_materialised(state)
        if self._safe_serialization and serialization.unfit_for_safetensors(state) is None:
            self._add(names.safe_model(index), serialization.without_aliases(state))
        else:
            self._add(names.pickled_model(index), state)

    def _add(self, name: str, state: Any) -> None:
        if dcp.is_sharded(state):
            self._add_sharded(names.sharded(name), "state", state)
        elif self._transaction.is_writer:
            self._contents.states[name] = state

    def _add_sharded(self, folder: str, root: str, state: Any, outline: Any = None) -> None:
        """`outline` describes the whole, if `state` lacks tensors that other ranks write."""
        self._transaction.require_room_for_shards()
        structure, self._contents.plans[folder], self._contents.parts[folder] = dcp.split(root, state)
        if self._transaction.is_writer:
            whole = structure if outline is None else outline
            self._contents.finished[f"{folder}/{names.STRUCTURE}"] = _serialised(whole)


def require_materialised(state: dict[str, Any]) -> None:
    for name, value in state.items():
        if isinstance(value, torch.Tensor) and value.is_meta:
            raise UnsupportedError(
                f"{name} is on the meta device, so it has no values to save. Load the model's weights first."
            )


def _serialised(state: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()
