"""Finding a model's experts, and giving each rank its share of their weights."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from paceline._internal.core.errors import SettingError, UnsupportedError, suggestion
from paceline._internal.core.torch_private.dtensor import is_dtensor, local_tensor
from paceline._internal.core.transformers_private.model import ep_plan
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.runtime.distributed.mesh import Mesh
from paceline._internal.strategies.fsdp.expert_dispatch import CALL, Experts, dispatch_tokens
from paceline._internal.strategies.fsdp.expert_mesh import expert_mesh
from paceline._internal.strategies.fsdp.param_init import names_by_parameter
from paceline._internal.strategies.fsdp.router_loss import balance_over
from paceline._internal.strategies.parallelism_config import ParallelismConfig

# The styles have the names that transformers gives them. Its early 5.x releases call the first `moe_tp_experts`.
_EXPERTS, _STACKED, _SHARED = "ep_dispatch_experts", "grouped_gemm", "replicated_with_grad_allreduce"
_STACK_THEM = (
    "Expert parallelism needs one module whose weights are stacked, with the experts along the first dimension. "
    "transformers builds its models so from version 5 on. Without ep_size, FSDP trains a list of experts that is "
    "named in ignored_modules."
)


def has_experts(model: nn.Module, layout: ParallelismConfig) -> bool:
    return bool(_planned(model, layout))


def refuse_without_experts(model: nn.Module, layout: ParallelismConfig) -> None:
    asked, plan = f"ep_size={layout.ep_size}", layout.ep_handler and layout.ep_handler.plan
    if plan:
        raise SettingError(f"The plan for {asked} names {', '.join(plan)}, but the model has no such module.")
    named = [(name, each) for name, each in model.named_modules() if name.endswith("experts")]
    if listed := next((name for name, each in named if _lists_experts(each)), None):
        raise UnsupportedError(f"{asked} cannot spread {listed}, which is a list of modules. {_STACK_THEM}")
    example = re.sub(r"\b\d+\b", "*", named[0][0]) if named else "blocks.*.moe.experts"
    raise SettingError(
        f"{asked} needs a plan, and {type(model).__name__} carries none. If it has experts, pass ParallelismConfig("
        f'ep_handler=TorchExpertParallelConfig(plan=["{example}"])). If another model has them, prepare that one first.'
    )


class ExpertPlan:
    """Checks the whole plan before anything is split.

    Attributes:
        units: The modules that hold experts. Each is an FSDP unit on the experts' mesh.
        inside: Those, and all modules within them.
    """

    def __init__(self, model: nn.Module, mesh: Mesh, world: Group, layout: ParallelismConfig | None) -> None:
        self.units: dict[nn.Module, Experts] = {}
        self._model, self._mesh = model, mesh
        self._shared: set[tuple[nn.Module, str]] = set()
        self._size = layout.ep_size if layout else 1
        self._joins_aux_loss = bool(layout and layout.ep_handler and layout.ep_handler.aux_loss_over_ranks)
        for module, (name, is_shared) in (_planned(model, layout) if layout and self._size > 1 else {}).items():
            self.units[module] = self._check(name, module, is_shared)
        self.inside = {module for unit in self.units for module in unit.modules()}
        if self.units:
            self._check_ties()
            self._expert_mesh = expert_mesh(mesh, self._size, world)
            if self._joins_aux_loss:
                balance_over(model, mesh.group("dp_cp"))

    @property
    def has_copies(self) -> bool:
        """Whether some weight is held by several ranks of an expert group."""
        return bool(self._shared)

    def split(self, module: nn.Module) -> None:
        for name, whole in list(module.named_parameters(recurse=False)) if module in self.inside else ():
            placement = Replicate() if (module, name) in self._shared else Shard(0)
            part = distribute_tensor(whole.detach(), self._expert_mesh.experts, [placement], src_data_rank=None)
            setattr(module, name, nn.Parameter(part, whole.requires_grad))

    def shard(self, unit: nn.Module, mp_policy: MixedPrecisionPolicy, **options: Any) -> None:
        """Shard each rank's experts once more, over the ranks that have the same ones."""
        meshes, tp_size = self._expert_mesh, self._mesh.sizes["tp"]
        dispatch_tokens(unit, self.units[unit], meshes.group, self._mesh["tp"] if tp_size > 1 else None)
        sharded = fully_shard(
            unit,
            mesh=meshes.for_fsdp,
            # Routers compute in fp32 on purpose, and without ep_size nothing would cast their weights here.
            mp_policy=dataclasses.replace(mp_policy, cast_forward_inputs=False, output_dtype=None),
            shard_placement_fn=lambda weight: _even_dimension(weight, meshes.for_fsdp.shape[-1]),
            **options,
        )
        # An expert's gradient is a sum over the batches of its group, and FSDP averages over the groups only.
        factor = tp_size / self._size

        def average(gradients: torch.Tensor) -> None:
            gradients.mul_(factor)

        sharded.set_all_reduce_hook(average)

    def _check(self, name: str, module: Any, is_shared: Callable[[str], bool]) -> Experts:
        base = module.get_base_layer() if hasattr(type(module), "get_base_layer") else module  # PEFT's wrapper.
        assert isinstance(base, nn.Module)
        if _lists_experts(base):
            raise UnsupportedError(f"ep_size={self._size} cannot spread {name}, a list of modules. {_STACK_THEM}")
        arguments = inspect.signature(base.forward).parameters.values()
        if len(arguments) < 3 and all(each.kind != each.VAR_POSITIONAL for each in arguments):
            raise UnsupportedError(f"{name} takes ({', '.join(each.name for each in arguments)}). {CALL}")
        stacked = {key: each for key, each in base.named_parameters() if not is_shared(key)}
        if not stacked or any(is_dtensor(each) or each.ndim == 0 for each in module.parameters()):
            raise UnsupportedError(f"{name} has no weights, scalar ones, or some that are split already. {_STACK_THEM}")
        count = len(max(stacked.values(), key=torch.Tensor.dim))
        count = getattr(base, "num_experts", count)
        for key, weight in stacked.items():
            if len(weight) != count:
                raise UnsupportedError(
                    f"{name} has {count} experts, but its {key} has the shape {tuple(weight.shape)}. Stack it with the "
                    f"experts along the first dimension or, if all experts share it, plan it as {_SHARED!r}."
                )
        if count % self._size:
            raise SettingError(
                f"ep_size={self._size} does not divide the {count} experts of {name}. Use one that does."
            )
        self._shared |= {
            (owner, key)
            for path, owner in base.named_modules()
            for key, _ in owner.named_parameters(recurse=False)
            if f"{path}.{key}".lstrip(".") not in stacked
        }
        return Experts(name, count, self._check_adapters(name, module, base, count))

    def _check_adapters(self, name: str, module: Any, base: nn.Module, count: int) -> frozenset[nn.Module]:
        """PEFT's LoRA stacks the experts' first matrices, and interleaves the columns of their second ones."""
        second: list[nn.Module] = []
        while module is not base:
            is_lora = getattr(module, "num_experts", None) == count and hasattr(module, "lora_B")
            if not is_lora or module.get_param().requires_grad or count == self._size:
                raise UnsupportedError(
                    f"With ep_size={self._size}, the only adapter that {name} can have is LoRA on frozen weights, with "
                    "at least two experts on each rank. Use a smaller ep_size, or adapt other layers."
                )
            second += module.lora_B.values()
            module = module.base_layer
        self._shared |= {(layer, key) for layer in second for key, _ in layer.named_parameters()}
        return frozenset(second)

    def _check_ties(self) -> None:
        names = names_by_parameter(self._model)
        for unit, experts in self.units.items():
            uses = sum(each is unit for _, each in self._model.named_modules(remove_duplicate=False))
            if tied := next((names[each] for each in unit.parameters() if len(names[each]) > uses), None):
                raise UnsupportedError(
                    f"{' and '.join(tied)} are tied, which ep_size cannot spread. Share all of {experts.name}."
                )


