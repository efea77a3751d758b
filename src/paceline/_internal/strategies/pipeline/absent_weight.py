"""The weights of other stages in a model's `state_dict` and `load_state_dict`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from paceline._internal.core.errors import UsageError
from paceline._internal.core.torch_private.module import buffer_table, parameter_table
from paceline._internal.runtime import process
from paceline._internal.strategies.fsdp.param_init import slot_of

_CURE = (
    "Under pp_size, model.state_dict() has the values of this rank's stage only. For the whole weights, call "
    "accelerator.save_model(model, folder) or accelerator.get_state_dict(model) on every rank. save_pretrained takes "
    "the result of the second as state_dict."
)


class AbsentWeight(torch.Tensor):
    """A tensor on the meta device. A plain one would let a script save half of its model without a word."""

    @classmethod
    def of(cls, outline: torch.Tensor) -> AbsentWeight:
        absent = outline.as_subclass(cls)
        vars(absent).update(vars(outline))
        return absent

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]
        except NotImplementedError as error:
            raise UsageError(f"A weight of another stage of the pipeline was read. {_CURE}") from error
        return result.as_subclass(torch.Tensor) if isinstance(result, cls) and not result.is_meta else result

    def __deepcopy__(self, memo: dict[int, Any]) -> AbsentWeight:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Not an error, since each rank may save its own stage, and load it again.
        process.warn(f"The weights of other stages are being saved without their values. {_CURE}", every_process=True)
        plain = self.as_subclass(torch.Tensor)
        vars(plain).update(vars(self))
        return plain.__reduce_ex__(protocol)


def show_in_state_dicts(model: nn.Module, absent: Mapping[str, torch.Tensor]) -> None:
    """The hooks are on the layers, since a script may save a part of its model, such as the backbone."""
    layers: dict[nn.Module, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, outline in absent.items():
        layer, attribute = slot_of(model, name)
        layers[layer][attribute] = outline
    for layer, own in layers.items():
        layer.register_state_dict_post_hook(partial(_show, own))
        layer.register_load_state_dict_pre_hook(partial(_pass_over, own))
    model.register_load_state_dict_pre_hook(_refuse_empty_state)


def _show(absent: Mapping[str, torch.Tensor], layer: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    state.update({prefix + name: each for name, each in absent.items() if prefix + name in state})


def _pass_over(
    absent: Mapping[str, torch.Tensor], layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    own = parameter_table(layer) | buffer_table(layer)
    state.update({prefix + name: own[name] for name in absent if prefix + name in state})


def _refuse_empty_state(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """With `strict=False`, only the first stage would get its weights back."""
    if not state and not prefix:
        raise UsageError(
            "load_state_dict got an empty dict, as accelerator.get_state_dict returns on all ranks but the first. "
            "Under pp_size each rank loads its own stage. To go back to earlier weights, keep "
            "copy.deepcopy(model.state_dict()) on every rank."
        )
