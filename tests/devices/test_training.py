"""Training on whatever the Accelerator picks: this machine's GPUs if it has any, and otherwise its CPU."""

import pytest
import torch
from torch.utils.data import DataLoader

from paceline import Accelerator, GradScalerKwargs
from tests.support.devices import FP32_MARGIN, LEARNING_RATE, STRATEGIES, Run, assert_close, plain_weights
from tests.support.harness import Cases, gpu_count
from tests.support.toys import Regression

cases = Cases(__file__, on_gpus=True)
pytestmark = pytest.mark.gpu


def half_precision(mode, scale=256.0):
    return {"mixed_precision": mode, "kwargs_handlers": [GradScalerKwargs(init_scale=scale)] * (mode == "fp16")}


@cases.on(1, 2)
def test_a_gpu_is_chosen_if_there_is_one():
    accelerator = Accelerator()
    assert (accelerator.device.type != "cpu") == (gpu_count() > 0)
    assert {each.device for each in Run().model.parameters()} == {accelerator.device}


@cases.on(1, 2)
def test_fp32_equals_plain_pytorch_on_the_cpu():
    pinned = {"loader_options": {"pin_memory": gpu_count() > 0}}
    runs = {name: options() for name, options in STRATEGIES.items()} | {"pinned": pinned, "plain": {"fast_path": False}}
    for name, options in runs.items():
        assert_close(Run(**options).train(2).weights(), plain_weights(2), FP32_MARGIN, name)


@cases.on(1, 2)
def test_half_precisions_equal_plain_autocast():
    for mode, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
        for name, options in STRATEGIES.items():
            run, seen = Run(**half_precision(mode), **options()), set()
            layer = run.accelerator.unwrap_model(run.model)[0]
            layer.register_forward_hook(lambda module, inputs, output, seen=seen: seen.add(output.dtype))
            # Each of the 8 steps is off by a few roundings of a step's length.
            margin = 8 * 4 * torch.finfo(dtype).eps * LEARNING_RATE
            expected = plain_weights(2, run.accelerator.device, dtype)
            assert_close(run.train(2).weights(), expected, margin, f"{mode} under {name}")
            assert seen == {dtype}


@cases.on(1, 2)
def test_an_overflow_on_one_rank_skips_the_step_on_all():
    for name, options in STRATEGIES.items():
        run, history = Run(**half_precision("fp16"), **options()), []
        accelerator, before = run.accelerator, run.weights()
        for batch in run.loader:
            if len(history) == 2 and accelerator.is_last_process:
                batch["y"] += 1e6
            run.step(batch)
            if accelerator.sync_gradients:
                before, has_moved = (after := run.weights()), not torch.equal(after, before)
                history.append((has_moved, accelerator.optimizer_step_was_skipped, accelerator.scaler.get_scale()))
        assert history == [(True, False, 256), (True, False, 256), (False, True, 128), (True, False, 128)], name
        assert before.isfinite().all(), name


@cases.recorded
def with_dropout():
    shuffled = {"dropout": 0.3, "samples": 27, "loader_options": {"shuffle": True}}
    weights = {name: Run(**shuffled, **options()).train(2).weights() for name, options in STRATEGIES.items()}
    return weights, Run(**shuffled | {"dropout": 0.0}).train(2).weights()


@pytest.mark.parametrize("name", STRATEGIES)
def test_two_ranks_give_the_result_of_one_with_dropout(name):
    ((alone, without_dropout),) = cases.results(with_dropout, 1)
    assert (alone["DDP"] - without_dropout).abs().max() > 100 * FP32_MARGIN
    for weights, _ in cases.results(with_dropout, 2):
        assert_close(weights[name], alone["DDP"], FP32_MARGIN, name)


@cases.on(1, 2)
def test_evaluation_sees_each_sample_once():
    accelerator = Accelerator()
    loader = accelerator.prepare(DataLoader(Regression(11), 4))
    ids = torch.cat([accelerator.gather_for_metrics(batch["id"]) for batch in loader])
    assert ids.tolist() == list(range(11)) and ids.device == accelerator.device


@cases.on(1, needs_gpus=True)
def test_batches_copied_ahead_stay_whole_while_the_device_lags():
    accelerator = Accelerator()
    rows = torch.arange(64.0)[:, None].expand(64, 2**18)
    side = 2048 if accelerator.device.type == "cuda" else 8
    ballast = torch.ones(side, side, device=accelerator.device)
    for pin_memory in (False, True):
        extremes = []
        for batch in accelerator.prepare(DataLoader(rows, 1, pin_memory=pin_memory)):
            for _ in range(10):
                ballast @ ballast
            extremes.append(torch.stack(batch.aminmax()))
        assert torch.stack(extremes).tolist() == [[row, row] for row in range(64)]
