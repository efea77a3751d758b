"""Trials keep what agrees and gains, leave no trace, end alike on all ranks, and are not repeated after a resume.

A test cannot rely on a real optimisation's timing, so these try one whose gain is a sleep that it takes away.
"""

import contextlib
import copy
import io
import random
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from paceline import Accelerator
from paceline._internal.optimizations import manager
from paceline._internal.optimizations.base import Optimization
from paceline._internal.optimizations.trial import comparison, margins
from paceline.errors import SettingError
from paceline.utils import DistributedDataParallelKwargs, FullyShardedDataParallelPlugin
from tests.support.harness import Cases
from tests.support.optimizing import HandWritten, assert_same_weights, decisions, token_batches, train

cases = Cases(__file__, on_gpus=True)


class Stateful(nn.Module):
    """Its forward pass changes all that one can."""

    calls, fault, is_quick = 0, None, False

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 4, max_norm=1.0)
        self.layers = nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4), nn.Dropout(0.5))
        self.rnn = nn.GRU(4, 4)
        self.average = nn.Parameter(torch.zeros(4), requires_grad=False)
        self.moved = nn.Parameter(torch.zeros(4), requires_grad=False)
        self.generator, self.count, self.history, self.carried = torch.Generator().manual_seed(3), 0, [], None

    def forward(self, tokens):
        Stateful.calls += 1
        tokens += 1
        hidden = self.layers(self.table(tokens)) + torch.rand(4, generator=self.generator).to(tokens.device)
        hidden, carried = self.rnn(hidden * (1 + random.random() + np.random.rand()), self.carried)
        self.carried, self.count = carried.detach(), self.count + 1
        self.history.append(self.count)
        self.average.data.add_(0.1)
        self.moved.data = self.moved.data + 0.2
        if Stateful.fault:
            hidden = Stateful.fault(hidden)
        return (hidden + self.average + self.moved).square().mean() * len(self.history)


@contextlib.contextmanager
def trying(fault=None, seconds=0.5):
    """The clock is a double: a run takes a second without the optimisation, and `seconds` with it."""

    class Candidate(Optimization):
        name = "tf32"

        def apply(self):
            Stateful.fault, Stateful.is_quick = fault, True

        def remove(self):
            Stateful.fault, Stateful.is_quick = None, False

    def timed(runner, *watchers, run=comparison.Runner.run):
        result = run(runner, *watchers)
        result.seconds = seconds if Stateful.is_quick else 1.0
        return result

    with mock.patch.object(manager, "KINDS", (Candidate,)), mock.patch.object(comparison.Runner, "run", timed):
        try:
            yield
        finally:
            Stateful.fault, Stateful.is_quick = None, False


def run_stateful(optimize, steps=range(3), **options):
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(0)
    accelerator, model, seen = Accelerator(optimize=optimize, gradient_accumulation_steps=2, **options), Stateful(), []
    model.rnn.register_forward_hook(lambda *_: seen.append("forward"))
    model.table.weight.register_post_accumulate_grad_hook(lambda _: seen.append("gradient"))
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    for step in steps:
        for _ in range(2):
            with accelerator.accumulate(model):
                tokens = torch.arange(4, device=accelerator.device) + accelerator.process_index + step
                accelerator.backward(model(tokens))
                optimizer.step()
                optimizer.zero_grad()
    return (
        accelerator,
        (accelerator.unwrap_model(model).state_dict(), torch.rand(2), random.random(), np.random.rand()),
        seen,
    )


@cases.on(1, 2)
def test_trials_leave_no_trace():
    for options in {}, {"kwargs_handlers": [DistributedDataParallelKwargs(find_unused_parameters=True)]}:
        _, plain, plain_hooks = run_stateful(False, **options)
        with trying():
            accelerator, tried, hooks = run_stateful(True, **options)
        assert decisions(accelerator)["tf32"]["speedup"] == 2 and decisions(accelerator)["tf32"]["kept"]
        torch.testing.assert_close(tried, plain, rtol=0, atol=0)
        assert hooks == plain_hooks


def fails(hidden):
    raise RuntimeError("no compiler was found\nand many more lines")


def wrong_gradient(hidden):
    return hidden.detach() + 0.9 * (hidden - hidden.detach())


