"""A pipeline's fullest stage.

The stages of a real pipeline learn their shapes from each other, which ranks that do not exist cannot do. So each stage
that may be the fullest runs alone, as the partition cuts it, and what 1F1B holds beside one micro-batch is added.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from torch import Tensor, nn

from paceline._internal.core.errors import UnsupportedError
from paceline._internal.core.nested import tensors_in
from paceline._internal.core.torch_private.fake_tensors import fake_like, faking
from paceline._internal.core.torch_private.fsdp_gradients import reduce_gradients, take_unreduced_gradients
from paceline._internal.core.transformers_private.model import declare_structure, no_split_modules, tp_plan
from paceline._internal.planning.depth import Stack, fake_copy
from paceline._internal.planning.job import Job
from paceline._internal.planning.layouts import Layout
from paceline._internal.planning.ledger import Kind, Reading, Work
from paceline._internal.planning.model import transformers_model
from paceline._internal.planning.simulation import Run
from paceline._internal.strategies.parallelism_handlers import TorchPipelineParallelConfig
from paceline._internal.strategies.pipeline.microbatches import refuse_per_layer_work
from paceline._internal.strategies.pipeline.partition import Partition, partition_model


class PipelineSimulation:
    """It is used as a `Simulation` is, in a `simulated_rank` with the processes of one stage."""

    def __init__(self, job: Job, model: nn.Module, stacks: list[Stack], layout: Layout) -> None:
        config = transformers_model(model).config
        refuse_per_layer_work(config, {})
        if config.is_encoder_decoder:
            raise UnsupportedError("plan cannot simulate the pipeline of a model with an encoder and a decoder.")
        self._job, self._layout = job, layout
        partition = partition_model(model, layout.pp, TorchPipelineParallelConfig())
        lengths = [len(partition.blocks_of(stage)) for stage in range(layout.pp)]
        # An inner stage has fewer micro-batches in flight than the first, and no embedding.
        longest = max(range(layout.pp - 1), key=lengths.__getitem__)
        stages = {0, layout.pp - 1, min(1, layout.pp - 1) if _begins_otherwise(stacks) else 0, longest}
        self._runs = {stage: _runs_of(job, model, stacks, layout, partition, stage) for stage in sorted(stages)}
        for run, _ in (each for runs in self._runs.values() for each in runs):
            run.go_through(1, ("last",))  # It gives the optimizer its state.
        self.first_step = Reading({("nothing",): np.zeros(len(Kind))}, {})

    def step(self, micro_batch: int, accumulates: bool, syncs_each_batch: bool) -> Reading:
        """Its sites are those of all stages, and its work is the busiest stage's in a whole optimizer step."""
        readings = {stage: self._read(stage, micro_batch) for stage in self._runs}
        held = {(*site, stage): each for stage, reading in readings.items() for site, each in reading.held.items()}
        return Reading(held, {"step": np.max([each.work["step"] for each in readings.values()], axis=0)})

    def _read(self, stage: int, micro_batch: int) -> Reading:
        job, layout, runs = self._job, self._layout, self._runs[stage]
        count, calls = layout.micro_batches_per_call(job, micro_batch), layout.accumulation(job, micro_batch)
        (first, _), *deeper = [(run.go_through(micro_batch, ("earlier", "last")), times) for run, times in runs]
        reading, in_flight, link = first.extended(deeper), min(layout.pp - stage, count), runs[0][0].link_bytes
        kept = reading.held["last backward", "start"] - reading.held["last forward", "start"]
        kept[Kind.ACTIVATIONS] += link
        kept[Kind.WEIGHTS] *= not layout.uses_fsdp  # Autocast copies them for each micro-batch, and FSDP once for all.
        # torch gives each micro-batch its own buffers for what arrives from either side.
        neighbours, lasting = (stage > 0) + (stage < layout.pp - 1), np.zeros(len(Kind))
        lasting[Kind.ACTIVATIONS] = neighbours * count * link
        for site, held in reading.held.items():
            held += lasting
            if site[0] != "step":
                held[Kind.GRADIENTS] += (calls > 1) * reading.held["step", "start"][Kind.GRADIENTS]
            if site[0] not in ("step", "reduction"):
                # Gradients exist from the first backward pass on. By then a micro-batch has left, unless more follow.
                held += kept * (in_flight - 1 - (count == in_flight > 1 and str(site[0]).startswith("last")))
        passes = sum(each for phase, each in reading.work.items() if phase.startswith("last"))
        work = np.asarray(count * passes + reading.work.get("reduction", 0))
        is_in_node = layout.processes <= job.devices_per_node
        work[Work.SENT_IN_NODE if is_in_node else Work.SENT_BETWEEN_NODES] += neighbours * count * link
        return Reading(reading.held, {"step": calls * work})


