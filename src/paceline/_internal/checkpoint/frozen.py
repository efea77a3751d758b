"""`save_trainable_only`: leaving out the weights that a script builds again by itself, and checking that it has.

A weight is left out if it is frozen, and is still what it was before the first step or load. So one that was trained
and then frozen is saved, and so is a frozen teacher that the script updates by hand.
"""

from __future__ import annotations

import itertools
import json
import math
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from paceline._internal.checkpoint.errors import ModelMismatchError, all_ranks_succeed, run_on_all_ranks
from paceline._internal.checkpoint.fingerprint import MODULUS, fingerprint
from paceline._internal.checkpoint.training_state import TrainingState
from paceline._internal.loop.callbacks.registry import InternalCallback
from paceline._internal.loop.coordinator import StepCoordinator
from paceline._internal.runtime import process
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.strategies.state.access import StateAccess
from paceline._internal.strategies.state.model_tensors import bare, live_tensors, reshard
from paceline._internal.strategies.unwrap import without_compile_prefix

FILE = "paceline_frozen.json"
TRAINER_WEIGHTS = "trainable_weights"
_MOST_SMALL_BYTES, _MOST_SMALL_SHARE = 4 << 20, 0.01

# By name, the `shape` and the `fingerprint` of each weight of one model that a checkpoint lacks.
LeftOut = dict[str, dict[str, Any]]


class _Shard(NamedTuple):
    """`place` is equal on the ranks that hold the same shard."""

    shape: tuple[int, ...]
    itemsize: int
    place: tuple[int, ...]
    fingerprint: int


# It outlasts `free_memory` and the Accelerator, since a second stage may freeze what the first has trained.
_at_start: weakref.WeakKeyDictionary[nn.Module, dict[str, _Shard]] = weakref.WeakKeyDictionary()
# The names that this run's earlier checkpoints lack, and that have not changed since.
_lacking: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


class StartingWeights(InternalCallback):
    """Notes each model's frozen weights before its first step."""

    def __init__(self, loop: StepCoordinator) -> None:
        self._loop = loop

    def before_optimizer_step(self) -> None:
        note_start(self._loop.strategy.state, self._loop.prepared.models)


def note_start(access: StateAccess, models: Iterable[nn.Module]) -> None:
    """Only the first call for a model counts. It needs no other rank."""
    for module in map(bare, models):
        if module not in _at_start:
            _at_start[module] = _shards(access, _weights(module, frozen_only=True))


def left_out(access: StateAccess, model: nn.Module, group: Group) -> LeftOut:
    """What a checkpoint can do without. All ranks call, and get the same answer."""
    module, start = bare(model), _at_start.get(bare(model), {})

    def compare() -> dict[str, _Shard | None]:
        frozen = _weights(module, frozen_only=True)
        now = _shards(access, {name: each for name, each in frozen.items() if name in start})
        return {name: now[name] if name in now and now[name] == start[name] else None for name in frozen}

    reports = run_on_all_ranks(group, "save_state (frozen weights)", compare)
    by_name = {name: [report.get(name) for report in reports] for name in reports[0]}
    unchanged = {name: list(filter(None, shards)) for name, shards in by_name.items() if None not in shards}
    absent = _worth_leaving_out(unchanged, len(by_name), access.layout_of(model) == "engine")
    if changed := sorted(_lacking.get(module, set()) - unchanged.keys()):
        process.warn(
            f"{changed[0]} was frozen, so save_trainable_only has left it out of earlier checkpoints. Now that it "
            "changes, this run cannot go back to those, as load_best_model_at_end may. They still load into a model "
            "that is built afresh."
        )
    _lacking[module] = _lacking.get(module, set()).difference(changed) | absent.keys()
    return absent


def _worth_leaving_out(unchanged: Mapping[str, list[_Shard]], frozen: int, is_engine: bool) -> LeftOut:
    if is_engine:  # It leaves out all frozen weights or none.
        return {name: _joined(each) for name, each in unchanged.items()} if len(unchanged) == frozen else {}
    # The smallest stay, since a head that is frozen at its random start, as PEFT leaves one, cannot be built again.
    sizes = {name: max(math.prod(each.shape) * each.itemsize for each in shards) for name, shards in unchanged.items()}
    room = min(_MOST_SMALL_BYTES, _MOST_SMALL_SHARE * sum(sizes.values()))
    names = sorted(sizes, key=sizes.__getitem__)
    totals = itertools.accumulate(sizes[name] for name in names)
    return {name: _joined(unchanged[name]) for name, total in zip(names, totals, strict=True) if total > room}


def left_out_of_all(run: TrainingState, group: Group) -> dict[int, LeftOut]:
    """By the model's number. Models may share an engine, so all that engines train must do alike."""
    found = {index: left_out(run.access, model, group) for index, model in enumerate(run.loop.prepared.models)}
    engines = run.models("engine")
    trained = {each for optimizer in run.loop.prepared.optimizers for each in optimizer.parameters()}
    training = [index for index, model in engines.items() if not trained.isdisjoint(model.parameters())]
    all_can = all(found[index] or not _weights(bare(engines[index]), frozen_only=True) for index in training)
    return {index: each for index, each in found.items() if index not in engines or (all_can and index in training)}