@cases.on(1, 2)
def test_what_one_rank_rejects_is_dropped_on_all():
    accelerator, plain, _ = run_stateful(False)
    faults = {
        "failed with RuntimeError: no compiler was found": fails,
        "its outputs differ": lambda hidden: hidden * 1.01,
        "its gradients differ": wrong_gradient,
    }
    for words, fault in faults.items():
        with trying(fault if accelerator.is_last_process else None):
            accelerator, tried, _ = run_stateful(True)
        decision = decisions(accelerator)["tf32"]
        assert not decision["kept"] and words in decision["reason"] and "\n" not in decision["reason"]
        torch.testing.assert_close(tried, plain, rtol=0, atol=0)
    with trying(seconds=1.1 if accelerator.is_last_process else 0.1):
        decision = decisions(run_stateful(True)[0])["tf32"]
    assert not decision["kept"] and "no gain" in decision["reason"]


@cases.on(1, 2)
def test_a_resumed_run_takes_the_saved_decision(folder):
    with trying():
        accelerator, _, _ = run_stateful(True)
        accelerator.save_state(folder / "saved")
        saved = accelerator.optimization_report()
    with trying(seconds=9), contextlib.redirect_stderr(io.StringIO()) as printed:
        accelerator, _, _ = run_stateful(True, steps=())
        accelerator.load_state(folder / "saved")
        Stateful.calls = 0
        accelerator._models[0](torch.arange(4, device=accelerator.device))
        assert Stateful.is_quick and Stateful.calls == 1
    assert accelerator.optimization_report() == saved
    assert ("tf32  kept" in printed.getvalue()) == accelerator.is_main_process


@cases.on(2)
def test_under_each_strategy():
    def fsdp(*names):
        return FullyShardedDataParallelPlugin(
            auto_wrap_policy="transformer_based_wrap", transformer_cls_names_to_wrap=[*names]
        )

    layouts = {
        "ddp": dict,
        "unused": lambda: {"kwargs_handlers": [DistributedDataParallelKwargs(find_unused_parameters=True)]},
        "static": lambda: {"kwargs_handlers": [DistributedDataParallelKwargs(static_graph=True)]},
        "zero 1": lambda: {"shard_optimizer": True},
        "fsdp": lambda: {"fsdp_plugin": fsdp("Block")},
        "fsdp, the head a unit": lambda: {"fsdp_plugin": fsdp("Block", "Linear")},
    }

    class Nothing(Optimization):
        name = "tf32"
        apply = remove = lambda self: None

    for name, options in layouts.items():
        torch.manual_seed(0)
        plain = copy.deepcopy(model := HandWritten())
        with mock.patch.object(manager, "KINDS", (manager.ChunkedLoss, Nothing)), mock.patch.dict("os.environ"):
            accelerator = Accelerator(optimize=True, **options())
        rank = accelerator.process_index
        parts = ({key: each.chunk(2)[rank] for key, each in batch.items()} for batch in token_batches())
        train(model, parts, lambda model, batch: model(**batch)["loss"], accelerator)
        train(plain, token_batches(), lambda model, batch: model(**batch)["loss"], device=accelerator.device)
        found = decisions(accelerator)
        assert "and their gradients are never built" in found["chunked_loss"]["reason"], (name, found)
        assert found["tf32"]["difference"] < 1e-5, (name, found)
        if state := accelerator.get_state_dict(accelerator._models[0]):
            torch.testing.assert_close(dict(state), dict(plain.state_dict()), check_device=False, msg=name)


def train_with_a_failing_trial(in_backward):
    def run_out(*_):
        if accelerator.is_last_process:
            raise torch.OutOfMemoryError("no room")

    class Failing(Optimization):
        name = "tf32"

        def apply(self):
            def forward(hidden):
                output = nn.LayerNorm.forward(self.model.blocks[1].norm, hidden)
                output.register_hook(run_out) if in_backward else run_out()
                return output

            self.model.blocks[1].norm.forward = forward

        def remove(self):
            del self.model.blocks[1].norm.forward

    torch.manual_seed(0)
    plain = copy.deepcopy(model := HandWritten(blocks=3))
    names = {"auto_wrap_policy": "transformer_based_wrap", "transformer_cls_names_to_wrap": ["Block"]}
    with mock.patch.object(manager, "KINDS", (Failing,)), mock.patch.dict("os.environ"):
        accelerator = Accelerator(optimize=True, fsdp_plugin=FullyShardedDataParallelPlugin(**names))
    rank = accelerator.process_index
    parts = ({key: each.chunk(2)[rank] for key, each in batch.items()} for batch in token_batches())
    train(model, parts, lambda model, batch: model(**batch)["loss"], accelerator)
    train(plain, token_batches(), lambda model, batch: model(**batch)["loss"], device=accelerator.device)
    assert decisions(accelerator)["tf32"]["reason"] == "it failed with OutOfMemoryError: no room"
    if state := accelerator.get_state_dict(accelerator._models[0]):
        torch.testing.assert_close(dict(state), dict(plain.state_dict()), check_device=False)


