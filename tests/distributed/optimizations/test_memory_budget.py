"""A step stays within `memory_budget`, by torch's own count of allocations, and gives the plain path's weights."""

import copy
import random
import re
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

from paceline import Accelerator
from paceline._internal.core.settings.optimizations import MEMORY_BUDGET, bytes_of_budget
from paceline._internal.optimizations.memory.profile import Call, Mode, Profile, Scale
from paceline.errors import SettingError
from paceline.utils import FullyShardedDataParallelPlugin
from tests.support.harness import Cases, paceline_warnings
from tests.support.optimizing import Block, assert_same_weights, decisions, train

cases = Cases(__file__)
BLOCKS, WIDTH = 6, 32


class Attention(Block):
    calls = 0

    def forward(self, hidden):
        Attention.calls += 1
        return super().forward(hidden + (hidden @ hidden.mT).softmax(-1) @ hidden)


class Stack(nn.Module):
    def __init__(self, block=Attention, call=lambda block, hidden: block(hidden)):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.call = nn.Linear(4, WIDTH), call
        self.blocks = nn.ModuleList(block(WIDTH) for _ in range(BLOCKS))

    def forward(self, inputs):
        hidden = self.first(inputs)
        for block in self.blocks:
            hidden = self.call(block, hidden)
        return hidden.square().mean().log()


def peak_of(action):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        action()
    events = [each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"]
    return int(np.cumsum([each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]).max())


def steps(budget, lengths, passes=1, **options):
    """For each step after the first: its peak with the weights and Adam's state, and how many blocks ran again."""
    accelerator, model = Accelerator(memory_budget=budget, **options), Stack()
    resident = 3 * sum(each.nbytes for each in model.parameters())
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))

    def step(length):
        Attention.calls = 0
        accelerator.backward(sum(model(torch.randn(16, length, 4)) for _ in range(passes)))
        optimizer.step()
        optimizer.zero_grad()

    step(lengths[0])
    return [(resident + peak_of(lambda n=n: step(n)), Attention.calls - passes * BLOCKS) for n in lengths[1:]]


@cases.on(1)
def test_the_peak_stays_within_the_budget_and_uses_it():
    ((plain, _),) = steps(None, [48, 48])
    counts = []
    for budget in (int(plain * part) for part in (0.5, 0.65, 0.8, 1.2)):
        with paceline_warnings() as texts:
            ((peak, count),) = steps(f"{budget}B", [48, 48])
        assert not texts and peak <= budget
        assert not count or peak > budget - 2 * plain / BLOCKS
        counts.append(count)
    assert counts[0] > counts[1] > counts[2] > counts[3] == 0


@cases.on(1)
def test_later_batches_of_other_lengths():
    ((plain, _),) = steps(None, [96, 96])
    budget = int(plain * 0.7)
    results = steps(f"{budget}B", [24, 24, 96, 80, 12])
    assert all(peak <= budget for peak, _ in results), (results, budget)
    first, longest, long, short = (count for _, count in results)
    assert first == short == 0 and BLOCKS > longest > long


@cases.on(1)
def test_several_forward_passes_for_one_backward_pass():
    budget = int(steps(None, [96, 96])[0][0] * 0.7)
    ((peak, count),) = steps(f"{budget}B", [56, 56], passes=2)
    assert peak <= budget and 0 < count < 2 * BLOCKS, (peak, budget, count)


@cases.on(1)
def test_too_small_a_budget_names_one_that_is_enough_and_the_trial_needs_no_more():
    with paceline_warnings() as texts:
        assert [count for _, count in steps("1KB", [96, 96, 96])] == [BLOCKS] * 2
    (text,) = texts
    least = int(re.search(r"needs about (\d+) MiB", text)[1])
    with paceline_warnings() as texts:
        assert peak_of(lambda: steps(f"{least}MiB", [96])) <= least * 2**20 < steps(None, [96, 96])[0][0]
    assert not texts


class Restless(nn.Module):
    """Its forward pass changes its state, and draws from every generator."""

    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(nn.utils.spectral_norm(nn.Linear(width, width)), nn.BatchNorm1d(5), nn.Dropout())
        self.generator, self.count, self.history = torch.Generator().manual_seed(1), 0, []

    def forward(self, hidden, notes):
        self.count += 1
        self.history.append(self.count)
        notes.append(self.count)
        noise = torch.rand(WIDTH, generator=self.generator) * random.random() * np.random.rand()
        return hidden + (self.layers(hidden) * noise * len(notes) / self.count).tanh()


def compare(make, budget="1KB", **options):
    """Train as plain PyTorch does, bit for bit. Returns the decision and the warnings."""
    batches, models = [{"inputs": torch.randn(3, 5, 4)} for _ in range(3)], []
    accelerator = Accelerator(memory_budget=budget, fast_path=False, **options)
    with paceline_warnings() as texts:
        for each in accelerator, None:
            random.seed(0), np.random.seed(0)
            models.append(make())
            train(models[-1], batches, lambda model, batch: model(**batch), each, accelerator.device)
    assert_same_weights(*models, 0)
    return models[0], decisions(accelerator)["memory_budget"], texts


