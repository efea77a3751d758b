"""Checks that train a small model, and follow its steps with plain PyTorch."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

from paceline._internal.accelerator.accelerator import Accelerator
from paceline._internal.cli.self_test.report import CheckError
from paceline._internal.cli.self_test.support import expect, expect_close, node_folder
from paceline._internal.core.environment import clear_environment
from paceline._internal.core.kwargs_handlers import ProjectConfiguration
from paceline._internal.core.settings import all_settings, platforms
from paceline._internal.core.settings.training import CPU, TORCH_DEVICE
from paceline._internal.core.torch_private.dtensor import is_dtensor
from paceline._internal.core.transformers_private.model import declare_structure
from paceline._internal.strategies.fsdp.plugin import FullyShardedDataParallelPlugin

_WIDTH = _BATCH = 16  # FP8 needs multiples of 16.
_STEPS = 4
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# As parts of how far training moved the outputs. They are well above each format's rounding, and that of TF32.
_TOLERANCES = {"no": 0.01, "fp16": 0.1, "bf16": 0.1, "fp8": 0.4}


def check_configured_training(accelerator: Accelerator) -> None:
    """The plain model is on the CPU here, so that a device that computes wrongly cannot agree with itself."""
    run, plain = _Run(accelerator), _Plain(accelerator, torch.device("cpu"))
    run.train(plain)
    plain.compare(run)


def check_mixed_precision(configured: Accelerator, precision: str) -> None:
    with _default_settings():
        accelerator = Accelerator(mixed_precision=precision)
        run, plain, dtypes = _Run(accelerator), _Plain(accelerator, configured.device, precision), set()
        accelerator.unwrap_model(run.model)[0].register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
        run.train(plain)
        if precision == "fp16":
            # One rank's overflow must stop the step on all. The comparison below sees if it did not.
            factor = torch.inf if accelerator.is_last_process else 1.0
            accelerator.backward(run.model(plain.probe.to(accelerator.device)).sum() * 1e-3 * factor)
            run.optimizer.step()
        plain.compare(run)
        expect("the set of a linear layer's output types", dtypes, {_DTYPES[precision]})


def check_sharding(configured: Accelerator) -> None:
    with _default_settings():
        accelerator = Accelerator(fsdp_plugin=_fsdp_plugin())
        run, plain = _Run(accelerator), _Plain(accelerator, configured.device)
        run.train(plain)
        plain.compare(run)
        if not is_dtensor(run.model[0].weight):
            raise CheckError("the weights were not sharded")


def check_resume(configured: Accelerator, is_sharded: bool) -> None:
    def start(seed: int) -> _Run:
        project = ProjectConfiguration(project_dir=str(folder), save_on_each_node=True)
        return _Run(Accelerator(project_config=project, fsdp_plugin=_fsdp_plugin() if is_sharded else None), seed)

    def draw() -> list[float]:
        return torch.rand(4, device="cpu" if configured.device.type == "xla" else configured.device).tolist()

    with _default_settings(), node_folder(configured) as folder:
        first = start(seed=0)
        plain = _Plain(first.accelerator, configured.device)
        for step in first.steps(plain):
            if step == _STEPS // 2:
                saving, expected = first.accelerator.save_state(blocking=False), draw()
                break
        for weight in first.model.parameters():  # What follows a background save must not get into it.
            weight.detach().zero_()
        saving.result()
        first.accelerator.end_training()
        second = start(seed=1)
        second.accelerator.resume()
        found = draw()
        second.train(plain)
        plain.compare(second)
    expect("the list of random numbers after resuming", found, expected)


def _fsdp_plugin() -> FullyShardedDataParallelPlugin:
    return FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="TRANSFORMER_BASED_WRAP")


@contextlib.contextmanager
def _default_settings() -> Iterator[None]:
    """Hide the configured strategy and precision, which might contradict those of a check. The device stays."""
    hidden = {setting.env for setting in all_settings() if setting not in (CPU, TORCH_DEVICE, platforms.TPU)}
    kept = {name: value for name, value in os.environ.items() if name not in hidden}
    with clear_environment():
        os.environ.update(kept)
        yield


def _model(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    first, middle, last = (nn.Linear(_WIDTH, _WIDTH) for _ in range(3))  # FP8 leaves out the first and the last.
    model = nn.Sequential(first, nn.Tanh(), middle, last)
    declare_structure(model, no_split=["Linear"], plan={"0": "colwise", "2": "rowwise"})
    return model


def _optimizer(model: nn.Module) -> torch.optim.Optimizer:
    """SGD, because Adam hides a gradient's scale, and turns rounding noise into full-sized updates."""
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)


