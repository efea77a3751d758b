"""Holding a forward call's gradients until the script's backward pass says what to multiply them by.

That factor may differ between data-parallel ranks, so FSDP reduces the gradients only then.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.weak import TensorWeakRef

from paceline._internal.core.errors import UsageError
from paceline._internal.core.torch_private.dtensor import is_dtensor, local_tensor
from paceline._internal.core.torch_private.fsdp_gradients import reduce_gradients, take_unreduced_gradients
from paceline._internal.core.torch_private.optimizer import version_of
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.strategies.fsdp.gradients import scale
from paceline._internal.strategies.pipeline.local_part import LocalPart
from paceline._internal.strategies.state.model_tensors import reshard
from paceline._internal.strategies.unwrap import fsdp_units


@dataclass
class Held:
    """The gradients of one forward call.

    Attributes:
        unreduced: FSDP's whole gradients, by their shards.
        shared: The names of the weights that several ranks hold, and that have a gradient on any.
    """

    plain: dict[torch.Tensor, torch.Tensor] = field(default_factory=dict)
    unreduced: dict[torch.Tensor, torch.Tensor] = field(default_factory=dict)
    shared: Collection[str] = ()
    is_spent: bool = False


class StageGradients:
    """`keeps_gathered` leaves FSDP's weights whole from a call's first micro-batch to its last.

    Attributes:
        shared: For the weights that this rank shares with others, such as tied embeddings, all their ranks.
        may_discard: The backward pass under way may be of a batch that counts for nothing, whatever its gradients are.
    """

    def __init__(self, part: LocalPart, group: Group, keeps_gathered: bool) -> None:
        self._part, self._group, self._keeps_gathered = part, group, keeps_gathered
        self._units = fsdp_units(part.modules)
        self.may_discard = False
        self._noted: tuple[TensorWeakRef, int] | None = None
        owners = {name: name.rpartition(".")[0] for name, _ in part.model.named_parameters()}
        holders = {name: part.partition.holders[part.model.get_submodule(path)] for name, path in owners.items()}
        self.shared = {name: sorted(ranks) for name, ranks in holders.items() if len(ranks) > 1 and group.rank in ranks}

    def counted_weights(self) -> set[torch.Tensor]:
        """This rank's, without those that an earlier rank holds too."""
        later = [name for name, ranks in self.shared.items() if ranks[0] != self._group.rank]
        return set[torch.Tensor](self._part.modules.parameters()).difference(self._shared_weights(later).values())

    @contextmanager
    def collecting(self) -> Iterator[Held]:
        """`.grad` is afterwards what it was before."""
        modules, held = self._part.modules, Held()
        parameters = list(modules.parameters())
        earlier = _take(parameters)
        self._hold_back(True)
        try:
            yield held
        finally:
            held.unreduced = take_unreduced_gradients(modules)
            self._hold_back(False)
            reshard(modules)
            held.plain = _take(parameters)
            for parameter, gradient in earlier.items():
                parameter.grad = gradient
        weights = self._shared_weights(self.shared)
        held.shared = [name for name, each in weights.items() if each in held.plain or each in held.unreduced]

    @torch.no_grad()
    def apply(self, held: Held, factor: torch.Tensor) -> None:
        """Add the gradients, times `factor`, to `.grad`. All ranks call."""
        if held.is_spent:
            raise UsageError(
                "This loss of a pipeline has had its backward pass, which used up its gradients. Add all terms into "
                "one loss, and call backward once."
            )
        plain, unreduced, held.plain, held.unreduced, held.is_spent = held.plain, held.unreduced, {}, {}, True
        parts = [local_tensor(each) for each in (*plain.values(), *unreduced.values())]
        if not factor.is_cpu or factor != 1:
            scale(parts, factor)
        for part in parts if self.may_discard else ():
            if not part.is_sparse:
                part.masked_fill_(factor == 0, 0)
        shared = self._shared_weights(held.shared)
        earlier = _take(list(shared.values()))
        _add(plain)
        if self._units:
            reshard(self._part.modules)
            reduce_gradients(self._part.modules, unreduced)
        for weight in shared.values():
            gradient: Any = torch.zeros_like(weight) if weight.grad is None else weight.grad
            is_split = is_dtensor(weight)
            weight.grad = gradient.redistribute(placements=weight.placements) if is_split else gradient.to_dense()  # type: ignore[attr-defined]
        self._combine({name: local_tensor(weight.grad) for name, weight in shared.items()}, adds=True)  # type: ignore[arg-type]
        _add(earlier)
        self.note_gradients()

    def note_gradients(self) -> None:
        """Whatever changes them from now on is the script."""
        gradient = next((each.grad for each in self._part.modules.parameters() if each.grad is not None), None)
        self._noted = None if gradient is None else (TensorWeakRef(gradient), version_of(gradient))

    def has_script_changed_gradients(self) -> bool:
        noted, self._noted = self._noted, None
        return noted is not None and (gradient := noted[0]()) is not None and version_of(gradient) != noted[1]

    @torch.no_grad()
    def equalise_shared(self) -> None:
        """Each rank may have given its copy values of its own."""
        weights = self._shared_weights(self.shared)
        self._combine({name: local_tensor(each) for name, each in weights.items() if not each.is_meta}, adds=False)

    def _shared_weights(self, names: Collection[str]) -> dict[str, torch.Tensor]:
        return {name: self._part.model.get_parameter(name) for name in self.shared if name in names}

    def _combine(self, tensors: dict[str, torch.Tensor], adds: bool) -> None:
        """Give all copies of each tensor their sum, in the same order on every rank, or else the first one's values."""
        group = self._group
        for name, tensor in tensors.items():
            if not tensor.numel():
                continue
            own = tensor.to(group.device).contiguous()
            copies = {rank: own if rank == group.rank else torch.empty_like(own) for rank in self.shared[name]}
            transfers = [
                dist.P2POp(operation, data, group=group.device_group, group_peer=rank)
                for rank, copy in copies.items()
                if rank != group.rank
                for operation, data in ((dist.isend, own), (dist.irecv, copy))
            ]
            for work in dist.batch_isend_irecv(transfers):
                work.wait()
            total, *others = copies.values()
            for other in others if adds else ():
                total.add_(other)
            if total.data_ptr() != tensor.data_ptr():
                tensor.copy_(total)

    def _hold_back(self, holds: bool) -> None:
        for unit in self._units:
            unit.set_requires_gradient_sync(not holds, recurse=False)
            stays = holds and (self._keeps_gathered or unit is self._part.modules)
            unit.set_reshard_after_backward(not stays, recurse=False)


def _take(parameters: list[Any]) -> dict[torch.Tensor, torch.Tensor]:
    taken = {each: each.grad for each in parameters if each.grad is not None}
    for parameter in taken:
        parameter.grad = None
    return taken


def _add(gradients: dict[torch.Tensor, torch.Tensor]) -> None:
    for parameter, gradient in gradients.items():
        parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