class _StageRun(Run):
    """Attributes:
    link_bytes: The size of what one micro-batch passes between stages.
    """

    link_bytes = 0

    def __init__(self, job: Job, module: nn.Module, layout: Layout, blocks: str, is_last: bool) -> None:
        module.get_submodule(blocks)[-1].register_forward_hook(self._note_link)  # type: ignore[index]
        self._is_last = is_last
        super().__init__(dataclasses.replace(job, optimize=job.optimize * is_last), module, layout)

    def go_through(self, micro_batch: int, passes: tuple[str, ...]) -> Reading:
        """As a pipeline's call does, it reduces the gradients only after all its micro-batches."""
        self._ledger.restart()
        with faking(self._ledger):
            with self._accelerator.no_sync(self._model):
                for each in passes:
                    self._train_on(micro_batch, each)
            self._ledger.begin("reduction", Kind.GRADIENTS)
            if gradients := take_unreduced_gradients(self._module):
                reduce_gradients(self._module, gradients)
            self._update()
        return self._ledger.read()

    def _call(self, batch: dict[str, Any]) -> Tensor:
        wanted = {name: each for name, each in batch.items() if self._is_last or name != "labels"}
        return super()._call(wanted | {"use_cache": False})

    def _note_link(self, module: nn.Module, args: Any, output: Any) -> None:
        self.link_bytes = tensors_in(output)[0].nbytes


class _Arriving(nn.Module):
    """In place of an embedding: the hidden states from the stage before. Its weight has their type."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight, self._width = nn.Parameter(fake_like(weight[:1]), requires_grad=False), weight.shape[-1]

    def forward(self, indices: Tensor) -> Tensor:
        return self.weight.new_empty((*indices.shape, self._width)).requires_grad_()


def _begins_otherwise(stacks: list[Stack]) -> bool:
    """Whether the first blocks differ from the rest, as dense ones before those with experts do."""
    return any(each.depth > 2 * each.period + 1 for each in stacks)


def _runs_of(
    job: Job, model: nn.Module, stacks: list[Stack], layout: Layout, partition: Partition, stage: int
) -> list[tuple[_StageRun, float]]:
    path = partition.blocks[0].rpartition(".")[0]
    blocks, own = model.get_submodule(path), partition.blocks_of(stage)
    assert isinstance(blocks, nn.ModuleList)
    parts: list[tuple[range, float]] = [(own, 0)]
    for stack in (each for each in stacks if each.blocks is blocks and 2 * each.depth + each.period < len(own)):
        parts = [(own[: stack.depth], 0), (own[: stack.depth + stack.period], (len(own) - stack.depth) / stack.period)]
    is_last, runs = stage == partition.stages - 1, []
    for part, times in parts:
        module = fake_copy(model, {blocks: part})
        _leave_out_other_stages(module, model, partition, stage, path)
        runs.append((_StageRun(job, module, dataclasses.replace(layout, pp=1), path, is_last), times))
    return runs


def _leave_out_other_stages(copy: nn.Module, model: nn.Module, partition: Partition, stage: int, blocks: str) -> None:
    inner = transformers_model(model)
    # With tied weights both ends hold both, and each runs one.
    unused = [inner.get_input_embeddings()] * (stage > 0)
    unused += [inner.get_output_embeddings()] * (stage < partition.stages - 1)
    gone: list[str] = []
    for name, module in model.named_modules():
        is_absent = module in unused or stage not in partition.holders.get(module, {stage})
        if is_absent and not name.startswith(tuple(f"{each}." for each in (blocks, *gone))):
            copy.set_submodule(name, _Arriving(module.weight) if isinstance(module, nn.Embedding) else nn.Identity())
            gone.append(name)
    for module in copy.modules():
        if plan := tp_plan(module):
            kept = {key: style for key, style in plan.items() if not any(each.endswith(key) for each in gone)}
            declare_structure(module, no_split_modules(module), kept)
