"""Tensors whose memory is a file. Pages are read when they are touched, and the system may drop them again.

Every mapping is private: writing to such a tensor never changes the file. Writing to the file does change the tensor.
"""

from __future__ import annotations

import json
import mmap
import os
import sys
import tempfile
import weakref
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from paceline._internal.bigmodel.errors import WeightsError
from paceline._internal.core.full_disk import full_disk_explained

PathLike = str | os.PathLike[str]

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
_SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_mapped: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()
_sources = WeakIdKeyDictionary()


class Source(NamedTuple):
    """A checkpoint's file, as it was when it was mapped."""

    path: str
    identity: tuple[int, int]
    version: tuple[int, int]

    @classmethod
    def at(cls, path: PathLike) -> Source:
        status = os.stat(path)
        return cls(os.path.abspath(path), (status.st_dev, status.st_ino), (status.st_size, status.st_mtime_ns))


def sources_of(tensors: Iterable[Tensor]) -> set[Source]:
    found = (_sources.get(each.untyped_storage()) for each in tensors if is_mapped(each))
    return {source for source in found if source is not None}


def require_unchanged(sources: Iterable[Source]) -> None:
    """A file that was deleted or renamed over lives on in its mappings. One that was written to shows through."""
    for source in sources:
        try:
            now = Source.at(source.path)
        except OSError:
            continue
        if now.identity == source.identity and now.version != source.version:
            raise WeightsError(
                f"{source.path} was modified while this model's offloaded weights were mapped from it, so they are "
                "lost. Load the model again, and save under another name while it is in use."
            )


def is_mapped(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, torch.nn.Parameter) or not tensor.is_cpu or tensor.layout != torch.strided:
        return False
    return tensor.numel() == 0 or id(tensor.untyped_storage()) in _mapped


def is_safetensors(path: PathLike) -> bool:
    return os.fspath(path).endswith(".safetensors")


def read_weights(path: PathLike) -> dict[str, Any]:
    """A file's state dict. Its tensors are mapped, unless the file is in the format of torch before 1.6."""
    return map_safetensors(path) if is_safetensors(path) else _read_torch_file(path)


def map_safetensors(path: PathLike) -> dict[str, Tensor]:
    from safetensors import SafetensorError, safe_open

    source = Source.at(path)
    with open(path, "rb") as file:
        try:
            # The library checks the header against the file. Its own mapping fails for a file larger than RAM.
            with safe_open(os.fspath(path), framework="np"):  # type: ignore[no-untyped-call, unused-ignore]
                pass
        except SafetensorError as error:
            raise _damaged(path, error) from None
        header_size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_size))
    header.pop("__metadata__", None)
    storage, tensors = _map_file(path), {}
    for name, entry in header.items():
        dtype = getattr(torch, _SAFETENSORS_DTYPES.get(entry["dtype"], ""), None)
        if dtype is None:
            raise WeightsError(f"{name} in {path} has the dtype {entry['dtype']}, which torch lacks. Convert the file.")
        start, end = (8 + header_size + offset for offset in entry["data_offsets"])
        tensors[name] = _view(storage, start, end, dtype, entry["shape"])
        _sources[tensors[name].untyped_storage()] = source
    return tensors


def map_raw(path: PathLike, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """A file that holds one tensor's bytes and nothing else."""
    size, expected = os.path.getsize(path), torch.Size(shape).numel() * dtype.itemsize
    if expected == 0:
        return torch.empty(tuple(shape), dtype=dtype, device="cpu")
    if size != expected:
        raise WeightsError(
            f"{path} has {size} bytes, but {dtype} of shape {tuple(shape)} needs {expected}. Offload the weights again."
        )
    return _view(_map_file(path), 0, size, dtype, shape)


def write_raw(tensor: Tensor, path: Path) -> Tensor:
    """Write a tensor's bytes, and return them mapped.

    The name gets a new file, so a model that has mapped an earlier file of that name goes on reading its own weights.
    """
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with full_disk_explained(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(partial, "xb") as file:
                file.write(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        # Mapped first, in case another process is writing the same name. Windows cannot rename a mapped file.
        mapped = None if sys.platform == "win32" else map_raw(partial, tensor.dtype, tensor.shape)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return map_raw(path, tensor.dtype, tensor.shape) if mapped is None else mapped


def spill(tensor: Tensor) -> Tensor:
    """A copy in a temporary file, which disappears with the copy."""
    with tempfile.TemporaryDirectory(prefix="paceline-", ignore_cleanup_errors=True) as folder:
        return write_raw(tensor, Path(folder) / "weight")


def _map_file(path: PathLike) -> torch.UntypedStorage:
    try:
        storage = cast(
            torch.UntypedStorage, torch.UntypedStorage.from_file(os.fspath(path), False, os.path.getsize(path))
        )
    except RuntimeError:
        if sys.platform != "linux":
            raise
        # Linux refuses a private mapping larger than RAM, unless told that it will not be written all over.
        # This way costs a file descriptor, so it is not the first choice.
        with open(path, "rb") as file:
            memory = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    return storage


def _view(storage: torch.UntypedStorage, start: int, end: int, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    with torch.inference_mode(False):
        if start == end:
            return torch.empty(tuple(shape), dtype=dtype, device="cpu")
        # With a storage of its own, copying or saving the tensor does not take the whole file along.
        return _note(torch.empty(0, dtype=dtype, device="cpu").set_(storage[start:end]).view(tuple(shape)))


def _note(tensor: Tensor) -> Tensor:
    storage = tensor.untyped_storage()
    _mapped[id(storage)] = storage
    return tensor


def _read_torch_file(path: PathLike) -> dict[str, Any]:
    source = Source.at(path)
    mappable = zipfile.is_zipfile(path)
    try:
        state = torch.load(os.fspath(path), map_location="cpu", weights_only=True, mmap=mappable)
    except Exception as error:  # A damaged pickle can raise anything.
        raise _damaged(path, error) from error
    if not isinstance(state, dict):
        raise WeightsError(f"{path} holds a {type(state).__name__}, not a state dict. Save model.state_dict().")
    for value in state.values():
        if mappable and type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided:
            _sources[_note(value).untyped_storage()] = source
    return state


def _damaged(path: PathLike, error: Exception) -> WeightsError:
    reason = (str(error) or type(error).__name__).splitlines()[0]
    return WeightsError(
        f"{path} is cut short, damaged, or holds more than weights ({reason}). Download or save it again."
    )
