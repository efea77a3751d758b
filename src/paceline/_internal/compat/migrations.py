"""Classes that an earlier release pickled, and that have no counterpart of the same form today.

`core/moved_names.txt` points their old paths here. An object has such a class only while it is unpickled.
"""

from __future__ import annotations

from typing import Any

import torch

from paceline._internal.precision.fp8.adam import keep_first_moment_in_8_bits


class EightBitMoment(torch.optim.Adam):
    """What was the optimizer's class is now a step transform."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        object.__setattr__(self, "__class__", type(self).__bases__[0])
        self.__setstate__(state)
        keep_first_moment_in_8_bits(self)


class EightBitMomentW(torch.optim.AdamW):
    __setstate__ = EightBitMoment.__setstate__