@cases.on(2)
def test_a_failure_on_one_rank_between_fsdps_collectives_ends_the_trial_on_all():
    for in_backward in False, True:
        train_with_a_failing_trial(in_backward)
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(FSDPModule, "reset_iter_state", raising=False)  # Older versions of torch lack it.
            train_with_a_failing_trial(in_backward)


@cases.on(2)
def test_a_loss_in_the_script_behind_ddps_search_for_unused_weights():
    def loss_of(model, batch):
        outputs = model(**batch)
        return outputs["loss"] + nn.functional.cross_entropy(outputs["logits"].transpose(1, 2), batch["input_ids"])

    for option in "find_unused_parameters", "static_graph":
        torch.manual_seed(0)
        plain = copy.deepcopy(model := HandWritten())
        handler = DistributedDataParallelKwargs(**{option: True})
        accelerator = Accelerator(optimize="chunked_loss", kwargs_handlers=[handler])
        rank = accelerator.process_index
        parts = ({key: each.chunk(2)[rank] for key, each in batch.items()} for batch in token_batches())
        train(model, parts, loss_of, accelerator)
        train(plain, token_batches(), loss_of, device=accelerator.device)
        assert "and their gradients are never built" in decisions(accelerator)["chunked_loss"]["reason"]
        assert_same_weights(model, plain)


class Convolutional(nn.Module):
    def __init__(self, flatten):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.Conv2d(8, 8, 3))
        self.flatten, self.layouts = flatten, []

    def forward(self, images):
        features = self.features(images)
        self.layouts.append(features.is_contiguous())
        return features, self.flatten(features)


@cases.on(1)
def test_channels_last():
    def loss_of(model, batch):
        features, flat = model(batch["images"])
        return features.view(-1).square().mean() + flat[:, 5].mean()

    for flatten, works in (lambda each: each.flatten(1), True), (lambda each: each.view(len(each), -1), False):
        plain = copy.deepcopy(model := Convolutional(flatten))
        batches = [{"images": torch.randn(4, 3, 8, 8)} for _ in range(3)]
        accelerator = Accelerator(optimize="channels_last")
        with mock.patch.object(comparison, "LEAST_SPEEDUP", 0):
            train(model, batches, loss_of, accelerator)
        train(plain, batches, loss_of, device=accelerator.device)
        decision = decisions(accelerator)["channels_last"]
        assert decision["kept"] == works and ("view size" in decision["reason"]) != works
        assert model.layouts[1:] == [not works] * 2
        assert all(each.is_contiguous() for each in model.parameters())
        assert_same_weights(model, plain, 1e-4)


class Chaotic(nn.Module):
    """It magnifies rounding a few thousand times, as a deep network with BatchNorm does."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(64))

    def forward(self, inputs):
        return torch.sin((Stateful.fault or torch.clone)(inputs) * self.weight * 2e4)


@cases.on(1)
def test_a_model_that_magnifies_rounding_gets_a_margin_of_its_own():
    batches = [{"inputs": torch.randn(64, 64, generator=torch.Generator().manual_seed(0))}]
    for error, is_kept in (2**-23, True), (2**-16, False):
        with trying(lambda inputs, error=error: inputs * (1 + error)):
            train(
                Chaotic(), batches, lambda model, batch: model(**batch).sum(), accelerator := Accelerator(optimize=True)
            )
        assert decisions(accelerator)["tf32"]["kept"] == is_kept
    plain, noisy = ({}, {"weight": torch.tensor([1.0, 0.0])}), ({}, {"weight": torch.tensor([0.0, 1.0])})
    assert margins.disagreement(plain, noisy, margins.REDUCED_PRECISION, noisy) is None
    assert "0 times as large" in margins.disagreement(plain, ({}, {}), margins.REDUCED_PRECISION, noisy)


@cases.on(1)
def test_the_report_and_the_setting():
    with pytest.raises(SettingError, match=r"some of chunked_loss.*fused_loss"):
        Accelerator(optimize=["fused_loss"])
    assert Accelerator().optimization_report() == []
    with mock.patch.dict("os.environ", PACELINE_OPTIMIZE="channels-last, chunked_loss"):
        accelerator = Accelerator()
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        train(model := HandWritten(), token_batches(), lambda model, batch: model(**batch)["loss"], accelerator)
    heading, *rows = printed.getvalue().splitlines()
    assert "HandWritten" in heading and [row.strip() for row in rows] == str(accelerator.optimization_report()).split(
        "\n"
    )
    assert [row.split()[:2] for row in rows] == [["chunked_loss", "kept"], ["channels_last", "dropped"]]
    accelerator.end_training()
    assert not any("forward" in vars(each) for each in model.modules())
    assert len(accelerator.optimization_report()) == 2
