"""`WeightAverage` equals an average that is computed by hand."""

import copy
import pickle
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from paceline import Accelerator, FullyShardedDataParallelPlugin
from paceline.callbacks import WeightAverage
from paceline.errors import SettingError, UsageError
from paceline.utils import GradScalerKwargs
from tests.support.averages import DECAY, Run, assert_close, by_hand
from tests.support.checkpoints import Net, assert_same
from tests.support.harness import Cases, paceline_warnings
from tests.support.host_waits import no_waiting_for
from tests.support.toys import scalar

cases = Cases(__file__)
STRATEGIES = (dict, lambda: {"shard_optimizer": True}, lambda: {"fsdp_plugin": FullyShardedDataParallelPlugin()})


@cases.on(1, 2, on_gpus=True)
def test_it_equals_the_average_by_hand():
    for options in STRATEGIES:
        for device, is_early in ((None, False), ("cpu", True)):
            run = Run(options(), device=device, is_early=is_early).train(2)
            run.evaluate()
            with run.average.applied():
                assert_close(run.evaluate(), by_hand(2).loss)
            run.train(4).check(4)


@cases.on(2)
def test_it_resumes_under_any_strategy_and_may_be_added_late(folder):
    for number, options in enumerate(STRATEGIES):
        run = Run(options(), project_dir=folder / str(number)).train(2)
        with run.average.applied():
            run.accelerator.save_state(blocking=number != 1)
            run.accelerator.save_model(run.model, folder / "model")
        run.train(4).check(4)
        run.accelerator.end_training()
        run.accelerator.wait_for_everyone()
        assert_close(load_file(folder / "model/model.safetensors")["embed.weight"], by_hand(2).average["embed.weight"])
        for other, when in zip(STRATEGIES, ({"is_early": True}, {}, {"is_late": True}), strict=True):
            with paceline_warnings() as warned:
                Run(other(), seed=1, project_dir=folder / str(number), **when).train(4).check(4)
            assert not warned
    shards = folder / "2/checkpoints/checkpoint_0/callback_WeightAverage_0_sharded"
    assert all((shards / f"__{rank}_0.distcp").stat().st_size for rank in range(2))
    held = sum(each.to_local().numel() for each in run.average.state_dict()["weights"].values())
    assert held <= 0.6 * sum(each.numel() for each in Net().parameters())


@cases.on(1)
def test_a_run_that_gains_or_loses_its_average_is_told(folder):
    run = Run({}, project_dir=folder).train(2)
    run.accelerator.save_state()
    with paceline_warnings() as warned:
        run = Run({}, project_dir=folder, is_late=True, is_added=False).train(3)
        run.accelerator.save_state()
        run = Run({}, seed=1, project_dir=folder)
    assert "this run has none" in warned[0] and "starts at that checkpoint's weights" in warned[1]
    assert_close(run.averaged(), by_hand(3).weights)


@cases.on(1, 2)
def test_frozen_weights_take_no_memory_until_they_thaw(folder):
    def change(model, step):
        model.hidden.weight.requires_grad_(step == 1)

    for number, options in enumerate(STRATEGIES[::2]):
        run = Run(options(), change=change, project_dir=folder / str(number)).train(1)
        assert list(run.average.state_dict()["weights"]) == ["embed.weight", "hidden.bias"]
        run.train(3).accelerator.save_state()
        Run(options(), change=change, project_dir=folder / str(number)).train(5).check(5, change)


@cases.on(1, on_gpus=True)
def test_a_skipped_step_does_not_count():
    accelerator = Accelerator(mixed_precision="fp16", kwargs_handlers=[GradScalerKwargs(init_scale=4)])
    model = scalar()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1))
    accelerator.add_callback(average := WeightAverage(model, 0.5))
    for gradient in (1, 6e4, 1):
        accelerator.backward(model(torch.tensor([float(gradient)])).sum() * gradient)
        optimizer.step()
        optimizer.zero_grad()
    assert (model.weight.item(), average.state_dict()["weights"]["weight"].item()) == (-2, -1.25)


@cases.on(1, on_gpus=True)
def test_under_fp16_the_host_does_not_wait():
    accelerator, model = Accelerator(mixed_precision="fp16"), scalar()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), fused=True))
    accelerator.add_callback(WeightAverage(model, 0.5))
    inputs = torch.ones(1, device=accelerator.device)
    for block in (nullcontext(), no_waiting_for(accelerator.device, model)):
        with block:
            accelerator.backward(model(inputs).sum() / 1024)
            optimizer.step()
            optimizer.zero_grad()
    assert model.weight < 0


