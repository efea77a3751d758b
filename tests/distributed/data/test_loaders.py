"""Prepared loaders on real processes."""

import gc
import multiprocessing

import pytest
import torch
from datasets import Dataset
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler, get_worker_info

from paceline import Accelerator, CollectiveError, DataLoaderConfiguration, SettingError, UsageError
from paceline.data_loader import DataLoaderDispatcher, DataLoaderShard, prepare_data_loader, skip_first_batches
from paceline.utils import gather_object, listify, set_seed
from tests.support.harness import Cases
from tests.support.toys import GlobalShuffle, Regression, Stream

cases = Cases(__file__)


def configured(**config):
    return Accelerator(dataloader_config=DataLoaderConfiguration(**config))


def gathered(accelerator, loader):
    return [item for batch in loader for item in listify(accelerator.gather_for_metrics(batch))]


def mark_worker(worker):
    get_worker_info().dataset.inputs = torch.zeros(8, 3)


class Doubling(DataLoader):
    label = "mine"

    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


@cases.on(1, 2)
def test_a_prepared_loader_keeps_every_setting():
    settings = {
        "batch_size": 2,
        "num_workers": 1,
        "drop_last": True,
        "timeout": 100,
        "worker_init_fn": mark_worker,
        "generator": torch.Generator(),
        "prefetch_factor": 3,
        "persistent_workers": True,
    }
    for accelerator in (Accelerator(), Accelerator(global_batch_size=4), configured(dispatch_batches=True)):
        original = DataLoader(Regression(8), multiprocessing_context="fork", **settings)
        sampler = original.batch_sampler
        loader = accelerator.prepare(original)
        assert isinstance(loader, DataLoader) and original.batch_sampler is sampler
        for name in (*settings, "dataset", "sampler", "collate_fn", "multiprocessing_context", "in_order"):
            assert getattr(loader, name) is getattr(original, name), name
        assert not any(batch["x"].any() for _ in range(2) for batch in loader)
        loader.collate_fn = len
        assert set(loader) == {2}
    loader = accelerator.prepare(Doubling(range(6), 2))
    assert loader.label == "mine" and gathered(accelerator, loader) == [0, 2, 4, 6, 8, 10]


@cases.on(1, 2, 3)
def test_every_kind_of_loader_gives_each_sample_once_in_order():
    for size in (1, 5, 12, 13):
        loaders = [
            DataLoader(range(size), 6),
            DataLoader(Stream(range(size)), 6),
            DataLoader(Stream([str(index) for index in range(size)]), 6),
            DataLoader(
                range(size), batch_sampler=[part.tolist() for part in torch.arange(size).tensor_split(5) if len(part)]
            ),
            DataLoader(torch.arange(size), batch_size=None, sampler=[[index] for index in range(size)]),
            DataLoader(Stream(torch.arange(size).split(2)), batch_size=None),
        ]
        for dispatch in (False, True):
            for config in ({}, {"even_batches": False}, {"split_batches": True}):
                for loader in loaders[: 3 if "split_batches" in config else None]:
                    accelerator = configured(dispatch_batches=dispatch, **config)
                    found = gathered(accelerator, accelerator.prepare(loader))
                    assert list(map(int, found)) == list(range(size)), (size, dispatch, config, loaders.index(loader))


@cases.on(2)
def test_workers_may_deliver_out_of_order_or_split_a_stream():
    class Split(Stream):
        def __iter__(self):
            return iter(self.items[get_worker_info().id :: 2])

    for dispatch in (False, True):
        accelerator = configured(dispatch_batches=dispatch)
        for dataset in (range(11), Split(range(11))):
            loader = accelerator.prepare(DataLoader(dataset, 2, num_workers=2, in_order=False))
            assert sorted(gathered(accelerator, loader)) == list(range(11))


@cases.on(1)
def test_the_workers_of_a_dropped_loader_are_told_to_end():
    """torch would wait 5 s for each, and then terminate it."""
    for dataset in (range(8), Stream(range(8))):
        before = set(multiprocessing.active_children())
        cycle = [Accelerator().prepare(DataLoader(dataset, 2, num_workers=1, persistent_workers=True))]
        cycle.append(cycle)
        assert len(list(cycle[0])) == 4
        (worker,) = set(multiprocessing.active_children()) - before
        worker.terminate = lambda worker=worker: setattr(worker, "was_terminated", True)
        del cycle
        gc.collect()
        assert worker.exitcode == 0 and not hasattr(worker, "was_terminated")


@cases.on(2)
def test_dispatching_carries_any_batch_that_the_plain_loader_yields():
    def collate(rows):
        return {"ids": torch.ones(len(rows), max(rows) + 1), "text": list(map(str, rows)), "kind": "x", "own": {*rows}}

    accelerator = Accelerator()
    plain = DataLoader(Stream(range(5)), 2, collate_fn=collate)
    found = [None if accelerator.is_filler else batch for batch in accelerator.prepare(plain)]
    expected = [*plain, None][accelerator.process_index :: 2]
    assert listify(found) == listify(expected)


@cases.on(2)
def test_a_failure_while_dispatching_reaches_every_rank():
    accelerator = Accelerator()
    loader = accelerator.prepare(DataLoader(Stream(range(9)), 2, collate_fn=lambda rows: [1 / (r - 5) for r in rows]))
    with pytest.raises(ZeroDivisionError if accelerator.is_main_process else CollectiveError, match="by zero"):
        list(loader)


