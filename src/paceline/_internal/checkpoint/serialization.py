"""Writing and reading single files of tensors."""

from __future__ import annotations

import os
import pickle
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from paceline._internal.checkpoint.errors import CheckpointError
from paceline._internal.core.errors import SettingError
from paceline._internal.core.moved_names import under_old_paths
from paceline._internal.core.torch_private.dtensor import local_tensor

_allow_list_lock = threading.RLock()


def load_pickled(source: Any, map_location: Any = None, **options: Any) -> Any:
    """`torch.load` that runs no pickled code unless `weights_only=False` is given, and that knows NumPy's arrays."""
    if options.get("weights_only") is None:
        options["weights_only"] = True
    with allowing_numpy():
        return torch.load(source, map_location=map_location, **options)


@contextmanager
def allowing_numpy() -> Iterator[None]:
    """In this block `torch.load` takes NumPy's arrays, and allowed classes under their old paths."""
    with _allow_list_lock:
        allowed = torch.serialization.get_safe_globals()
        further = [*TORCH_SAFE_GLOBALS, *under_old_paths(allowed)]
        with torch.serialization.safe_globals([each for each in further if each not in allowed]):
            yield


def refusal(error: pickle.UnpicklingError, file: str) -> CheckpointError | None:
    """The error for a file that is intact, but that only pickled code can rebuild."""
    match = re.search(r"GLOBAL (\S+)|but got <class '([^']+)'>", str(error))
    return None if match is None else _needs_trust(file, match[1] or match[2])


def require_only(allowed: frozenset[str], path: Path, file: str) -> None:
    """An engine unpickles without limits, so the classes that a file names are checked before it gets to."""
    try:
        foreign = set(torch.serialization.get_unsafe_globals_in_checkpoint(path)) - allowed
    except (pickle.UnpicklingError, ValueError):
        foreign = {"pickle that cannot be inspected"}
    if foreign:
        raise _needs_trust(file, min(foreign))


def _needs_trust(file: str, kind: str) -> CheckpointError:
    return CheckpointError(
        f"{file} holds a {kind}, and loading that could run code. If you trust the checkpoint, allow "
        'the type with torch.serialization.add_safe_globals, or pass load_kwargs={"weights_only": False}.'
    )


def save_pickled(state: Any, path: Path) -> None:
    # Through a Python file, a full disk gives its own error instead of one from torch's zip writer.
    with open(path, "wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise CheckpointError(
                f"The state for {path.name} cannot be pickled: {error}. Make it of tensors and plain values."
            ) from error


def save_safetensors(tensors: Mapping[str, torch.Tensor], path: Path) -> None:
    path.touch()
    mode = path.stat().st_mode
    save_file(separate_tensors(tensors), path, metadata={"format": "pt"})
    if path.stat().st_mode != mode:
        os.chmod(path, mode)  # Some versions of safetensors ignore the umask.


def unfit_for_safetensors(state: Mapping[str, Any]) -> str | None:
    """The name of an entry that is not a plain dense tensor."""
    for name, value in state.items():
        if not isinstance(name, str) or not is_plain_tensor(value) or value.dtype is torch.complex128:
            return str(name)
    return None


def require_fit_for_safetensors(state: Any) -> None:
    name = unfit_for_safetensors(state) if isinstance(state, Mapping) else f"A {type(state).__name__}"
    if name is not None:
        raise SettingError(
            f"{name} cannot go into safetensors, which holds a dict of dense tensors. Pass safe_serialization=False."
        )


def is_plain_tensor(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided and not value.is_quantized
    )


def identity(tensor: Any) -> Any:
    """Equal for two names of one tensor."""
    local = local_tensor(tensor)
    if not is_plain_tensor(local) or not local.data_ptr():
        return id(tensor) if isinstance(tensor, torch.Tensor) else object()
    return local.device, local.data_ptr(), local.dtype, local.shape, local.stride()


def without_aliases(state: Mapping[str, Any], expendable: Iterable[str] = ()) -> dict[str, Any]:
    """Each tied tensor once, under its first name that is not `expendable`."""
    last, kept = set(expendable), {}  # type: ignore[var-annotated]
    for name in sorted(state, key=last.__contains__):
        kept.setdefault(identity(state[name]), name)
    chosen = set(kept.values())
    return {name: value for name, value in state.items() if name in chosen}


def separate_tensors(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Contiguous tensors that share no memory, as safetensors needs them."""
    result, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().contiguous()
        storage = tensor.device, tensor.untyped_storage().data_ptr()
        result[name] = tensor.to("cpu", copy=True) if storage in storages else tensor
        storages.add(storage)
    return result


def _numpy_types() -> list[Any]:
    builders: list[Any] = [np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
    # The other major version of NumPy pickles them under another module's name.
    renamed = [(each, f"numpy.{core}.multiarray.{each.__name__}") for each in builders for core in ("core", "_core")]
    return [*renamed, np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDSU"}]


TORCH_SAFE_GLOBALS = _numpy_types()
