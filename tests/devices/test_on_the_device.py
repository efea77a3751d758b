"""The main paths on whatever this machine has: its GPUs if there are enough, and otherwise its CPU."""

import copy

import torch
from torch.optim import AdamW
from torch.utils.data import DataLoader

from paceline import Accelerator, FullyShardedDataParallelPlugin, cpu_offload, disk_offload
from tests.support.harness import Cases, gpu_count
from tests.support.toys import Regression, mlp, regression_loss, weights_of

cases = Cases(__file__, on_gpus=True)
RATE, BATCH = 0.01, 8


def plain_weights(epochs):
    model = mlp()
    optimizer = AdamW(model.parameters(), RATE)
    for _ in range(epochs):
        for batch in DataLoader(Regression(44), BATCH):
            regression_loss(model, batch).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    return weights_of(model)


def train(epochs, pin_memory=False, **options):
    accelerator, model = Accelerator(global_batch_size=BATCH, **options), mlp()
    loader = DataLoader(Regression(44), 2, pin_memory=pin_memory and accelerator.device.type != "cpu")
    model, optimizer, loader = accelerator.prepare(model, AdamW(model.parameters(), RATE), loader)
    for _ in range(accelerator.resume().epoch if accelerator.project_dir else 0, epochs):
        for batch in loader:
            assert batch["x"].device.type == accelerator.device.type
            with accelerator.accumulate(model):
                accelerator.backward(regression_loss(model, batch))
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
    if accelerator.project_dir:
        accelerator.save_state(blocking=False).result()
    state = accelerator.get_state_dict(model)
    return torch.cat([each.cpu().flatten() for each in state.values()]) if accelerator.is_main_process else None


def assert_is_plain(weights, epochs, margin=1e-4):
    if weights is not None:
        torch.testing.assert_close(weights, plain_weights(epochs), atol=margin, rtol=0)


@cases.on(1, 2)
def test_a_gpu_is_chosen_if_there_is_one():
    accelerator = Accelerator()
    assert (accelerator.device.type != "cpu") == (gpu_count() > 0)


@cases.on(1, 2)
def test_training_equals_plain_pytorch_on_the_cpu():
    for options in ({}, {"pin_memory": True}, {"fast_path": False}, {"shard_optimizer": True}):
        assert_is_plain(train(2, **options), 2)
    for precision in ("bf16", "fp16"):
        assert_is_plain(train(1, mixed_precision=precision), 1, margin=0.03)


@cases.on(1, 2)
def test_a_resumed_run_equals_an_unbroken_one(folder):
    strategies = {"ddp": dict, "shares": lambda: {"shard_optimizer": True}}
    strategies["fsdp"] = lambda: {"fsdp_plugin": FullyShardedDataParallelPlugin(fsdp_version=2)}
    for name, options in strategies.items():
        train(1, project_dir=folder / name, **options())
        assert_is_plain(train(2, project_dir=folder / name, **options()), 2)


@cases.on(1, 2)
def test_evaluation_sees_each_sample_once():
    accelerator = Accelerator()
    loader = accelerator.prepare(DataLoader(Regression(11), 4))
    ids = torch.cat([accelerator.gather_for_metrics(batch["id"]) for batch in loader])
    assert ids.tolist() == list(range(11)) and ids.device.type == accelerator.device.type


@cases.on(1)
def test_an_offloaded_model_gives_the_resident_ones_output(folder):
    device, model, inputs = Accelerator().device, mlp(), torch.ones(2, 3)
    for offload in (lambda each: cpu_offload(each, device), lambda each: disk_offload(each, folder, device)):
        with torch.no_grad():
            torch.testing.assert_close(offload(copy.deepcopy(model))(inputs).cpu(), model(inputs), atol=1e-5, rtol=0)


@cases.on(1, needs_gpus=True)
def test_batches_copied_ahead_stay_whole_while_the_device_lags():
    accelerator = Accelerator()
    rows = torch.arange(64.0)[:, None].expand(64, 2**18)
    ballast = torch.ones(2048, 2048, device=accelerator.device)
    for pin_memory in (False, True):
        extremes = []
        for batch in accelerator.prepare(DataLoader(rows, 1, pin_memory=pin_memory)):
            for _ in range(10):
                ballast @ ballast
            extremes.append(torch.stack(batch.aminmax()))
        assert torch.stack(extremes).tolist() == [[row, row] for row in range(64)]
