"""`shard_optimizer`. The reference is the same script without it, which must give the same bits."""

import copy
import functools
import os
import pickle
from unittest import mock

import pytest
import torch
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from paceline import (
    Accelerator,
    DeepSpeedPlugin,
    DistributedDataParallelKwargs,
    FullyShardedDataParallelPlugin,
    GradScalerKwargs,
    ParallelismConfig,
)
from paceline._internal.core.errors import SettingError, UnsupportedError, UsageError
from paceline._internal.optim.zero1 import param_broadcast
from paceline._internal.precision.fp8.adam import keep_first_moment_in_8_bits
from paceline._internal.runtime.distributed.group import Group
from paceline.local_sgd import LocalSGD
from tests.support.checkpoints import Net, Numbers, assert_same
from tests.support.harness import Cases, paceline, paceline_warnings
from tests.support.toys import weights_of

cases = Cases(__file__)
ADAMW = functools.partial(optim.AdamW, lr=0.02)


def deep():
    """Tied weights, and layers enough for three ranks."""
    model = Net()
    model.hidden = nn.Sequential(*(nn.Linear(6, 6) for _ in range(5)))
    return model


def start(shard, build=ADAMW, model=deep, **options):
    torch.manual_seed(0)
    accelerator, model = Accelerator(shard_optimizer=shard, **options), model()
    return accelerator, *accelerator.prepare(model, build(model.parameters()))


def batch_of(accelerator, index):
    return torch.arange(3) * (1 + accelerator.process_index) + index


def train(accelerator, model, optimizer, steps=3):
    for index in range(steps):
        accelerator.backward(model(batch_of(accelerator, index)))
        optimizer.step()
        optimizer.zero_grad()
    return outcome(model, optimizer)


def outcome(model, optimizer):
    optimizer.consolidate_state_dict(to=None)
    return weights_of(model), copy.deepcopy(optimizer.state_dict()["state"])


def assert_as_under_ddp(script):
    assert_same(script(True), script(False))


def small_packs():
    """So that a tiny model has weights both packed and sent in place."""
    return mock.patch.object(param_broadcast, "PACKED_BELOW", 100)


def holders(accelerator, optimizer):
    """For each parameter, how many ranks have state for it."""
    return accelerator.reduce(torch.tensor([int(each in optimizer.state) for each in optimizer.parameters()])).tolist()


class Sign(optim.Optimizer):
    def __init__(self, parameters, declared=True):
        super().__init__(parameters, {"lr": 0.01})
        self.updates_parameters_separately, self.calls = declared, 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for parameter in (each for each in self.param_groups[0]["params"] if each.grad is not None):
            state = self.state[parameter]
            state["sum"] = state.get("sum", 0) + parameter.grad
            parameter -= state["sum"].sign() * 0.01 / self.calls


def eight_bit_adam(parameters):
    optimizer = ADAMW(parameters)
    keep_first_moment_in_8_bits(optimizer)
    return optimizer


@cases.on(2)
def test_every_optimizer_gives_what_it_does_under_ddp():
    names = ["Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"]
    builders = [
        *(getattr(optim, name) for name in names),
        functools.partial(optim.SGD, lr=0.1, momentum=0.9),
        functools.partial(ADAMW, foreach=True, amsgrad=True),
        lambda parameters: optim.Muon([each for each in parameters if each.ndim == 2]),
        type("Subclass", (optim.AdamW,), {}),
        eight_bit_adam,
        Sign,
    ]
    with small_packs():
        for build in builders:
            assert_as_under_ddp(lambda shard: train(*start(shard, build)))  # noqa: B023


@cases.on(2, 3)
def test_each_rank_holds_a_balanced_shard():
    for build in (ADAMW, optim.Adagrad):
        accelerator, model, optimizer = start(True, build)
        with small_packs():
            assert_same(train(accelerator, model, optimizer), train(*start(False, build)))
        assert optimizer.parameters() == list(model.parameters())
        assert holders(accelerator, optimizer) == [1] * 11
        held = accelerator.gather(torch.tensor([sum(each.numel() for each in optimizer.state)]))
        assert held.max() - held.min() <= 6
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            train(accelerator, model, optimizer, 1)
        assert any("aten::_fused_" in each.name for each in profile.events())
    assert holders(accelerator, start(True, optim.Adagrad)[2]) == [1] * 11


