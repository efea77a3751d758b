"""Scripts that a sharded run could get wrong without any error. The reference is plain PyTorch on one process."""

from pathlib import Path
from unittest import mock

import deepspeed  # noqa: F401
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils.data import DataLoader
from transformers import BloomConfig, BloomForCausalLM

import paceline
from paceline import Accelerator, GradScalerKwargs
from paceline import FullyShardedDataParallelPlugin as Plugin
from paceline.utils import DummyOptim, gather_object, load_fsdp_model, save_fsdp_model
from tests.support.harness import Cases, paceline_warnings
from tests.support.sharding import Regressor, adamw, assert_weights, layout, plain_fit, rank, rows, zero

cases = Cases(__file__)


def own_rows():
    return rows(4)[rank() :: 2]


def plain_norm():
    model = Regressor()
    model(*rows(4).tensors).backward()
    return nn.utils.get_total_norm([each.grad for each in model.parameters()]).item()


def assert_same_everywhere(tensor):
    first, second = gather_object([tensor.tolist()])
    assert first == second


@cases.on(2)
def test_an_optimizer_built_after_a_forward_pass_trains_the_shards():
    """This also covers the look into FSDP's private state."""
    for reshards in (True, False):
        accelerator = Accelerator(fsdp_plugin=Plugin(reshard_after_forward=reshards))
        model = accelerator.prepare(Regressor())
        with torch.set_grad_enabled(reshards):
            model(*own_rows())
        optimizer = accelerator.prepare(adamw(model))
        accelerator.backward(model(*own_rows()))
        optimizer.step()
        assert_weights(accelerator, model, plain_fit(Regressor(), 4))


@cases.on(2)
def test_clipping_finds_the_gradients_after_another_forward_pass():
    accelerator = Accelerator(fsdp_plugin=Plugin(reshard_after_forward=False))
    model = accelerator.prepare(Regressor())
    accelerator.backward(model(*own_rows()))
    with torch.no_grad():
        model(*own_rows())
    assert accelerator.clip_grad_norm_(model.parameters(), 0.1).item() == pytest.approx(plain_norm())


@cases.on(2)
def test_fp16_unscales_before_clipping_weights_that_were_listed_before_sharding():
    handlers = [GradScalerKwargs(init_scale=16)]
    accelerator = Accelerator(fsdp_plugin=Plugin(), mixed_precision="fp16", kwargs_handlers=handlers)
    model = Regressor()
    listed = list(model.parameters())
    model, _ = accelerator.prepare(model, adamw(model))
    accelerator.backward(model(*own_rows()))
    assert accelerator.clip_grad_norm_(listed, 0.1).item() == pytest.approx(plain_norm(), rel=0.01)


@cases.on(2)
def test_what_stays_whole_starts_the_same_everywhere():
    for options in (lambda: {"fsdp_plugin": Plugin(sync_module_states=False, ignored_modules="down")}, lambda: zero(2)):
        model = Regressor(rank())
        model.register_buffer("frequencies", torch.randn(3))
        Accelerator(**options()).prepare(model, adamw(model))
        assert_same_everywhere(model.down.weight)
        assert_same_everywhere(model.frequencies)


@cases.on(2)
def test_a_step_on_gradients_that_were_never_reduced_is_refused():
    for precision in ("no", "bf16"):
        accelerator, model, other = (
            Accelerator(fsdp_plugin=Plugin(), mixed_precision=precision),
            Regressor(),
            Regressor(),
        )
        model, optimizer, other, its_own = accelerator.prepare(model, adamw(model), other, adamw(other))
        with accelerator.no_sync(model):
            accelerator.backward(model(*own_rows()) + other(*own_rows()))
        its_own.step()
        with pytest.raises(paceline.PacelineError, match="did not synchronise"):
            optimizer.step()
        accelerator.backward(model(*own_rows()))
        optimizer.step()


