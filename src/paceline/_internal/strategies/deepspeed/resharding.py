"""Loading state that any layout has saved into an engine's partitions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from paceline._internal.core.errors import SettingError
from paceline._internal.optim.state import has_torchs_step
from paceline._internal.runtime.process import warn
from paceline._internal.strategies.deepspeed.partitions import Partition, partitions_of
from paceline._internal.strategies.state.access import KERNEL_OPTIONS
from paceline._internal.strategies.state.saved import Address, SavedState


@contextmanager
def changing_weights(engine: Any) -> Iterator[None]:
    """Stage 3 keeps small weights gathered, and those copies would go stale."""
    optimizer = getattr(engine, "optimizer", None)
    getattr(optimizer, "checkpoint_event_prologue", lambda: None)()
    yield
    getattr(optimizer, "checkpoint_event_epilogue", lambda: None)()


@torch.no_grad()
def set_master_weights(engine: Any, saved: SavedState, sources: Mapping[torch.Tensor, str]) -> None:
    """The next step would otherwise put the old weights back. They get the file's full precision."""
    for partition in partitions_of(engine):
        for fragment in partition.fragments:
            if fragment.parameter in sources and partition.master is not fragment.parameter:
                _read_into(partition.master, fragment, saved, (sources[fragment.parameter],))


def check_optimizer_state(engine: Any, groups: Sequence[Sequence[Any]], saved: SavedState) -> None:
    """`groups` has the parameters as the script gave them to the optimizer, which is how `saved` numbers them."""
    partitions_of(engine)
    for parameter, key in _keys(groups, saved).items():
        shape = tuple(getattr(parameter, "ds_shape", parameter.shape))
        for name, value in saved.outline["state"].get(key, {}).items():
            if _is_elementwise(name, value, shape) and (value.shape != shape or not value.is_floating_point()):
                raise SettingError(
                    f"{saved.source} has a {name} of {tuple(value.shape)} {value.dtype} for a parameter of {shape}. "
                    "DeepSpeed flattens the weights, so it takes only a floating-point value for each element. Nothing "
                    "was loaded. Build the optimizer as the run that saved it did, or resume without DeepSpeed."
                )


@torch.no_grad()
def set_optimizer_state(engine: Any, groups: Sequence[Sequence[Any]], saved: SavedState) -> None:
    keys, states = _keys(groups, saved), saved.outline["state"]
    options = [each for each, given in zip(saved.read_at(("param_groups",)), groups, strict=True) if given]
    for group, theirs in zip(engine.optimizer.param_groups, options, strict=True):
        group.update({key: theirs[key] for key in theirs.keys() - {"params", "param_names", *KERNEL_OPTIONS}})
    stepped = [[each for each in group if states.get(keys[each])] for group in groups if group]
    if _counts_differ(saved, [[keys[each] for each in group] for group in stepped]) and _is_flat(engine):
        warn(
            f"The parameters in {saved.source} have taken different numbers of steps, and DeepSpeed keeps one count "
            "for a group. It goes on from the highest, so the result differs from an unbroken run's."
        )
    for partition in partitions_of(engine):
        own = [each.parameter for each in partition.fragments if states.get(keys[each.parameter])]
        members = stepped[partition.group] if _is_flat(engine) else own
        partition.optimizer.state.pop(partition.master, None)
        if members:
            state = _scalars(partition, saved, [keys[each] for each in members])
            for name in states[keys[members[0]]].keys() - state.keys():
                state[name] = torch.zeros_like(partition.master)
                for fragment in partition.fragments:
                    if name in states.get(keys[fragment.parameter], ()):
                        _read_into(state[name], fragment, saved, ("state", keys[fragment.parameter], name))
            partition.optimizer.state[partition.master] = state
    if hasattr(engine.optimizer, "_hp_optimizer_states_linked"):  # Its views of the state lead to the old tensors.
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()


def _keys(groups: Sequence[Sequence[Any]], saved: SavedState) -> dict[Any, Any]:
    keys = (key for group in saved.outline["param_groups"] for key in group["params"])
    return dict(zip((each for group in groups for each in group), keys, strict=True))


def _is_flat(engine: Any) -> bool:
    return engine.zero_optimization() or any(
        hasattr(engine.optimizer, each) for each in ("fp32_groups_flat", "fp32_groups_flat_partition")
    )


def _is_elementwise(name: str, value: Any, shape: Sequence[int]) -> bool:
    return isinstance(value, torch.Tensor) and name != "step" and (value.ndim > 0 or not shape)


def _counts_differ(saved: SavedState, groups: list[list[Any]]) -> bool:
    return any(len(set(_steps(saved, keys))) > 1 for keys in groups)


def _steps(saved: SavedState, keys: list[Any]) -> list[int]:
    counted = {
        key: {"step": saved.outline["state"][key]["step"]} for key in keys if "step" in saved.outline["state"][key]
    }
    return [int(each["step"]) for each in saved.read_part({"state": counted})["state"].values()]


def _scalars(partition: Partition, saved: SavedState, keys: list[Any]) -> dict[str, Any]:
    """What the master has once, in the form that its optimizer counts in."""
    states = saved.outline["state"]
    key = max(keys, key=lambda each: max((getattr(value, "ndim", 0) for value in states[each].values()), default=0))
    has_shape = any(getattr(value, "ndim", 0) for value in states[key].values())
    names = [name for name, value in states[key].items() if not _is_elementwise(name, value, [1] * has_shape)]
    scalars = {name: saved.read_at(("state", key, name)) for name in names}
    if "step" in scalars:
        scalars["step"] = step = max(_steps(saved, keys))
        if has_torchs_step(partition.optimizer):
            group = partition.optimizer.param_groups[partition.group]
            device = partition.master.device if group.get("fused") or group.get("capturable") else "cpu"
            scalars["step"] = torch.tensor(float(step), device=device)
    return {name: each.clone() if isinstance(each, torch.Tensor) else each for name, each in scalars.items()}


def _read_into(target: torch.Tensor, fragment: Any, saved: SavedState, address: Address) -> None:
    values = saved.read_flat(address, fragment.start, fragment.start + fragment.numel)
    if target.ndim == 1:
        target[fragment.offset : fragment.offset + fragment.numel] = values
    else:
        target.copy_(values.view(target.shape))
