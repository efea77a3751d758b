"""A stage of torch's pipelines that starts on every supported version."""

from __future__ import annotations

from typing import Any

from torch.distributed import pipelining


class PipelineStage(pipelining.PipelineStage):
    def _get_init_p2p_neighbors_ops(self) -> list[Any]:
        """torch 2.9 greets its neighbours with 8 bytes and expects 4, on which gloo aborts the process."""
        operations = super()._get_init_p2p_neighbors_ops()
        for each in operations:
            each.tensor = each.tensor.float()
        return operations