@cases.on(2)
def test_a_whole_loop_sees_what_it_does_under_ddp():
    def script(shard, schedule, **options):
        torch.manual_seed(0)
        accelerator, model, seen = Accelerator(shard_optimizer=shard, **options), deep(), []
        bare = ADAMW(model.parameters())
        bare.register_step_post_hook(lambda *_: seen.append([each.grad.clone() for each in model.parameters()]))
        early = optim.lr_scheduler.ExponentialLR(bare, 0.9) if schedule == "before" else None
        model, optimizer, loader = accelerator.prepare(model, bare, DataLoader(Numbers(18), batch_size=2))
        late = early or optim.lr_scheduler.ExponentialLR(bare if schedule == "bare" else optimizer, 0.9)
        scheduler = accelerator.prepare(late)
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch))
                if accelerator.sync_gradients:
                    seen.append(accelerator.clip_grad_norm_(model.parameters(), 0.1))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            seen.append((weights_of(model), scheduler.get_last_lr()))
        return seen

    for schedule, options in [
        ("before", {"gradient_accumulation_steps": 2}),
        ("bare", {"global_batch_size": 6}),
        ("wrapped", {"mixed_precision": "bf16"}),
        ("before", {"fast_path": False}),
        ("bare", {"kwargs_handlers": [DistributedDataParallelKwargs(comm_hook="fp16")]}),
    ]:
        with small_packs(), mock.patch("warnings.warn") as warn:
            assert_as_under_ddp(functools.partial(script, schedule=schedule, **options))
        assert not [call for call in warn.call_args_list if "optimizer.step()" in str(call)]


@cases.on(2)
def test_an_overflow_on_one_rank_skips_the_step_on_all():
    def script(shard, fast_path):
        options = {"mixed_precision": "fp16", "kwargs_handlers": [GradScalerKwargs(init_scale=64)]}
        (accelerator, model, optimizer), seen = start(shard, fast_path=fast_path, **options), []
        for index in range(4):
            overflows = index in (0, 2) and accelerator.process_index == 1
            accelerator.backward(model(batch_of(accelerator, index)) * (1e30 if overflows else 1))
            optimizer.step()
            assert optimizer.step_was_skipped == (index in (0, 2))
            seen += [] if optimizer.step_was_skipped else [each.grad.clone() for each in model.parameters()]
            optimizer.zero_grad()
        return seen, outcome(model, optimizer), accelerator.scaler.get_scale()

    for fast_path in (True, False):
        assert_as_under_ddp(functools.partial(script, fast_path=fast_path))


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 4, sparse=True)
        self.conv = nn.Conv2d(4, 4, 2).to(memory_format=torch.channels_last)
        self.turned = nn.Parameter(torch.randn(9, 4).t())
        self.wide = nn.Parameter(torch.randn(3, dtype=torch.float64))
        self.scalar, self.sometimes, self.never = (nn.Parameter(torch.ones(shape)) for shape in ((), 2, 2))
        self.frozen = nn.Parameter(torch.ones(3), requires_grad=False)

    def forward(self, batch):
        hidden = self.conv(self.table(batch)[:, :, None, None].expand(-1, -1, 2, 2)).flatten(1) @ self.turned
        extra = self.sometimes.pow(2).sum() if batch[0] == 1 and batch[1] == 2 else 0
        return hidden.pow(2).mean() * self.scalar + (self.wide * self.frozen).pow(2).sum().float() + extra


@cases.on(2)
def test_a_hook_on_one_rank_does_not_part_the_ranks_at_an_overflow():
    accelerator, model, optimizer = start(True, mixed_precision="fp16", kwargs_handlers=[GradScalerKwargs(64)])
    if accelerator.is_main_process:
        optimizer.register_step_post_hook(lambda *_: None)
    for factor in (1, 1, 1e30, 1):
        accelerator.backward(model(batch_of(accelerator, 0)) * factor)
        optimizer.step()
        optimizer.zero_grad()
    assert torch.equal(*accelerator.gather(weights_of(model)[None]))
    assert {state["step"].item() for state in optimizer.state.values()} == {3}


