"""Pipelined inference: each rank runs one stretch of the model, on successive chunks of a batch."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from paceline._internal.bigmodel.device_map.infer import layers_of
from paceline._internal.bigmodel.dispatch import no_split_or_own
from paceline._internal.bigmodel.hooks.align_devices import is_offloaded
from paceline._internal.bigmodel.pipeline_stages import Trace, flatten, unflatten
from paceline._internal.bigmodel.tensors import ClassNames
from paceline._internal.core.errors import SettingError, UnsupportedError, UsageError, suggestion
from paceline._internal.runtime import process


def prepare_pippy(
    model: nn.Module,
    split_points: str | Sequence[str] | None = "auto",
    no_split_module_classes: ClassNames = None,
    example_args: Sequence[Any] | None = (),
    example_kwargs: Mapping[str, Any] | None = None,
    num_chunks: int | None = None,
    gather_output: bool | None = False,
) -> nn.Module:
    """Make a model's forward a pipeline over all ranks, for inference. Every rank must call it.

    Only the first rank's inputs count. The last rank returns the output, and the others None.

    Args:
        model: The whole model, with its weights.
        split_points: The names of the modules that begin the second and later stages. "auto" balances the weights.
        no_split_module_classes: Classes inside which "auto" does not cut. Default: the model's `_no_split_modules`.
        example_args: The inputs for one chunk. The first dimension of every tensor is the batch.
        example_kwargs: The keyword inputs for one chunk.
        num_chunks: How many chunks are in flight together. Default: one for each rank.
        gather_output: Every rank returns the output.
    """
    if is_offloaded(model) or any(each.is_meta for each in model.parameters()) or "hf_split_points" in vars(model):
        raise UsageError("A pipeline needs a plain model with its weights. Load it anew, without a device_map.")
    size = process.current().world.size
    if num_chunks is not None and (type(num_chunks) is not int or num_chunks < 1):
        raise SettingError(f"num_chunks is {num_chunks!r}, but it must be a whole number from 1 up.")
    example = (example_args,) if isinstance(example_args, Tensor) else tuple(example_args or ())
    tensors, form = flatten((example, dict(sorted((example_kwargs or {}).items()))))
    pipeline = _Pipeline(model.eval(), _batch_size(tensors), num_chunks or size, bool(gather_output))
    trace = pipeline.trace(tensors, form)
    if split_points is None or split_points == "auto":
        layers = layers_of(model, no_split_or_own(model, no_split_module_classes))
        pipeline.cuts = trace.balanced_cuts({name for layer in layers for name in layer.names}, size)
    else:
        pipeline.cuts = _checked([split_points] if isinstance(split_points, str) else list(split_points), model, size)
    pipeline.build(_signature(tensors, form), trace)
    forward = functools.update_wrapper(functools.partial(pipeline.run), model.forward, updated=())
    vars(model).update(forward=forward, hf_split_points=pipeline.cuts)
    return model


@dataclass
class _Built:
    schedule: Any
    outputs: list[Tensor]
    output_form: list[Any]


class _Pipeline:
    def __init__(self, model: nn.Module, chunk_size: int, chunks: int, gather_output: bool) -> None:
        self.model, self.forward = model, model.forward
        self.chunk_size, self.chunks, self.gather_output = chunk_size, chunks, gather_output
        self.process = process.current()
        self.cuts: list[str] = []
        self._built: dict[str, _Built] = {}
        self._moved = WeakIdKeyDictionary()

    def trace(self, tensors: Sequence[Tensor], form: Sequence[Any]) -> Trace:
        def call(inputs: Sequence[Tensor]) -> Any:
            args, kwargs = unflatten(inputs, form)
            return self.forward(*args, **kwargs)

        device = next((each.device for each in self.model.parameters()), None)
        with torch.inference_mode(False):
            # Fresh copies: tracing would take one tensor that is passed twice for a single input.
            inputs = [each.detach().to(device, copy=True).contiguous() for each in tensors]
        trace = Trace(self.model, call, inputs)
        if any(each.shape[:1] != (self.chunk_size,) for each in trace.outputs):
            raise UnsupportedError(
                f"The model returns the shapes {[tuple(each.shape) for each in trace.outputs]}, but chunks are joined "
                f"along a first dimension of {self.chunk_size}. Leave out the labels, and compute a loss afterwards."
            )
        return trace

    def build(self, signature: str, trace: Trace) -> None:
        from torch.distributed.pipelining import ScheduleGPipe

        from paceline._internal.core.torch_private.pipelining import PipelineStage

        world, device = self.process.world, self.process.device
        stage = trace.stage(self.cuts, world.rank, device, self._moved)
        schedule: Any = stage
        if world.size > 1:
            placed = PipelineStage(stage, world.rank, world.size, device, stage.inputs, stage.outputs)
            schedule = ScheduleGPipe(placed, self.chunks)
        self._built[signature] = _Built(schedule, trace.outputs, trace.output_form)

    @torch.no_grad()
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        world, device = self.process.world, self.process.device
        tensors, form = flatten((args, dict(sorted(kwargs.items()))))
        built, count = self._agree(tensors, form)
        is_last, round_size = world.rank == world.size - 1, self.chunk_size * (self.chunks if world.size > 1 else 1)
        rounds = []
        for start in range(0, count, round_size):
            inputs = [_rows(each, start, round_size).to(device) for each in tensors] if world.rank == 0 else []
            rounds.append(built.schedule.step(*inputs) if world.size > 1 else built.schedule(*inputs))
        if is_last:
            outputs = [torch.cat(parts)[:count] for parts in zip(*rounds, strict=True)]
        elif self.gather_output:
            outputs = [each.new_empty((count, *each.shape[1:]), device=device) for each in built.outputs]
        else:
            return None
        for each in outputs if self.gather_output else ():
            world.broadcast(each, source=world.size - 1)
        return unflatten(outputs, built.output_form)

    def _agree(self, tensors: list[Tensor], form: Sequence[Any]) -> tuple[_Built, int]:
        """All ranks learn the first one's batch size, and trace the model again if the inputs' form is new."""
        world = self.process.world
        news: Any = None
        if world.rank == 0:
            try:
                count, signature = _batch_size(tensors), _signature(tensors, form)
                chunk = None
                if signature not in self._built:
                    chunk = unflatten([_rows(each, 0, self.chunk_size).cpu() for each in tensors], form)
                news = count, signature, chunk
            except SettingError as error:
                news = error
        news = world.broadcast_object(news)
        if isinstance(news, SettingError):
            raise news
        count, signature, chunk = news
        if chunk is not None:
            self.build(signature, self.trace(*flatten(chunk)))
        return self._built[signature], count


def _batch_size(tensors: Sequence[Tensor]) -> int:
    sizes = {len(each) if each.ndim else 0 for each in tensors}
    if len(sizes) != 1 or 0 in sizes:
        raise SettingError(
            f"A pipeline's inputs, and its example_args or example_kwargs, must be tensors with one batch size as "
            f"their first dimension. These have the shapes {[tuple(each.shape) for each in tensors]}."
        )
    return sizes.pop()


def _signature(tensors: Sequence[Tensor], form: Sequence[Any]) -> str:
    return repr(([(each.shape[1:], each.dtype) for each in tensors], form))


def _rows(tensor: Tensor, start: int, count: int) -> Tensor:
    """`count` rows. Past the end, the last one is repeated."""
    return tensor[torch.arange(start, start + count, device=tensor.device).clamp(max=len(tensor) - 1)]


def _checked(split_points: list[str], model: nn.Module, ranks: int) -> list[str]:
    if len(split_points) != ranks - 1:
        raise SettingError(f"{ranks} ranks need {ranks - 1} split_points, not {len(split_points)}.")
    modules = dict(model.named_modules(remove_duplicate=False))
    for name in split_points:
        if name not in modules:
            raise SettingError(f"split_points names {name}, which the model lacks.{suggestion(name, modules)}")
    return split_points
