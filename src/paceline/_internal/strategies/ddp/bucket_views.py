"""Letting gradients be views of DDP's buckets, although a script may keep one."""

from __future__ import annotations

import sys
from typing import cast

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import TensorWeakRef, WeakIdKeyDictionary

from paceline._internal.core.torch_private.ddp import settle_buckets
from paceline._internal.core.torch_private.storage import base_of, count_users, is_sole_owner

_Gradients = list[tuple[nn.Parameter, torch.Tensor]]


class BucketViews:
    """The next backward pass overwrites a bucket, and with it any gradient that the script has kept.

    So the script gets tensors of its own on the buckets' memory, which are counted before each backward pass. If it
    has kept one, that memory becomes the script's: DDP moves to new memory, and from then on the script gets copies.

    A script may also hold a tensor that is still a `.grad`, and count on backward passes to add to it. DDP would put a
    view in its place, so such a script gets copies too, written into the tensors that it holds.
    """

    def __init__(self, model: nn.Module) -> None:
        self._parameters = list(model.parameters())
        self._buckets: dict[int, _Bucket] = {}
        self._flats = WeakIdKeyDictionary()  # The flat tensor of each bucket that has been seen.
        self._gives_copies = False
        self._is_settled = False
        self._earlier: dict[nn.Parameter, torch.Tensor] = {}

    def before_backward(self, may_average: bool) -> None:
        if not self._gives_copies and (
            any(map(_Bucket.is_kept, self._buckets.values())) or self._has_held_gradient(may_average)
        ):
            self._gives_copies = True
            while self._buckets:
                self._buckets.popitem()[1].move()
        if self._gives_copies:  # Without views, DDP writes the average into the gradient that is there.
            self._earlier = {p: p.grad for p in self._parameters if p.grad is not None and not self._is_ddps(p.grad)}

    def after_backward(self, wrapper: DistributedDataParallel) -> None:
        """DDP has made each gradient its own view of a bucket."""
        for each in self._buckets.values():
            each.note_first_use()
        are_unused = False
        if not self._is_settled and all(self._has_view(p) for p in self._parameters if p.requires_grad):
            # Later, the new buckets would take the place of gradients that the script has seen.
            self._is_settled, are_unused = True, settle_buckets(wrapper)
        found: dict[int, tuple[torch.Tensor, _Gradients]] = {}
        for parameter in self._parameters:
            view = parameter.grad
            if view is not None and (flat := base_of(view)) is not None and self._earlier.get(parameter) is not view:
                found.setdefault(id(flat), (flat, []))[1].append((parameter, view))
        for key, (flat, views) in found.items():
            bucket = self._buckets.get(key)
            if bucket is None or bucket.flat() is not flat:
                self._flats[flat] = None
                if not self._gives_copies:
                    bucket = self._buckets[key] = _Bucket(flat, are_unused)
            can_move = bucket is not None and bucket.learn(flat, views)
            for parameter, view in views:
                if can_move:
                    parameter.grad = view.data
                else:
                    parameter.grad = (
                        self._earlier[parameter].copy_(view) if parameter in self._earlier else view.clone()
                    )
        self._earlier = {}

    def _has_view(self, parameter: nn.Parameter) -> bool:
        view = parameter.grad
        return view is not None and base_of(view) is not None and self._earlier.get(parameter) is not view

    def _is_ddps(self, gradient: torch.Tensor) -> bool:
        return (flat := base_of(gradient)) is not None and flat in self._flats

    def _has_held_gradient(self, may_average: bool) -> bool:
        """Whether the script holds a `.grad` that lies outside the buckets."""
        present = [each for each in self._parameters if each.grad is not None]
        if not may_average:  # Only a view could be mistaken for one of DDP's.
            present = [each for each in present if base_of(cast(torch.Tensor, each.grad)) is not None]
        flats = [flat for bucket in self._buckets.values() if (flat := bucket.flat()) is not None] if present else []
        storages = [each.untyped_storage() for each in flats]
        return any(_is_held_outside(storages, each) for each in present)


def _is_held_outside(storages: list[torch.UntypedStorage], parameter: nn.Parameter) -> bool:
    """Takes the gradient away for a moment, to see whether it, or its memory, has another holder."""
    gradient = cast(torch.Tensor, parameter.grad)
    if gradient.layout is not torch.strided or gradient.requires_grad or gradient.untyped_storage() in storages:
        return False
    alias, reference = gradient.data, TensorWeakRef(gradient)
    parameter.grad = None
    del gradient
    survivor = reference()
    parameter.grad = alias if survivor is None else survivor
    return survivor is not None or not is_sole_owner(alias)


class _Bucket:
    """Holds DDP's tensors weakly, because DDP may replace its buckets."""

    def __init__(self, flat: torch.Tensor, is_unused: bool) -> None:
        self._is_unused = is_unused
        self._users_before = 0
        self.flat = TensorWeakRef(flat)
        self._views: dict[nn.Parameter, TensorWeakRef] = {}
        self._unseen_bytes = flat.nbytes
        self._own_users = sys.maxsize

    def learn(self, flat: torch.Tensor, views: _Gradients) -> bool:
        """Returns whether the bucket can move. It cannot until each of its parameters has had a gradient."""
        self._own_users = min(self._own_users, count_users(flat))
        for parameter, view in views if self._unseen_bytes else ():
            if parameter not in self._views:
                self._views[parameter] = TensorWeakRef(view)
                self._unseen_bytes -= view.nbytes
        return not self._unseen_bytes

    def note_first_use(self) -> None:
        """DDP takes further views of a bucket when it first averages it."""
        if self._is_unused and (flat := self.flat()) is not None and count_users(flat) > self._users_before:
            self._own_users += count_users(flat) - self._users_before
            self._is_unused = False

    def is_kept(self) -> bool:
        if (flat := self.flat()) is None:
            return False
        self._users_before = count_users(flat)
        if self._unseen_bytes or (others := self._users_before - self._own_users) <= 0:
            return False
        # A tensor that is still the `.grad` changes in plain PyTorch too, and so do its aliases.
        gradients = [each.grad for each in self._views if each.grad is not None]
        lent = sum(base_of(each) is None and each.untyped_storage() is flat.untyped_storage() for each in gradients)
        return lent < min(others, len(self._views))

    @torch.no_grad()
    def move(self) -> None:
        """The views that DDP hands out are the very tensors that it writes to, so they can be pointed elsewhere."""
        tensors = [tensor for each in (self.flat, *self._views.values()) if (tensor := each()) is not None]
        # Without its views, it is a bucket that DDP has replaced, and that a hook or a collective's work still holds.
        if len(tensors) > len(self._views) and not self._unseen_bytes:
            storage = tensors[0].clone().untyped_storage()
            for tensor in tensors:
                tensor.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
