"""The objects that ask for FP8. Fields that are left out come from the launcher's `--fp8_*` settings."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping
from dataclasses import InitVar, dataclass, field, fields
from typing import Any, ClassVar

from paceline._internal.core.errors import SettingError
from paceline._internal.core.kwargs_handlers import KwargsHandler
from paceline._internal.core.settings import Resolved
from paceline._internal.core.settings.fp8 import BACKEND, OPT_LEVEL, FP8Choice, choose_fp8, read_fp8_config
from paceline._internal.core.settings.training import MIXED_PRECISION


class FP8BackendType(str, enum.Enum):
    """Values of `Accelerator.fp8_backend`."""

    NO = "NO"
    TE = "TE"
    MSAMP = "MSAMP"
    AO = "AO"


@dataclass
class RecipeKwargs(KwargsHandler):
    """Base of the recipes."""

    _backend: ClassVar[str | None] = None

    def __post_init__(self) -> None:
        vars(self)["_chosen"] = {each.name for each in fields(self) if getattr(self, each.name) is not None}
        values = settle_fp8(MIXED_PRECISION.resolve("fp8"), [self]).by_key()
        # Written past `__setattr__`, so that a default does not count as the caller's choice.
        vars(self).update({each.name: values[each.name] for each in fields(self)})

    def to_fp8_config(self) -> dict[str, Any]:
        """The caller's choices, as `Accelerator(fp8_config=...)` takes them."""
        chosen = {each.name: getattr(self, each.name) for each in fields(self) if self.was_chosen(each.name)}
        return ({"backend": self._backend} if self._backend else {}) | chosen


@dataclass
class AORecipeKwargs(RecipeKwargs):
    """FP8 linear layers from torchao.

    Args:
        config: A `Float8LinearConfig`, or a mapping of its fields.
        module_filter_func: Given a linear layer and its name, says whether to convert it. Default: all but the first
            and the last.
        pad_inner_dim: Pad matrices, so that a batch may have any number of tokens. Default: true, without a `config`.
        enable_fsdp_float8_all_gather: FSDP gathers weights in FP8. Default: true for the tensorwise recipe.
        recipe_name: `tensorwise`, `rowwise` or `rowwise_with_gw_hp`, instead of a `config`.
    """

    _backend: ClassVar[str | None] = "AO"

    config: Any = None
    module_filter_func: Callable[..., bool] | None = None
    pad_inner_dim: bool | None = None
    enable_fsdp_float8_all_gather: bool | None = None
    recipe_name: str | None = field(default=None, kw_only=True)


@dataclass
class TERecipeKwargs(RecipeKwargs):
    """FP8 layers from NVIDIA's Transformer Engine.

    Args:
        use_autocast_during_eval: Compute in FP8 in evaluation mode too.
        margin: Powers of two of headroom in the scaling factor.
        interval: Only 1. Transformer Engine has dropped this option.
        fp8_format: `HYBRID` (E5M2 for gradients, the default) or `E4M3`.
        amax_history_len: How many past maxima to remember. Default: 1024.
        amax_compute_algo: Which of them sets the scale: `max`, or by default `most_recent`.
        override_linear_precision: Only three times false. Transformer Engine has dropped this option.
        use_mxfp8_block_scaling: Scale blocks of 32 values instead of whole tensors. Needs a Blackwell GPU.
    """

    _backend: ClassVar[str | None] = "TE"

    use_autocast_during_eval: bool | None = None
    margin: int | None = None
    interval: int | None = None
    fp8_format: str | None = None
    amax_history_len: int | None = None
    amax_compute_algo: str | None = None
    override_linear_precision: tuple[bool, bool, bool] | None = None
    use_mxfp8_block_scaling: bool | None = None


@dataclass
class MSAMPRecipeKwargs(RecipeKwargs):
    """MS-AMP's levels, built on torchao.

    Args:
        opt_level: `O1` has FP8 linear layers and averages gradients in 8 bits. `O2`, the default, also keeps Adam's
            first moment in 8 bits.
        optimization_level: Another spelling of `opt_level`.
    """

    _backend: ClassVar[str | None] = "MSAMP"

    opt_level: str | None = None
    optimization_level: InitVar[str | None] = field(default=None, kw_only=True)

    def __post_init__(self, optimization_level: str | None) -> None:
        if optimization_level is not None:
            spellings = {"opt_level": self.opt_level, "optimization_level": optimization_level}
            self.opt_level = read_fp8_config(spellings)[OPT_LEVEL].value
        super().__post_init__()


@dataclass
class FP8RecipeKwargs(TERecipeKwargs, MSAMPRecipeKwargs):
    """The options of Transformer Engine and of MS-AMP in one object.

    Args:
        backend: `AO`, `TE` or `MSAMP`. Default: the one that the other options belong to, else `AO`.
    """

    _backend: ClassVar[str | None] = None

    backend: str | None = None

    def to_fp8_config(self) -> dict[str, Any]:
        return super().to_fp8_config() or {"backend": BACKEND.resolve().value}


def settle_fp8(
    mode: Resolved[str], handlers: Iterable[KwargsHandler] = (), fp8_config: Mapping[str, Any] | None = None
) -> FP8Choice:
    """Combine an Accelerator's arguments with the launcher's settings."""
    given = {type(each).__name__: each.to_fp8_config() for each in handlers if isinstance(each, RecipeKwargs)}
    if len(given) + bool(fp8_config) > 1:
        names = " and ".join([*given, *(["fp8_config"] if fp8_config else [])])
        raise SettingError(f"FP8 is configured by {names}. Keep one of them.")
    return choose_fp8({MIXED_PRECISION: mode, **read_fp8_config(next(iter(given.values()), fp8_config))})
