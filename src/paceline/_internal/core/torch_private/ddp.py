"""DDP's reducer, which sorts gradients into buckets and averages them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch.autograd import Variable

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


def retire_reducer(wrapper: DistributedDataParallel) -> None:
    """The reducer sees no gradient from now on, and expects none. The wrapper goes on broadcasting buffers."""
    wrapper._remove_autograd_hooks()
    wrapper.reducer._reset_state()


def rebuild_reducer(wrapper: DistributedDataParallel) -> None:
    """Replace a retired reducer by one for what is trainable now, with no communication hook. Nothing is sent."""
    parameters, is_sparse = reduced_parameters(wrapper)
    names = wrapper._build_debug_param_to_name_mapping(parameters)
    is_static, wrapper.static_graph = wrapper.static_graph, False
    # The reducer would put views of its buckets in place of gradients that the script may hold.
    gradients = [each.grad for each in parameters]
    for parameter in parameters:
        parameter.grad = None
    wrapper._ddp_init_helper(parameters, is_sparse, names, is_static)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    wrapper._module_parameters = [
        each for name, each in wrapper.module.named_parameters() if name not in wrapper.parameters_to_ignore
    ]
    wrapper._has_rebuilt_buckets, wrapper._comm_hooks = False, []
    if is_static:
        wrapper._set_static_graph()


def count_comm_hooks(wrapper: DistributedDataParallel) -> int:
    return len(wrapper._comm_hooks)


def has_joined(wrapper: DistributedDataParallel) -> bool:
    """Whether the wrapper has been given to torch's `Join`. That stays so after the block."""
    return bool(wrapper._join_config.enable)


def has_plain_reducer(wrapper: DistributedDataParallel) -> bool:
    """False for DDP's experimental modes, which hook the parameters in further ways."""
    return not (wrapper._use_python_reducer or wrapper._delay_all_reduce_params or wrapper.mixed_precision)


def call_after_backward(callback: Callable[[], None]) -> None:
    """During a backward pass: run `callback` at its end, as the reducer runs its own last step."""
    Variable._execution_engine.queue_callback(callback)


def settle_buckets(wrapper: DistributedDataParallel) -> bool:
    """Rearrange the buckets now, as the second forward pass would. All ranks call, after a complete backward pass.

    Under `Join` a rank without a batch expects that exchange in the forward pass, so there it is left alone.
    Returns whether there are new buckets.
    """
    if has_joined(wrapper) or not wrapper.reducer._rebuild_buckets():
        return False
    wrapper._has_rebuilt_buckets = True
    return True
