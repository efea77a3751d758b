"""Calls of transformers models inside a block of context parallelism.

A model takes its part for a whole sequence: it counts from 0, shifts labels, builds a mask and pools. So a language
model gets the positions, labels and masks of the whole. Any other head runs on whole sequences, and only the model
beneath it on a part.
"""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from paceline._internal.core.errors import SettingError, UnsupportedError
from paceline._internal.core.forward_wrappers import (
    Forward,
    ForwardWrapper,
    has_forward_wrapper,
    set_forward,
    unwrap_forward,
)
from paceline._internal.core.transformers_private.model import attn_implementation
from paceline._internal.strategies.fsdp import context_heads as heads
from paceline._internal.strategies.fsdp.activation_checkpoint import Recomputed
from paceline._internal.strategies.fsdp.context_masks import IGNORED_LABEL, Masks, attention_layers, text_config
from paceline._internal.strategies.fsdp.context_positions import own_counting, share_largest_position
from paceline._internal.strategies.fsdp.router_loss import MeanOverRanks, balanced_over
from paceline._internal.strategies.fsdp.sequence_parts import Parts

_ITEMS = "num_items_in_batch"
_BY_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids", "shift_labels", "labels")


class _Caller(enum.Enum):
    SCRIPT = enum.auto()
    HEAD = enum.auto()  # It works on whole sequences.
    MODEL = enum.auto()  # It has got all that it needs, and passes that on.


class _InBlock(ForwardWrapper):
    def __init__(self, function: Forward, model: nn.Module, models: Models) -> None:
        super().__init__(function)
        self._model, self._models = model, models

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._models.call(self._model, self.__wrapped__, args, kwargs)


