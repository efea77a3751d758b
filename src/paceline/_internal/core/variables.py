"""Reading environment variables, and writing them down for other processes."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable, Mapping

from paceline._internal.core.errors import PacelineWarning, SettingError
from paceline._internal.core.settings.parsers import boolean


def str_to_bool(value: str, to_bool: bool = False) -> int | bool:
    """1 for `y`, `yes`, `t`, `true`, `on` and `1`, in any case, and 0 for their opposites.

    Args:
        value: The text. Any other raises a `ValueError`.
        to_bool: Return True or False instead.
    """
    try:
        truth = boolean(value)
    except ValueError:
        raise SettingError(f"{value!r} is no truth value. Write true or false.") from None
    return truth if to_bool else int(truth)


def parse_flag_from_env(key: str, default: object = False) -> bool:
    """A variable as True or False.

    Args:
        key: The variable's name.
        default: Stands in if it is not set.
    """
    try:
        return boolean(parse_choice_from_env(key, default))
    except ValueError:
        raise SettingError(f"{key} is {parse_choice_from_env(key, default)!r}, but it must be true or false.") from None


def parse_choice_from_env(key: str, default: object = "no") -> str:
    """A variable as text.

    Args:
        key: The variable's name.
        default: Stands in, as text, if it is not set.
    """
    return os.environ.get(key, str(default))


def get_int_from_env(env_keys: Iterable[str], default: int) -> int:
    """The first of some variables that is set and is not negative.

    Args:
        env_keys: The variables' names.
        default: The result if there is none.
    """
    for key in env_keys:
        try:
            number = int(os.environ.get(key) or -1)
        except ValueError:
            raise SettingError(f"{key} is {os.environ[key]!r}, but it must be a whole number.") from None
        if number >= 0:
            return number
    return default


def env_var_path_add(env_var_name: str, path_to_add: str | os.PathLike[str]) -> str:
    """The value of a variable such as `PATH`, with one more folder at its end. The variable does not change.

    Args:
        env_var_name: The variable's name.
        path_to_add: The folder.
    """
    present = filter(None, os.environ.get(env_var_name, "").split(os.pathsep))
    return os.pathsep.join([*present, str(path_to_add)])


def convert_dict_to_env_variables(current_env: Mapping[str, str]) -> list[str]:
    """The lines `NAME=value` of a file such as `.deepspeed_env`.

    Args:
        current_env: The variables. Those that are empty, or hold a space, a line break, `;`, `<` or `>`, are left out
            with a warning.
    """
    fit = {name: value for name, value in current_env.items() if name and value and _is_plain(name + value)}
    if unfit := [name for name in current_env if name not in fit]:
        message = f"These variables are empty or hold special characters, and are left out: {', '.join(unfit)}."
        warnings.warn(message, PacelineWarning, stacklevel=2)  # It gives no values, which may be secrets.
    return [f"{name}={value}\n" for name, value in fit.items()]


def _is_plain(text: str) -> bool:
    return not re.search(r"[ \n;<>]", text)
