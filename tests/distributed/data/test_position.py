"""A loader's saved state continues with the next batch."""

import io
import itertools

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from paceline import Accelerator, DataLoaderConfiguration, SettingError
from paceline._internal.runtime import rng
from paceline.utils import listify, set_seed
from tests.support.harness import Cases
from tests.support.toys import GlobalShuffle, Regression, Stream

cases = Cases(__file__)


class Cursor(IterableDataset):
    """A stream that can say where it is."""

    def __init__(self):
        self.position = self.reads = 0

    def __iter__(self):
        while self.position < 23:
            self.position, self.reads = self.position + 1, self.reads + 1
            yield self.position
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def three_epochs(loader, first=0):
    """Each batch, with a draw that stands for dropout."""
    return ((listify(batch), torch.rand(1).item()) for _ in range(first, 3) for batch in loader)


def check_continuation(make, config, stops=(2, 5, 7, 12), **options):
    def fresh(seed):
        set_seed(seed)
        return Accelerator(dataloader_config=DataLoaderConfiguration(**config), **options).prepare(make())

    unbroken = list(three_epochs(fresh(0)))
    for stop in stops:
        loader = fresh(0)
        run = three_epochs(loader)
        before = list(itertools.islice(run, stop))
        state, random_state = through_a_file((loader.state_dict(), rng.capture()))
        run.close()
        loader = fresh(1)
        loader.load_state_dict(state)
        rng.restore(random_state)
        assert before + list(three_epochs(loader, state["epoch"])) == unbroken, (config, options, stop)
    return loader


LOADERS = [
    lambda: DataLoader(Regression(23, noise=1.0), 2, shuffle=True),
    lambda: DataLoader(Regression(23), 2, shuffle=True, generator=torch.Generator().manual_seed(torch.initial_seed())),
    lambda: DataLoader(Regression(23), 2, sampler=GlobalShuffle(23)),
    lambda: DataLoader(Stream(Regression(23, noise=1.0)), 2),
    lambda: StatefulDataLoader(Regression(23), 2, shuffle=True),
]


@cases.on(1, 2)
def test_the_continuation_is_exact():
    for make, dispatch in itertools.product(LOADERS, (False, True)):
        check_continuation(make, {"dispatch_batches": dispatch}, global_batch_size=6)
        check_continuation(make, {"dispatch_batches": dispatch, "use_seedable_sampler": True}, stops=[7])
        check_continuation(make, {"dispatch_batches": dispatch})


@cases.on(1, 2)
def test_a_stateful_stream_is_not_read_again():
    for dispatch, options in itertools.product((False, True), ({}, {"global_batch_size": 4})):
        config = {"use_stateful_dataloader": True, "dispatch_batches": dispatch}
        loader = check_continuation(lambda: DataLoader(Cursor(), 2), config, [4], **options)
        assert loader.dataset.reads <= 3 * 23 - 8 + 2
    check_continuation(lambda: DataLoader(range(23), 2, shuffle=True, num_workers=1), config, [4], **options)
    check_continuation(lambda: DataLoader(Cursor(), 2, num_workers=1), {"use_stateful_dataloader": True}, [4])


@cases.on(1)
def test_a_peek_is_no_epoch_and_a_foreign_state_is_refused():
    accelerator = Accelerator(global_batch_size=2)
    loader = accelerator.prepare(DataLoader(range(20), 2, shuffle=True))
    assert listify(next(iter(loader))) == listify(list(loader))[0] != listify(next(iter(loader)))
    with pytest.raises(SettingError, match="not the state of a prepared loader"):
        loader.load_state_dict({"_num_yielded": 3})
