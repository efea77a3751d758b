"""Letting gradients be views of DDP's buckets, although a script may keep one."""

from __future__ import annotations

import sys

import torch
from torch import nn
from torch.utils.weak import TensorWeakRef

from paceline._internal.core.torch_private.storage import base_of, count_users

_Gradients = list[tuple[nn.Parameter, torch.Tensor]]


class BucketViews:
    """The next backward pass overwrites a bucket, and with it any gradient that the script has kept.

    So the script gets tensors of its own on the buckets' memory, which are counted before each backward pass. If it
    has kept one, that memory becomes the script's: DDP moves to new memory, and from then on the script gets copies.
    """

    def __init__(self, model: nn.Module) -> None:
        self._parameters = list(model.parameters())
        self._buckets: dict[int, _Bucket] = {}
        self._gives_copies = False
        self._earlier: dict[nn.Parameter, torch.Tensor] = {}

    def before_backward(self) -> None:
        if any(map(_Bucket.is_kept, self._buckets.values())):
            self._gives_copies = True
            while self._buckets:
                self._buckets.popitem()[1].move()
        if self._gives_copies:  # Without views, DDP writes the average into the gradient that is there.
            self._earlier = {p: p.grad for p in self._parameters if p.grad is not None and base_of(p.grad) is None}

    def after_backward(self) -> None:
        """DDP has made each gradient its own view of a bucket."""
        found: dict[int, tuple[torch.Tensor, _Gradients]] = {}
        for parameter in self._parameters:
            view = parameter.grad
            if view is not None and (flat := base_of(view)) is not None:
                found.setdefault(id(flat), (flat, []))[1].append((parameter, view))
        for key, (flat, views) in found.items():
            bucket = self._buckets.get(key)
            if not self._gives_copies and (bucket is None or bucket.flat() is not flat):
                bucket = self._buckets[key] = _Bucket(flat)
            can_move = bucket is not None and bucket.learn(flat, views)
            for parameter, view in views:
                if can_move:
                    parameter.grad = view.data
                else:
                    parameter.grad = (
                        self._earlier[parameter].copy_(view) if parameter in self._earlier else view.clone()
                    )
        self._earlier = {}


class _Bucket:
    """Holds DDP's tensors weakly, because DDP replaces its buckets after the first step."""

    def __init__(self, flat: torch.Tensor) -> None:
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

    def is_kept(self) -> bool:
        flat = self.flat()
        if flat is None or self._unseen_bytes or (others := count_users(flat) - self._own_users) <= 0:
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