def _inputs(accelerator: Accelerator) -> torch.Tensor:
    count = _STEPS * _BATCH * accelerator.num_processes * accelerator.gradient_accumulation_steps
    return torch.randn(count, _WIDTH, generator=torch.Generator().manual_seed(0))


class _Run:
    """A model, an optimizer and a loader under an Accelerator. The model learns to reverse its input."""

    def __init__(self, accelerator: Accelerator, seed: int = 0) -> None:
        inputs, model = _inputs(accelerator), _model(seed)
        loader: Any = DataLoader(TensorDataset(torch.arange(len(inputs)), inputs), batch_size=_BATCH)
        self.accelerator = accelerator
        self.model, self.optimizer, self.loader = accelerator.prepare(model, _optimizer(model), loader)
        self.dtype = next(self.model.parameters()).dtype

    def steps(self, plain: _Plain) -> Iterator[int]:
        """Train, let `plain` take each step on the same samples, and yield the number of steps taken."""
        accelerator, samples, count = self.accelerator, [], 0
        for indices, batch in self.loader:
            with accelerator.accumulate(self.model):
                accelerator.backward(mse_loss(self.model(batch.to(self.dtype)).float(), batch.flip(1)))
                self.optimizer.step()
                self.optimizer.zero_grad()
            samples += accelerator.gather_for_metrics(indices).tolist()
            if accelerator.sync_gradients:
                plain.step(samples, accelerator.optimizer_step_was_skipped)
                samples, count = [], count + 1
                yield count

    def train(self, plain: _Plain) -> None:
        for _ in self.steps(plain):
            pass


class _Plain:
    """The same model in plain PyTorch, which takes the samples of all ranks."""

    def __init__(self, accelerator: Accelerator, device: torch.device, precision: str = "no") -> None:
        self._inputs, self._model, self._dtype = _inputs(accelerator), _model(0).to(device), _DTYPES.get(precision)
        self._optimizer, self._device = _optimizer(self._model), device
        self._seen: list[int] = []
        self.probe = self._inputs[:_BATCH]
        self._before = self._forward(self.probe).detach().cpu()

    def step(self, samples: list[int], is_skipped: bool) -> None:
        self._seen += samples
        if is_skipped:
            return
        batches = self._inputs[samples].split(_BATCH)
        for batch in batches:
            mse_loss(self._forward(batch), batch.flip(1).to(self._device)).backward()
        for weight in self._model.parameters():  # Dividing the loss instead would underflow in fp16 on many ranks.
            assert weight.grad is not None
            weight.grad /= len(batches)
        self._optimizer.step()
        self._optimizer.zero_grad()

    @torch.no_grad()
    def compare(self, run: _Run) -> None:
        found = run.model(self.probe.to(run.accelerator.device, run.dtype)).float().cpu()
        expected, tolerance = self._forward(self.probe).cpu(), _TOLERANCES[str(run.accelerator.mixed_precision)]
        if sorted(self._seen) != list(range(len(self._inputs))):
            raise CheckError("samples were lost or repeated")
        expect_close("the update", found - self._before, expected - self._before, tolerance)

    def _forward(self, batch: torch.Tensor) -> torch.Tensor:
        with torch.autocast(self._device.type, self._dtype) if self._dtype else contextlib.nullcontext():
            output: torch.Tensor = self._model(batch.to(self._device))
        return output.float()
