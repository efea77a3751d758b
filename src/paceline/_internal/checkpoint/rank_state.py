"""What each rank saves for itself: its random generators, its loaders' positions and the step counts."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch

from paceline._internal.checkpoint.dataloader_state import ResumePoint
from paceline._internal.checkpoint.training_state import TrainingState
from paceline._internal.data.loader_state import for_another_rank
from paceline._internal.runtime import process, rng
from paceline._internal.runtime.devices import device_module

# Accelerate reads the keys beside this one, and passes over it.
_OWN = "paceline"


def capture(run: TrainingState) -> dict[str, Any]:
    loop, device = run.loop, run.loop.strategy.process.device
    own = {
        "steps": loop.steps,
        "division": _sharding(run),
        "loaders": run.positions.capture(),
        "loader_seed": run.seeds().base,
        **loop.policy.state_dict(),
        **run.access.get_rank_state(loop.prepared.models),
        "weight_reference": None if loop.weighting.reference is None else loop.weighting.reference.cpu(),
    }
    module = _generator_module(device)
    if module is not None:
        own["device_generator"] = device.type, module.get_rng_state(device)
    return {"step": loop.policy.count, **capture_generators(device), _OWN: own}


def capture_generators(device: torch.device) -> dict[str, Any]:
    """Under Accelerate's keys."""
    state = {
        "random_state": random.getstate(),
        "numpy_random_seed": np.random.get_state(),
        "torch_manual_seed": torch.get_rng_state(),
    }
    module = _generator_module(device)
    if hasattr(module, "get_rng_state_all"):
        state[f"torch_{device.type}_manual_seed"] = module.get_rng_state_all()
    return state


def borrowed(state: dict[str, Any]) -> dict[str, Any]:
    """What a rank without a file can use of another's. With its generators, the two would draw the same noise."""
    shared = {name: state[name] for name in ("step", _OWN) if name in state}
    if own_part(state).get("division", {}).get("global_batch_size") and not rng.seed_offset():
        shared = state  # Batches are seeded afresh, and what is drawn outside them must be equal on all ranks.
    for record in own_part(state).get("loaders", ()):
        record["state"] = for_another_rank(record["state"])
    return shared


def own_part(state: dict[str, Any]) -> dict[str, Any]:
    """What only Paceline writes. It is empty in a checkpoint of Accelerate's."""
    own: dict[str, Any] = state.get(_OWN, {})
    return own


def restore(run: TrainingState, state: dict[str, Any], position: bool) -> ResumePoint:
    loop, own = run.loop, state.get(_OWN)
    loop.policy.restart(state.get("step", 0))
    epoch = 0
    if own is not None:
        loop.steps = own["steps"]
        run.seeds().base = own["loader_seed"]
        loop.policy.load_state_dict(own)
        reference = own["weight_reference"]
        loop.weighting.reference = None if reference is None else reference.to(loop.strategy.process.device)
        epoch = run.positions.restore(own["loaders"], position)
        if position:
            _warn_of_changes(own["division"], _sharding(run), run)
    elif position:
        loop.steps = 0
    if "random_state" in state:
        restore_generators(state, loop.strategy.process.device)
    return ResumePoint(epoch, loop.steps)


def _sharding(run: TrainingState) -> dict[str, Any]:
    loop = run.loop
    return {"processes": loop.strategy.data_group.size, "global_batch_size": loop.global_batch_size.value}


def _warn_of_changes(saved: dict[str, Any], now: dict[str, Any], run: TrainingState) -> None:
    if saved["global_batch_size"] != now["global_batch_size"]:
        process.warn(
            f"The checkpoint was saved with global_batch_size={saved['global_batch_size']}, and now it is "
            f"{now['global_batch_size']}. Steps will hold other samples than in an unbroken run, and some may be "
            "repeated or missed in this epoch. Use the earlier value to continue exactly."
        )
    elif now["global_batch_size"] is None and saved["processes"] != now["processes"]:
        affects_schedule = any(getattr(each, "advances_per_step", 1) > 1 for each in run.loop.prepared.schedulers)
        affects_schedule |= bool(run.loop.prepared.schedulers) and now["processes"] == 1
        process.warn(
            f"The checkpoint was saved on {saved['processes']} processes, and now there are {now['processes']}. The "
            "result will differ from an unbroken run's: the samples in a step, the steps in an epoch, dropout and "
            f"other random draws{', the pace of the learning-rate schedule' * affects_schedule}, and perhaps the order "
            "of this epoch, which repeats or misses samples. Set global_batch_size from the start to make them the "
            "same."
        )


def _generator_module(device: torch.device) -> Any:
    module = None if device.type == "cpu" else device_module(device)
    return module if hasattr(module, "get_rng_state") else None


def restore_generators(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["random_state"])
    np.random.set_state(state["numpy_random_seed"])
    torch.set_rng_state(state["torch_manual_seed"])
    module = _generator_module(device)
    if module is None:
        return
    kind, saved = own_part(state).get("device_generator", (None, None))
    of_all_devices = state.get(f"torch_{device.type}_manual_seed")
    if kind == device.type:
        module.set_rng_state(saved, device)
    elif of_all_devices:
        module.set_rng_state(of_all_devices[(device.index or 0) % len(of_all_devices)], device)
