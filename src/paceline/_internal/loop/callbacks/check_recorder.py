"""Recording a run's first optimizer steps, for `paceline check`."""

from __future__ import annotations

import json
import os
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paceline._internal.core.callback import BatchEvent
from paceline._internal.core.full_disk import full_disk_explained
from paceline._internal.core.nested import tensors_in
from paceline._internal.data.iteration import LoaderIteration, active_iterations
from paceline._internal.loop.callbacks.registry import InternalCallback
from paceline._internal.loop.coordinator import StepCoordinator
from paceline._internal.strategies.unwrap import extract_model_from_parallel, without_compile_prefix

REQUEST_VARIABLE = "PACELINE_CHECK"
TRAINER_FILE = "trainer.json"
_VALUES_PER_TENSOR = 4096
_VALUES_PER_SAMPLE = 4  # Few, so that padding to another length leaves a sample recognisable.


def is_recording() -> bool:
    return REQUEST_VARIABLE in os.environ


def save_nothing(*args: Any, blocking: bool = True, **kwargs: Any) -> Future[None] | None:
    done: Future[None] = Future()
    done.set_result(None)
    return None if blocking else done


def record_trainer(samples: int, refusal: str | None) -> None:
    """Note that Trainer runs the loop: the samples of a rank's step, and why it cannot have a global batch size."""
    folder = Path(json.loads(os.environ[REQUEST_VARIABLE])["folder"])
    (folder / TRAINER_FILE).write_text(json.dumps({"samples": samples, "refusal": refusal}))


class CheckRecorder(InternalCallback):
    """Writes one file per optimizer step, and ends the script when it has enough."""

    def __init__(self, loop: StepCoordinator) -> None:
        request = json.loads(os.environ[REQUEST_VARIABLE])
        self._folder, self._wanted = Path(request["folder"]), request["steps"]
        self._loop = loop
        self._batches: list[tuple[LoaderIteration, list[str]]] = []
        self._has_begun = False
        self._steps = 0
        self._state_before: dict[tuple[str, str], torch.Tensor] = {}
        self._stateful: dict[str, dict[str, None]] = {}  # For each module, the tensors that its forward pass changes.

    def on_batch_start(self, batch: BatchEvent) -> None:
        size, current = 0 if batch.is_padding else batch.size, active_iterations.over(batch.loader)
        assert current is not None
        columns = [tensor for tensor in tensors_in(batch.batch) if tensor.shape[:1] == (size,) and tensor.numel()]
        starts = [column.reshape(size, -1)[:, :_VALUES_PER_SAMPLE].tolist() for column in columns]
        self._batches.append((current, [repr([start[row] for start in starts]) for row in range(size)]))
        self._state_before = self._module_state()

    def on_before_backward(self, loss: torch.Tensor) -> None:
        before, self._state_before = self._state_before, {}
        for key, now in self._module_state().items():
            if key in before and before[key].shape == now.shape and not before[key].allclose(now, 0, 0, equal_nan=True):
                self._stateful.setdefault(key[0], {})[key[1]] = None

    def before_work(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._write(
                {
                    "precision": self._loop.strategy.precision.mode,
                    "uses_global_batch": self._loop.global_batch_size.value is not None,
                }
            )

    def after_optimizer_step(self) -> None:
        self.before_work()
        own = [sample for current, samples in self._batches if current.trained for sample in samples]
        self._batches.clear()
        samples = [
            sample
            for part in self._loop.strategy.data_group.all_gather_object("paceline check", own)
            for sample in part
        ]
        prepared = self._loop.prepared
        training = [module for model in prepared.models for module in model.modules() if module.training]
        self._steps += 1
        self._write(
            {
                "samples": sorted(samples),
                "learning_rates": [
                    float(group.get("lr") or 0) for each in prepared.optimizers for group in each.param_groups
                ],
                "has_dropout": any("Dropout" in type(each).__name__ and getattr(each, "p", 1) for each in training),
                "has_batch_norm": any("BatchNorm" in type(each).__name__ for each in training),
                "stateful": {module: list(tensors) for module, tensors in self._stateful.items()},
            }
        )
        self._state_before = self._module_state()
        if self._steps == self._wanted:
            self._loop.strategy.process.world.barrier()
            raise SystemExit(0)

    def _module_state(self) -> dict[tuple[str, str], torch.Tensor]:
        models = [extract_model_from_parallel(each, keep_torch_compile=False) for each in self._loop.prepared.models]
        return {
            (f"{type(module).__name__} {path}".strip(), name): _sample_of(tensor)
            for model in models
            for path, module in model.named_modules()
            for name, tensor in (*module.named_buffers(recurse=False), *module.named_parameters(recurse=False))
            if type(tensor) in (torch.Tensor, nn.Parameter) and not tensor.is_meta
        }

    def _write(self, facts: dict[str, Any]) -> None:
        weights, gradients = {}, {}
        for index, model in enumerate(self._loop.prepared.models):
            state = self._loop.strategy.full_state_dict(model)
            for name, parameter in _trainable(model).items():
                if name in state:
                    weights[f"{index}.{name}"] = _sample_of(state[name])
                if parameter.grad is not None:
                    gradients[f"{index}.{name}"] = _sample_of(parameter.grad)
        if self._loop.strategy.process.world.rank == 0:
            with full_disk_explained(self._folder), open(self._folder / f"{self._steps:06}.pt", "wb") as file:
                torch.save(facts | {"weights": weights, "gradients": gradients}, file)


def _trainable(model: nn.Module) -> dict[str, Any]:
    named = extract_model_from_parallel(model).named_parameters()
    return without_compile_prefix({name: parameter for name, parameter in named if parameter.requires_grad})


def _sample_of(tensor: Any) -> torch.Tensor:
    whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.to_dense()
    flat: torch.Tensor = whole.detach().flatten()
    stride = len(flat) // _VALUES_PER_TENSOR | 1  # Odd, so that it does not stay in one column.
    return flat[::stride].real.to("cpu", torch.float32, copy=True)
