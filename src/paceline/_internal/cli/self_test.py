"""What `paceline test` runs in each process."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

from paceline._internal.accelerator.accelerator import Accelerator
from paceline._internal.core.settings import deepspeed, fsdp
from paceline._internal.core.settings.training import GLOBAL_BATCH_SIZE
from paceline._internal.runtime.distributed import world

_WIDTH = _BATCH = 16  # FP8 needs multiples of 16.


class _Mismatch(Exception):
    pass


def _expect(found: object, expected: object) -> None:
    if found != expected:
        raise _Mismatch(f"got {found}, expected {expected}")


def _tensor_collectives(accelerator: Accelerator) -> None:
    rank, size = accelerator.process_index, accelerator.num_processes
    own = torch.tensor([float(rank)], device=accelerator.device)
    _expect(accelerator.gather(own).tolist(), list(range(size)))
    _expect(accelerator.reduce(own, "sum").item(), sum(range(size)))
    _expect(world.broadcast(own.clone(), size - 1).item(), size - 1)
    _expect(len(accelerator.pad_across_processes(own.repeat(rank + 1))), size)


def _object_collectives(accelerator: Accelerator) -> None:
    _expect(world.gather_object([accelerator.process_index]), list(range(accelerator.num_processes)))
    _expect(world.broadcast_object_list([accelerator.process_index]), [0])


def _loader(accelerator: Accelerator) -> None:
    count = 5 * accelerator.num_processes + 1
    samples: Any = range(count)
    loader = accelerator.prepare(DataLoader(samples, batch_size=2, shuffle=True))
    seen = [sample for batch in loader for sample in accelerator.gather_for_metrics(batch).tolist()]
    _expect(sorted(seen), list(samples))


def _training(accelerator: Accelerator) -> None:
    """Follows the job's steps with a plain model on one CPU, and compares how the two models' outputs have moved."""
    torch.manual_seed(0)
    count = 2 * _BATCH * accelerator.num_processes * accelerator.gradient_accumulation_steps
    inputs = torch.randn(count, _WIDTH)
    targets = inputs.flip(1)
    plain = torch.nn.Sequential(torch.nn.Linear(_WIDTH, _WIDTH), torch.nn.Tanh(), torch.nn.Linear(_WIDTH, _WIDTH))
    model, plain_optimizer = copy.deepcopy(plain), torch.optim.SGD(plain.parameters(), lr=1.0)
    vars(model).update(_no_split_modules=["Linear"], _tp_plan={"0": "colwise", "2": "rowwise"})  # As in transformers.
    loader = DataLoader(TensorDataset(torch.arange(count), inputs, targets), batch_size=_BATCH)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1.0), loader)
    dtype = next(model.parameters()).dtype
    probe, step_samples = inputs[:_BATCH], []
    before = plain(probe).detach()
    for indices, batch, wanted in loader:
        with accelerator.accumulate(model):
            accelerator.backward(mse_loss(model(batch.to(dtype)).float(), wanted))
            optimizer.step()
            optimizer.zero_grad()
        step_samples += accelerator.gather_for_metrics(indices).tolist()
        if accelerator.sync_gradients:
            if not accelerator.optimizer_step_was_skipped:
                mse_loss(plain(inputs[step_samples]), targets[step_samples]).backward()
                plain_optimizer.step()
                plain_optimizer.zero_grad()
            step_samples = []
    with torch.no_grad():
        expected, found = plain(probe), model(probe.to(accelerator.device, dtype)).float().cpu()
    error = float((found - expected).norm() / (expected - before).norm())
    tolerance = {"no": 0.01, "fp8": 0.4}.get(str(accelerator.mixed_precision), 0.1)
    if not error <= tolerance:
        raise _Mismatch(f"the update differs from that of plain PyTorch by {error:.0%}")


_CHECKS: dict[str, Callable[[Accelerator], None]] = {
    "gather, reduce, broadcast and pad": _tensor_collectives,
    "collectives on objects": _object_collectives,
    "a sharded loader gives every sample once": _loader,
    "training steps match plain PyTorch": _training,
}


def main() -> int:
    # These speak of the user's own model and data.
    for setting in (GLOBAL_BATCH_SIZE, fsdp.TRANSFORMER_LAYER_CLS_TO_WRAP, deepspeed.MOE_LAYER_CLS_NAMES):
        os.environ.pop(str(setting.env), None)
    accelerator = Accelerator()
    count, has_failed = accelerator.num_processes, False
    setup = (
        f"{accelerator.distributed_type.value} on {accelerator.device.type}, precision {accelerator.mixed_precision}"
    )
    accelerator.print(f"[ok] {count} process{'es' * (count > 1)} started: {setup}")
    for name, check in _CHECKS.items():
        try:
            check(accelerator)
        except _Mismatch as mismatch:
            problem = f"rank {accelerator.process_index}: {mismatch}"
        except Exception:
            accelerator.print(f"[FAILED] {name}")
            raise
        else:
            problem = ""
        problems = [each for each in world.gather_object([problem]) if each]
        accelerator.print(f"[FAILED] {name} ({problems[0]})" if problems else f"[ok] {name}")
        has_failed = has_failed or bool(problems)
    accelerator.print("Some checks failed." if has_failed else "This set-up works.")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