class Models:
    """Whatever it changes is undone when `until` closes."""

    def __init__(self, parts: Parts, masks: Masks, until: ExitStack) -> None:
        self._parts, self._masks, self._until = parts, masks, until
        self._inner_caller: _Caller | None = None
        self._is_prepared: dict[nn.Module, bool] = {}
        self._hooked: set[nn.Module] = set()

    @property
    def _caller(self) -> _Caller:
        return self._inner_caller or (_Caller.HEAD if self._parts.script_has_whole else _Caller.SCRIPT)

    def adopt(self, root: nn.Module, is_prepared: bool) -> None:
        for module in root.modules():
            if module not in self._is_prepared and (heads.is_transformer(module) or heads.is_peft_wrapper(module)):
                self._is_prepared[module] = is_prepared
                set_forward(module, _InBlock(module.forward, module, self))
                self._until.callback(unwrap_forward, module, _InBlock)

    def adopt_when_called(self) -> None:
        """Attention is replaced for the whole process, so also for a teacher that was never prepared."""

        def call(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if model not in self._is_prepared:
                self.adopt(model, is_prepared=False)
            return nn.Module.__call__(model, *args, **kwargs)

        for module, name in [("transformers.modeling_utils", "PreTrainedModel"), ("peft.peft_model", "PeftModel")]:
            kind = heads.loaded_class(module, name)
            if kind is not None and "__call__" not in vars(kind):
                kind.__call__ = call
                self._until.callback(delattr, kind, "__call__")
        losses = heads.loaded_class("transformers.loss.loss_utils", "LOSS_MAPPING") or {}
        for name in [name for name, each in losses.items() if each is losses["ForCausalLM"]]:
            self._until.callback(losses.__setitem__, name, losses[name])
            losses[name] = functools.partial(self._causal_loss, losses[name])

    def _causal_loss(self, function: Callable[..., Tensor], logits: Tensor, labels: Any, *args: Any, **kw: Any) -> Any:
        """For a model whose call went unseen, since it was compiled or called as `forward`."""
        is_part = isinstance(labels, Tensor) and labels.shape[1:] == (self._parts.length,)
        if self._caller is not _Caller.SCRIPT or self._masks.are_off or not is_part or len(args) > 1:
            return function(logits, labels, *args, **kw)
        if kw.get("shift_labels") is not None:
            return function(logits, labels, *args, **kw)
        kw["shift_labels"] = self._shifted(labels)
        if kw.get(_ITEMS) is not None:
            return function(logits, labels, *args, **kw)
        return self._mean(function(logits, labels, *args, **kw | {_ITEMS: self._mean_count(kw["shift_labels"])}))

    def call(self, model: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._parts.is_open or self._masks.are_off:
            return forward(*args, **kwargs)
        if heads.is_peft_wrapper(model):
            heads.check_adapters(model)
            return forward(*args, **kwargs)
        if self._caller is _Caller.MODEL:
            return self._guarded(model, forward(*args, **kwargs))
        names = _positional_names(type(model))
        inputs = dict(zip(names, args, strict=False)) | kwargs
        if len(inputs) < len(args) + len(kwargs):
            raise UnsupportedError(f"Under cp_size, give {type(model).__name__} each argument once, and by its name.")
        given = (inputs.get(name) for name in ("input_ids", "inputs_embeds", *names[: bool(args)]))
        tokens = next((each for each in given if isinstance(each, Tensor) and each.ndim > 1), None)
        if not self._is_prepared[model] and self._stays_whole(model, tokens):
            return self._on_whole(forward, args, kwargs)
        if not attention_layers(model):
            if getattr(model, "main_input_name", None) == "input_ids":
                raise UnsupportedError(
                    f"{type(model).__name__} has no attention that ring attention can replace, so each process would "
                    "see only its part of a sequence. Use dp_shard_size or tp_size instead of cp_size."
                )
            return forward(*args, **kwargs)
        self._masks.check(model, attention_layers(model))
        if tokens is None:
            raise UnsupportedError(f"Under cp_size, {type(model).__name__} needs input_ids or inputs_embeds.")
        if self._caller is _Caller.HEAD:
            return self._below_head(model, forward, inputs, tokens)
        self._require_split({"The input": tokens})
        if not heads.head_needs_whole(model, inputs):
            return self._on_part(model, forward, inputs, tokens)
        if heads.has_own_forward(model) and inputs.get("labels") is None and not heads.keeps_some_logits(inputs):
            # The script computes the loss, on parts. Which outputs would have to be cut again can't be known.
            if heads.takes(model, "position_ids") and inputs.get("position_ids") is None and not own_counting(model):
                inputs["position_ids"] = self._parts.positions[None]
            return forward(**inputs)
        return self._with_whole_head(model, forward, inputs, tokens)

    def _stays_whole(self, model: nn.Module, tokens: Tensor | None) -> bool:
        """Whether a model that is not prepared has got something else than this rank's part."""
        if tokens is None or getattr(model, "main_input_name", "input_ids") != "input_ids":
            return True
        parts, length = self._parts, tokens.shape[1]
        is_causal = any(each.is_causal for each in attention_layers(model))
        can_split = is_causal and attn_implementation(text_config(model)) == "sdpa"
        if can_split and torch.is_grad_enabled() and _recomputes(model):
            return False  # Layers that run again in the backward pass would get ring attention.
        if self._caller is _Caller.HEAD:
            return not can_split or length != parts.whole_length
        if length == parts.length and not tokens.is_floating_point() and not _is_among(tokens, parts.buffers):
            raise SettingError(
                f"{type(model).__name__} is not prepared, and gets {length} tokens that are not among the buffers of "
                "maybe_context_parallel, although a part has just as many. If they are a part, put the whole among the "
                "buffers. If not, call the model outside the block."
            )
        was_shifted = can_split and length == parts.length - 1 > 1
        return length != parts.length and not was_shifted

    def _on_whole(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._masks.are_off = True
        try:
            return forward(*args, **kwargs)
        finally:
            self._masks.are_off = False

    def _with_whole_head(self, model: nn.Module, forward: Forward, inputs: dict[str, Any], tokens: Tensor) -> Any:
        parts, labels, whole = self._parts, inputs.get("labels"), dict(inputs)
        for name, each in inputs.items():
            if isinstance(each, Tensor) and (name in _BY_TOKEN or each is tokens or parts.is_buffer(each)):
                whole[name] = parts.whole(each)
        if labels is not None and not parts.is_buffer(labels) and heads.may_score_samples(model, parts.length):
            whole["labels"] = labels  # There are as many classes as a part has tokens.
        if inputs.get(_ITEMS) is not None:
            whole[_ITEMS] = parts.items_of_whole(inputs[_ITEMS])
        with self._called_by(_Caller.HEAD):
            outputs = _with_loss(forward(**whole), parts.share_of)
        if heads.keeps_some_logits(inputs):
            return outputs
        return parts.own_outputs(outputs, len(tokens), not heads.may_score_samples(model, parts.whole_length))

    def _below_head(self, model: nn.Module, forward: Forward, inputs: dict[str, Any], tokens: Tensor) -> Any:
        parts = self._parts
        if heads.head_needs_whole(model, inputs):
            return forward(**inputs)
        if tokens.shape[1] != parts.whole_length:
            raise UnsupportedError(
                f"{type(model).__name__} gets {tokens.shape[1]} tokens from the model around it, and the block has "
                f"split sequences of {parts.whole_length}. Use dp_shard_size or tp_size instead of cp_size."
            )
        own = {name: parts.own(each) if isinstance(each, Tensor) else each for name, each in inputs.items()}
        if inputs.get(_ITEMS) is not None:
            own[_ITEMS] = inputs[_ITEMS] / parts.group.size
        outputs = self._on_part(model, forward, own, parts.own(tokens))
        if parts.needs_only_loss and getattr(outputs, "loss", None) is not None:
            return outputs
        outputs = parts.whole_outputs(outputs, len(tokens), True)
        if getattr(outputs, "pooler_output", None) is not None:  # It comes from the first token.
            outputs["pooler_output"] = parts.of_all_ranks(outputs.pooler_output)[0]
        return outputs

    def _on_part(self, model: nn.Module, forward: Forward, inputs: dict[str, Any], tokens: Tensor) -> Any:
        parts, layers = self._parts, attention_layers(model)
        self._hook_into(model, layers)
        inputs = {name: _kept_for_backward(each) for name, each in inputs.items()}
        self._require_split({name: inputs.get(name) for name in ("labels", "shift_labels", "position_ids")})
        labels, mask = inputs.get("labels"), inputs.pop("attention_mask", None)
        if labels is not None and labels.ndim == 2 and inputs.get("shift_labels") is None:
            inputs["shift_labels"] = self._shifted(labels)
        shifted = inputs.get("shift_labels")
        sequences = self._masks.describe(len(tokens), mask, inputs.get("position_ids"), shifted)
        if self._caller is _Caller.HEAD and mask is not None and not (real := parts.whole(mask).bool()).all():
            sequences.real = real  # A head may read the padding's outputs too, as a softmax over positions does.
        if inputs.get("position_ids") is None:
            count = own_counting(model)
            inputs["position_ids"] = parts.own(count(parts, tokens, mask)) if count else parts.positions[None]
        if inputs.get("token_type_ids") is not None:  # Trainer leaves them whole.
            inputs["token_type_ids"] = parts.own(inputs["token_type_ids"])
        averages = shifted is not None and (inputs.get(_ITEMS) is None or self._caller is _Caller.HEAD)
        # Trainer takes the loss for a term of a sum, and a router's loss in it is already that of whole sequences.
        is_term = shifted is not None and not averages and parts.loss_gets_multiplied
        if is_term:
            inputs[_ITEMS] = inputs[_ITEMS] / parts.group.size
        elif shifted is not None and inputs.get(_ITEMS) is None:
            inputs[_ITEMS] = self._mean_count(shifted)
        with (
            self._masks.intercepted(model, layers, sequences) as takes_mask,
            self._called_by(_Caller.MODEL),
            _noise_of_whole(model, parts.group.size),
        ):
            if takes_mask:
                # Without a mask, transformers would take the jump in this rank's positions for a document's start.
                ones = tokens.new_ones(tokens.shape[:2], dtype=torch.bool)
                inputs["attention_mask"] = ones if mask is None else parts.own(mask)
            outputs = self._guarded(model, forward(**inputs))
        return _with_loss(outputs, self._mean if averages else parts.share_of) if averages or is_term else outputs

    def _shifted(self, labels: Tensor) -> Tensor:
        return self._parts.own(nn.functional.pad(self._parts.whole(labels)[:, 1:], (0, 1), value=IGNORED_LABEL))

    def _mean_count(self, labels: Tensor) -> Tensor:
        return self._parts.group.all_reduce((labels != IGNORED_LABEL).sum()) / self._parts.group.size

    def _mean(self, loss: Tensor) -> Tensor:
        mean: Tensor = MeanOverRanks.apply(loss, self._parts.group)  # type: ignore[no-untyped-call]
        return mean

    def _hook_into(self, model: nn.Module, layers: list[nn.Module]) -> None:
        if model in self._hooked:
            return
        self._until.enter_context(balanced_over(model, self._parts.group))
        for layer in layers:
            if layer not in self._hooked:
                self._masks.hook_into(model, layer, self._until)
        for module in model.modules():
            if module not in self._hooked:
                share_largest_position(module, self._parts, self._until)
        self._hooked.update(model.modules())

    def _require_split(self, named: Mapping[str, Any]) -> None:
        for name, value in named.items():
            if value is not None and value.shape[1:2] != (self._parts.length,):
                raise SettingError(
                    f"{name} has not been split, or has been cut since. Put it in the buffers of "
                    "maybe_context_parallel, and pass it on as it is."
                )

    def _guarded(self, model: nn.Module, outputs: Any) -> Any:
        """Ring attention guards itself, but too late for a layer that runs again first."""
        hidden = outputs[0] if isinstance(outputs, tuple) else getattr(outputs, "last_hidden_state", None)
        if isinstance(hidden, Tensor) and hidden.requires_grad and hidden.ndim == 3 and _recomputes(model):
            self._parts.forbid_late_backward(hidden)
        return outputs

    def check_attention(self) -> None:
        if self._caller is _Caller.HEAD:
            raise UnsupportedError(
                "Under cp_size, a model's head runs on whole sequences, and this one computes attention by itself. "
                "Let it call the transformers model beneath it and not that model's layers, or use dp_shard_size."
            )

    @contextmanager
    def _called_by(self, caller: _Caller) -> Iterator[None]:
        before, self._inner_caller = self._inner_caller, caller
        try:
            yield
        finally:
            self._inner_caller = before


@contextmanager
def _noise_of_whole(model: nn.Module, size: int) -> Iterator[None]:
    """NEFTune divides its noise by the root of the length."""
    with ExitStack() as undo:
        for module in model.modules():
            if alpha := vars(module).get("neftune_noise_alpha"):
                undo.callback(setattr, module, "neftune_noise_alpha", alpha)
                module.neftune_noise_alpha = alpha / size**0.5
        yield


def _is_among(tensor: Tensor, buffers: Sequence[Tensor]) -> bool:
    """A copy counts, and so do some of a buffer's rows."""
    if any(tensor.untyped_storage().data_ptr() == each.untyped_storage().data_ptr() for each in buffers):
        return True
    return any(each.shape == tensor.shape and torch.equal(each.to(tensor), tensor) for each in buffers)


def _kept_for_backward(value: Any) -> Any:
    """The block's end overwrites its buffers."""
    return value.clone() if isinstance(value, Tensor) and not value.is_floating_point() else value


def _with_loss(outputs: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(outputs, tuple) and getattr(outputs[0], "ndim", None) == 0:
        return change(outputs[0]), *outputs[1:]
    if isinstance(outputs, dict):
        if outputs.get("loss") is not None:
            outputs["loss"] = change(outputs["loss"])
    elif getattr(outputs, "loss", None) is not None:
        outputs.loss = change(outputs.loss)
    return outputs


def _recomputes(model: nn.Module) -> bool:
    return any(
        (each.training and vars(each).get("gradient_checkpointing")) or has_forward_wrapper(each, Recomputed)
        for each in model.modules()
    )


def _positional_names(kind: type) -> list[str]:
    """A subclass whose `forward` takes only `*args` has those of its parent."""
    for forward in (vars(each)["forward"] for each in kind.__mro__ if "forward" in vars(each)):
        parameters = list(inspect.signature(forward).parameters.values())[1:]
        if names := [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]:
            return names
    return []
