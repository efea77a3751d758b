"""FSDP2's records of its parameters, and the mark that it leaves on modules."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from torch import Tensor, nn


def gathered_weights(models: Iterable[nn.Module]) -> dict[Tensor, Tensor]:
    """From each whole copy that FSDP has gathered so far, and shows in place of a shard, to that shard."""
    return {each._unsharded_param: each.sharded_param for each in _records(models) if hasattr(each, "_unsharded_param")}


def awaiting_reduction(models: Iterable[nn.Module]) -> set[Tensor]:
    """The shards whose gradients FSDP still holds whole, after a backward pass that did not synchronise."""
    return {
        each.sharded_param
        for each in _records(models)
        if hasattr(each, "_unsharded_param")
        and (each.unsharded_accumulated_grad is not None or each._unsharded_param.grad is not None)
    }


def abandon_pass(model: Any) -> None:
    """After an error in a pass. Otherwise its gradients would join the next pass's."""
    for each in _records([model]):
        if hasattr(each, "_unsharded_param"):
            each._unsharded_param.grad = each.unsharded_accumulated_grad = None
    if hasattr(model, "reset_iter_state"):
        model.reset_iter_state()
        return
    for unit in _units([model]):  # Older versions of torch would take the next pass for a part of this one.
        state = cast(Any, unit)._get_fsdp_state()
        state._training_state = type(state._training_state).IDLE
        state._state_ctx.iter_forward_root, state._state_ctx.post_backward_final_callback_queued = None, False
        state._modules_to_run_forward.clear()
        for group in _groups(unit):
            group._training_state = state._training_state
            group.finalize_backward()
            group.reshard()
            getattr(group.comm_ctx, "post_forward_order", []).clear()


def offloaded_shards(model: nn.Module) -> set[Tensor]:
    """The shards that FSDP expects on the CPU."""
    return {each.sharded_param for each in _records([model]) if each.offload_to_cpu}


def holds_shards(unit: Any) -> bool:
    """Whether the unit's own weights are sharded now. They are gathered during its forward and backward pass."""
    return any(group.is_sharded for group in _groups(unit))


def is_gathered(unit: Any) -> bool:
    """The opposite, except that both are false for a unit without weights of its own."""
    return any(not group.is_sharded for group in _groups(unit))


def own_shards(unit: nn.Module) -> set[Tensor]:
    """The shards that this unit gathers, without those of the units inside it."""
    return {each.sharded_param for group in _groups(unit) for each in group.fsdp_params}


def shard_slots(model: nn.Module) -> list[weakref.ref[Any]]:
    """For `shards_and_shown`. They do not keep the model alive."""
    return [weakref.ref(each) for each in _records([model])]


def shards_and_shown(slots: list[weakref.ref[Any]]) -> list[tuple[Tensor, Tensor]]:
    """Each shard, with what its module has in its place now: that shard, a gathered copy, or the script's doing."""
    places = ((each.sharded_param, each._module_info) for slot in slots if (each := slot()) is not None)
    shown = ((shard, info.module._parameters.get(info.param_name)) for shard, info in places)
    return [(shard, shard if other is None else other) for shard, other in shown]


def choose_gradient_dtypes(model: nn.Module) -> None:
    """FSDP does so once, by what is trainable at the first forward pass. It asserts that a unit's dtypes agree."""
    for unit in _units([model]):
        for group in _groups(unit):
            group._init_mp_dtypes()


def wrap_gathering(models: Iterable[nn.Module], around: Callable[[Callable[[], Any]], Any]) -> bool:
    """Units call `around(gather)` to get their weights for a forward pass. Returns whether there is any unit."""
    groups = [group for unit in _units(models) for group in _groups(unit)]
    for group in groups:
        group.pre_forward = functools.partial(_gather_inside, around, weakref.ref(group))
    return bool(groups)


def _gather_inside(around: Callable[..., Any], group: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
    return around(lambda: type(group()).pre_forward(group(), *args, **kwargs))


def mark_as_managed(model: nn.Module) -> None:
    """transformers reads this mark, and then keeps the ranks in step while it generates."""
    vars(model)["_is_fsdp_managed_module"] = True


def _records(models: Iterable[nn.Module]) -> Iterator[Any]:
    return (each for unit in _units(models) for group in _groups(unit) for each in group.fsdp_params)


def _units(models: Iterable[nn.Module]) -> Iterator[nn.Module]:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    for module in (module for model in models for module in model.modules()):
        if kind is not None and isinstance(module, kind):
            yield module


def _groups(unit: Any) -> Iterator[Any]:
    state = unit._get_fsdp_state()
    return filter(None, state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group])
