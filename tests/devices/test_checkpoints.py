"""Resuming on the device, and carrying a run between the device and a process that has none."""

import itertools
import os
from pathlib import Path

import pytest
import torch

from paceline import GradScalerKwargs
from tests.support.devices import FP32_MARGIN, STRATEGIES, Run, assert_close, plain_weights
from tests.support.harness import Cases

cases = Cases(__file__, on_gpus=True)


def assert_resumes_exactly(folder, blocking, options):
    """The first run trains on after its save, which must not reach the checkpoint."""

    def noisy(seed):
        return Run(0.3, seed, {"shuffle": True}, project_dir=folder, **options())

    unbroken = noisy(seed=0)
    accelerator, steps = unbroken.accelerator, 0
    for batch in itertools.chain(unbroken.loader, unbroken.loader):
        unbroken.step(batch)
        steps += accelerator.sync_gradients
        if steps == 3 and accelerator.sync_gradients:
            save = accelerator.save_state(blocking=blocking)
    if not blocking:
        save.result()
    expected = unbroken.weights(), torch.rand(3, device=accelerator.device)
    resumed = noisy(seed=9).train(2)
    assert_close((resumed.weights(), torch.rand(3, device=accelerator.device)), expected, 0, folder.name)


@cases.on(1, 2)
def test_a_resume_with_dropout_is_bit_identical(folder):
    for (name, options), blocking in itertools.product(STRATEGIES.items(), (True, False)):
        assert_resumes_exactly(folder / f"{name}, blocking={blocking}", blocking, options)


@cases.on(1, 2)
def test_so_is_one_in_half_precision_and_without_a_global_batch_size(folder):
    """There the device's generator is not seeded for each batch, so its state must come from the checkpoint."""
    scaler = GradScalerKwargs(init_scale=256.0, growth_interval=2)
    for mode, handlers in (("bf16", []), ("fp16", [scaler])):
        options = {"mixed_precision": mode, "kwargs_handlers": handlers, "global_batch_size": None}
        assert_resumes_exactly(folder / mode, False, (options | {"gradient_accumulation_steps": 2}).copy)


one_group = Cases(__file__, env={"PACELINE_SEPARATE_HOST_GROUP": "0"})


@one_group.on(2)
def test_cpu_ranks_train_and_resume_with_a_single_process_group(folder):
    """That is their default, and the other tests have two."""
    for name, options in STRATEGIES.items():
        assert_close(Run(**options()).train(2).weights(), plain_weights(2), FP32_MARGIN, name)
        assert_resumes_exactly(folder / name, False, options)


def next_epoch():
    weights, epoch = {}, int(os.environ["PACELINE_TEST_EPOCH"])
    for name, options in STRATEGIES.items():
        # Other first weights, so that a run which loads nothing cannot pass.
        run = Run(seed=epoch - 1, project_dir=Path(os.environ["PACELINE_TEST_PROJECT"], name), **options())
        run.train(epoch).accelerator.save_state()
        weights[name] = run.weights()
    return weights


# Each takes the run one epoch further. The second sees no GPU.
on_two, on_the_cpu, on_one = Cases(__file__, on_gpus=True), Cases(__file__), Cases(__file__, on_gpus=True)
for each in (on_two, on_the_cpu, on_one):
    each.recorded(next_epoch)


@pytest.mark.gpu
def test_a_run_moves_from_the_device_to_the_cpu_and_back(tmp_path):
    for epoch, (leg, processes) in enumerate([(on_two, 2), (on_the_cpu, 1), (on_one, 1)], 1):
        leg.env = {"PACELINE_TEST_PROJECT": tmp_path, "PACELINE_TEST_EPOCH": str(epoch)}
        for name, weights in leg.results(next_epoch, processes)[0].items():
            assert_close(weights, plain_weights(epoch), FP32_MARGIN, f"epoch {epoch} under {name}")
