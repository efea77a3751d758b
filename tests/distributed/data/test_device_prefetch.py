"""Batches on a double of an asynchronous device, which runs no copy until something waits for it."""

import pickle
from collections import UserDict

import torch
from torch.utils.data import DataLoader

from paceline import Accelerator, DataLoaderConfiguration, skip_first_batches
from paceline._internal.runtime import pinned_memory
from paceline.data_loader import prepare_data_loader
from tests.support.async_device import async_device
from tests.support.harness import Cases

cases = Cases(__file__)


def batches_of(items, **options):
    return Accelerator(**options).prepare(DataLoader(items, None, collate_fn=lambda item: item))


@cases.on(1)
def test_the_next_batch_is_on_its_way_before_the_step_and_awaited_after_it():
    items, steps = [{"x": [torch.full((50,), float(i))], "name": "text"} for i in range(3)], []
    loader = batches_of(items)
    with async_device(is_eager=False) as device:
        for batch in loader:
            assert batch["name"] == "text"
            device.default.launch(lambda batch=batch: steps.append(batch["x"][0].unique().tolist()))
            steps.append(len(device.copies))
        assert device.host_waits == 0
        for item in items:
            item["x"][0].fill_(-1)  # A dataset may reuse its tensors.
        device.default.synchronize()
    assert steps == [2, 3, 3, [0], [1], [2]]


@cases.on(1, 2)
def test_every_kind_of_loader_copies_without_waiting():
    def plain():
        return DataLoader(torch.arange(16.0), 2)

    dispatching = Accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=True))
    public = prepare_data_loader(plain(), torch.device("cpu"), put_on_device=True)
    for loader in (dispatching.prepare(plain()), public, skip_first_batches(Accelerator().prepare(plain()), 1)):
        expected = [batch.tolist() for batch in loader]
        with async_device() as device:
            assert [batch.tolist() for batch in loader] == expected
        assert len(device.copies) == len(expected) and device.host_waits == 0


@cases.on(1)
def test_a_batch_with_its_own_to_can_compute_with_what_it_has_moved():
    class Graph:
        def to(self, device, non_blocking):
            return torch.ones(1).to(device=device, non_blocking=non_blocking) + torch.ones(1).to(device, torch.int8) - 1

    class Record(UserDict, Graph):
        pass

    for item, copies in [(Graph(), 2), (Record(x=torch.ones(1)), 2), (torch.ones(1, requires_grad=True), 0)]:
        loader = batches_of([[item]] * 2)
        with async_device() as device:
            assert [batch[0].tolist() for batch in loader] == [[1], [1]]
        assert len(device.copies) == copies


@cases.on(1)
def test_a_pinned_tensor_is_read_in_place_only_if_the_script_asked_for_that():
    for non_blocking in (False, True):
        items = [torch.ones(50)] * 2
        loader = batches_of(items, dataloader_config=DataLoaderConfiguration(non_blocking=non_blocking))
        with async_device() as device:
            pinned_memory.pin_in_place(items, loader.device)
            assert [batch.sum().item() for batch in loader] == [50, 50]
        assert device.copies == [(200, non_blocking)] * 2


@cases.on(1)
def test_the_copy_follows_the_loaders_device_and_the_fast_path():
    loader = pickle.loads(pickle.dumps(Accelerator().prepare(DataLoader(torch.ones(3), 1))))
    for target in ("meta", "cpu", torch.device("cpu"), None):
        loader.device = target
        with async_device() as device:
            assert [batch.device.type for batch in loader] == [str(target or "cpu")] * 3
        assert bool(device.copies) == (str(target) == "cpu")
    loader = batches_of([torch.ones(1)] * 2, fast_path=False)
    with async_device() as device:
        assert [batch.item() for batch in loader] == [1, 1] and not device.copies
