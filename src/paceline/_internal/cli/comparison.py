"""Comparing two recorded runs, and guessing why they differ."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch

from paceline._internal.core.errors import UsageError
from paceline._internal.loop.callbacks.check_recorder import TRAINER_FILE

Record = dict[str, Any]

_TOLERANCES = {"no": 1e-3}
_TOLERANCE_IN_LOW_PRECISION = 5e-2
# Adam makes a full-sized update out of a gradient that is only rounding noise, such as that of an attention key's bias.
_NOISE_LEVEL = 1e-4


class Verdict(NamedTuple):
    agrees: bool
    text: str


class _Advice(NamedTuple):
    """What the script at hand can do about each cause."""

    seed: str = "Call set_seed(0) first."
    global_batch: str = "Pass Accelerator(global_batch_size=N), or --global_batch_size N."
    schedule: str = 'Pass Accelerator(scheduler_unit="step").'
    loss: str = "a mean over tokens that needs backward(loss, weight=...)"
    is_refused: bool = False


def _advice(start: Record) -> _Advice:
    trainer = start.get("trainer")
    if trainer is None:
        return _Advice()
    fix = (
        f"Launch with --global_batch_size {trainer['samples']}, or another multiple of the batch size."
        if trainer["refusal"] is None
        else f"A global batch size cannot cure that for this Trainer: {trainer['refusal']}."
    )
    if start["uses_global_batch"]:
        fix = "Look for a setting, such as max_steps, that the script works out from the number of ranks."
    seed = "Call set_seed(0) before the model is built."
    return _Advice(seed, fix, fix, "a factor of the number of ranks", trainer["refusal"] is not None)


def load_records(folder: Path) -> list[Record]:
    """The state before training, and after each step."""
    records = [torch.load(file, weights_only=True) for file in sorted(folder.glob("*.pt"))]
    if len(records) < 2 or not records[-1]["weights"]:
        raise UsageError(
            "The script ended without an optimizer step that Paceline could see. "
            "It must pass its model and its optimizer to accelerator.prepare(), and train."
        )
    if (folder / TRAINER_FILE).exists():
        records[0]["trainer"] = json.loads((folder / TRAINER_FILE).read_bytes())
    return records


def compare(one: list[Record], two: list[Record], tolerance: float | None) -> Verdict:
    start, other_start = one[0]["weights"], two[0]["weights"]
    advice = _advice(one[0])
    if start.keys() != other_start.keys() or not all(torch.equal(start[name], other_start[name]) for name in start):
        return Verdict(False, f"The weights differ before step 1.\nLikely cause: no seed. {advice.seed}")
    if tolerance is None:
        tolerance = _TOLERANCES.get(one[0]["precision"], _TOLERANCE_IN_LOW_PRECISION)
    is_noise = {name: torch.zeros_like(weight, dtype=torch.bool) for name, weight in start.items()}
    largest = 0.0
    for step, (first, second) in enumerate(zip(one[1:], two[1:], strict=False), start=1):
        start = {name: each for name, each in start.items() if _is_in_both(name, each, first, second)}
        _mark_noise(is_noise, first["gradients"])
        gap = _relative_gap(start, first["weights"], second["weights"], is_noise)
        if not gap <= tolerance:
            cause = _cause(first, second, one[0]["uses_global_batch"], advice)
            return Verdict(False, f"The weights first differ at step {step}, by {gap:.1%} of their movement.\n{cause}")
        largest = max(largest, gap)
        # A weight that is new or unfrozen is measured from here on.
        for name in first["weights"].keys() - start.keys():
            start[name] = first["weights"][name]
            is_noise[name] = torch.zeros_like(start[name], dtype=torch.bool)
    if len(one) != len(two):
        counts = f"{len(one) - 1} steps on 1 rank, and {len(two) - 1} on 2"
        return Verdict(False, f"The weights differ at the end: the script takes {counts}.\n{advice.global_batch}")
    return Verdict(
        True,
        f"The weights agree on 1 and 2 ranks for {len(one) - 1} steps, within {largest:.0e} of their movement."
        + _note_on_state(one[-1].get("stateful", {})),
    )


def _is_in_both(name: str, weight: torch.Tensor, *records: Record) -> bool:
    return all(name in each["weights"] and each["weights"][name].shape == weight.shape for each in records)


def _describe_modules(stateful: dict[str, list[str]]) -> str:
    module, tensors = next(iter(stateful.items()))
    return f"{module} ({', '.join(tensors)})" + f" and {len(stateful) - 1} more" * (len(stateful) > 1)


def _note_on_state(stateful: dict[str, list[str]]) -> str:
    if not stateful:
        return ""
    return (
        f"\nThe forward pass changes the state of {_describe_modules(stateful)}. That state follows one rank's "
        "batches, so it differs, and so will an evaluation or a later step that uses it."
    )


def _mark_noise(is_noise: dict[str, torch.Tensor], gradients: dict[str, torch.Tensor]) -> None:
    if not gradients:
        return
    level = _NOISE_LEVEL * torch.cat(list(gradients.values())).nan_to_num(0, 0, 0).square().mean().sqrt()
    for name, gradient in gradients.items():
        if name in is_noise and gradient.shape == is_noise[name].shape:
            is_noise[name] |= (gradient != 0) & (gradient.abs() < level)


def _relative_gap(start: Record, first: Record, second: Record, is_noise: Record) -> float:
    gap = movement = 0.0
    for name, origin in start.items():
        rounding = 2 * torch.finfo(torch.float32).eps * first[name].abs()
        gap += float(((first[name] - second[name]).abs() - rounding).clamp(min=0)[~is_noise[name]].square().sum())
        movement += float((first[name] - origin)[~is_noise[name]].square().sum())
    return math.sqrt(gap / movement) if movement else math.inf if gap else 0.0


def _cause(first: Record, second: Record, uses_global_batch: bool, advice: _Advice) -> str:
    sizes = len(first["samples"]), len(second["samples"])
    lr_one, lr_two = first["learning_rates"], second["learning_rates"]
    # Batch norm does not use its running statistics in training.
    stateful = {name: each for name, each in first.get("stateful", {}).items() if "running_mean" not in each}
    if any(weight.isnan().any() for weight in first["weights"].values()):
        cause = "training diverged. The weights are NaN on 1 rank too."
    elif sizes[0] != sizes[1]:
        cause = f"batch size. The step has {sizes[0]} samples on 1 rank, and {sizes[1]} on 2. {advice.global_batch}"
    elif first["samples"] != second["samples"]:
        fix = "Seed the dataset's own randomness." if uses_global_batch else advice.global_batch
        cause = f"order. The step has other samples on 2 ranks, or they are augmented differently. {fix}"
    elif not all(math.isclose(*pair, rel_tol=1e-6) for pair in zip(lr_one, lr_two, strict=False)):
        fix = "Make it independent of the number of ranks." if uses_global_batch else advice.schedule
        cause = f"learning rate. It is {lr_one[0]:g} on 1 rank, and {lr_two[0]:g} on 2. {fix}"
    elif first["has_dropout"] and not uses_global_batch:
        cause = f"dropout, which draws other masks on 2 ranks. {advice.global_batch}"
    elif first["has_batch_norm"] and not uses_global_batch:
        cause = f"batch normalisation over other groups of samples. {advice.global_batch}"
    elif stateful:
        cause = (
            f"the state of {_describe_modules(stateful)}, which changes in each forward pass, as with spectral_norm, a "
            "codebook's moving average or a quantisation observer. A rank sees only its own batches of a step. Update "
            "that state once per optimizer step, or make a step one batch."
        )
    elif advice.is_refused:
        cause = f"the batches or the loss. {advice.global_batch}"
    else:
        cause = (
            "the loss. The samples and the learning rate agree, so look for a loss that couples samples, "
            f"{advice.loss}, or code that depends on the rank."
        )
    return f"Likely cause: {cause}"
