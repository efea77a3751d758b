"""ZeRO's checkpoints on other process counts and under other strategies, and theirs under ZeRO."""

import os
import sys
import tempfile
from pathlib import Path

import deepspeed  # noqa: F401 - imported once, before the ranks are forked
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from paceline import Accelerator, FullyShardedDataParallelPlugin
from paceline.utils import DummyOptim
from tests.support.harness import Cases, paceline_warnings
from tests.support.sharding import Regressor, adamw, rank, rows, zero

SHARED = Path(os.environ.setdefault("ZERO_LAYOUTS_FOLDER", f"{tempfile.gettempdir()}/zero-layouts-{os.getpid()}"))
cases = Cases(__file__)
pytestmark = pytest.mark.slow


def stage_3(**options):
    """Several flat tensors to a group, and small weights that stay gathered."""
    chosen = zero(3, **options)
    sizes = {"sub_group_size": 10, "stage3_param_persistence_threshold": 6}
    chosen["deepspeed_plugin"].deepspeed_config["zero_optimization"].update(sizes)
    return chosen


def stage_2_in_turns():
    chosen = zero(2, offload_optimizer_device="cpu")
    chosen["deepspeed_plugin"].deepspeed_config["zero_optimization"]["round_robin_gradients"] = True
    return chosen


LAYOUTS = {
    "DDP": dict,
    "shard_optimizer": lambda: {"shard_optimizer": True},
    "FSDP": lambda: {"fsdp_plugin": FullyShardedDataParallelPlugin()},
    "ZeRO 0": lambda: zero(0),
    "ZeRO 1": lambda: zero(1),
    "ZeRO 2": stage_2_in_turns,
    "ZeRO 3": stage_3,
}
PAIRS = [
    *[("ZeRO 3", other) for other in LAYOUTS],
    *[(other, "ZeRO 3") for other in LAYOUTS if other != "ZeRO 3"],
    ("ZeRO 2", "ZeRO 2"),
    ("ZeRO 1", "FSDP"),
    ("ZeRO 0", "DDP"),
    ("FSDP", "ZeRO 1"),
]


