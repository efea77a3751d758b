"""Trainer's `AcceleratorConfig`, with precision and handlers added."""

from __future__ import annotations

import copy
import dataclasses
import enum
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from transformers import trainer_pt_utils

from paceline._internal.core.errors import SettingError, UsageError, suggestion
from paceline._internal.core.kwargs_handlers import (
    AutocastKwargs,
    GradScalerKwargs,
    InitProcessGroupKwargs,
    KwargsHandler,
)
from paceline._internal.core.settings.training import MIXED_PRECISION
from paceline._internal.precision.fp8 import recipes
from paceline._internal.strategies.ddp.strategy import DistributedDataParallelKwargs

ADDED_KEYS = ("mixed_precision", "fp8_config", "kwargs_handlers")
_FILTER = "module_filter_func"
_HANDLERS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        recipes.AORecipeKwargs,
        recipes.FP8RecipeKwargs,
        recipes.MSAMPRecipeKwargs,
        recipes.TERecipeKwargs,
        AutocastKwargs,
        DistributedDataParallelKwargs,
        GradScalerKwargs,
        InitProcessGroupKwargs,
    )
}


@dataclass
class AcceleratorConfig(trainer_pt_utils.AcceleratorConfig):  # type: ignore[misc]
    """Everything that transformers' class of this name takes, and more.

    Args:
        split_batches: Whether the loader's batch size is that of all ranks together, so that each batch is split.
        dispatch_batches: Whether rank 0 alone reads the loader, and sends batches to the other ranks.
        even_batches: Whether to repeat samples at the end of an epoch, so that every rank gets a full batch.
        use_seedable_sampler: Whether the order of the samples follows from a seed and the epoch alone.
        non_blocking: Whether batches are copied to the device without making the host wait.
        gradient_accumulation_kwargs: Arguments of `GradientAccumulationPlugin`.
        use_configured_state: Whether Trainer uses an `AcceleratorState` or `PartialState` that the script has made.
        mixed_precision: `no`, `fp16`, `bf16` or `fp8`. `fp16` or `bf16` in the training arguments wins over it, except
            that `bf16=True` with `fp8` means FP8 layers under bf16 autocast.
        fp8_config: The FP8 backend and its options. It implies `fp8`.
        kwargs_handlers: Handler objects, or mappings such as `{"type": "GradScalerKwargs", "init_scale": 1024}`.
    """

    mixed_precision: str | None = None
    fp8_config: Mapping[str, Any] | None = None
    kwargs_handlers: Sequence[Any] | None = None

    def __post_init__(self) -> None:
        if self.mixed_precision is not None:
            self.mixed_precision = MIXED_PRECISION.resolve(self.mixed_precision).value
        if self.kwargs_handlers is not None:
            if not isinstance(self.kwargs_handlers, (list, tuple)):
                raise SettingError(f"kwargs_handlers is {self.kwargs_handlers!r}, but it must be a list.")
            self.kwargs_handlers = [_handler_from(each) for each in self.kwargs_handlers]
        self.precision()
        if self.fp8_config and self.fp8_config.get(_FILTER):
            self.fp8_config = {**self.fp8_config, _FILTER: _Filter(self.fp8_config[_FILTER])}

    @classmethod
    def from_dict(cls, mapping: Mapping[str, Any]) -> AcceleratorConfig:
        """A config from a mapping with these keys.

        Args:
            mapping: Arguments of this class, by name. An unknown key is an error.
        """
        names = [each.name for each in dataclasses.fields(cls)]
        for key in mapping.keys() - set(names):
            raise SettingError(
                f"accelerator_config has no key {key!r}.{suggestion(str(key), names)} Its keys are {', '.join(names)}."
            )
        return cls(**mapping)

    def precision(self) -> str | None:
        """The `mixed_precision` that this config asks for, if any."""
        handlers = self.kwargs_handlers or ()
        if not self.fp8_config and not any(isinstance(each, recipes.RecipeKwargs) for each in handlers):
            return self.mixed_precision
        mode = MIXED_PRECISION.resolve(self.mixed_precision or "fp8")
        return recipes.settle_fp8(mode, handlers, self.fp8_config).mode.value

    def to_dict(self) -> dict[str, Any]:
        """Plain values, because Trainer and its trackers write them as JSON."""
        return {name: _plain(value) for name, value in vars(self).items()}


def _handler_from(entry: Any) -> KwargsHandler:
    if isinstance(entry, KwargsHandler):
        if getattr(entry, _FILTER, None) is None:
            return entry
        handler = copy.copy(entry)
        setattr(handler, _FILTER, _Filter(getattr(entry, _FILTER)))
        return handler
    if not isinstance(entry, Mapping) or entry.get("type") not in _HANDLERS:
        raise SettingError(
            f'kwargs_handlers holds {entry!r}. It takes Paceline\'s handler objects, and mappings whose "type" is one '
            f"of {', '.join(_HANDLERS)}."
        )
    kind, options = _HANDLERS[entry["type"]], {name: value for name, value in entry.items() if name != "type"}
    names = [each.name for each in dataclasses.fields(kind)]
    for key in options.keys() - set(names):
        raise SettingError(f"{kind.__name__} has no option {key!r}. Its options are {', '.join(names)}.")
    if isinstance(options.get("timeout"), (int, float)):
        options["timeout"] = timedelta(seconds=options["timeout"])
    return _handler_from(kind(**options))


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        values = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        if isinstance(value, KwargsHandler):
            values = {"type": type(value).__name__} | {name: values[name] for name in values if value.was_chosen(name)}
        return _plain(values)
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(each) for each in value]
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, timedelta):
        return value.total_seconds()
    return value if value is None or isinstance(value, (str, int, float)) else str(value)


class _Filter:
    """Trainer pickles its arguments into every checkpoint, and a lambda among them would end the run there."""

    def __init__(self, function: Callable[..., bool] | None) -> None:
        self.function = function

    def __call__(self, *args: Any) -> bool:
        if self.function is None:
            raise UsageError(f"These arguments were saved without their {_FILTER}, which has no name. Pass it again.")
        return self.function(*args)

    def __repr__(self) -> str:
        return repr(self.function)

    def __deepcopy__(self, memo: Any) -> _Filter:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            pickle.dumps(self.function)
        except (pickle.PicklingError, AttributeError, TypeError):
            return _Filter, (None,)
        return _Filter, (self.function,)
