"""`WeightAverage` under ZeRO, tensor and pipeline parallelism, and on another number of processes."""

import os
import tempfile
from pathlib import Path

import pytest
import torch

from paceline import Accelerator
from paceline.callbacks import WeightAverage
from tests.support.averages import DECAY, Run, assert_close, by_hand
from tests.support.harness import Cases
from tests.support.sharding import STRATEGIES, adamw, layout, llama, rank, samples, zero

deepspeed = pytest.importorskip("deepspeed")
cases = Cases(__file__)
pytestmark = pytest.mark.slow


def zero_options(stage, **options):
    return zero(stage, {"train_micro_batch_size_per_gpu": 1}, gradient_clipping=0, **options)


@pytest.fixture(scope="module", autouse=True)
def between_launches():
    with tempfile.TemporaryDirectory() as folder:
        cases.env["PACELINE_TEST_FOLDER"] = folder
        yield


def saved(name):
    return Path(os.environ["PACELINE_TEST_FOLDER"], name)


@cases.on(2)
def test_zero(folder):
    offload = {"offload_optimizer_device": "cpu", "offload_param_device": "cpu"}
    for number, (stage, more) in enumerate([(0, {}), (1, {}), (2, {}), (3, {}), (3, offload), (3, {})]):

        def options():
            made = zero_options(stage, **more)  # noqa: B023
            if number == 5:  # noqa: B023 - All weights are small enough to stay gathered.
                made["deepspeed_plugin"].deepspeed_config["zero_optimization"]["stage3_param_persistence_threshold"] = (
                    99
                )
            return made

        run = Run(options(), is_early=number % 2, project_dir=folder / str(number)).train(2)
        trained = run.evaluate()
        with run.average.applied():
            assert_close(run.evaluate(), by_hand(2).loss)
            run.accelerator.save_state()
        assert run.evaluate() == trained
        run.train(4).check(4)
        if stage:
            assert (
                folder / f"{number}/checkpoints/checkpoint_0/callback_WeightAverage_0_sharded/__1_0.distcp"
            ).exists()
        Run(options(), seed=1, is_late=number % 2, project_dir=folder / str(number)).train(4).check(4)


@cases.on(2)
def test_zero_with_round_robin_gradients():
    options = zero_options(2)
    options["deepspeed_plugin"].deepspeed_config["zero_optimization"]["round_robin_gradients"] = True
    Run(options).train(3).check(3)


@cases.on(2)
def test_zero_averages_the_master_weights():
    for stage in (1, 3):
        run = Run(zero_options(stage), mixed_precision="bf16")
        weight, read = run.model.module.hidden.weight, deepspeed.utils.safe_get_full_fp32_param
        expected = read(weight).clone()
        for step in range(1, 3):
            run.train(step)
            expected = DECAY * expected + (1 - DECAY) * read(weight)
        assert_close(run.average.state_dict()["weights"]["hidden.weight"].full_tensor(), expected, 1e-6)
        averaged = run.averaged()
        assert rank() or averaged["hidden.weight"].dtype == torch.bfloat16
        assert rank() or torch.allclose(averaged["hidden.weight"].float(), expected, rtol=2**-7, atol=1e-6)
    whole, sharded = (Run(zero_options(stage), mixed_precision="bf16").train(1).averaged() for stage in (0, 1))
    assert_close(whole, sharded, 0.05)


@cases.on(2)
def test_tensor_and_pipeline_parallelism(folder):
    def averaged(options, resumes=False):
        accelerator, model = Accelerator(**options), llama()
        model, optimizer = accelerator.prepare(model, adamw(model))
        accelerator.add_callback(average := WeightAverage(model, DECAY))
        if resumes:
            accelerator.load_state(folder / "saved")
        for sample in [] if resumes else samples(3):
            accelerator.backward(model(**{name: each.repeat(2, 1) for name, each in sample.items()}).loss)
            optimizer.step()
            optimizer.zero_grad()
        accelerator.save_state(folder / "saved")
        with average.applied():
            return {name: each.clone() for name, each in accelerator.get_state_dict(model).items()}

    expected = averaged({})
    for sizes in ({"tp_size": 2}, {"pp_size": 2}):
        results = [averaged(layout(**sizes)), averaged(STRATEGIES["FSDP"](), True), averaged(layout(**sizes), True)]
        if rank() == 0:
            assert_close(results, [expected] * 3)


@cases.recorded(on=[2])
def saving():
    for name, options in (("FSDP", STRATEGIES["FSDP"]()), ("ZeRO", zero_options(3))):
        Run(options).train(2).accelerator.save_state(saved(name))


@cases.recorded(on=[1, 3])
def resuming():
    for name in ("FSDP", "ZeRO"):
        for options in ({}, STRATEGIES["FSDP"](), zero_options(2), zero_options(3)):
            run = Run(options, seed=1)
            run.accelerator.load_state(saved(name))
            run.step = 2
            run.train(4).check(4)


def test_another_number_of_processes():
    cases.results(saving, 2)
    cases.results(resuming, 1)
    cases.results(resuming, 3)