class Network(nn.Module):
    """Sizes that no process count divides, a tied weight, a frozen one and a buffer."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.up, self.first, self.second = nn.Linear(4, 7), nn.Linear(7, 7), nn.Linear(7, 7)
        self.down = nn.Linear(7, 1)
        self.second.weight = self.first.weight
        self.up.weight.requires_grad_(False)
        self.register_buffer("shift", torch.randn(7))

    def forward(self, inputs, targets):
        hidden = self.second(self.first(self.up(inputs.to(self.shift.dtype)) + self.shift).tanh()).tanh()
        return (self.down(hidden).float() - targets).square().mean()


def objects(seed):
    model = Network(seed)
    groups = [
        {"params": [], "lr": 9.0},
        {"params": [each for each in model.parameters() if each.ndim == 2 and each.requires_grad]},
        {"params": [each for each in model.parameters() if each.ndim == 1], "lr": 0.03, "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01, eps=1e-3, weight_decay=0.1)
    return model, optimizer, DataLoader(rows(24), 1), torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: 0.8**at)


def train(options, project, seed, stop=None, **arguments):
    accelerator = Accelerator(**options, global_batch_size=6, project_dir=project, **arguments)
    model, optimizer, loader, scheduler = accelerator.prepare(*objects(seed))
    step = accelerator.resume().step
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(*batch))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        step += accelerator.sync_gradients
        if step == stop:
            accelerator.save_state(project / "checkpoints" / "checkpoint_0")
            break
    return {name: each.float() for name, each in accelerator.get_state_dict(model).items()}


@pytest.fixture(autouse=True, scope="module")
def _shared_folder():
    with tempfile.TemporaryDirectory() as folder:
        SHARED.symlink_to(folder)
        yield
        SHARED.unlink()


@cases.recorded(on=[2])
def saved():
    for name, options in LAYOUTS.items():
        train(options(), SHARED / name, seed=0, stop=2)


@cases.recorded(on=[3])
def resumed():
    return {(first, second): train(LAYOUTS[second](), SHARED / first, seed=1) for first, second in PAIRS}


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_saved_on_two_and_resumed_on_three_a_run_ends_as_an_unbroken_one(first, second):
    model, optimizer, _, scheduler = objects(0)
    for batch in DataLoader(rows(24), 6):
        model(*batch).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    cases.results(saved, 2)
    torch.testing.assert_close(cases.results(resumed, 3)[0][first, second], dict(model.state_dict()), atol=1e-5, rtol=0)


@cases.on(2)
def test_master_weights_carry_over_in_full_precision(folder):
    def weights_after(*options, precision="bf16"):
        project = folder / f"{len(projects)}"
        projects.append(project)
        train(options[0], project, seed=0, stop=2, mixed_precision=precision)
        for number, each in enumerate((*options[1:], {})):  # Each saves what it has loaded, without a step.
            accelerator = Accelerator(**each, mixed_precision=precision if each else "no")
            model, optimizer, _, _ = accelerator.prepare(*objects(1))
            accelerator.load_state(project / (f"again-{number - 1}" if number else "checkpoints/checkpoint_0"))
            accelerator.save_state(project / f"again-{number}")
        return accelerator.get_state_dict(model), optimizer.state_dict()["state"]

    projects = []
    sums_in_fp32 = {"data_types": {"grad_accum_dtype": "fp32"}}
    direct = weights_after(zero(2))
    assert not torch.equal(direct[0]["first.weight"], direct[0]["first.weight"].bfloat16().float())
    by_others = weights_after(
        zero(2), stage_3(), zero(0), zero(1, sums_in_fp32), stage_3(offload_optimizer_device="cpu")
    )
    torch.testing.assert_close(by_others, direct, atol=0, rtol=0)


@cases.on(2)
def test_models_that_share_an_optimizer_and_one_that_only_evaluates(folder):
    def prepared(options, seed):
        accelerator, models = Accelerator(**options), [Regressor(seed + index) for index in range(3)]
        *models, optimizer = accelerator.prepare(*models, adamw(nn.ModuleList(models[:2])))
        return accelerator, models, optimizer

    def step(accelerator, models, optimizer):
        accelerator.backward(models[0](*rows(4)[:]) + models[1](*rows(4)[:]))
        optimizer.step()
        optimizer.zero_grad()
        return [dict(accelerator.get_state_dict(each)) for each in models]

    run = prepared(zero(3, gradient_clipping=0), 0)
    step(*run)
    run[0].save_state(folder / "0")
    expected = step(*run)
    for number, options in enumerate([zero(2, gradient_clipping=0), {}, zero(3, gradient_clipping=0)]):
        run = prepared(options, 5)
        run[0].load_state(folder / f"{number}")
        run[0].save_state(folder / f"{number + 1}")
        weights = step(*run)
        if rank() == 0:
            torch.testing.assert_close(weights, expected, atol=1e-6, rtol=0)


@cases.on(2)
def test_the_configs_own_optimizer_and_schedule_go_on(folder):
    config = {
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-3}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.1, "warmup_num_steps": 10}},
        "gradient_clipping": 0,
    }

    def run(stage, steps, load=None):
        accelerator, model = Accelerator(**zero(stage, config)), Regressor()
        model, optimizer = accelerator.prepare(model, DummyOptim(model.parameters()))
        if load:
            accelerator.load_state(load)
        for _ in range(steps):
            accelerator.backward(model(*rows(4)[:]))
            optimizer.step()
        accelerator.save_state(folder / f"{stage}")
        return accelerator.get_state_dict(model), model.global_steps

    run(3, 3)
    torch.testing.assert_close(run(2, 2, folder / "3"), run(1, 5), atol=1e-6, rtol=0)


@cases.on(2)
def test_what_does_not_fit_is_refused_before_anything_changes(folder):
    def load(options, source, make_optimizer=adamw, model=None, **arguments):
        accelerator, model = Accelerator(**options), model or Regressor(1)
        before = {name: each.clone() for name, each in model.state_dict().items()}
        model, _ = accelerator.prepare(model, make_optimizer(model))
        try:
            accelerator.load_state(folder / source, **arguments)
        except Exception:
            torch.testing.assert_close(dict(accelerator.get_state_dict(model)), before, atol=0, rtol=0)
            raise

    def save(options, target, make_optimizer=adamw, uneven=False):
        accelerator, model = Accelerator(**options), Regressor()
        model, optimizer = accelerator.prepare(model, make_optimizer(model))
        for step in range(2):
            accelerator.backward(model(*rows(4)[:]))
            if uneven and step:
                next(model.parameters()).grad = None
            optimizer.step()
            optimizer.zero_grad()
        accelerator.save_state(folder / target)

    def factored(model):
        return torch.optim.Adafactor(model.parameters())

    save(zero(3, gradient_clipping=0), "zero")
    save({}, "factored", factored)
    save({}, "uneven", uneven=True)
    wider = Regressor(1)
    wider.up = nn.Linear(5, 6)
    with pytest.raises(Exception, match=r"up.weight is \(6, 4\) in the file and \(6, 5\) in the model"):
        load(zero(2), "zero", model=wider)
    with pytest.raises(Exception, match=r"it trained down.bias, which this optimizer does not have"):
        load({}, "zero", lambda model: adamw(model.up))
    with pytest.raises(Exception, match="other parameter groups"):
        load({}, "zero", lambda model: torch.optim.AdamW([{"params": each} for each in model.parameters()]))
    with pytest.raises(Exception, match=r"row_var of \(6, 1\).*resume without DeepSpeed"):
        load(zero(2), "factored", factored)
    with pytest.raises(ValueError, match="custom_load_fn, which DeepSpeed takes only for a checkpoint of its own"):
        load(zero(2), "zero", custom_load_fn=print)
    load(zero(2), "factored", factored, load_module_only=True)
    with paceline_warnings() as texts:
        load(zero(2), "uneven")
    assert rank() or "different numbers of steps" in texts[0]


@cases.on(2)
def test_reading_needs_no_deepspeed(folder):
    expected = train(stage_3(), folder, seed=0, stop=1)
    hidden = {name: each for name, each in sys.modules.items() if name.partition(".")[0] == "deepspeed"}
    accelerator = Accelerator()
    model = accelerator.prepare(Network(1))
    with pytest.MonkeyPatch.context() as patch:
        for name in hidden:
            patch.setitem(sys.modules, name, None)
        accelerator.load_state(folder / "checkpoints" / "checkpoint_0")
    if rank() == 0:
        torch.testing.assert_close(dict(accelerator.get_state_dict(model)), expected, atol=0, rtol=0)
