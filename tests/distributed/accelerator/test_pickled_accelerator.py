"""A pickled Accelerator trains on with the objects that were pickled beside it."""

import pickle

import torch
from torch.utils.data import DataLoader

from paceline import Accelerator
from tests.support.harness import Cases

cases = Cases(__file__)


def epoch(accelerator, model, optimizer, loader):
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()
    return [each.detach().clone() for each in model.parameters()]


@cases.on(1, 2)
def test_a_copy_made_after_an_epoch_trains_as_the_original_does():
    torch.manual_seed(0)
    accelerator, model = Accelerator(global_batch_size=4), torch.nn.Linear(3, 1)
    loader = DataLoader(torch.randn(12, 3), 2, shuffle=True)
    run = accelerator, *accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.1), loader)
    before = epoch(*run)
    twin = pickle.loads(pickle.dumps(run))
    expected = epoch(*run)
    assert not torch.equal(expected[0], before[0])
    torch.testing.assert_close(epoch(*twin), expected)
