"""The optimisation that keeps a step within `memory_budget`."""

from __future__ import annotations

import functools

from torch import nn

from paceline._internal.core.forward_wrappers import has_forward_wrapper, unwrap_forward, wrap_forward
from paceline._internal.core.settings.optimizations import bytes_of_budget
from paceline._internal.optimizations.base import Decision, Optimization
from paceline._internal.optimizations.compiled.blocks import find_blocks
from paceline._internal.optimizations.memory import resident
from paceline._internal.optimizations.memory.meter import Meter
from paceline._internal.optimizations.memory.profile import Mode, Plan, Profile, Scale
from paceline._internal.optimizations.memory.wrappers import BlockForward, ModelForward, Switch
from paceline._internal.optimizations.trial.comparison import TrialError, Trials
from paceline._internal.runtime.process import warn
from paceline._internal.strategies.fsdp.activation_checkpoint import Recomputed
from paceline._internal.strategies.unwrap import is_compiled_module


class MemoryBudget(Optimization):
    """It measures one pass with every block recomputed, and works out the others from that."""

    name = "memory_budget"
    needs_trials = False
    is_exact = True

    budget = "100%"
    _profile: Profile | None = None
    _has_warned = False

    @functools.cached_property
    def _blocks(self) -> list[nn.Module]:
        return [each.module for each in find_blocks(self.model) if not has_forward_wrapper(each.module, Recomputed)]

    @functools.cached_property
    def _switch(self) -> Switch:
        is_on_cpu = self.loop.strategy.process.device.type == "cpu"
        return Switch(len(self._blocks), Mode.RECOMPUTE if is_on_cpu else Mode.OFFLOAD)

    @property
    def _entries(self) -> list[nn.Module]:
        """The choice is made outside what torch compiles."""
        return [self.model, *filter(self._compiles_the_model, self.prepared.modules())]

    def _compiles_the_model(self, module: nn.Module) -> bool:
        return is_compiled_module(module) and any(each is self.model for each in module.modules())

    def obstacle(self) -> str | None:
        if any(type(each).__module__.startswith("transformer_engine") for each in self.model.modules()):
            return "Transformer Engine's layers can be recomputed only by its own checkpoint"
        return None

    def apply(self) -> None:
        for module in self._entries:
            wrap_forward(module, ModelForward, self._switch)
        for index, block in enumerate(self._blocks):
            wrap_forward(block, BlockForward, block, index, self._switch)

    def remove(self) -> None:
        for module in self._entries:
            unwrap_forward(module, ModelForward)
        for block in self._blocks:
            unwrap_forward(block, BlockForward)

    def decide(self, trials: Trials) -> Decision:
        strategy, switch = self.loop.strategy, self._switch
        switch.choose = self._profile = None
        process = strategy.process
        ranks_on_node = int(trials.largest(process.rank_info.local_rank)) + 1
        self._limit = bytes_of_budget(self.budget, resident.capacity(process.device, ranks_on_node))
        if obstacle := trials.first(strategy.obstacle_to_trials(self.model)):
            return self._without_measuring(obstacle)
        switch.meter = meter = Meter(self.model, process.device)
        try:
            trials.run(self, meter.watching)
        except TrialError as error:
            switch.meter = None
            if trials.largest(meter.has_seen_a_difference):
                raise
            trials.run(self)
            return self._without_measuring(str(error))
        finally:
            switch.meter = None
        self._profile = meter.profile(len(self._blocks), switch.least[0] if switch.least else Mode.RECOMPUTE)
        self._must_agree = bool(trials.largest(self._profile.communicates))
        self._held = resident.weights_and_gradients(self.loop)
        self._count_optimizers()
        switch.choose = self._choose
        return self._decision()

    def after_trials(self) -> None:
        # torch has looked up the `forward` of the call under way before the trials, and so without the wrapper.
        self._switch.unseen_passes = int(self.prepared in self._entries)

    def review(self, decision: Decision) -> Decision:
        self._switch.unseen_passes = 0
        if self._profile is None:
            return decision
        self._count_optimizers()
        return self._decision()

    def _without_measuring(self, reason: str) -> Decision:
        if not self._blocks:
            return Decision(False, "the model has no repeated blocks that are not recomputed already")
        return Decision(True, f"all {len(self._blocks)} blocks are recomputed, since nothing was measured: {reason}")

    def _count_optimizers(self) -> None:
        assert self._profile is not None
        self._resident = self._held + resident.optimizer_state(self.loop)
        plan = functools.partial(self._profile.plan, room=self._limit - self._resident)
        self._plan = functools.lru_cache(maxsize=4096)(plan)

    def _choose(self, scale: Scale) -> tuple[Mode, ...]:
        plan = self._plan(scale)
        if (least := self._resident + plan.peak) > self._limit and not self._has_warned:
            self._has_warned = True
            size = "the first batch" if scale == Scale() else f"a batch {scale.size:.2g} times as large as the first"
            warn(
                f"memory_budget={self.budget} is too small for {size}. With every block recomputed it needs about "
                f"{_mib(least)}, of which {_mib(self._resident)} are weights, gradients and the optimizer's state. "
                "Training goes on above the budget. Raise it, use smaller batches, or shard the model.",
                every_process=scale != Scale(),
            )
        return (self._fullest(plan) if self._must_agree else plan).modes

    def _fullest(self, plan: Plan) -> Plan:
        """The plan of the rank that keeps least."""
        plans: list[Plan] = self.loop.strategy.process.world.all_gather_object("memory_budget", plan)
        return min(plans, key=lambda each: (each.modes.count(Mode.KEEP), -each.modes.count(Mode.OFFLOAD), -each.peak))

    def _decision(self) -> Decision:
        assert self._profile is not None
        own, plain = self._plan(Scale()), self._profile.plan(Scale(), float("inf"))
        ranks = self.loop.strategy.process.world.all_gather_object("optimize", (plain.peak - own.peak, self._limit))
        plan, limit = self._fullest(own._replace(peak=self._resident + own.peak)), min(each for _, each in ranks)
        count = len(plan.modes) - plan.modes.count(Mode.KEEP)
        reason = f"the first batch takes about {_mib(plan.peak)} of {_mib(limit)}"
        if self._profile.calls:
            reason += f", with {count} of {len(plan.modes)} blocks recomputed"
        else:
            reason += ", and has no blocks that are not checkpointed already"
        if offloaded := plan.modes.count(Mode.OFFLOAD):
            reason += f" and the inputs of {offloaded} offloaded"
        return Decision(True, reason, saved_bytes=max(saved for saved, _ in ranks))


def _mib(size: float) -> str:
    """Rounded up, so that a budget of this size is enough."""
    return f"{-(-size // 2**20):,.0f} MiB"