@contextmanager
def hidden(models: Mapping[int, nn.Module], by_model: Mapping[int, LeftOut]) -> Iterator[None]:
    """In this block, the models' state dicts lack those weights. DeepSpeed would keep the second name of a tied one."""

    def hide(names: LeftOut, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        for name in names:
            state.pop(prefix + name, None)

    with ExitStack() as stack:
        for index, model in models.items():
            if names := by_model.get(index):
                stack.enter_context(bare(model).register_state_dict_post_hook(partial(hide, names)))
        yield


def verify(access: StateAccess, model: nn.Module, saved: LeftOut, group: Group, origin: object, strict: bool) -> None:
    """Compare the model with the one that the checkpoint was saved from. All ranks call."""

    def read() -> dict[str, _Shard]:
        weights = _weights(bare(model), frozen_only=False)
        return _shards(access, {name: weights[name] for name in saved if name in weights})

    reports, faults = run_on_all_ranks(group, "load_state (frozen weights)", read), []
    start, own = _at_start.get(bare(model), {}), reports[group.rank]
    for name, expected in saved.items():
        shards = [report[name] for report in reports if name in report]
        if len(shards) < len(reports):
            faults.append(f"{name} is missing or has no values")
        elif _joined(shards) != expected or len(set(shards)) > len({(each.shape, each.place) for each in shards}):
            faults.append(f"{name} differs")
    if not faults:
        return
    message = (
        f"{origin} was saved with save_trainable_only, and this model lacks the frozen weights that it was saved with: "
        f"{'; '.join(faults[:3])}{f'; and {len(faults) - 3} more' * (len(faults) > 3)}."
    )
    if strict and group.any(any(own[name] != start[name] for name in own.keys() & start.keys())):
        raise ModelMismatchError(
            f"{message} This run has changed such weights since its start, as unfreezing a layer does, and their "
            "earlier values are in no checkpoint. Build the model afresh, and load the checkpoint into that."
        )
    if strict:
        raise ModelMismatchError(
            f"{message} Before loading, give the model the same base weights, in the same dtype and quantisation, and "
            "from the same seed if they are random. In a loop of your own, load_state(..., strict=False) loads in "
            "spite of the difference."
        )
    process.warn(f"{message} They stay as they are.")


def without(state: Mapping[str, Any], names: Iterable[str]) -> Any:
    """A copy of a state dict, which keeps its modules' versions."""
    rest = without_compile_prefix(state)
    for name in names:
        rest.pop(name, None)
    return rest


def to_bytes(by_model: Mapping[int, LeftOut]) -> bytes:
    return json.dumps({"models": by_model}, separators=(",", ":")).encode() + b"\n"


def read(folder: Path, group: Group) -> dict[int, LeftOut]:
    """The main process reads for all."""
    file = folder / FILE

    def content() -> dict[str, LeftOut]:
        return dict(json.loads(file.read_bytes())["models"]) if group.rank == 0 and file.is_file() else {}

    models = group.broadcast_object(all_ranks_succeed(group, "load_state (frozen weights)", content))
    return {int(index): each for index, each in models.items()}


def _weights(module: nn.Module, frozen_only: bool) -> dict[str, Any]:
    """Tied ones come under each name."""
    reshard(module)
    named = without_compile_prefix(dict(module.named_parameters(remove_duplicate=False)))
    named = {name: each for name, each in named.items() if not (frozen_only and each.requires_grad)}
    # bitsandbytes saves a weight's scales as `weight.absmax` and the like.
    quantized = tuple(f"{name}." for name, each in named.items() if getattr(each, "quant_state", None) is not None)
    scales = live_tensors(module).items() if quantized else ()
    return named | {name: each for name, each in scales if name.startswith(quantized)}


@torch.no_grad()
def _shards(access: StateAccess, weights: Mapping[str, Any]) -> dict[str, _Shard]:
    """Of those that have plain values. The host waits only once all are queued."""
    queued = {}
    for name, weight in weights.items():
        if not weight.is_meta and not nn.parameter.is_lazy(weight):
            part = access.part_of(weight)
            block, starts = part.block()
            if type(block) is torch.Tensor and block.layout == torch.strided and not block.is_quantized:
                queued[name] = part.shape, block.itemsize, part.place, fingerprint(block, starts)
    return {name: _Shard(*about, int(total)) for name, (*about, total) in queued.items()}  # type: ignore[call-arg, arg-type]


def _joined(shards: list[_Shard]) -> dict[str, Any]:
    """A pipeline's other stages have an empty tensor in a weight's place."""
    total = sum({(each.shape, each.place): each.fingerprint for each in shards}.values())
    return {
        "shape": list(max((each.shape for each in shards), key=math.prod)),
        "fingerprint": f"{total % MODULUS:016x}",
    }
