"""What can be told about a stream without reading it: whether it shards itself, and whether it communicates."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe
from torch.utils.data.graph import traverse_dps
from torch.utils.data.graph_settings import get_all_graph_pipes

from paceline._internal.runtime import process

Marks = dict[str, int | str]

_ASKS_FOR_RANK = "asks for the rank"
_RANK_NAMES = {"get_rank", "process_index", "RANK"}
_SIZE_NAMES = {"get_world_size", "num_processes", "WORLD_SIZE"}
_COLLECTIVES = {"broadcast_object_list", "all_gather_object", "gather_object", "all_reduce", "wait_for_everyone"}
_COLLECTIVES_OF_TORCH = {"broadcast", "barrier", "all_gather"}  # Other libraries use these names too.
_LIBRARIES = ("torch.", "torchdata.", "paceline.", "datasets.")
_MOST_OBJECTS, _MOST_ITEMS = 300, 100_000


def shards_by_filter(dataset: object) -> bool:
    """torch gives each rank its own part of a DataPipe that has a `sharding_filter`."""
    if not isinstance(dataset, IterDataPipe):
        return False
    return any(hasattr(type(each), "apply_sharding") for each in get_all_graph_pipes(traverse_dps(dataset)))


def needs_every_rank(loader: DataLoader[Any]) -> bool:
    """Whether iterating is a collective, so that the main rank cannot read for all."""
    if isinstance(loader.dataset, IterDataPipe):
        return True
    names = _Reach(loader, *[loader.dataset] * (not loader.num_workers)).names
    return bool(names & _COLLECTIVES or (names & _COLLECTIVES_OF_TORCH and names & {"dist", "distributed"}))


def sharding_marks(dataset: object) -> Marks:
    """The numbers that the stream's code uses, and the least item of each list of files or indices."""
    reach = _Reach(dataset)
    marks: Marks = {_ASKS_FOR_RANK: 1} if reach.names & _RANK_NAMES and reach.names & _SIZE_NAMES else {}
    for path, value in reach.values.items():
        if type(value) is int:
            marks[path] = value
        elif isinstance(value, (list, tuple, range)) and value and isinstance(value[0], (int, str, os.PathLike)):
            items = value[:_MOST_ITEMS]
            if all(type(each) is type(items[0]) for each in items) and len(set(items)) == len(items):
                marks[path] = str(min(items))
    return marks


def warn_if_self_sharded(dataset: object, of_ranks: Iterable[tuple[int, Marks]], every_process: bool = False) -> None:
    """`of_ranks` has each rank's shard of the data, and its marks."""
    marks = [each for _, each in sorted(dict(of_ranks).items())]
    columns = {path: [each.get(path) for each in marks] for path in marks[0]}
    knows_size = [len(marks)] * len(marks) in columns.values()
    signs = ["it asks for the rank and the number of ranks"] if _ASKS_FOR_RANK in columns else []
    for path, values in columns.items():
        if knows_size and values == list(range(len(marks))):
            signs.append(f"its {path} is the rank")
        elif all(isinstance(each, str) for each in values) and len(set(values)) == len(values):
            signs.append(f"each rank has other items in {path}")
    if signs and len(marks) > 1:
        process.warn(
            f"{type(dataset).__name__} seems to give each rank its own shard: {signs[0]}. Paceline shards it again, so "
            f"only 1 sample in {len(marks)} is used. Use prepare_data_loader(loader, already_sharded=True), or let "
            "every rank's stream be the whole. If it is the whole already, pass already_sharded=False.",
            every_process,
        )


class _Reach:
    """The names in the code that `__iter__` may run, and the values that they stand for. No code is run for this."""

    def __init__(self, *roots: object) -> None:
        self.names: set[str] = set()
        self.values: dict[str, Any] = {}
        self._seen: set[int] = set()
        for root in roots:
            self._visit(root, "")

    def _visit(self, value: Any, path: str, owner: object = None) -> None:
        if id(value) in self._seen or len(self._seen) > _MOST_OBJECTS:
            return
        if isinstance(value, FunctionType):
            self._seen.add(id(value))
            self._read_function(value, path, owner)
        elif isinstance(value, (IterableDataset, DataLoader)) or type(value).__module__.startswith("datasets."):
            self._seen.add(id(value))
            for kind in type(value).__mro__:
                self._visit(vars(kind).get("__iter__"), path, value)
            if not isinstance(value, DataLoader) and type(value).__module__.startswith(_LIBRARIES):
                self._note(getattr(value, "__dict__", {}), path)
        elif type(value) is dict and len(value) < _MOST_OBJECTS and path.endswith("kwargs"):
            self._seen.add(id(value))
            self._note(value, path)
        elif (
            isinstance(value, (list, tuple)) and value and (callable(value[0]) or isinstance(value[0], IterableDataset))
        ):
            self._seen.add(id(value))
            self._note(dict(enumerate(value[:_MOST_OBJECTS])), path)

    def _read_function(self, function: FunctionType, path: str, owner: object) -> None:
        if (function.__module__ or "").startswith(_LIBRARIES):
            return
        names = list(dict.fromkeys(_names_in(function.__code__)))
        self.names.update(names)
        found = {name: function.__globals__[name] for name in names if name in function.__globals__}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell is empty.
                found[name] = cell.cell_contents
        if owner is not None:
            members = {name: inspect.getattr_static(owner, name, None) for name in names if name != "dataset"}
            # A loader's dataset is a root of its own, where it runs in this process.
            if not isinstance(owner, DataLoader):
                members["dataset"] = inspect.getattr_static(owner, "dataset", None)
            found |= {name: each for name, each in members.items() if each is not None}
        self._note(found, path, owner)

    def _note(self, found: Mapping[Any, Any], parent: str, owner: object = None) -> None:
        for name, value in found.items():
            path = f"{parent}.{name}".lstrip(".")
            self.values[path] = value
            self._visit(value, parent if isinstance(value, FunctionType) else path, owner)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif constant in ("RANK", "WORLD_SIZE"):
            yield constant
