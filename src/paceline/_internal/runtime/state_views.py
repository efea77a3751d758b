"""How a prepared object shows its Accelerator's `state` and `gradient_state`, whose classes are in a higher layer."""

from __future__ import annotations

import weakref
from typing import Any

OF_ANOTHER_ACCELERATOR = "Prepare the object with the Accelerator that has that state."
_VIEWS = "state_views"
_latest: weakref.ref[Any] | None = None


def show_states(loop: object, **views: object) -> None:
    """Make the objects that report to `loop` show these. So will those that no Accelerator has prepared."""
    global _latest
    vars(loop)[_VIEWS], _latest = views, weakref.ref(loop)


def state_view(name: str, loop_attribute: str) -> Any:
    """A property that gives the Accelerator's attribute `name`, for a class that has its loop in `loop_attribute`."""

    def read(prepared: object) -> object:
        own = getattr(getattr(prepared, loop_attribute), _VIEWS, None)
        views = own or getattr(_latest and _latest(), _VIEWS, None)
        if views is None:
            raise AttributeError(f"There is no {name} before an Accelerator is created.")
        return views[name]

    return property(read, doc=f"The Accelerator's `{name}`.")