@cases.on(2)
def test_unused_frozen_sparse_and_oddly_laid_out_parameters():
    def script(shard):
        torch.manual_seed(0)
        handler = DistributedDataParallelKwargs(find_unused_parameters=True, shard_optimizer=shard)
        accelerator, model = Accelerator(kwargs_handlers=[handler]), Odd()
        optimizers = optim.SparseAdam(model.table.parameters()), ADAMW(list(model.parameters())[:-3])
        optimizers[1].add_param_group({"params": model.conv.parameters()})
        *optimizers, model = (*accelerator.prepare(*optimizers), accelerator.prepare(model))
        for index in range(4):
            accelerator.backward(model(batch_of(accelerator, index)))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert holders(accelerator, optimizers[1]) == [(1 if shard else 2) * used for used in (1, 1, 1, 1, 0, 0, 1, 1)]
        return [outcome(model, each) for each in optimizers]

    with small_packs():
        assert_as_under_ddp(script)


@cases.on(2)
def test_earlier_state_later_groups_closures_and_the_scripts_own_wrapper():
    def script(shard):
        torch.manual_seed(0)
        accelerator, model = Accelerator(shard_optimizer=shard), deep()
        bare = ADAMW(model.hidden.parameters())
        model(torch.arange(3)).backward()
        bare.step()
        model.zero_grad()
        wrapped, optimizer = accelerator.prepare(DistributedDataParallel(model), bare)
        assert set(holders(accelerator, optimizer)) == {1 if shard else 2}
        train(accelerator, wrapped, optimizer)
        optimizer.add_param_group({"params": [model.embed.weight], "lr": 0.1})

        def closure():
            model.zero_grad()
            accelerator.backward(loss := wrapped(batch_of(accelerator, 0)))
            return loss.detach()

        losses = [optimizer.step(closure), optimizer.step(closure)]
        closure()
        bare.step()
        assert set(holders(accelerator, optimizer)) == {1 if shard else 2}
        return losses, outcome(model, optimizer)

    assert_as_under_ddp(script)


@cases.on(2)
def test_two_models_and_a_parameter_that_each_rank_has_for_itself():
    def script(shard):
        torch.manual_seed(0)
        accelerator, models, own = Accelerator(shard_optimizer=shard), (deep(), Net()), nn.Parameter(torch.ones(()))
        optimizer = ADAMW([own, *models[0].parameters(), *models[1].parameters()])
        first, second, optimizer = accelerator.prepare(*models, optimizer)
        for index in range(3):
            batch = batch_of(accelerator, index)
            accelerator.backward(first(batch) * own + second(batch))
            optimizer.step()
            optimizer.zero_grad()
        assert holders(accelerator, optimizer) == [2, *[1 if shard else 2] * 14]
        return own.detach(), weights_of(first), weights_of(second)

    assert_as_under_ddp(script)
    accelerator, lone = Accelerator(shard_optimizer=True), nn.Parameter(torch.ones(()))
    optimizer = accelerator.prepare(ADAMW([lone]))
    if accelerator.is_main_process:  # It has no need of the others.
        with paceline_warnings() as texts:
            lone.backward()
            optimizer.step()
        assert any("cannot shard" in text for text in texts)
        assert optimizer.state_dict()["state"][0]["step"] == 1


@cases.on(2)
def test_a_sharded_optimizer_can_be_prepared_again():
    def script(shard):
        accelerator, model, optimizer = start(shard)
        train(accelerator, model, optimizer)
        model = model.module
        accelerator.free_memory()
        return train(accelerator, *accelerator.prepare(model, optimizer))

    assert_as_under_ddp(script)
    with pytest.raises(SettingError, match="Another Accelerator has divided"):
        Accelerator().prepare(start(True)[2])


@cases.on(2)
def test_small_weights_travel_together_and_autograd_sees_new_weights():
    accelerator, model, optimizer = start(True)
    train(accelerator, model, optimizer)
    stale = [each.pow(2).sum() for each in model.parameters()]
    with mock.patch.object(Group, "start_broadcast", autospec=True, side_effect=Group.start_broadcast) as broadcast:
        train(accelerator, model, optimizer, 1)
    assert [call.args[2] for call in broadcast.call_args_list] in ([0, 1], [1, 0])
    for loss in stale:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@cases.on(2)
