"""Settings of FP8 training. Recipe objects, mappings, config files and flags all end up in `choose_fp8`."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from paceline._internal.core.errors import SettingError, suggestion
from paceline._internal.core.settings.parsers import boolean, choice, integer, text
from paceline._internal.core.settings.setting import Given, Resolved, Setting, conflict
from paceline._internal.core.settings.training import MIXED_PRECISION

Parser = Callable[[Any], Any]


@dataclass(frozen=True, eq=False)
class _Option(Setting[Any]):
    """A setting whose key in `fp8_config` differs from its flag, and may have several spellings."""

    spellings: tuple[str, ...] = ()
    backends: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        return f"{self.section}.{self.spellings[0]}"

    def resolve(
        self, code: object = None, flags: Mapping[str, Any] | None = None, file: Mapping[str, Given] | None = None
    ) -> Resolved[Any]:
        keys = [f"{self.section}.{spelling}" for spelling in self.spellings]
        found = [file[key] for key in keys if file and key in file and file[key].value is not None]
        if len(found) > 1:
            raise SettingError(f"{' and '.join(keys)} ({found[0].source}) are the same setting. Keep one of them.")
        return super().resolve(code, flags, {self.key: found[0]} if found else None)


def _option(
    keys: str, backends: str, parse: Parser, default: Any, help: str, switch: bool = False, flag: bool = True
) -> _Option:
    spellings = tuple(keys.split())
    name = f"fp8_{spellings[0].removeprefix('fp8_')}"
    variable = f"ACCELERATE_{name.upper()}"
    owners = tuple(backends.split())
    return _Option(name, parse, default, help, "FP8", variable, "fp8_config", switch, flag, (), spellings, owners)


def _other_spelling(option: _Option) -> _Option:
    """Makes the second key known to the reader of config files. `option` itself picks up the value."""
    key = option.spellings[1]
    return replace(option, name=f"fp8_{key}", spellings=(key,), env=None, flag=False)


def _backend(value: Any) -> str:
    word = text(value).lower().replace("-", "").replace("_", "")
    return choice("AO", "TE", "MSAMP")({"torchao": "AO", "transformerengine": "TE"}.get(word, word))


def _no_override(value: Any) -> tuple[bool, ...]:
    items = value if isinstance(value, (list, tuple)) else text(value).strip("()[]").split(",")
    if [text(item).lower() in ("false", "0", "no") for item in items] != [True] * 3:
        raise ValueError("false,false,false, since Transformer Engine has dropped this option")
    return (False, False, False)


def _interval(value: Any) -> int:
    if text(value) != "1":
        raise ValueError("1, since Transformer Engine has dropped this option")
    return 1


def _fields(**parsers: Parser) -> Parser:
    """Reads a mapping, or its JSON, and drops its nulls. torchao's own config objects pass as they are."""

    def parse(value: Any) -> Any:
        if dataclasses.is_dataclass(value):
            return value
        try:
            entries = json.loads(value) if isinstance(value, str) else value
        except (ValueError, RecursionError):
            entries = None
        if not isinstance(entries, Mapping):
            raise ValueError(f"a mapping with keys from {', '.join(parsers)}")
        parsed = {}
        for key, entry in entries.items():
            name = str(key).lower()
            if name not in parsers:
                raise ValueError(f"a mapping with keys from {', '.join(parsers)}, which {key} is not")
            try:
                if entry is not None:
                    parsed[name] = parsers[name](entry)
            except ValueError as error:
                raise ValueError(f"a mapping whose {name} is {error}") from None
        return parsed

    return parse


