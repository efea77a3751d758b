"""`save_trainable_only` leaves out what the script builds again, and never gives a run other frozen weights."""

import itertools
import json

import pytest
import torch
from torch import nn

from paceline import Accelerator, CheckpointError, FullyShardedDataParallelPlugin, ProjectConfiguration
from paceline._internal.checkpoint import fingerprint as fingerprints
from paceline.errors import SettingError
from tests.support.checkpoints import assert_same
from tests.support.frozen import Adapted, Run, size_of
from tests.support.harness import Cases, paceline_warnings

cases = Cases(__file__)
STRATEGIES = (dict, lambda: {"fsdp_plugin": FullyShardedDataParallelPlugin()})


@cases.on(1, 2, on_gpus=True)
def test_a_small_checkpoint_resumes_under_any_strategy(folder):
    for number, options in enumerate(STRATEGIES):
        run = Run(folder / str(number), options()).train(2)
        saving = run.accelerator.save_state(blocking=False)
        expected = run.train(4).weights()
        assert size_of(saving.result()) < 0.3 * Adapted().base.weight.nbytes
        for other in STRATEGIES:
            resumed = Run(folder / str(number), other(), adapter_seed=1).train(4).weights()
            torch.testing.assert_close(resumed, expected, atol=1e-5, rtol=0)


@cases.on(2)
def test_another_base_model_is_refused_before_anything_changes(folder):
    def swap_two(model):
        model.base.weight.data[-1, :2] = model.base.weight.data[-1, :2].flip(0)

    Run(folder, {}).train(1).accelerator.save_state()
    for options, change in itertools.product(STRATEGIES, (swap_two, lambda model: model.base.weight.data.neg_())):
        run = Run(folder, options(), change=change, resumes=False, is_on=False)
        before = run.weights()
        with pytest.raises(CheckpointError, match=r"base\.weight differs"):
            run.accelerator.resume()
        assert_same(run.weights(), before)
    with paceline_warnings() as warned:
        assert run.accelerator.resume(strict=False).step == 1
    assert not run.accelerator.is_main_process or "They stay as they are" in warned[0]


@cases.on(1, 2)
def test_frozen_weights_that_have_changed_are_saved(folder):
    def thaw_for_a_step(run):
        run.bare.base.requires_grad_(True)
        run.train(2).bare.base.requires_grad_(False)

    def change_by_hand(run):
        run.bare.base.weight.detach().mul_(0.5)

    for number, (options, action) in enumerate(itertools.product(STRATEGIES, (thaw_for_a_step, change_by_hand))):
        run = Run(folder / str(number), options()).train(1)
        action(run)
        expected = run.train(3).weights()
        for _ in range(2):  # The resumed run has only ever seen it frozen, and must save it all the same.
            run.accelerator.save_state()
            run = Run(folder / str(number), options())
            assert_same(run.weights(), expected)


@cases.on(1)
def test_a_small_random_head_and_a_second_stage(folder):
    def draw_head(model):
        model.head.weight.data.copy_(torch.randn(1, 256, generator=torch.Generator().manual_seed(next(seeds))))

    seeds = itertools.count()
    run = Run(folder / "head", {}, change=draw_head).train(1)
    saved = run.accelerator.save_state()
    assert_same(Run(folder / "head", {}, change=draw_head).weights(), run.weights())
    with open(f"{saved}/paceline_frozen.json") as file:
        assert list(json.load(file)["models"]["0"]) == ["base.weight", "tied.weight"]
    run.accelerator.free_memory()
    run.accelerator.prepare(run.bare.requires_grad_(False))
    run.accelerator.save_state(folder / "second")
    accelerator = Accelerator()
    model = accelerator.prepare(Adapted())
    accelerator.load_state(folder / "second")
    assert_same(model.state_dict(), run.bare.state_dict())


@cases.on(1)
def test_hooks_other_models_and_a_late_setting(folder):
    run = Run(folder, {}).train(1)
    run.accelerator.prepare(nn.Linear(300, 300).requires_grad_(False))
    run.accelerator.register_save_state_pre_hook(lambda _, weights, __: weights.pop(0)["base.weight"])
    with open(f"{run.accelerator.save_state()}/paceline_frozen.json") as file:
        assert {index: list(names) for index, names in json.load(file)["models"].items()} == {"0": [], "1": ["weight"]}
    run = Run(folder / "late", {}, is_on=False).train(1)
    run.accelerator.project_configuration = ProjectConfiguration(folder / "late", save_trainable_only=True)
    with pytest.raises(SettingError, match="too late"):
        run.accelerator.save_state()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16, torch.int8, torch.bool, torch.cfloat])
def test_the_fingerprints_of_shards_add_up(dtype, monkeypatch):
    def of(block, *starts):
        return int(fingerprints.fingerprint(block, starts))

    whole = (torch.randn(7, 5, 3, generator=torch.Generator().manual_seed(0)) * 3).floor().to(dtype)
    expected = of(whole, 0, 0, 0)
    monkeypatch.setattr(fingerprints, "_AT_ONCE", 20)
    parts = of(whole[:4, :2], 0, 0, 0) + of(whole[:4, 2:], 0, 2, 0) + of(whole[4:], 4, 0, 0) + of(whole[7:], 7, 0, 0)
    assert (parts - expected) % fingerprints.MODULUS == 0
    assert all(of(whole.flip(axis), 0, 0, 0) != expected for axis in range(3))
    if dtype in (torch.bfloat16, torch.float16):
        assert of(whole.float(), 0, 0, 0) == expected