@cases.on(2)
def test_context_parallelism_refuses_a_language_model_whose_attention_it_cannot_reach():
    accelerator, tokens = Accelerator(**layout(cp_size=2)), torch.arange(8)[None]
    model = accelerator.prepare(BloomForCausalLM(BloomConfig(vocab_size=8, hidden_size=4, n_layer=1, n_head=2)))
    with pytest.raises(paceline.PacelineError, match="BloomForCausalLM has no attention"):  # noqa: SIM117
        with accelerator.maybe_context_parallel([tokens], [1]):
            model(input_ids=tokens)


@cases.on(2)
def test_deepspeed_accumulates_by_hand_with_offload():
    for stage in (1, 2, 3):
        accelerator = Accelerator(**zero(stage, gradient_clipping=0, offload_optimizer_device="cpu"))
        model = Regressor()
        model, optimizer = accelerator.prepare(model, adamw(model))
        for batch in DataLoader(rows(12), 4):
            for half in (0, 2):
                accelerator.backward(model(*(each[half + rank()][None] for each in batch)) / 2)
            optimizer.step()
            optimizer.zero_grad()
        assert_weights(accelerator, model, plain_fit(Regressor()))


@cases.on(2)
def test_deepspeed_says_what_it_leaves_unused():
    def warnings_of(options, make_optimizer):
        model = Regressor()
        with paceline_warnings() as warnings:
            Accelerator(**options).prepare(model, make_optimizer(model))
        return " ".join(warnings)

    def resumed(model):
        optimizer = adamw(model)
        model(*rows(4).tensors).backward()
        optimizer.step()
        optimizer.zero_grad()
        return optimizer

    config = {"optimizer": {"type": "AdamW", "params": {"lr": 0.5, "betas": [0.8, 0.9]}}}
    dummy = warnings_of(zero(2, config), lambda m: DummyOptim(m.parameters(), 0.1, 0.2, betas=(0.8, 0.9)))
    offload = warnings_of(zero(2, offload_param_device="cpu"), adamw)
    state = warnings_of(zero(2), resumed)
    assert not warnings_of(zero(2, config), lambda model: DummyOptim(model.parameters()))
    assert not warnings_of(zero(0), resumed)
    if rank() == 0:
        assert "lr=0.1" in dummy and "optimizer.params.lr=0.5" in dummy and "weight_decay=0.2" in dummy
        assert "betas" not in dummy
        assert "offload_param.device='cpu'" in offload and "stage 3" in offload
        assert "state that this optimizer had" in state


@cases.on(2)
def test_a_model_wrapped_in_fsdp1_is_refused():
    accelerator = Accelerator()
    with pytest.raises(paceline.PacelineError, match="Pass the plain model"):
        accelerator.prepare(FullyShardedDataParallel(Regressor(), device_id=torch.device("cpu")))


@cases.on(2)
def test_a_save_that_fails_at_its_rename_leaves_the_earlier_one(folder):
    def replace(path, target, real=Path.replace):
        if path.name.startswith("unfinished"):
            raise OSError("The disk has gone")
        return real(path, target)

    plugin = Plugin(state_dict_type="SHARDED_STATE_DICT")
    accelerator = Accelerator(fsdp_plugin=plugin)
    first, second = accelerator.prepare(Regressor(0), Regressor(1))
    save_fsdp_model(plugin, accelerator, first, folder)
    with mock.patch.object(Path, "replace", replace), pytest.raises(Exception, match="disk has gone"):
        save_fsdp_model(plugin, accelerator, second, folder)
    load_fsdp_model(plugin, accelerator, second, folder)
    assert_weights(accelerator, second, Regressor(0).state_dict())


class Branching(Regressor):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])

    def forward(self, branch, inputs, targets):
        return super().forward(self.branches[branch](inputs), targets)


@cases.on(2)
def test_processes_may_take_different_branches_if_those_are_ignored_modules():
    reference, accelerator = Branching(), Accelerator(fsdp_plugin=Plugin(ignored_modules="branches"))
    (sum(reference(branch, *rows(4)[branch::2]) for branch in (0, 1)) / 2).backward()
    adamw(reference).step()
    model = Branching()
    model, optimizer = accelerator.prepare(model, adamw(model))
    accelerator.backward(model(rank(), *own_rows()))
    optimizer.step()
    assert_weights(accelerator, model, reference.state_dict())