def _planned(model: nn.Module, layout: ParallelismConfig) -> dict[nn.Module, tuple[str, Callable[[str], bool]]]:
    """Each module of experts, with its name and a test for the names of the weights that its experts share."""
    given = layout.ep_handler.plan if layout.ep_handler else None
    plans = [(model, _checked(given))] if given else [(each, ep_plan(each)) for each in model.modules()]
    paths = {module: name for name, module in model.named_modules()}
    found: dict[nn.Module, tuple[str, Callable[[str], bool]]] = {}
    for root, plan in plans:
        is_experts, is_shared = _matcher(plan, _EXPERTS, "moe_tp_experts"), _matcher(plan, _SHARED, inside=True)
        for name, module in root.named_modules() if plan else ():
            if name and is_experts(name):
                found.setdefault(module, (paths[module], lambda key, at=name, test=is_shared: test(f"{at}.{key}")))  # type: ignore[misc]
    for pattern, style in _checked(given).items() if given and found else ():
        if style == _EXPERTS and not any(map(_matcher({pattern: style}, style), paths.values())):
            raise SettingError(f"The plan names {pattern}, but the model has no such module.")
    return found


def _checked(plan: Any) -> Mapping[str, str]:
    styles = (_EXPERTS, _STACKED, _SHARED)
    plan = plan if isinstance(plan, Mapping) else dict.fromkeys(plan, _EXPERTS)
    for pattern, style in plan.items():
        if style not in styles:
            raise SettingError(
                f"The plan gives {pattern} the style {style!r}. Those of ep_size are {', '.join(styles)}."
                f"{suggestion(str(style), styles)}"
            )
    return dict(plan)


def _matcher(plan: Mapping[str, str], *styles: str, inside: bool = False) -> Callable[[str], bool]:
    patterns = [re.escape(each).replace(r"\*", r"[^.]+") for each, style in plan.items() if style in styles]
    expression = re.compile(f"({'|'.join(patterns)})" + r"(\..+)?" * inside)
    return lambda name: bool(patterns and expression.fullmatch(name))


def _lists_experts(module: nn.Module) -> bool:
    lists = (each for each in module.modules() if isinstance(each, (nn.ModuleList, nn.ModuleDict, nn.ParameterList)))
    return any(len(each) > 1 and next(each.parameters(), None) is not None for each in lists)


def _even_dimension(weight: nn.Parameter, ranks: int) -> Shard:
    """A rank often has fewer experts than there are ranks to shard them over, and then the first would get all."""
    return Shard(next((dim for dim, size in enumerate(local_tensor(weight).shape) if size % ranks == 0), 0))
