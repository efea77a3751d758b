"""Splitting layers' matrices over ranks, by a plan."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

from paceline._internal.core.errors import SettingError, UnsupportedError, suggestion
from paceline._internal.core.torch_private.dtensor import is_dtensor
from paceline._internal.core.transformers_private.model import tp_plan
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.runtime.distributed.mesh import Mesh
from paceline._internal.strategies.fsdp.param_init import names_by_parameter, slot_of
from paceline._internal.strategies.parallelism_handlers import TorchTensorParallelConfig

_SUMMED = "replicated_with_grad_allreduce"
# For each style: its class, the weight's dimension that it splits, and whether input and output are whole.
_STYLES: dict[str, tuple[type[Any], int, bool]] = {
    "colwise": (ColwiseParallel, 0, False),
    "rowwise": (RowwiseParallel, 1, False),
    "colwise_gather_output": (ColwiseParallel, 0, True),
    "colwise_rep": (ColwiseParallel, 0, True),
    "rowwise_split_input": (RowwiseParallel, 1, True),
    "rowwise_rep": (RowwiseParallel, 1, True),
    "embedding_rowwise": (RowwiseParallel, 0, True),
    "embedding_colwise": (ColwiseParallel, 1, True),
}
_THROUGH_TRANSFORMERS = (
    "Let transformers split it: from_pretrained(..., distributed_config=DistributedConfig(tp_size=N))."
)


class TensorPlan:
    """Checks the whole plan before anything is split. It leaves the modules in `experts` to `ep_size`."""

    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        config: TorchTensorParallelConfig | None,
        experts: Collection[nn.Module] = (),
    ) -> None:
        config = config or TorchTensorParallelConfig()
        if config.enable_async_tp:
            raise UnsupportedError("enable_async_tp is not supported. Leave it out: the results are the same.")
        self._model, self._mesh, self._size = model, mesh, mesh.sizes["tp"]
        self._experts = experts
        self._styles: dict[nn.Module, Any] = {}
        self._ties: dict[nn.Module, str] = {}
        self._shards: dict[str, torch.Tensor] = {}
        if self._size == 1 or any(map(is_dtensor, model.parameters())):
            return
        if config.plan:
            self._match(model, config.plan, must_match=True)
        else:
            self._match(*_own_plan(model), must_match=False)
        self._check_heads()
        self._keep_ties()
        if not self._styles:
            raise SettingError(f"tp_size={self._size} splits no layer of {type(model).__name__}. Use another size.")

    def split(self, module: nn.Module) -> None:
        style = self._styles.get(module)
        if style is None:
            return
        if style == _SUMMED:
            _sum_gradients(module, self._mesh.group("tp"))
            return
        if not isinstance(style, ParallelStyle):
            kind, _, is_whole = _STYLES[style]
            style = kind(input_layouts=Replicate(), output_layouts=Replicate()) if is_whole else kind()
        before = dict(module.named_parameters())
        parallelize_module(module, self._mesh["tp"], style, src_data_rank=None)
        for name, old in before.items():
            new = getattr(*slot_of(module, name)).requires_grad_(old.requires_grad)
            if module in self._ties and name == "weight":
                module.weight = self._shards.setdefault(self._ties[module], new)

    def _match(self, root: nn.Module, plan: Mapping[str, Any], must_match: bool) -> None:
        modules = {name: each for name, each in root.named_modules() if each not in self._experts}
        parameters = [name for name, _ in root.named_parameters() if name.rpartition(".")[0] in modules]
        for pattern, style in plan.items():
            matches = re.compile(re.escape(pattern).replace(r"\*", r"[^.]+")).fullmatch
            names = list(filter(matches, modules))
            if must_match and not names:
                raise SettingError(f"The plan names {pattern}, but the model has no such module.")
            if any(map(matches, parameters)):
                raise UnsupportedError(f"The plan splits the bare weight {pattern}. {_THROUGH_TRANSFORMERS}")
            for name in names:
                if self._can_split(name, modules[name], style):
                    self._styles[modules[name]] = style

    def _can_split(self, name: str, module: nn.Module, style: Any) -> bool:
        if isinstance(style, ParallelStyle) or style == _SUMMED:
            return True
        if style not in _STYLES:
            hint = suggestion(str(style), _STYLES) or f" {_THROUGH_TRANSFORMERS}"
            raise UnsupportedError(f"The plan splits {name} as {style!r}. Paceline knows {', '.join(_STYLES)}.{hint}")
        needed = nn.Embedding if style.startswith("embedding") else nn.Linear
        if not isinstance(module, needed):
            raise UnsupportedError(
                f"The plan splits {name} as {style}, which needs an nn.{needed.__name__}, but it is a "
                f"{type(module).__module__}.{type(module).__name__}. {_THROUGH_TRANSFORMERS}"
            )
        _, dimension, is_whole = _STYLES[style]
        length = module.weight.shape[dimension]
        if length % self._size and not is_whole:
            raise SettingError(
                f"tp_size={self._size} does not divide the {length} features of {name}. Use one that does."
            )
        # torch's split embedding would train the padding row.
        return bool(length % self._size == 0 and getattr(module, "padding_idx", None) is None)

    def _check_heads(self) -> None:
        for module in self._model.modules():
            if any(self._styles.get(child) == "colwise" for child in module.children()):
                for name in ("num_attention_heads", "num_key_value_heads"):
                    heads = getattr(getattr(module, "config", None), name, None)
                    if isinstance(heads, int) and heads % self._size:
                        raise SettingError(f"tp_size={self._size} does not divide {name}={heads}. Use one that does.")

    def _keep_ties(self) -> None:
        """Tied layers are split alike, or all stay whole."""
        for names in names_by_parameter(self._model).values():
            owners = {slot_of(self._model, name)[0] for name in names}
            styles = [
                _STYLES.get(self._styles.get(owner, ""), (None, None, owner not in self._styles)) for owner in owners
            ]
            if len({dimension for _, dimension, _ in styles}) > 1:
                if not all(is_whole for _, _, is_whole in styles):
                    raise SettingError(f"{' and '.join(names)} are tied, but the plan splits them differently.")
                for owner in owners:
                    self._styles.pop(owner, None)
            elif len(owners) > 1 and names[0].endswith("weight"):
                self._ties.update(dict.fromkeys(owners, names[0]))


def _own_plan(model: nn.Module) -> tuple[nn.Module, Mapping[str, Any]]:
    for module in model.modules():
        plan = tp_plan(module)
        if plan:
            return module, plan
    raise SettingError(
        f"Tensor parallelism needs a plan, and {type(model).__name__} carries none. Pass ParallelismConfig(tp_handler="
        'TorchTensorParallelConfig(plan={"blocks.*.up": "colwise", "blocks.*.down": "rowwise"})).'
    )


def _sum_gradients(module: nn.Module, group: Group) -> None:
    """For a whole weight, such as a per-head norm's, of which each rank uses a part."""
    hooked: set[torch.Tensor] = set()

    def hook_weights(module: nn.Module, inputs: Any) -> None:
        # Under FSDP the weights that autograd sees exist only during a forward pass.
        for parameter in module.parameters():
            if parameter.requires_grad and parameter not in hooked:
                hooked.add(parameter)
                parameter.register_hook(lambda gradient: group.all_reduce(gradient.clone()))

    module.register_forward_pre_hook(hook_weights)
