"""Cutting a model's traced forward into consecutive stages.

torch's own cutter gives the model's inputs to the first stage only, and drops the structure of the output. Here every
value that a later stage needs, an attention mask for instance, is handed on from stage to stage.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from paceline._internal.core.errors import SettingError, UnsupportedError
from paceline._internal.core.torch_private import pytree

_ROOT = "model"


class _Flattened(nn.Module):
    """Takes and returns plain tensors, whatever structures the model uses."""

    def __init__(self, model: nn.Module, call: Callable[[Sequence[Tensor]], Any], outputs: list[Any]) -> None:
        super().__init__()
        self.add_module(_ROOT, model)
        self.call = call
        self.note = outputs.extend

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        results, form = flatten(self.call(tensors))
        self.note(form)
        return tuple(results)


def flatten(data: Any) -> tuple[list[Tensor], tuple[list[Any], Any]]:
    """The tensors in a structure, and the rest of it, with the class `Tensor` in their places."""
    leaves, structure = pytree.tree_flatten(data)
    others = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)], (others, structure)


def unflatten(tensors: Sequence[Tensor], form: Sequence[Any]) -> Any:
    remaining = iter(tensors)
    return pytree.tree_unflatten([next(remaining) if leaf is Tensor else leaf for leaf in form[0]], form[1])


class Trace:
    """A model's forward for one shape of input. `call` runs the model on the tensors."""

    def __init__(self, model: nn.Module, call: Callable[[Sequence[Tensor]], Any], tensors: Sequence[Tensor]) -> None:
        self.output_form: list[Any] = []
        try:
            with torch.inference_mode(False), torch.no_grad():
                program = torch.export.export(_Flattened(model, call, self.output_form), tuple(tensors), strict=False)
        except Exception as error:
            raise UnsupportedError(
                f"A pipeline needs a model that torch.export can trace, and this one fails: {error}\n"
                "Remove control flow that depends on the data, or use a device_map in one process."
            ) from error
        for leaf in self.output_form[0]:
            if leaf is not Tensor and not isinstance(leaf, (bool, int, float, str, type(None))):
                raise UnsupportedError(
                    f"The model returns a {type(leaf).__name__}, which cannot leave a pipeline. "
                    "For a transformers model, set model.config.use_cache = False."
                )
        self._root, nodes = program.graph_module, list(program.graph.nodes)
        kept = {**program.constants, **program.state_dict}
        targets = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
        placeholders = [node for node in nodes if node.op == "placeholder"]
        self._state: dict[fx.Node, Any] = {n: kept[name] for n in placeholders if (name := targets[n.name])}
        self._inputs = [node for node in placeholders if node not in self._state]
        self._steps = [node for node in nodes if node.op == "call_function"]
        self._outputs: list[fx.Node] = list(nodes[-1].args[0])

    @property
    def outputs(self) -> list[Tensor]:
        """Meta tensors with the outputs' shapes."""
        return [_outline(node) for node in self._outputs]

    def balanced_cuts(self, layers: Collection[str], stages: int) -> list[str]:
        """The layers that begin each later stage, if the stages are to hold equally many bytes."""
        used: dict[str, set[fx.Node]] = {}
        for node in self._steps:
            layer = next((name for name in _modules_of(node) if name in layers), None)
            weights = [each for each in node.all_input_nodes if each in self._state]
            if layer is not None and weights:
                used.setdefault(layer, set()).update(weights)
        if len(used) < stages:
            raise SettingError(
                f"The model has {len(used)} layers with weights, too few for {stages} ranks. "
                "Start fewer, or shorten no_split_module_classes."
            )
        before = [0, *itertools.accumulate(sum(self._state[n].nbytes for n in each) for each in used.values())]
        cuts = [0]
        for stage in range(1, stages):
            choices = range(cuts[-1] + 1, len(used) - (stages - stage) + 1)
            target = before[cuts[-1]] + (before[-1] - before[cuts[-1]]) / (stages - stage + 1)
            cuts.append(min((abs(before[choice] - target), choice) for choice in choices)[1])
        return [list(used)[cut] for cut in cuts[1:]]

    def stage(self, cuts: Sequence[str], index: int, device: torch.device, moved: WeakIdKeyDictionary) -> Stage:
        """One stage, with its weights on the device. `moved` keeps those copies for other traces of the model."""
        stage_of = self._stage_numbers(cuts)
        edges = [self._inputs, *(self._crossing(stage_of, each + 1) for each in range(len(cuts))), self._outputs]
        outlines = [[_outline(node) for node in edge] for edge in edges]  # All, so that every rank raises alike.
        inputs, outputs = edges[index], edges[index + 1]
        graph, attributes = fx.Graph(), dict[str, Any]()
        known = {node: graph.placeholder(node.name) for node in inputs}

        def find(node: fx.Node) -> fx.Node:
            if node not in known:  # A weight, or a part of the graph such as an autocast block.
                if node in self._state:
                    value = self._state[node]
                    if value not in moved:
                        moved[value] = value.detach().to(device)
                    attributes[node.name] = moved[value]
                else:
                    attributes[node.name] = operator.attrgetter(str(node.target))(self._root)
                known[node] = graph.get_attr(node.name)
            return known[node]

        for node in self._steps:
            if stage_of[node] == index:
                for each in node.all_input_nodes:
                    find(each)
                known[node] = graph.node_copy(node, find)
        graph.output(tuple(find(node) for node in outputs))
        module = fx.GraphModule(attributes, graph)
        _retarget(module, device)
        return Stage(module, outlines[index], outlines[index + 1])

    def _stage_numbers(self, cuts: Sequence[str]) -> dict[fx.Node, int]:
        stage_of, current = dict.fromkeys(self._inputs, 0), 0
        for node in self._steps:
            if current < len(cuts) and cuts[current] in _modules_of(node):
                current += 1
            # Only tensors can be sent, so a tuple is taken apart where it is made.
            stage_of[node] = stage_of[node.all_input_nodes[0]] if node.target is operator.getitem else current
        if current < len(cuts):
            raise SettingError(
                f"The forward never reaches the split point {cuts[current]}, or only before an earlier one. "
                "Name modules that are called, in the order of their calls."
            )
        return stage_of

    def _crossing(self, stage_of: dict[fx.Node, int], index: int) -> list[fx.Node]:
        """The values that are made before a stage, and used in it or later."""
        return [
            node
            for node, stage in stage_of.items()
            if stage < index and any(stage_of.get(user, index) >= index for user in node.users)
        ]


