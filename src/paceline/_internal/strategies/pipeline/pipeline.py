"""A model's forward as a pipeline. With gradients on, a call runs the backward passes too, and holds their results."""

from __future__ import annotations

import inspect
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from paceline._internal.core.errors import CollectiveError, PacelineError, UnsupportedError
from paceline._internal.core.forward_wrappers import Forward, ForwardWrapper
from paceline._internal.precision.policy import Precision
from paceline._internal.runtime import rng
from paceline._internal.runtime.distributed.group import Group, describe_by_rank
from paceline._internal.strategies.fsdp.expert_dispatch import spread_experts
from paceline._internal.strategies.parallelism_handlers import TorchPipelineParallelConfig
from paceline._internal.strategies.pipeline import outputs, probe
from paceline._internal.strategies.pipeline.batch_run import BatchRun
from paceline._internal.strategies.pipeline.gradients import Held, StageGradients
from paceline._internal.strategies.pipeline.local_part import LocalPart
from paceline._internal.strategies.pipeline.loss_terms import NOT_A_MEAN, mean_over_labels
from paceline._internal.strategies.pipeline.microbatches import Batch, refuse_per_layer_work
from paceline._internal.strategies.pipeline.outputs import TensorSpec, WithheldTensor
from paceline._internal.strategies.pipeline.schedule import Link, Schedule, Shape, scheduled_count
from paceline._internal.strategies.pipeline.stage_call import StageRunner
from paceline._internal.strategies.pipeline.tracing import Trace, Tracer
from paceline._internal.strategies.sharded_base import cannot_copy
from paceline._internal.strategies.state.model_tensors import bare, reshard

_MICROBATCHES_PER_RANK = 4
_MOST_SHAPES = 4096
Autocast = dict[str, Any] | None
# A model's forward holds its pipeline.
_pipelines: weakref.WeakKeyDictionary[torch.nn.Module, weakref.ref[Pipeline]] = weakref.WeakKeyDictionary()


