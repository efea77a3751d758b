"""Reading torch.distributed.checkpoint's folders without its loader, which would unpickle anything."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

# By module, what torch pickles into a `.metadata` file, besides dtypes and paths.
METADATA_TYPES = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


def read_into(targets: dict[str, Any], folder: Path, metadata: Any) -> None:
    """Fill the tensors of `targets`, and replace its other values. This rank needs no help from the others."""
    from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
    from torch.distributed.checkpoint.filesystem import FileSystemReader

    class Planner(DefaultLoadPlanner):
        def load_bytes(self, read_item: Any, value: Any) -> None:
            targets[read_item.dest_index.fqn] = torch.load(value, "cpu", weights_only=True)

    reader, planner = FileSystemReader(folder), Planner(flatten_state_dict=False)
    planner.set_up_planner(targets, metadata)
    reader.set_up_storage_reader(metadata, is_coordinator=False)
    reader.read_data(planner.create_local_plan(), planner).wait()


def unflatten(flat: Mapping[str, Any], paths: Mapping[str, tuple[Any, ...]]) -> dict[str, Any]:
    """The nested state, given the path of each name. A number in a path is an index into a list."""
    from torch.distributed.checkpoint._nested_dict import unflatten_state_dict

    return unflatten_state_dict(dict(flat), dict(paths))