def _float8_dtype(value: Any) -> str:
    names = choice("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
    return names(text(value).removeprefix("torch."))


_cast = _fields(
    scaling_type=choice("dynamic", "disabled"),
    scaling_granularity=choice("tensorwise", "axiswise"),
    target_dtype=_float8_dtype,
)
_gemm = _fields(use_fast_accum=boolean)
# The fields of torchao's Float8LinearConfig, which the launcher checks without importing torch.
_linear_config = _fields(
    cast_config_input=_cast,
    cast_config_input_for_grad_weight=_cast,
    cast_config_weight=_cast,
    cast_config_weight_for_grad_input=_cast,
    cast_config_grad_output=_cast,
    cast_config_grad_output_for_grad_weight=_cast,
    gemm_config_output=_gemm,
    gemm_config_grad_input=_gemm,
    gemm_config_grad_weight=_gemm,
    enable_fsdp_float8_all_gather=boolean,
    pad_inner_dim=boolean,
    emulate=boolean,
    force_recompute_fp8_weight_in_bwd=boolean,
    round_scales_to_power_of_2=boolean,
)


def _function(value: Any) -> Any:
    if not callable(value):
        raise ValueError("a function of a module and its name, passed in code")
    return value


BACKEND = _option("backend", "", _backend, "AO", "AO (torchao, the default), TE (Transformer Engine) or MSAMP.")
RECIPE_NAME = _option(
    "recipe_name",
    "AO",
    choice("tensorwise", "rowwise", "rowwise_with_gw_hp"),
    None,
    "AO: tensorwise (the default), rowwise or rowwise_with_gw_hp.",
)
CONFIG = _option("config", "AO", _linear_config, None, "AO: the fields of a Float8LinearConfig, as JSON.")
PAD_INNER_DIM = _option("pad_inner_dim", "AO MSAMP", boolean, None, "AO: pad matrices for the kernels. Default: true.")
ALL_GATHER = _option(
    "enable_fsdp_float8_all_gather",
    "AO MSAMP",
    boolean,
    None,
    "AO: FSDP gathers weights in FP8. Default: true, with tensorwise scaling.",
)
OPT_LEVEL = _option(
    "opt_level optimization_level",
    "MSAMP",
    choice("O1", "O2"),
    "O2",
    "MSAMP: O1 averages gradients in 8 bits. O2, the default, also keeps Adam's first moment in 8 bits.",
)
DURING_EVAL = _option("use_autocast_during_eval", "TE", boolean, False, "TE: evaluate in FP8 too.", switch=True)
MARGIN = _option("margin", "TE", integer(0), 0, "TE: powers of two of headroom in the scaling factor.")
INTERVAL = _option("interval", "TE", _interval, 1, "TE: only 1.")
FORMAT = _option("fp8_format format", "TE", choice("HYBRID", "E4M3"), "HYBRID", "TE: HYBRID or E4M3.")
AMAX_HISTORY_LEN = _option(
    "amax_history_len amax_history_length", "TE", integer(1), 1024, "TE: how many past maxima to remember."
)
AMAX_COMPUTE_ALGO = _option(
    "amax_compute_algo amax_compute_algorithm",
    "TE",
    choice("max", "most_recent"),
    "most_recent",
    "TE: which of them sets the scale: max or most_recent.",
)
OVERRIDE_LINEAR_PRECISION = _option(
    "override_linear_precision", "TE", _no_override, (False, False, False), "TE: only false,false,false."
)
MXFP8 = _option("use_mxfp8_block_scaling", "TE", boolean, False, "TE: scale blocks of 32 values.", switch=True)

OPTIONS = tuple(value for value in list(vars().values()) if isinstance(value, _Option))

_OPTIMIZATION_LEVEL = _other_spelling(OPT_LEVEL)
_FORMAT = _other_spelling(FORMAT)
_AMAX_HISTORY_LENGTH = _other_spelling(AMAX_HISTORY_LEN)
_AMAX_COMPUTE_ALGORITHM = _other_spelling(AMAX_COMPUTE_ALGO)

# In a tuple, it stays out of `all_settings`: only code can pass a function.
_IN_CODE_ONLY = (replace(_option("module_filter_func", "AO MSAMP", _function, None, "", flag=False), env=None),)


@dataclass(frozen=True)
class FP8Choice:
    """The outcome of all FP8 settings.

    Attributes:
        mode: `mixed_precision`, which FP8 options imply unless something at least as strong says otherwise.
        overruled: An option that would have implied it.
    """

    mode: Resolved[str]
    backend: str
    options: Mapping[Setting[Any], Resolved[Any]]
    overruled: Resolved[Any] | None = None

    def __getitem__(self, option: Setting[Any]) -> Any:
        return self.options[option].value

    def by_key(self) -> dict[str, Any]:
        """Every option's value, under each of its spellings."""
        options = [option for option in self.options if isinstance(option, _Option)]
        return {key: self[option] for option in options for key in option.spellings} | {"backend": self.backend}

    @property
    def module_filter(self) -> Callable[..., bool] | None:
        function: Callable[..., bool] | None = self[_IN_CODE_ONLY[0]]
        return function


def read_fp8_config(mapping: Mapping[str, Any] | None) -> dict[Setting[Any], Resolved[Any]]:
    """Every option, from a mapping that was passed in code, or else from the environment."""
    options = (*OPTIONS, *_IN_CODE_ONLY)
    by_key = {spelling: option for option in options for spelling in option.spellings}
    if not isinstance(mapping, Mapping | None):
        raise SettingError(f"fp8_config is {mapping!r}, but it must be a mapping such as {{'backend': 'AO'}}.")
    in_code: dict[Setting[Any], Any] = {}
    for key, value in (mapping or {}).items():
        name = str(key).lower()
        if name not in by_key:
            valid = ", ".join(option.spellings[0] for option in options)
            raise SettingError(f"fp8_config has no key {key!r}.{suggestion(name, by_key)} Its keys are {valid}.")
        if value is not None and in_code.setdefault(by_key[name], value) != value:
            raise SettingError(f"fp8_config gives {by_key[name].spellings[0]} twice, with two values. Keep one.")
    return {option: option.resolve(in_code.get(option)) for option in options}


def choose_fp8(settings: Mapping[Setting[Any], Resolved[Any]]) -> FP8Choice:
    """Check the FP8 options against each other. `settings` holds them and `MIXED_PRECISION`, resolved."""
    options = [option for option in (*OPTIONS, *_IN_CODE_ONLY) if option in settings and settings[option].is_given]
    options.sort(
        key=lambda each: (-_strength(settings[each]), each is not BACKEND, settings[each].value == each.default)
    )
    mode = settings[MIXED_PRECISION]
    if not options:
        return FP8Choice(mode, BACKEND.default, settings)
    strongest = settings[options[0]]
    if mode.value != "fp8":
        both_in_code = _strength(mode) == _strength(strongest) == _IN_CODE
        if both_in_code and mode.value != "bf16":
            raise conflict(mode, strongest, 'Pass mixed_precision="fp8", or leave out the FP8 options.')
        if not both_in_code and _strength(mode) >= _strength(strongest):
            return FP8Choice(mode, BACKEND.default, settings, overruled=strongest)
        mode = Resolved(MIXED_PRECISION, "fp8", strongest.source, is_given=True)

    kept = dict(settings)
    backend = _choose_backend(options, kept)
    _keep_one_recipe(kept)
    return FP8Choice(mode, backend, kept)


def _choose_backend(options: list[_Option], settings: dict[Setting[Any], Resolved[Any]]) -> str:
    """Each option, from the strongest down, narrows the choice. Those of an overridden backend are dropped."""
    candidates, deciding = ["AO", "TE", "MSAMP"], settings[options[0]]
    for option in options:
        given = settings[option]
        remaining = [each for each in candidates if each in (option.backends or (given.value,))]
        if remaining:
            candidates, deciding = remaining, given if remaining != candidates else deciding
        elif _strength(given) == _strength(deciding) and given.value != option.default:
            raise conflict(given, deciding, f"It is an option of {option.backends[0]}: remove one of them.")
        else:
            _drop(option, settings)
    return candidates[0]


def _drop(option: Setting[Any], settings: dict[Setting[Any], Resolved[Any]]) -> None:
    settings[option] = Resolved(option, option.default, "the default", is_given=False)


def _keep_one_recipe(settings: dict[Setting[Any], Resolved[Any]]) -> None:
    for first, second, clashes, fix in (
        (RECIPE_NAME, CONFIG, True, "A recipe is a ready-made config: keep one of them."),
        (RECIPE_NAME, ALL_GATHER, settings[RECIPE_NAME].value != "tensorwise", "That needs the tensorwise recipe."),
    ):
        if clashes and settings[first].value and settings[second].value:
            if _strength(settings[first]) == _strength(settings[second]):
                raise conflict(settings[first], settings[second], fix)
            _drop(min(first, second, key=lambda option: _strength(settings[option])), settings)


_IN_CODE = 4


def _strength(resolved: Resolved[Any]) -> int:
    """The place of a value's source in the order: default, config file, environment, flag, code."""
    levels = {"set in code": _IN_CODE, "from the flag ": 3, "from the environment variable ": 2}
    return next((each for start, each in levels.items() if resolved.source.startswith(start)), int(resolved.is_given))
