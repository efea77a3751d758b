"""An iteration that is left early is followed by another order, as in plain PyTorch."""

import itertools

import torch
from torch.optim import SGD
from torch.utils.data import DataLoader

from paceline import Accelerator, DataLoaderConfiguration
from paceline.utils import set_seed
from tests.support.harness import Cases
from tests.support.toys import scalar

cases = Cases(__file__)
SEEDABLE = {"dataloader_config": DataLoaderConfiguration(use_seedable_sampler=True)}
OPTIONS = [SEEDABLE, {"global_batch_size": 4}]


class Run:
    def __init__(self, options):
        set_seed(0)
        self.accelerator, model = Accelerator(**options), scalar()
        size = 4 // self.accelerator.num_processes
        loaders = (DataLoader(range(samples), size, shuffle=True) for samples in (64, 8))
        self.model, self.optimizer, self.long, self.short = self.accelerator.prepare(
            model, SGD(model.parameters(), 1.0), *loaders
        )

    def step(self, batch):
        self.accelerator.backward(self.model(torch.ones(1, 1)).mean())
        self.optimizer.step()
        return batch.tolist()


def starts_of_whole_epochs(options, batches, epochs=3):
    loader = Run(options).long
    return [[batch.tolist() for batch in loader][:batches] for _ in range(epochs)]


EPOCHS = {
    "zip": lambda run: [run.step(a) for a, _ in zip(run.long, run.short, strict=False)],
    "zip, reversed": lambda run: [run.step(a) for _, a in zip(run.short, run.long, strict=False)],
    "zip without training": lambda run: [a.tolist() for a, _ in zip(run.long, run.short, strict=False)],
    "islice": lambda run: [run.step(a) for a in itertools.islice(run.long, 2)],
    "islice without training": lambda run: [a.tolist() for a in itertools.islice(run.long, 2)],
}


@cases.on(1, 2)
def test_the_next_iteration_has_the_next_epochs_order():
    for options in OPTIONS:
        expected = starts_of_whole_epochs(options, 2)
        assert expected[0] != expected[1]
        for name, epoch in EPOCHS.items():
            run = Run(options)
            assert [epoch(run) for _ in range(3)] == expected, (name, options)


@cases.on(1, 2)
def test_an_iterator_for_every_batch_gives_other_batches():
    for options in OPTIONS:
        run = Run(options)
        seen = [[run.step(next(iter(run.long)))] for _ in run.short]
        assert seen == starts_of_whole_epochs(options, 1, epochs=2)
    run = Run(SEEDABLE)
    assert [[run.step(next(iter(run.long)))] for _ in range(3)] == starts_of_whole_epochs(SEEDABLE, 1)


@cases.on(1, 2)
def test_a_peek_and_an_epoch_that_the_script_set_keep_their_order():
    for options in OPTIONS:
        expected, run = starts_of_whole_epochs(options, 2), Run(options)
        next(iter(run.long))
        for batch in run.short:
            run.step(batch)
        assert EPOCHS["zip"](run) == expected[0]
        for epoch in (0, 0, 2, 1):
            run.long.get_sampler().set_epoch(epoch)
            assert EPOCHS["zip"](run) == expected[epoch]
            run.long.set_epoch(epoch)
            assert EPOCHS["islice without training"](run) == EPOCHS["zip"](run) == expected[epoch]


@cases.on(1, 2)
def test_the_code_after_a_zip_draws_other_numbers_in_each_epoch():
    run = Run({"global_batch_size": 4})
    assert len({EPOCHS["zip, reversed"](run) and torch.rand(1).item() for _ in range(3)}) == 3
