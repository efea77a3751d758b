"""Showing workers' output, which they write to files, on this process's own streams."""

from __future__ import annotations

import codecs
import sys
from pathlib import Path
from string import Template

from paceline._internal.launch.function_worker import STREAMS


class LogTail:
    """`prefix` starts each line, with `${rank}`, `${local_rank}` and `${role_name}` filled in."""

    def __init__(self, folder: Path, prefix: str | None, processes: int) -> None:
        self._folder, self._prefix, self._processes = folder, Template(prefix or ""), processes
        self._files: dict[Path, _LogFile] = {}

    def print_new_output(self) -> None:
        for stream in STREAMS:
            for path in sorted(self._folder.glob(f"{stream}.*")):
                if path not in self._files:
                    rank = int(path.suffix[1:])
                    names = {"rank": rank, "local_rank": rank % self._processes, "role_name": "default"}
                    self._files[path] = _LogFile(path, self._prefix.safe_substitute(names))
                if text := self._files[path].read():
                    print(text, end="", file=getattr(sys, stream), flush=True)


class _LogFile:
    def __init__(self, path: Path, prefix: str) -> None:
        self._path, self._prefix = path, prefix
        self._position, self._is_at_line_start = 0, True
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def read(self) -> str:
        with self._path.open("rb") as file:
            file.seek(self._position)
            data = file.read()
        self._position += len(data)
        pieces = []
        for line in self._decoder.decode(data).splitlines(keepends=True):
            pieces.append(self._prefix * self._is_at_line_start + line)
            self._is_at_line_start = line.endswith(("\n", "\r"))
        return "".join(pieces)
