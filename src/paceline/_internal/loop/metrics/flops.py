"""The FLOPs of any step, from those of a few steps that were counted.

Matrix products make FLOPs a polynomial of the second degree in the sizes of a sample, times the number of samples. So a
few counts give the FLOPs of every batch shape, and of every mix of shapes in one step.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from paceline._internal.core.torch_private.compiler import has_dispatch_mode
from paceline._internal.loop.metrics.batches import Shapes

Terms = NDArray[np.float64]
NO_TERMS: Terms = np.zeros(10)
_MOST_COUNTS = 16
_SPARE_COUNTS = 2  # Beyond those that the polynomial needs. They show whether it holds.
_TOLERANCE = 0.05
# Of models with experts, another modality, or attention whose heads have several sizes.
_UNUSUAL_SETTING = re.compile(r"n\w*_experts|moe_\w+|(vision|audio)_config|kv_lora_rank|add_cross_attention")


@functools.lru_cache(maxsize=4096)
def terms_of(shapes: Shapes) -> Terms:
    """With B samples of the sizes s, t and u: B, Bs, Bt, Bu, Bs², Bst and so on."""
    if not shapes or not (rows := shapes[0][0]):
        return NO_TERMS
    sizes = [1.0, *(math.prod(each) / rows for each in shapes), 0.0, 0.0][:4]
    return np.array([rows * a * b for a, b in itertools.combinations_with_replacement(sizes, 2)])


class FlopCounter:
    """Counts a step by watching its operators as they run, so nothing is computed twice.

    Args:
        may_watch: False where watching could change what runs.
    """

    def __init__(self, models: list[nn.Module], may_watch: bool) -> None:
        self._models, self._may_watch = models, may_watch
        self._watch: Any = None
        self._is_counting = False
        self.forget()

    def forget(self) -> None:
        self._counts: list[tuple[Terms, int]] = []
        self._seen: set[Shapes] = set()
        self._attempts, self._trained = 0, -1
        self._is_countable, self._wants_more = self._may_watch, False

    def begin_step(self, shapes: Shapes) -> None:
        """Count the step that begins with a batch of these shapes, if that would tell something new."""
        self.cancel()
        is_known = not shapes or (shapes in self._seen and not self._wants_more)
        if is_known or not self._is_countable or self._attempts >= _MOST_COUNTS:
            return
        from paceline._internal.core.torch_private.flops import FlopWatch, has_compiled_code

        if len(self._seen) < 100_000:
            self._seen.add(shapes)
        _, rank, is_determined = self._fit(terms_of(shapes))
        if is_determined and len(self._counts) >= rank + _SPARE_COUNTS and not self._wants_more:
            return
        self._is_countable = not has_compiled_code()
        if self._is_countable and not has_dispatch_mode():
            self._attempts, self._wants_more, self._watch = self._attempts + 1, True, FlopWatch()
            self._is_counting = True
            self._watch.start()

    def set_paused(self, is_paused: bool) -> None:
        if self._is_counting:
            self._watch.is_paused = is_paused

    def end_step(self, terms: Terms) -> None:
        if self._is_counting:
            self._counts.append((terms, self._watch.total))
            self._is_countable = self._watch.is_complete and self._watch.total > 0
            self._trained, self._wants_more = self._count_trained(), False
        self.cancel()

    def cancel(self) -> None:
        self._is_counting = False
        if self._watch is not None and self._watch.stop():
            self._watch = None

    def estimate(self, terms: Terms, ranks_per_batch: float, is_text: bool) -> float | None:
        """This rank's FLOPs for steps with that sum of terms. `is_text` says that their first size is a length."""
        if self._counts and self._trained != self._count_trained():  # Layers were frozen, or thawed.
            self.forget()
        if not self._is_countable:
            flops = _causal_lm_flops(self._models, terms) if is_text else None
            return flops and flops / ranks_per_batch
        flops, _, is_determined = self._fit(terms)
        self._wants_more |= not is_determined
        return flops if is_determined else None

    def _fit(self, terms: Terms) -> tuple[float | None, int, bool]:
        """The FLOPs for these terms, the number of independent counts, and whether those determine the FLOPs."""
        if not self._counts:
            return None, 0, False
        rows, flops = (np.array(each, dtype=float) for each in zip(*self._counts, strict=True))
        scale = np.maximum(rows.max(0), 1)
        rows, wanted = rows / scale, terms / scale
        inverse = np.linalg.pinv(rows, 1e-10)
        factors, projection = inverse @ flops, inverse @ rows
        is_determined = np.linalg.norm(projection @ wanted - wanted) <= 1e-6 * np.linalg.norm(wanted)
        holds = np.allclose(rows @ factors, flops, rtol=_TOLERANCE) and wanted @ factors > 0
        return float(wanted @ factors) if holds else None, round(np.trace(projection)), bool(is_determined)

    def _count_trained(self) -> int:
        return sum(each.requires_grad for model in self._models for each in model.parameters())


def _causal_lm_flops(models: list[nn.Module], terms: Terms) -> float | None:
    """By the usual formula, for a dense transformers decoder whose operators cannot be watched."""
    trained = [model for model in models if any(each.requires_grad for each in model.parameters())]
    decoders = [each for model in trained for each in model.modules() if _is_causal_lm(each)]
    if len(trained) != 1 or not decoders:
        return None
    config: Any = decoders[-1].config
    layers, heads = getattr(config, "num_hidden_layers", None), getattr(config, "num_attention_heads", None)
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    is_unusual = any(value and _UNUSUAL_SETTING.fullmatch(key) for key, value in vars(config).items())
    if not layers or not heads or kinds or is_unusual or any(each.ndim > 2 for each in trained[0].parameters()):
        return None
    per_token = 0
    module: Any
    for module in trained[0].modules():
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        if weight is not None and hasattr(module, "in_features"):  # Sharded and quantised weights have other sizes.
            per_token += module.in_features * module.out_features * (6 if weight.requires_grad else 4)
        elif weight is not None and type(module).__name__ == "Conv1D":
            per_token += math.prod(getattr(weight, "ds_shape", weight.shape)) * (6 if weight.requires_grad else 4)
    width = heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
    return float(per_token * terms[1] + 12 * layers * width * terms[4]) or None


def _is_causal_lm(module: nn.Module) -> bool:
    names = [each.__name__ for each in type(module).__mro__ if each.__module__.startswith("transformers")]
    return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)
