"""Reading a number of bytes from text such as `5GB`."""

from __future__ import annotations

import math
import re
from fractions import Fraction

from paceline._internal.core.errors import SettingError

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([KMGT]I?)?(B)\s*", re.IGNORECASE)


def convert_file_size_to_int(size: int | float | str) -> int:
    """A size as a number of bytes.

    Args:
        size: A number, or text such as `5GB` or `1.5GiB`. A small b, as in `8Gb`, means bits.
    """
    match = _SIZE.fullmatch(size) if isinstance(size, str) else None
    if match:
        number, unit, letter = match[1], (match[2] or "").upper(), match[3]
        scale = (1024 if unit.endswith("I") else 1000) ** ("KMGT".index(unit[0]) + 1 if unit else 0)
        return int(Fraction(number) * scale / (8 if letter == "b" and len(unit) == 1 else 1))
    if isinstance(size, (str, bool)) or not hasattr(size, "__float__") or not 0 <= size < math.inf:
        raise SettingError(
            f"{size!r} is no size. Give a number of bytes, or text with a unit, such as '5GB' or '2GiB'."
        )
    return int(size)
