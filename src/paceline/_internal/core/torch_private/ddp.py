"""DDP's reducer, which sorts gradients into buckets and averages them."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn.parallel import DistributedDataParallel


def arrival_times(wrapper: DistributedDataParallel) -> list[int]:
    """When each parameter's gradient was ready in the last timed backward pass. All are 0 before the first."""
    return list(wrapper.reducer.get_backward_stats()) if hasattr(wrapper, "reducer") else []


def reduced_parameters(wrapper: DistributedDataParallel) -> tuple[list[Tensor], list[bool]]:
    """The parameters in the reducer's order, and whether each has a sparse gradient."""
    return wrapper._build_params_for_reducer()  # type: ignore[no-any-return]


def note_forward(wrapper: DistributedDataParallel) -> None:
    """Count an iteration, as a forward pass does. The reducer times only the iterations that it has counted."""
    wrapper.reducer.prepare_for_forward()


def expect_backward(wrapper: DistributedDataParallel) -> None:
    """Make the next backward pass average the gradients, whatever forward pass came before."""
    wrapper.reducer.prepare_for_backward([])
