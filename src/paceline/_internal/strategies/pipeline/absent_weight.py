"""What `model.state_dict()` shows for a weight of another stage."""

from __future__ import annotations

from typing import Any

import torch

from paceline._internal.core.errors import UsageError
from paceline._internal.runtime import process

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
            result = super().__torch_function__(function, types, args, kwargs)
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