@cases.on(1, 2)
def test_only_the_steps_of_its_own_optimizers_count():
    @torch.no_grad()
    def outputs(model):
        return model(torch.ones(2))

    for options in STRATEGIES:
        # The optimizers that step in each batch. The first two train the averaged model.
        for turns, updates in (("2 2 201 2 012", [2, 4]), ("2 01 2 01 01", [1, 3, 4]), ("01 2 0", [0, 2])):
            accelerator, model, critic = Accelerator(**options()), nn.Linear(2, 2), nn.Linear(2, 2)
            groups = [model.weight], [model.bias], critic.parameters()
            optimizers = [torch.optim.SGD(each, lr=1) for each in groups]
            loader = torch.utils.data.DataLoader(torch.ones(len(turns.split()) * accelerator.num_processes, 2))
            model, critic, loader, *optimizers = accelerator.prepare(model, critic, loader, *optimizers)
            accelerator.add_callback(average := WeightAverage(model, 0.5))
            expected = outputs(model)
            for index, batch in enumerate(loader):
                for turn in map(int, turns.split()[index]):
                    accelerator.backward((critic if turn == 2 else model)(batch).sum())
                    optimizers[turn].step()
                    for each in optimizers:
                        each.zero_grad()
                if index in updates:
                    expected = (expected + outputs(model)) / 2
            with average.applied():
                assert_close(outputs(model), expected)


def stepped(model, steps, inputs, **options):
    accelerator = Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1))
    accelerator.add_callback(average := WeightAverage(model, **options))
    for _ in range(steps):
        model(inputs).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return accelerator, optimizer, average


@cases.on(1)
def test_the_average_of_bf16_weights_moves_by_less_than_their_precision():
    model = scalar(8.0).bfloat16()
    _, _, average = stepped(model, 1, torch.ones(1).bfloat16(), decay=0.999)
    assert_close(average.state_dict()["weights"]["weight"], torch.tensor([[7.999]]))


@cases.on(1)
def test_buffers():
    for buffers, expected in ((False, 3.0), (True, 2.0)):
        model = nn.BatchNorm1d(1, momentum=0.5)
        model.register_buffer("mask", torch.tensor([0, -torch.inf]))
        _, _, average = stepped(model, 2, torch.tensor([[3.0], [5.0]]), decay=0.5, buffers=buffers)
        with average.applied():
            assert (model.running_mean, model.num_batches_tracked, model.mask[1]) == (expected, 2, -torch.inf)
        assert model.running_mean == 3


@cases.on(1)
def test_what_happens_inside_applied(folder):
    model = scalar()
    accelerator, optimizer, average = stepped(model, 2, torch.ones(1), decay=0.5)
    accelerator.save_state(folder / "saved")
    accelerator.add_callback(other := WeightAverage(model, 0.9))
    load = partial(accelerator.load_state, folder / "saved")
    for action in (optimizer.step, load, average.restart, other.applied().__enter__):
        with pytest.raises(UsageError, match="cannot be inside"), average.applied():
            action()
        assert model.weight == -2
    with torch.autocast("cpu", torch.bfloat16):  # It caches the weights' casts.
        inputs = torch.ones(1, requires_grad=True)
        student = model(inputs)
        with torch.inference_mode(), average.applied(), average.applied():
            assert model(torch.ones(1)) == -1.25
        assert model(torch.ones(1)) == -2
    student.backward()
    for twin in (copy.deepcopy(average), pickle.loads(pickle.dumps(average))):
        assert_same(twin.state_dict(), average.state_dict())
    average.copy_to_model()
    assert model.weight == -1.25


@cases.on(1)
def test_bad_input():
    model = scalar()
    for arguments, options in (((model, 99.9), {}), ((model, "0.9"), {}), ((model.parameters(), DECAY), {})):
        with pytest.raises(SettingError):
            WeightAverage(*arguments, **options)
    with pytest.raises(SettingError, match='"cpu"'):
        WeightAverage(model, DECAY, device="disk")
    with pytest.raises(UsageError, match="add_callback"), WeightAverage(model, DECAY).applied():
        pass
    with pytest.raises(SettingError, match=r"weight is \(2,\) in the saved average"):
        stepped(model, 0, None, decay=DECAY)[2].load_state_dict({"weights": {"weight": torch.ones(2)}})