@cases.on(2)
def test_a_slice_function_cuts_dispatched_batches():
    def reverse(data, tensor_slice, process_index, num_processes):
        return data[tensor_slice].flip(0) + 100 * process_index

    accelerator = Accelerator()
    loader = accelerator.prepare_data_loader(DataLoader(Stream(range(4)), 2), slice_fn_for_dispatch=reverse)
    assert gathered(accelerator, loader) == [1, 0, 103, 102]


@cases.on(2, 3)
def test_loaders_that_are_already_sharded_are_left_alone():
    accelerator = Accelerator()
    rank, size = accelerator.process_index, accelerator.num_processes
    for count in (8, 7):
        sampler = DistributedSampler(range(count))
        loader = accelerator.prepare(DataLoader(range(count), 2, sampler=sampler))
        assert torch.cat(list(loader)).tolist() == list(sampler)
        assert sorted(gathered(accelerator, loader)) == list(range(count))
        assert accelerator.mean_over(loader, lambda batch: batch.double().mean()) == pytest.approx((count - 1) / 2)
    sampler.set_epoch(7)
    assert [sampler.epoch for _ in range(2) for _ in loader][:: len(loader)] == [7, 8]

    own = [list(range(7)), [], [7]][rank]
    loader = accelerator.prepare_data_loader(DataLoader(own, 2), already_sharded=True)
    assert sorted(gathered(accelerator, loader)) == list(range(5 + size))

    stream = Dataset.from_dict({"x": range(11)}).to_iterable_dataset(num_shards=4)
    for each, dataset in (
        (accelerator, split_dataset_by_node(stream, rank, size)),
        (configured(dispatch_batches=False), stream),
    ):
        loader = each.prepare(DataLoader(dataset, 2, collate_fn=lambda rows: [row["x"] for row in rows]))
        assert sorted(gathered(each, loader)) == list(range(11))


@cases.on(2)
def test_ranks_share_one_shuffle_however_they_are_seeded():
    for config in ({}, {"use_seedable_sampler": True}):
        accelerator = configured(**config)
        set_seed(0, device_specific=True)
        for options in (
            {"shuffle": True},
            *({"sampler": s} for s in (SubsetRandomSampler(range(20)), GlobalShuffle(20))),
        ):
            loader = accelerator.prepare(DataLoader(range(20), 2, **options))
            first, second = gathered(accelerator, loader), gathered(accelerator, loader)
            assert sorted(first) == sorted(second) == list(range(20)) and first != second
    loader = Accelerator(rng_types=["torch"]).prepare(DataLoader(range(2)))
    assert len(set(gather_object([torch.rand(1).item() for _ in loader]))) == 1


@cases.on(2)
def test_one_rank_may_iterate_alone_and_trainer_may_undo_the_sharding():
    accelerator = Accelerator()
    loader = accelerator.prepare(DataLoader(range(8), 2))
    if accelerator.is_main_process:
        assert listify(list(loader)) == [[0, 1], [4, 5]]
    assert loader.batch_sampler.batch_sampler.batch_size == 2 and loader.total_batch_size == 4
    loader.batch_sampler.num_processes, loader.batch_sampler.process_index = 1, 0
    assert len(loader) == len(list(loader)) == 4


@cases.on(1, 2)
def test_skipping_is_absolute_and_loads_nothing_that_it_skips():
    for config in ({}, {"dispatch_batches": True}):
        accelerator = configured(use_seedable_sampler=True, **config)
        dataset = Regression(19)
        loader = accelerator.prepare(DataLoader(dataset, 2, shuffle=True))
        epochs = [[batch["id"].tolist() for batch in loader] for _ in range(2)]
        loader.set_epoch(0)
        dataset.loaded.clear()
        skipping = skip_first_batches(skip_first_batches(loader, 1), 3)
        assert [batch["id"].tolist() for batch in skipping] == epochs[0][3:] and len(skipping) == len(loader) - 3
        assert len(dataset.loaded) <= 19 - 6 * accelerator.num_processes + 2
        assert [batch["id"].tolist() for batch in loader] == epochs[1]
    assert listify(list(skip_first_batches(DataLoader(Stream(range(6)), 2), 2))) == [[4, 5]]
    with pytest.raises(SettingError, match="at least 0"):
        skip_first_batches(loader, -1)


@cases.on(1)
def test_loaders_without_an_accelerator():
    shares = [listify(list(prepare_data_loader(DataLoader(range(5), 2), None, 2, rank))) for rank in range(2)]
    assert shares == [[[0, 1], [4, 0]], [[2, 3], [1, 2]]]
    for kind in (DataLoaderShard, DataLoaderDispatcher):
        assert listify(list(kind(range(5), batch_size=2, skip_batches=1, _drop_last=True))) == [[2, 3]]
    with pytest.raises(SettingError, match="multiple of 2"):
        prepare_data_loader(DataLoader(range(5), 3), num_processes=2, split_batches=True)

    class Repeating(DataLoader):
        def __iter__(self):
            return (batch for batch in super().__iter__() for _ in range(2))

    with pytest.raises(UsageError, match="one batch for each entry"):
        list(prepare_data_loader(Repeating(range(4))))


@cases.on(1, 2)
def test_the_end_of_a_loader_is_known_also_around_an_inner_loop():
    accelerator = Accelerator()
    state, size = accelerator.gradient_state, accelerator.num_processes
    outer, inner = accelerator.prepare(DataLoader(range(2 * size + 1), 2), DataLoader(Stream(range(9))))
    seen = []
    for _ in outer:
        for _ in inner:
            assert state.active_dataloader is inner
            break
        seen.append((state.end_of_dataloader, state.remainder))
    assert seen == [(False, -1), (True, 1)] and not state.in_dataloader
