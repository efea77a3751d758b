"""The optimisation that gives a model's output layer lazy logits."""

from __future__ import annotations

import dataclasses
import functools

from torch import nn

from paceline._internal.core.forward_wrappers import unwrap_forward, wrap_forward
from paceline._internal.optimizations.base import Decision, Optimization
from paceline._internal.optimizations.loss.check import Check
from paceline._internal.optimizations.loss.output_layer import LazyForward, Usage, least_rows
from paceline._internal.optimizations.trial.comparison import Trials
from paceline._internal.strategies.unwrap import fsdp_units

_LEAST_CLASSES = 1000


class ChunkedLoss(Optimization):
    """It is checked inside the first real loss, wherever the model or the script computes that."""

    name = "chunked_loss"
    needs_trials = False

    @functools.cached_property
    def _layers(self) -> list[nn.Linear]:
        return _output_layers(self.model)

    @functools.cached_property
    def _usage(self) -> Usage:
        is_gathered = fsdp_units(self.model) or self.loop.strategy.obstacle_to_trials(self.model)
        return Usage(is_on_trial=False, owns_weight=not is_gathered)

    def obstacle(self) -> str | None:
        if not self._layers:
            return "the model has no plain linear output layer with many classes"
        return None

    def apply(self) -> None:
        for layer in self._layers:
            wrap_forward(layer, LazyForward, layer, self._usage)

    def remove(self) -> None:
        self._usage.is_on_trial = False
        for layer in self._layers:
            unwrap_forward(layer, LazyForward)

    def decide(self, trials: Trials) -> Decision:
        # The other optimisations' trials need no check of this one, and would count its time and memory.
        self._usage.is_on_trial, self._usage.check = True, Check(None)
        return Decision(True, "it is checked at the first loss")

    def after_trials(self) -> None:
        vars(self._usage).update(check=None, layers=0, losses=0, builds=0, logits_bytes=0)

    def review(self, decision: Decision) -> Decision:
        self._usage.is_on_trial = False
        ranks = self.loop.strategy.process.world.all_gather_object("optimize", dataclasses.replace(self._usage))
        checks = [each.check for each in ranks if each.check is not None]
        if fault := next((each.fault for each in checks if each.fault), None):
            return Decision(False, fault)
        if not any(each.layers for each in ranks):
            return Decision(False, "the output layer is split between ranks, compiled, or bypassed, as TRL does")
        if not any(each.losses for each in ranks):
            return Decision(False, "the loss is not a plain cross-entropy of the output layer's logits")
        size, speedup = max(each.logits_bytes for each in ranks), min(each.speedup for each in checks)
        logits = f"the logits ({-(-size // 2**20):,} MiB)"
        if any(each.builds for each in ranks):
            gain = f"the script reads {logits}, but their gradients are never built"
        else:
            gain = f"{logits} and their gradients are never built"
        rows = max(map(least_rows, self._layers))
        reason = f"{gain} for {rows} or more tokens; the layer and the loss are {speedup:.2f} times as fast"
        return Decision(True, reason, speedup, size, max(each.difference for each in checks))


def _output_layers(model: nn.Module) -> list[nn.Linear]:
    """What the model names, or else its widest layer. PEFT keeps a trainable copy of a layer beside the original."""
    named = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    linear = [each for each in (named or model).modules() if isinstance(each, nn.Linear)]
    classes = max((each.out_features for each in linear), default=0)
    widest = [each for each in linear if each.out_features == classes > each.in_features]
    if named is None and (len(widest) > 1 or classes < _LEAST_CLASSES):
        return []
    return [each for each in widest if getattr(each.forward, "__func__", None) is nn.Linear.forward]
