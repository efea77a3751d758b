"""Would assigning to a module, a class or an object of the drop-in have its effect?"""

from __future__ import annotations

import inspect

from paceline._internal.cli.doctor import interface
from paceline._internal.cli.doctor.findings import Verdict
from paceline._internal.cli.doctor.interface import Ref
from paceline._internal.compat.patches import why_ineffective


def check_assignment(owner: Ref, name: str) -> tuple[Verdict, str] | None:
    is_class = isinstance(owner.value, type)
    path = f"accelerate.{owner.value.__name__}" if isinstance(owner.value, type) else owner.path
    if owner.is_instance:
        target = f"{path.removeprefix('accelerate.')}.{name}"
        if fix := interface.fixed_attributes(owner.value).get(name):
            return Verdict.FAILS, f"Assigning a new value to {target} raises an error. {fix}"
        found = inspect.getattr_static(owner.value, name, None)
        if isinstance(found, property) and found.fset is None:
            return Verdict.FAILS, f"{target} is read-only."
    current = None if is_class else interface.member(owner, name)
    warning = why_ineffective(f"{path}.{name}", isinstance(current, Ref) and callable(current.value))
    return (Verdict.DIFFERS, warning) if warning else None
