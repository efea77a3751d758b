"""What a transformers model says about its own structure. Any other model gets an empty answer."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any


def no_split_modules(model: object) -> Collection[str]:
    """The names of the classes, such as the decoder block's, that must stay whole on one device."""
    return getattr(model, "_no_split_modules", None) or ()


def tp_plan(model: object) -> Mapping[str, Any]:
    """This very module's plan for tensor parallelism. A wrapper that forwards attributes to a model has none."""
    return vars(model).get("_tp_plan") or getattr(type(model), "_tp_plan", None) or {}


def ep_plan(model: object) -> Mapping[str, str]:
    """The same for expert parallelism."""
    return vars(model).get("_ep_plan") or {}


def declare_structure(model: object, no_split: Collection[str], plan: Mapping[str, Any]) -> None:
    """Make any other model answer `no_split_modules` and `tp_plan` as a transformers model does."""
    vars(model).update(_no_split_modules=no_split, _tp_plan=plan)


def tied_weights_keys(model: object) -> Collection[str]:
    """The names of the weights that are aliases of another one, and so are left out of the model's files."""
    return getattr(model, "all_tied_weights_keys", None) or getattr(model, "_tied_weights_keys", None) or ()


def attn_implementation(config: object) -> str:
    """The attention kernel that a model's configuration chooses, such as `sdpa` or `eager`."""
    return getattr(config, "_attn_implementation", "sdpa")
