"""Ranking checkpoints by the metric in their manifests."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from paceline._internal.checkpoint.errors import DamagedCheckpointError, run_on_all_ranks
from paceline._internal.checkpoint.manifest import Manifest, Metric
from paceline._internal.checkpoint.storage.base import Folder
from paceline._internal.checkpoint.storage.fsspec_store import RemoteFolder
from paceline._internal.checkpoint.storage.local import LocalFolder
from paceline._internal.core.errors import SettingError
from paceline._internal.core.torch_private.dtensor import is_dtensor
from paceline._internal.runtime import process
from paceline._internal.runtime.distributed.group import Group, describe_by_rank


def agreed_metric(given: Any, mode: str, group: Group, warnings: process.Warnings) -> Metric | None:
    """That of the first rank that has one. All ranks call."""
    by_rank = run_on_all_ranks(group, "save_state (metric)", lambda: _as_number(given))
    values = {rank: value for rank, value in enumerate(by_rank) if value is not None}
    if not values:
        return None
    value = values[min(values)]
    if not math.isfinite(value):
        warnings.once("not finite", f"The metric is {value}, so this checkpoint cannot be one of the best.")
        return None
    if not all(math.isclose(value, other, rel_tol=1e-5) for other in values.values()):
        warnings.once(
            "metrics differ",
            f"The metric is {describe_by_rank(values)}. That of rank {min(values)} ranks the checkpoint. To judge by "
            "all the data, compute it with accelerator.mean_over or gather_for_metrics.",
        )
    return Metric(value, mode)


def best_first(metrics: Iterable[tuple[Folder, Metric]], mode: str) -> list[Folder]:
    """Of equal ones, the one that is given first wins."""
    return [folder for folder, _ in sorted(metrics, key=lambda each: each[1].value, reverse=mode == "max")]


class BestCheckpoints:
    """Says which checkpoints must not be removed. It reads only what is stored, so a restart changes nothing."""

    def __init__(self) -> None:
        self._faults: dict[str, tuple[Any, str | None]] = {}  # By a save's id: the state of its files, and the verdict.
        self._warnings = process.Warnings()

    def among(self, oldest_first: Sequence[Folder], count: int, may_lack_files: bool = False) -> set[str]:
        """The names of the best `count` whole ones, and of those that might be better but are damaged.

        Args:
            oldest_first: The last has just been committed.
            may_lack_files: The manifests also list files that are on other nodes.
        """
        manifests: dict[Folder, Manifest] = {}
        kept: set[str] = set()
        for folder in oldest_first:
            try:
                if (manifest := folder.manifest()) is not None:
                    manifests[folder] = manifest
            except DamagedCheckpointError:
                kept.add(folder.name)
                self._warn_of_damage(folder, "its manifest cannot be read")
        metrics = [(folder, each.metric) for folder, each in manifests.items() if each.metric is not None]
        # A restart with another best_mode, perhaps by mistake, must not remove what was the best before.
        for mode in {metric.mode for _, metric in metrics}:
            rivals, whole = [each for each in metrics if mode in (each[1].mode, metrics[-1][1].mode)], 0
            for folder in best_first(rivals, mode):
                if whole < count:
                    kept.add(folder.name)
                    fault = self._fault(folder, manifests[folder], folder is oldest_first[-1], may_lack_files)
                    whole += fault is None
                    if fault is not None:
                        self._warn_of_damage(folder, fault)
        return kept

    def _fault(self, folder: Folder, manifest: Manifest, is_new: bool, may_lack_files: bool) -> str | None:
        """Local files are read again only if they have changed. An object store has checksums of its own."""
        if isinstance(folder, RemoteFolder):
            sizes = folder.sizes()
            expected = zip(manifest.paths(), manifest.files.values(), strict=True)
            return next((f"{path} is missing or cut" for path, each in expected if sizes.get(path) != each.size), None)
        assert isinstance(folder, LocalFolder)
        paths = {name: folder.path / name for name in manifest.files}
        found = {name: path.stat() for name, path in paths.items() if path.exists()}
        stamps = {name: (each.st_size, each.st_mtime_ns, each.st_ctime_ns) for name, each in found.items()}
        if manifest.id not in self._faults or self._faults[manifest.id][0] != stamps:
            names = () if is_new and manifest.id not in self._faults else found if may_lack_files else paths
            faults = (f"{name} {fault}" for name in names if (fault := manifest.files[name].fault_of(paths[name])))
            self._faults[manifest.id] = stamps, next(faults, None)
        return self._faults[manifest.id][1]

    def _warn_of_damage(self, folder: Folder, fault: str) -> None:
        self._warnings.once(
            str(folder),
            f"The checkpoint {folder} is damaged: {fault}. It may be one of the best, so it stays, but keep_best does "
            "not count it. Mend it or delete it.",
            every_process=True,
        )


def _as_number(metric: Any) -> float | None:
    if metric is None:
        return None
    value = metric.full_tensor() if is_dtensor(metric) else metric
    shape = tuple(getattr(value, "shape", ()))
    if hasattr(value, "item") and math.prod(shape) == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        what = f"has the shape {shape}" if shape else f"is a {type(metric).__name__}"
        raise SettingError(f"The metric {what}, but it must be one number, such as a mean loss. Nothing was saved.")
    return float(value)