@cases.on(1, on_gpus=True)
def test_offloaded_or_recomputed_blocks_give_the_same_weights():
    accelerator = Accelerator(memory_budget="1KB", fast_path=False)
    plain = copy.deepcopy(model := Stack(lambda width: nn.Sequential(Block(width), nn.Dropout())))
    batches = [{"inputs": torch.randn(3, 5, 4)} for _ in range(3)]
    train(model, batches, lambda model, batch: model(**batch), accelerator)
    train(plain, batches, lambda model, batch: model(**batch), device=accelerator.device)
    assert_same_weights(model, plain)
    reason = decisions(accelerator)["memory_budget"]["reason"]
    assert "6 of 6 blocks" in reason and ("offloaded" in reason) == (accelerator.device.type != "cpu")


@cases.on(1)
def test_recomputation_changes_no_state():
    model, decision, _ = compare(lambda: Stack(Restless, lambda block, hidden: block(hidden=hidden, notes=[0])))
    assert "6 of 6 blocks" in decision["reason"] and model.blocks[0].history == [1, 2, 3]
    assert not any("forward" in vars(each) for each in copy.deepcopy(model.blocks[0].layers[1:]).modules())


class InPlace(Block):
    def forward(self, hidden):
        return super().forward(hidden.mul_(0.5))


class Unrepeatable(Block):
    calls = 0

    def forward(self, hidden):
        Unrepeatable.calls += 1
        return super().forward(hidden) * (1 + Unrepeatable.calls % 5)


@cases.on(1)
def test_blocks_that_cannot_be_recomputed_and_those_that_are_already():
    _, decision, texts = compare(lambda: Stack(InPlace))
    assert not decision["kept"] and "has no effect" in texts[0]
    accelerator = Accelerator(memory_budget="1KB")
    train(Stack(Unrepeatable), [{"inputs": torch.randn(3, 5, 4)}], lambda model, batch: model(**batch), accelerator)
    assert "other results" in decisions(accelerator)["memory_budget"]["reason"]
    for reentrant in True, False:
        _, decision, _ = compare(lambda r=reentrant: Stack(call=lambda *args: checkpoint(*args, use_reentrant=r)))
        assert "checkpointed already" in decision["reason"]


@cases.on(2)
def test_ranks_with_batches_of_other_sizes():
    """A block with FSDP's units inside it gathers again when it is recomputed, so there the ranks must agree."""
    lengths = [24, 24, 96] if Accelerator().is_main_process else [24, 96, 24]
    budget = f"{int(steps(None, [96, 96])[0][0] * 0.7)}B"
    for names in None, ["Attention"], ["Attention", "Linear"]:
        plugin = names and FullyShardedDataParallelPlugin(
            auto_wrap_policy="transformer_based_wrap", transformer_cls_names_to_wrap=names
        )
        with mock.patch.dict("os.environ"):
            counts = [count for _, count in steps(budget, lengths, fsdp_plugin=plugin)]
        assert [count > 0 for count in counts] == [length == 96 or len(names or ()) == 2 for length in lengths[1:]]


@cases.on(1)
def test_resuming_with_other_options(folder):
    def run(load=None, **options):
        accelerator, model = Accelerator(**options), Stack()
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        with paceline_warnings() as texts:
            if load:
                accelerator.load_state(folder / load)
        accelerator.backward(model(torch.randn(3, 5, 4)))
        optimizer.step()
        return accelerator, texts

    run()[0].save_state(folder / "plain")
    run(optimize="tf32", memory_budget="1GB")[0].save_state(folder / "optimized")
    assert "saved with optimize, and this run is without" in run("optimized")[1][0]
    assert "saved without optimize" in run("plain", optimize="tf32")[1][0]
    assert not run("plain", memory_budget="1GB")[1]
    accelerator, texts = run("optimized", optimize="tf32", memory_budget="1KB")
    assert not texts and "6 of 6 blocks" in decisions(accelerator)["memory_budget"]["reason"]


@cases.on(1)
def test_a_compiled_model_and_one_that_is_never_called():
    _, decision, _ = compare(Stack, dynamo_backend="eager")
    assert "6 of 6 blocks" in decision["reason"]
    batches = [{"inputs": torch.randn(3, 5, 4)}] * 12
    with paceline_warnings() as texts:
        train(Stack(), batches, lambda model, batch: model.forward(**batch), Accelerator(memory_budget=0.5))
    assert len(texts) == 1 and "trains without optimize and memory_budget" in texts[0]


@cases.on(1)
def test_the_setting():
    sizes = {0.8: 800, "80 %": 800, 1: 1000, "20GB": 2e10, "20gb": 2e10, "1.5 GiB": 1.5 * 2**30, "2G": 2e9, 2e9: 2e9}
    for given, size in sizes.items():
        value = MEMORY_BUDGET.resolve(given).value
        assert bytes_of_budget(value, 1000) == size and MEMORY_BUDGET.resolve(value).value == value
    for given in 0, 80, -1, "120%", "0GB", "much", "nan", "inf", True:
        with pytest.raises(SettingError, match="share of the device"):
            Accelerator(memory_budget=given)
    with pytest.raises(SettingError, match="names memory_budget, but none is set"):
        Accelerator(optimize=["memory_budget"])


def test_inputs_are_offloaded_only_if_recomputing_is_not_enough():
    inputs, activations = np.array([0, 0, 100.0, 0]), np.array([0, 0, 1000.0, 0])
    calls = [Call(block, block, 8 - block, inputs, activations) for block in range(4)]
    measured = Profile(np.zeros((8, 4)), calls, 4, Mode.OFFLOAD, False)
    for room, modes in {0: "oooo", 250: "oorr", 450: "rrrr", 2500: "rrkk", 5000: "kkkk"}.items():
        assert "".join(each.value[0] for each in measured.plan(Scale(), room).modes) == modes
