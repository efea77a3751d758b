"""One small training run for the tests in tests/devices, and the same run in plain PyTorch."""

import pytest
import torch
from torch.utils.data import DataLoader

from paceline import Accelerator, FullyShardedDataParallelPlugin
from paceline.utils import set_seed
from tests.support.gpus import is_simulated
from tests.support.toys import Regression, mlp, regression_loss, weights_of

NOT_SIMULATED = pytest.mark.skipif(is_simulated(), reason="its library has no kernels for the simulated device")
SAMPLES, BATCH, GLOBAL_BATCH, MAX_NORM = 32, 2, 8, 0.5
STRATEGIES = {
    "DDP": dict,
    "shard_optimizer": lambda: {"shard_optimizer": True},
    "FSDP": lambda: {"fsdp_plugin": FullyShardedDataParallelPlugin()},
}
LEARNING_RATE, EPSILON = 0.01, 1e-3
# Two devices, or two orders of summing, differ by about 1e-7 in an fp32 gradient below 1. Adam multiplies that by
# at most LEARNING_RATE / EPSILON in each of up to 12 steps. A lost batch or step moves a weight by LEARNING_RATE.
FP32_MARGIN = 12 * 1e-7 * LEARNING_RATE / EPSILON


def adamw(model):
    return torch.optim.AdamW(model.parameters(), LEARNING_RATE, eps=EPSILON)


def plain_weights(epochs, device="cpu", dtype=None):
    """With `dtype`, it runs under autocast."""
    model, kind = mlp().to(device), torch.device(device).type
    optimizer = adamw(model)
    for _ in range(epochs):
        for batch in DataLoader(Regression(SAMPLES), GLOBAL_BATCH):
            with torch.autocast(kind, dtype, enabled=dtype is not None):
                outputs = model(batch["x"].to(device))
            (outputs.float() - batch["y"].to(device)).pow(2).mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()
    return weights_of(model)


class Run:
    def __init__(self, dropout=0.0, seed=0, loader_options=None, samples=SAMPLES, **options):
        self.accelerator = Accelerator(**{"global_batch_size": GLOBAL_BATCH} | options)
        model = mlp(dropout, seed)
        set_seed(seed, device_specific=True)
        loader = DataLoader(Regression(samples), BATCH, **loader_options or {})
        self.model, self.optimizer, self.loader = self.accelerator.prepare(model, adamw(model), loader)

    def step(self, batch):
        accelerator = self.accelerator
        assert batch["x"].device == accelerator.device
        with accelerator.accumulate(self.model):
            accelerator.backward(regression_loss(self.model, batch))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(self.model.parameters(), MAX_NORM)
            self.optimizer.step()
            self.optimizer.zero_grad()

    def train(self, epochs):
        """Goes on from the newest checkpoint, if there is a project folder."""
        for _ in range(self.accelerator.resume().epoch if self.accelerator.project_dir else 0, epochs):
            for batch in self.loader:
                self.step(batch)
        return self

    def weights(self):
        """This rank's own, made whole, on the CPU."""
        whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in self.model.parameters()]
        return torch.cat([each.detach().cpu().flatten() for each in whole])


def assert_close(actual, expected, margin, name):
    torch.testing.assert_close(actual, expected, atol=margin, rtol=0, msg=lambda text: f"{name}: {text}")