class Stage(nn.Module):
    """A stretch of the forward, with meta tensors that show what it takes and gives."""

    def __init__(self, graph: fx.GraphModule, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        super().__init__()
        self.graph = graph
        self.inputs, self.outputs = (tuple(each.contiguous() for each in side) for side in (inputs, outputs))
        self._traced_inputs = inputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        # Tensors travel contiguous, but the traced views count on the strides that they had.
        restored = [
            tensor if traced.is_contiguous() else torch.empty_like(traced, device=tensor.device).copy_(tensor)
            for tensor, traced in zip(tensors, self._traced_inputs, strict=True)
        ]
        return tuple(each.contiguous() for each in self.graph(*restored))


def _modules_of(node: fx.Node) -> list[str]:
    """The names of the modules in whose forward a step runs, outermost first."""
    return [path.removeprefix(f"{_ROOT}.") for path, _ in node.meta.get("nn_module_stack", {}).values()]


def _outline(node: fx.Node) -> Tensor:
    value = node.meta.get("val")
    if not isinstance(value, Tensor) or not all(isinstance(size, int) for size in value.shape):
        raise UnsupportedError(
            f"The size of {node.name} depends on the data, so it cannot pass between stages. Choose other split_points."
        )
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")


def _retarget(module: nn.Module, device: torch.device) -> None:
    """Tracing wrote the device that the model was on into calls such as `arange`."""
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            for node in part.graph.nodes:
                node.args, node.kwargs = pytree.tree_map_only(
                    torch.device, lambda _: device, (tuple(node.args), dict(node.kwargs))
                )
            part.recompile()