class PipelineForward(ForwardWrapper):
    def __init__(self, function: Forward, build: Callable[[Forward], Pipeline]) -> None:
        super().__init__(function)
        self.pipeline = build(function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.pipeline.call(args, kwargs)


def pipeline_of(model: torch.nn.Module) -> Pipeline | None:
    return _pipelines[module]() if (module := bare(model)) in _pipelines else None


@dataclass
class _Kind:
    """What is known of the calls with one signature.

    Attributes:
        first: The trace of the first micro-batch.
        traces: By the shapes of a micro-batch's tensors.
        batch_dims: For each tensor of the output, the dimension along which micro-batches are joined, if any.
        is_sum: Whether the loss adds up over samples. None if it is neither a sum nor a mean.
        counts_terms: As `BatchRun` has it.
    """

    first: Trace
    traces: dict[object, Trace] = field(default_factory=dict)
    batch_dims: list[int | None] | None = None
    is_sum: bool | None = False
    counts_terms: bool = False


class Pipeline:
    """All ranks call it together, those of one pipeline with the same batch.

    Args:
        stages: This rank's pipeline.
        replicas: The ranks that have the same stage and other data.
    """

    def __init__(
        self,
        forward: Forward,
        part: LocalPart,
        gradients: StageGradients,
        stages: Group,
        replicas: Group,
        precision: Precision,
        config: TorchPipelineParallelConfig,
    ) -> None:
        self.part, self.gradients = part, gradients
        self._stages, self._replicas, self._precision, self._config = stages, replicas, precision, config
        self._runner = StageRunner(part, forward)
        self._tracer = Tracer(part, self._runner, stages)
        self._has_cache = any("use_cache" in inspect.signature(type(each).forward).parameters for each in _outer(part))
        self._kinds: dict[object, _Kind] = {}
        self._schedules: dict[bool, Schedule] = {}
        self._calls = 0
        self._mixes_batches = any(stages.all_gather_object("prepare", bool(spread_experts([part.modules]))))
        _pipelines[part.model] = weakref.ref(self)

    def __getstate__(self) -> None:
        raise cannot_copy("a pipeline")

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        model, device = self.part.model, self.part.device
        refuse_per_layer_work(getattr(model, "config", None), kwargs)
        batch = Batch.of(args, kwargs | {"use_cache": False} if self._has_cache else kwargs)
        self._require_one_batch(batch)
        has_gradients = torch.is_grad_enabled() and any(each.requires_grad for each in model.parameters())
        autocast = None
        with ExitStack() as stack:
            if torch.is_autocast_enabled(device.type):  # The backward passes must not run under it.
                autocast = {"device_type": device.type, "dtype": torch.get_autocast_dtype(device.type)}
                stack.enter_context(torch.autocast(device.type, enabled=False))
            # What is kept from call to call must serve for training too.
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(has_gradients))
            stack.enter_context(self.part.running())
            stack.callback(reshard, self.part.modules)
            return self._call(batch, autocast, has_gradients)

    def _call(self, batch: Batch, autocast: Autocast, has_gradients: bool) -> Any:
        batches = batch.split(self._config.num_microbatches or _MICROBATCHES_PER_RANK * self._stages.size)
        kind, count, is_unprobed = self._trace(batches, autocast)
        if is_unprobed and count > 1:
            self._probe(kind, batch, autocast)
        if kind.is_sum is None and count > 1:
            raise UnsupportedError(NOT_A_MEAN)
        trains = has_gradients and kind.first.has_loss
        run = self._start(kind, batches, count, autocast, trains, not trains or bool(self._config.return_outputs))
        scaling = self._precision.scaling
        if trains and scaling is not None:
            run.loss_scale = scaling.scaler.scale(torch.ones((), dtype=torch.float32, device=self.part.device))
        if trains and not run.is_sum and (labelled := mean_over_labels(batch, self._runner.shifts_labels)):
            run.divisor = labelled.count.clamp(min=1)
        if kind.first.draws:
            run.seed = self._stages.broadcast_object(int(torch.randint(2**62, (), device="cpu")))
        with self.gradients.collecting() if trains else nullcontext(Held()) as held:
            self._step(run)
        return self._output(run, kind, held, has_gradients)

    def _require_one_batch(self, batch: Batch) -> None:
        """The values are compared ever less often, since reading them waits for the device."""
        self._calls += 1
        sums = [float(each.sum()) for each in batch.tensors] if self._calls.bit_count() == 1 else []
        seen = self._stages.all_gather_object("a pipeline's forward", (batch.shapes(), sums))
        for shapes, theirs in seen:
            pairs = ((a, b) for a, b in zip(seen[0][1], theirs, strict=False) if not math.isnan(a - b))
            if shapes != seen[0][0] or not all(math.isclose(*pair, rel_tol=1e-5, abs_tol=1e-6) for pair in pairs):
                raise CollectiveError(
                    f"The stages of a pipeline got different batches. Their shapes and sums: {describe_by_rank(seen)}. "
                    "Take the batches from a prepared loader, and give those ranks the same random seed."
                )

    def _trace(self, batches: Sequence[Batch], autocast: Autocast) -> tuple[_Kind, int, bool]:
        """Also the most micro-batches of any replica, and whether any has yet to probe. FSDP needs all to trace."""
        key = batches[0].signature(), self.part.model.training, torch.is_grad_enabled(), repr(autocast)
        kind, extremes = self._kinds.get(key), (batches[0], batches[-1])
        lacks_shapes = kind is None or any(each.shapes() not in kind.traces for each in extremes)
        needs = [len(batches), kind is None, kind is None or kind.batch_dims is None, lacks_shapes]
        if self._replicas.size > 1:
            needs = self._replicas.all_reduce(torch.tensor(needs, device="cpu"), "max").tolist()
        count, is_new, is_unprobed, needs_shapes = needs
        if is_new or kind is None:
            kind = self._kinds[key] = _Kind(self._tracer.trace(batches[0], autocast))
        if len(kind.traces) > _MOST_SHAPES:
            kind.traces = {shapes: kind.traces[shapes] for each in extremes if (shapes := each.shapes()) in kind.traces}
        for each in extremes if is_new or needs_shapes else ():
            if self._replicas.size > 1 or each.shapes() not in kind.traces:
                with torch.no_grad():
                    kind.traces[each.shapes()] = self._tracer.trace_like(kind.first, each, autocast)
        return kind, count, bool(is_unprobed)

    def _probe(self, kind: _Kind, batch: Batch, autocast: Autocast) -> None:
        """Run two samples together and apart, to see how the model's results for micro-batches fit together."""
        first, last = batch.two_samples()
        batches = [batch.take(rows) for rows in ([first, last], [first], [last])]
        with torch.no_grad(), _evaluating(self.part.model), rng.preserved(self.part.device):
            plain = _Kind(self._tracer.trace(batches[0], autocast))
            plain.traces[batches[0].shapes()] = plain.first
            plain.traces[batches[1].shapes()] = self._tracer.trace_like(plain.first, batches[1], autocast)
            run = self._start(plain, batches, len(batches), autocast, False, False)
            run.keeps_hidden = True
            self._step(run)
            torch.clear_autocast_cache()  # It may hold copies of weights that were made without gradients.
        found = None
        if run.results:
            pair, single, _ = (outputs.leaves_of(each.structure, TensorSpec) for each in run.results)
            is_coarse = autocast is not None or any(each.dtype.itemsize < 4 for each in _specs(plain.first))
            is_sum: bool | None = kind.first.looks_like_a_sum
            if plain.first.has_loss and not plain.first.draws:
                is_sum = probe.judge_loss(run, plain.first.looks_like_a_sum, 0.05 if is_coarse else 0.002)
            if plain.first.draws or not probe.mixes_samples(run, 0.2 if is_coarse else 0.02):
                dims = [probe.doubled_dim(a.shape, b.shape) for a, b in zip(pair, single, strict=True)]
                found = dims, is_sum, probe.has_a_mean_for_each_sample(run)
        found = self._stages.broadcast_object(found, self._stages.size - 1)
        if found is None:
            raise UnsupportedError(probe.MIXES_SAMPLES)
        kind.batch_dims, kind.is_sum, kind.counts_terms = found

    def _start(
        self, kind: _Kind, batches: Sequence[Batch], count: int, autocast: Autocast, trains: bool, keeps_outputs: bool
    ) -> BatchRun:
        traces, stages = [kind.traces[each.shapes()] for each in batches], self.part.partition.stages
        links = tuple(Link.for_all([each.received[stage] for each in traces]) for stage in range(stages))
        shape = Shape(links, scheduled_count(count, stages, self._stages.size), trains)
        needs_all = self._replicas.size > 1
        run = BatchRun(self.part, self._runner, batches, traces, shape, autocast, needs_all, keeps_outputs)
        run.is_sum, run.counts_terms = bool(kind.is_sum), kind.counts_terms
        return run

    def _step(self, run: BatchRun) -> None:
        trains = run.shape.trains
        schedule = self._schedules.pop(trains, None)  # After an error it is not used again.
        if schedule is None or schedule.shape != run.shape:
            schedule = Schedule(run.shape, self._stages)
        with torch.set_grad_enabled(trains), nullcontext() if run.seed is None else rng.preserved(self.part.device):
            schedule.step(run.run_stage)
        self._schedules[trains] = schedule

    def _output(self, run: BatchRun, kind: _Kind, held: Held, has_gradients: bool) -> Any:
        """The last stage's output for the whole batch, on every rank."""
        tensors: list[torch.Tensor | None] = []
        report: Any = None
        if run.results:
            try:
                tensors = _joined(run, kind.batch_dims or [])
                report = run.results[0].structure, run.results[0].loss_at, outputs.outline(tensors)
            except PacelineError as error:
                report = error
        reports = self._stages.all_gather_object("a pipeline's output", (held.shared, report))
        held.shared = {name for names, _ in reports for name in names}
        if isinstance(reports[-1][1], Exception):
            raise reports[-1][1]
        structure, loss_at, specs = reports[-1][1]
        values = []
        for at, spec in enumerate(specs):
            if spec is None:
                values.append(
                    WithheldTensor.of(outputs.NOT_PER_SAMPLE if run.keeps_outputs else outputs.WHILE_TRAINING)
                )
                continue
            value: Any = tensors[at] if tensors else torch.empty(spec.shape, dtype=spec.dtype, device=self.part.device)
            if value.numel():
                self._stages.broadcast(value, self._stages.size - 1, via_device=True)
            if at == loss_at:
                values.append(self._loss(value, held, run) if run.shape.trains else value[0].clone())
            else:
                values.append(outputs.refusing_gradients(value) if has_gradients else value)  # type: ignore[arg-type]
        remaining = iter(values)
        return outputs.filled(structure, lambda _: next(remaining))

    def _loss(self, loss_and_factor: torch.Tensor, held: Held, run: BatchRun) -> Any:
        loss, correction, loss_scale = loss_and_factor[0].clone(), loss_and_factor[1], run.loss_scale
        again = replace(run, results=[], keeps_outputs=False) if self._mixes_batches else None

        def apply(gradient: torch.Tensor) -> None:
            factor = gradient * correction / loss_scale
            if again is not None and not held.is_spent and not self._is_common(factor):
                # An expert's gradient is a sum over the batches of several ranks, and cannot be scaled in parts.
                held.plain, held.unreduced = {}, {}
                with self.part.running(), self.gradients.collecting() as fresh:
                    self._step(replace(again, results=[], loss_scale=gradient * correction))
                held.plain, held.unreduced, factor = fresh.plain, fresh.unreduced, torch.ones_like(factor)
            self.gradients.apply(held, factor)

        return outputs.on_backward(loss, apply)

    def _is_common(self, factor: torch.Tensor) -> bool:
        largest, negated_least = self._replicas.all_reduce(torch.stack([factor, -factor]), "max").tolist()
        return bool(largest == -negated_least)


def _outer(part: LocalPart) -> list[torch.nn.Module]:
    """The model, and what PEFT has wrapped."""
    return [part.model, *([part.model.get_base_model()] if hasattr(part.model, "get_base_model") else [])]  # type: ignore[operator]


def _specs(trace: Trace) -> list[TensorSpec]:
    return [spec for each in trace.received for spec in each.values()]


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def _joined(run: BatchRun, batch_dims: list[int | None]) -> list[torch.Tensor | None]:
    """Each tensor of the output, or None for those that the ranks do not get. The loss comes with its factor."""
    first = run.results[0]
    count = len(outputs.leaves_of(first.structure, TensorSpec))
    joined: list[torch.Tensor | None] = [None] * count
    for at, parts in enumerate(zip(*(each.tensors for each in run.results), strict=True)):
        dim = batch_dims[at] if len(batch_dims) == count else None
        joined[at] = parts[0].contiguous() if len(parts) == 1 else None if dim is None else torch.cat(parts, dim)
    if first.loss_at is not None:
        joined[first.loss_at] = run.loss_and_factor()
    return joined