def test_state_dict_is_whole_or_an_error():
    accelerator, model, optimizer = start(True)
    plain = start(False)
    for each in (plain, (accelerator, model, optimizer)):
        train(*each)
    accelerator.backward(model(batch_of(accelerator, 0)))
    optimizer.step()  # What was consolidated is out of date now.
    for holder in (optimizer, optimizer.optimizer):
        for action in (lambda each: each.state_dict(), copy.deepcopy, pickle.dumps):
            with pytest.raises(UsageError, match="consolidate_state_dict"):
                action(holder)
    with pytest.raises(SettingError, match="rank below 2"):
        optimizer.consolidate_state_dict(to=2)
    optimizer.load_state_dict(copy.deepcopy(plain[2].state_dict()))
    assert set(holders(accelerator, optimizer)) == {1}
    optimizer.consolidate_state_dict()
    if accelerator.is_main_process:
        assert_same(optimizer.state_dict()["state"], plain[2].state_dict()["state"])
        assert optimizer.state_dict()["param_groups"] == plain[2].state_dict()["param_groups"]
    else:
        with pytest.raises(UsageError, match="rank 1 has only its shard"):
            optimizer.state_dict()


@cases.on(2)
def test_gradients_that_were_not_averaged_are_refused():
    accelerator, model, optimizer = start(True)
    accelerator.backward(model.module(batch_of(accelerator, 0)))
    with pytest.raises(UsageError, match="different gradients"):
        optimizer.step()
    optimizer.zero_grad()
    before, _ = train(accelerator, model, optimizer)
    with accelerator.no_sync(model):
        accelerator.backward(model(batch_of(accelerator, 0)))
    with pytest.raises(UsageError, match="different gradients"):
        optimizer.step()
    assert_same(weights_of(model), before)
    for parameter in model.parameters():
        parameter.grad = accelerator.reduce(parameter.grad, "mean")
    optimizer.step()
    assert not torch.equal(weights_of(model), before)
    with pytest.raises(SettingError, match=r"LocalSGD.*shard_optimizer=True"):
        LocalSGD(accelerator, model, 2)
    with pytest.raises(SettingError, match=r"join_uneven.*shard_optimizer"), accelerator.join_uneven_inputs([model]):
        pass


@cases.on(2)
def test_optimizers_that_cannot_be_sharded_are_refused():
    class Counting(Sign):
        def step(self):
            self.param_groups[0]["count"] = self.calls
            super().step()

    def patched(parameters):
        optimizer = ADAMW(parameters)
        optimizer.step = lambda: None
        return optimizer

    def aliased():
        model = deep()
        model.hidden[0].weight.data = model.hidden[1].weight.data
        return model

    for build, model, cause in [
        (optim.LBFGS, deep, "from all parameters"),
        (functools.partial(Sign, declared=False), deep, "updates_parameters_separately = True"),
        (type("Subclass", (optim.AdamW,), {"step": lambda self: None}), deep, "does not know"),
        (Counting, deep, "changes param_groups"),
        (patched, deep, "has been replaced"),
        (ADAMW, aliased, "share memory"),
    ]:
        with pytest.raises(UnsupportedError, match=cause):
            train(*start(True, build, model))


@cases.on(2)
def test_settings_that_contradict_it_are_refused():
    for name, options in {
        "FSDP": {"fsdp_plugin": FullyShardedDataParallelPlugin()},
        "DeepSpeed": {"deepspeed_plugin": DeepSpeedPlugin(zero_stage=1)},
        "tensor parallelism": {"parallelism_config": ParallelismConfig(tp_size=2)},
        "shard_optimizer=False": {"kwargs_handlers": [DistributedDataParallelKwargs(shard_optimizer=False)]},
    }.items():
        with mock.patch.dict(os.environ), pytest.raises(SettingError, match=f"in code. contradicts {name}"):
            Accelerator(shard_optimizer=True, **options)


@cases.on(2)
def test_a_handler_that_asks_too_late_is_refused():
    handler = DistributedDataParallelKwargs()
    accelerator = Accelerator(kwargs_handlers=[handler])
    handler.shard_optimizer = True
    with pytest.raises(SettingError, match="changed after"):
        accelerator.prepare(deep())


def test_the_launcher_takes_a_flag_and_a_key(tmp_path):
    script, config = tmp_path / "train.py", tmp_path / "run.yaml"
    script.write_text("import os; print(os.environ['PACELINE_SHARD_OPTIMIZER'])")
    config.write_text("shard_optimizer: true")
    for options in (["--shard_optimizer"], ["--config_file", config]):
        assert "true" in paceline("launch", "--cpu", *options, script).stdout
    refusal = paceline("launch", "--cpu", "--shard_optimizer", "--use_fsdp", script, check=False)
    assert refusal.returncode and "shard_optimizer=True (from the flag" in refusal.stderr
