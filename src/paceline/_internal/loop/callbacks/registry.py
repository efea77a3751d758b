"""The callbacks of one Accelerator."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from paceline._internal.core.callback import Callback
from paceline._internal.core.errors import SettingError
from paceline._internal.data.iteration import LoaderIteration
from paceline._internal.data.origin import Origin

Methods = tuple[Callable[..., None], ...]


class InternalCallback(Callback):
    """Further events, for Paceline's own callbacks.

    A checkpoint must hold what all other callbacks did with a batch, and nothing of the next. `before_work` and
    `between_batches` are such points, so the order in which callbacks were added never matters.
    """

    # False while its `state_dict` has nothing that a resumed run needs.
    is_saved = True

    def before_work(self) -> None:
        """An `accumulate` block or a backward pass begins. This comes before any `on_before_backward`."""

    def after_add(self, loop: Any) -> None:
        """The script has added this callback to the Accelerator that has this `StepCoordinator`.

        Args:
            loop: The loop.
        """

    def after_backward(self) -> None:
        """A backward pass is over, with any averaging of gradients that belongs to it."""

    def restore_added(self, callback: Callback) -> None:
        """Another callback, which has just been added, asks for its state in the checkpoint that was loaded last.

        Args:
            callback: That callback.
        """

    def before_optimizer_step(self) -> None:
        """One optimizer is about to step. Unlike `on_before_optimizer_step`, this does not unscale the gradients."""

    def after_optimizer_step(self) -> None:
        """One optimizer has stepped. This comes before any `on_step_end`."""

    def between_batches(self, current: LoaderIteration) -> None:
        """The loop has asked for its next batch. This comes after every `on_batch_end`.

        Args:
            current: The iteration.
        """

    def allows_iteration(self, loader: Any, origin: Origin) -> bool:
        """The script has called `iter` on a loader. Returns False to give it no batch.

        Args:
            loader: The prepared loader.
            origin: Where the script has called `iter`.
        """
        return True

    def before_iteration(self, loader: Any, origin: Origin) -> None:
        """The script has asked for an iteration's first batch.

        Args:
            loader: The prepared loader.
            origin: Where the script has called `iter`.
        """

    def after_iteration(self, current: LoaderIteration) -> None:
        """An iteration is closed. An exception may have closed it on this rank alone.

        Args:
            current: The iteration.
        """

    def before_save(self, place: str, may_wait: bool) -> None:
        """This rank is about to save weights to `place`, perhaps alone. A save in the background must not wait.

        Args:
            place: The folder or URL.
            may_wait: False for a save in the background.
        """

    def after_reset(self) -> None:
        """`free_memory` has forgotten the prepared objects, and set the step count to zero."""


class CallbackList:
    """For each event, the methods that override it, so that an event which nobody handles costs nothing."""

    on_batch_start: Methods
    on_batch_end: Methods
    on_before_backward: Methods
    on_before_optimizer_step: Methods
    on_step_end: Methods
    on_teardown: Methods
    before_work: Methods
    after_optimizer_step: Methods
    between_batches: Methods
    after_reset: Methods
    # Pickles of version 0.1 lack these.
    allows_iteration: tuple[Callable[..., bool], ...] = ()
    before_iteration: Methods = ()
    after_iteration: Methods = ()
    before_save: Methods = ()
    after_backward: Methods = ()
    before_optimizer_step: Methods = ()
    restore_added: Methods = ()

    def __init__(self) -> None:
        self._use({})

    def add(self, callback: Callback) -> CallbackHandle:
        name = type(callback).__name__
        if not isinstance(callback, Callback):
            given = f"the class {callback.__name__}" if isinstance(callback, type) else f"a {name}"
            raise SettingError(f"add_callback got {given}. Pass an instance of a subclass of paceline's Callback.")
        if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
            raise SettingError(f"{name} has only one of state_dict and load_state_dict. A checkpoint needs both.")
        if any(each is callback for each in self._callbacks.values()):
            raise SettingError(f"This {name} has been added already, and would get every event twice. Add it once.")
        key = next(each for index in itertools.count() if (each := f"{name}_{index}") not in self._callbacks)
        self._use(self._callbacks | {key: callback})
        return CallbackHandle(self, callback)

    def remove(self, callback: Callback) -> None:
        self._use({key: each for key, each in self._callbacks.items() if each is not callback})

    def with_state(self) -> dict[str, Any]:
        """The callbacks that are checkpointed, by names that no other callback's coming or going changes."""
        stateful = {key: each for key, each in self._callbacks.items() if hasattr(each, "state_dict")}
        return {key: each for key, each in stateful.items() if not isinstance(each, InternalCallback) or each.is_saved}

    def _use(self, named: dict[str, Callback]) -> None:
        self._callbacks, callbacks = named, named.values()
        for event in CallbackList.__annotations__:
            listeners = (each for each in callbacks if hasattr(Callback, event) or isinstance(each, InternalCallback))
            methods, default = (getattr(each, event) for each in listeners), getattr(InternalCallback, event)
            setattr(self, event, tuple(each for each in methods if getattr(each, "__func__", None) is not default))


class CallbackHandle:
    """What `Accelerator.add_callback` returns. In a `with` statement, it removes the callback at the block's end.

    Args:
        callbacks: The list that holds the callback.
        callback: The callback to remove.
    """

    def __init__(self, callbacks: CallbackList, callback: Callback) -> None:
        self._callbacks, self._callback = callbacks, callback

    def remove(self) -> None:
        """Stop calling the callback, and leave it out of later checkpoints. A second call does nothing."""
        self._callbacks.remove(self._callback)

    def __enter__(self) -> CallbackHandle:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()
