"""The list of a checkpoint's files, with their sizes and checksums."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

import xxhash

from paceline._internal.checkpoint.errors import CheckpointError, DamagedCheckpointError

FORMAT_VERSION = 1
_BLOCK = 1 << 20


class Digest(NamedTuple):
    size: int
    xxh3_64: str

    @classmethod
    def of(cls, path: Path) -> Digest:
        checksum, size, block = xxhash.xxh3_64(), 0, memoryview(bytearray(_BLOCK))
        with open(path, "rb", buffering=0) as file:
            while count := file.readinto(block):
                checksum.update(block[:count])
                size += count
        return cls(size, checksum.hexdigest())

    def fault_of(self, path: Path) -> str | None:
        """How the file differs from the one that was saved, if it does."""
        try:
            size = path.stat().st_size
            if size != self.size:
                return f"has {size} bytes instead of {self.size}"
            return None if Digest.of(path) == self else "does not match its checksum"
        except FileNotFoundError:
            return "is missing"
        except OSError as error:
            return f"cannot be read ({error})"


class Metric(NamedTuple):
    """What ranks a checkpoint, and whether the run that saved it wanted the `min` or the `max`."""

    value: float
    mode: str


@dataclass
class Manifest:
    """What a checkpoint consists of.

    Attributes:
        id: Tells this save from every other.
        created: Seconds since 1970, by the main process's clock.
        folder: The subfolder that holds the files, if they are not beside the manifest.
        replaces: Files of the checkpoint that was here before, which the commit removes.
    """

    id: str
    created: float
    step: int
    processes: int
    files: dict[str, Digest] = field(default_factory=dict)
    folder: str = ""
    replaces: list[str] = field(default_factory=list)
    metric: Metric | None = None

    def to_bytes(self) -> bytes:
        files = {name: digest._asdict() for name, digest in sorted(self.files.items())}
        content = {"format_version": FORMAT_VERSION} | vars(self) | {"files": files}
        del content["metric"]
        if self.metric is not None:
            content["metric"] = self.metric._asdict()
        return json.dumps(content | {"checksum": _checksum(content)}, indent=1).encode() + b"\n"

    @classmethod
    def from_bytes(cls, data: bytes, source: str) -> Manifest:
        try:
            content = dict(json.loads(data))
            if content.pop("checksum") != _checksum(content):
                raise ValueError("it does not match its checksum")
            if content["format_version"] != FORMAT_VERSION:
                raise CheckpointError(
                    f"{source} is in format {content['format_version']}, and this Paceline reads format "
                    f"{FORMAT_VERSION}. Upgrade Paceline to load it."
                )
            content["metric"] = Metric(**content["metric"]) if "metric" in content else None
            manifest = cls(**{name: content[name] for name in cls.__dataclass_fields__})
            manifest.files = {name: Digest(**digest) for name, digest in content["files"].items()}
            for name in (*manifest.files, *manifest.replaces, manifest.folder or "_", manifest.id):
                if not stays_inside(name):
                    raise ValueError(f"{name!r} lies outside the checkpoint")
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DamagedCheckpointError(f"{source} is damaged: {error}. Load another checkpoint.") from None
        return manifest

    def paths(self) -> list[str]:
        """The files, relative to the manifest."""
        return [str(PurePosixPath(self.folder, name)) for name in self.files]


def stays_inside(name: str) -> bool:
    """Whether a relative path that was read from a file names something within its folder, on any system."""
    path = PureWindowsPath(name)
    return bool(path.parts) and not path.anchor and ".." not in path.parts


def _checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())
