"""Seeding, copying and synchronising the random generators of Python, NumPy and torch."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from paceline._internal.core.enums import RNGType
from paceline._internal.core.errors import SettingError
from paceline._internal.runtime import process, xla
from paceline._internal.runtime.devices import accelerator_type, device_module
from paceline._internal.runtime.distributed.group import Group

# Plain values and tensors only, so that `torch.load(weights_only=True)` reads it.
RandomState = dict[str, Any]
# Derived seeds start with these bits, so that they can be told from a seed that the script set.
_DERIVED, _FREE_BITS = 0x5ACE, 48

_seed_offset = 0


def set_seed(seed: int, device_specific: bool = False, deterministic: bool = False) -> None:
    """Seed Python, NumPy and torch.

    Args:
        seed: The seed.
        device_specific: Add the rank to the seed, so that the ranks draw different numbers.
        deterministic: Also make torch use deterministic algorithms.
    """
    global _seed_offset
    _seed_offset = process.rank_info().rank if device_specific else 0
    seed += _seed_offset
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    xla.manual_seed(seed)
    if deterministic:
        torch.use_deterministic_algorithms(True)


def derive_seed(*parts: int | str) -> int:
    """A seed that is a function of `parts` alone, and unrelated to that of any other parts."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=_FREE_BITS // 8).digest()
    return _DERIVED << _FREE_BITS | int.from_bytes(digest, "big")


def is_derived(seed: int) -> bool:
    return seed >> _FREE_BITS == _DERIVED


def seed_offset() -> int:
    """What `set_seed` last added for this process."""
    return _seed_offset


def reseed(seed: int, device: torch.device | None = None) -> None:
    """A quick `set_seed` for the host's generators and one device's."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != "cpu":
        device_module(device).manual_seed(seed)


def capture(device: torch.device | None = None) -> RandomState:
    """The state of the host's generators and one device's."""
    numpy_state: Any = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:]),
        "torch": torch.get_rng_state(),
    }
    if device is not None and device.type != "cpu":
        state["device"] = device_module(device).get_rng_state(device)
    return state


def restore(state: RandomState, device: torch.device | None = None) -> None:
    version, words, spare_gaussian = state["python"]
    random.setstate((version, tuple(words), spare_gaussian))
    np.random.set_state(tuple(state["numpy"]))
    torch.set_rng_state(state["torch"])
    if device is not None and "device" in state:
        device_module(device).set_rng_state(state["device"], device)


def fingerprint(state: RandomState) -> int:
    """Equal for equal states of the host's generators."""
    return derive_seed(hash(state["python"][1]), repr(state["numpy"]), state["torch"].numpy().tobytes().hex())


def is_unchanged(state: RandomState) -> bool:
    """Whether the host's generators have drawn nothing since `state` was captured."""
    return not differing(state, capture())


def has_drawn_since(seed: int, device: torch.device | None = None) -> bool:
    """Whether any generator has moved since `reseed(seed, device)`."""
    now = capture(device)
    reseed(seed, device)
    fresh = capture(device)
    restore(now, device)
    return bool(differing(now, fresh))


def differing(first: RandomState, second: RandomState) -> list[str]:
    """The generators whose states differ, among those that `second` has."""
    return [
        name
        for name, state in second.items()
        if not (torch.equal(first[name], state) if isinstance(state, torch.Tensor) else first[name] == state)
    ]


@contextmanager
def preserved(device: torch.device | None = None) -> Iterator[None]:
    """Leave the generators as they were, whatever the block draws."""
    state = capture(device)
    try:
        yield
    finally:
        restore(state, device)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Run a block from `seed`, and then put the generators back."""
    with preserved(device):
        reseed(seed, device)
        yield


def synchronize(group: Group, rng_type: RNGType | str, generator: torch.Generator | None = None) -> None:
    kind = str(rng_type).lower()
    if kind == "generator":
        if generator is None:
            raise SettingError("rng_type is 'generator', but no generator was given. Pass generator=...")
        generator.set_state(group.broadcast_object(generator.get_state()))
    elif kind == "torch":
        torch.set_rng_state(group.broadcast_object(torch.get_rng_state()))
    elif kind == accelerator_type() or kind == "xla" == process.current().device.type:
        module = device_module(kind)
        module.set_rng_state(group.broadcast_object(module.get_rng_state()))
    else:
        choices = ", ".join(filter(None, ("torch", "generator", accelerator_type())))
        raise SettingError(f"rng_type is {kind!r}, but this node has only these generators: {choices}.")


def synchronize_rng_state(rng_type: RNGType | str, generator: torch.Generator | None = None) -> None:
    """Give every rank the state that one generator has on rank 0.

    Args:
        rng_type: `"torch"`, `"generator"`, or the type of the accelerator, such as `"cuda"`.
        generator: The generator that the type `"generator"` stands for.
    """
    synchronize(process.current().world, rng_type, generator)


def synchronize_rng_states(rng_types: Iterable[RNGType | str], generator: torch.Generator | None = None) -> None:
    """Give every rank the states that several generators have on rank 0.

    Args:
        rng_types: The generators, named as for `synchronize_rng_state`.
        generator: The generator that the type `"generator"` stands for.
    """
    for rng_type in rng_types:
        synchronize_rng_state(rng_type, generator)
