"""Streams on several ranks: every sample comes once, or a warning says why not."""

import itertools
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.datapipes.iter import IterableWrapper

from paceline import Accelerator, DataLoaderConfiguration
from paceline._internal.data.stream_agreement import are_other_samples
from paceline._internal.runtime.distributed import store_exchange
from paceline.utils import gather_object, patch_environment, set_seed
from tests.support.harness import Cases, paceline_warnings
from tests.support.toys import Stream

cases = Cases(__file__)
ALL = list(range(40))


class Generated(IterableDataset):
    def __init__(self, generate):
        self.generate = generate

    def __iter__(self):
        return iter(self.generate())


def prepared(dataset, batch_size=2, dispatch=None, already_sharded=None, split=False, workers=0, **options):
    config = DataLoaderConfiguration(dispatch_batches=dispatch, split_batches=split)
    loader = DataLoader(dataset, batch_size, num_workers=workers, **options)
    return Accelerator(dataloader_config=config).prepare_data_loader(loader, already_sharded=already_sharded)


def read(loader):
    """Every rank's samples, and the warnings of all ranks. Between batches the ranks draw unequally."""
    own = []
    with paceline_warnings() as warnings:
        for batch in loader:
            own += (batch[-1] if isinstance(batch, list) else batch).flatten().tolist()
            for _ in range(dist.get_rank()):
                random.random(), np.random.rand(), torch.rand(1)
    return gather_object(own), gather_object(warnings)


class ByAttribute(IterableDataset):
    def __init__(self):
        self.index, self.count = dist.get_rank(), dist.get_world_size()

    def __iter__(self):
        return self.own()

    def own(self):
        yield from ALL[self.index :: self.count]


@cases.on(2)
def test_a_stream_that_shards_itself_is_pointed_out():
    rank, size = Accelerator().process_index, 2
    streams = [
        ByAttribute(),
        Stream(ALL[rank::size]),
        Generated(lambda: ALL[rank::size]),
        Generated(lambda: ALL[dist.get_rank() :: dist.get_world_size()]),
    ]
    for stream in streams:
        for dispatch in (None, False):
            _, warnings = read(prepared(stream, dispatch=dispatch))
            assert "seems to give each rank its own shard" in "".join(warnings)
            assert all("already_sharded=True" in each for each in warnings)
        samples, warnings = read(prepared(stream, already_sharded=True))
        assert sorted(samples) == ALL and not warnings
    assert not read(prepared(streams[0], already_sharded=False))[1]
    for whole in (Stream(ALL), Generated(lambda: random.Random(rank).sample(ALL, 40))):
        samples, warnings = read(prepared(whole))
        assert sorted(samples) == ALL and not warnings


def through_a_buffer():
    buffer = []
    for sample in ALL:
        buffer.append(sample)
        if len(buffer) > 6:
            yield buffer.pop(random.randrange(7) if sample % 2 else np.random.randint(7))
    yield from buffer


@cases.on(2)
def test_a_stream_that_shuffles_with_global_generators_gives_each_sample_once():
    def batches():
        return torch.randperm(40).view(-1, 2)

    set_seed(0, device_specific=True)
    in_worker = {"workers": 1, "persistent_workers": True, "worker_init_fn": lambda _: set_seed(dist.get_rank())}
    for generate, options in [
        (lambda: torch.randperm(40), {}),
        (through_a_buffer, {}),
        (through_a_buffer, in_worker),
        (batches, {"batch_size": None}),
        (batches, {"batch_size": None, "split": True}),
    ]:
        loader = prepared(Generated(generate), dispatch=False, **options)
        epochs = [read(loader) for _ in range(2)]
        assert [(sorted(samples), warnings) for samples, warnings in epochs] == [(ALL, [])] * 2
        assert epochs[0] != epochs[1]
    assert len(set(gather_object([torch.rand(1).item()]))) == 2


@cases.on(2)
def test_equally_seeded_ranks_get_the_order_of_a_plain_loader():
    stream, orders = Generated(through_a_buffer), []
    for loader in (DataLoader(stream, 2), prepared(stream, dispatch=False)):
        set_seed(0)
        orders.append([batch.tolist() for _ in range(2) for batch in loader])
    assert orders[1] == orders[0][dist.get_rank() :: 2]


@cases.on(2)
def test_a_shuffled_stream_gives_each_sample_once_after_the_main_rank_has_read_it_alone():
    set_seed(0, device_specific=True)
    for count, batch_size in [(1, 2), (None, 2), (1, None)]:
        loader = prepared(Generated(through_a_buffer), batch_size, dispatch=False, collate_fn=torch.tensor)
        if dist.get_rank() == 0:
            list(itertools.islice(loader, count))
        for _ in range(2):
            samples, warnings = read(loader)
            assert (sorted(samples), warnings) == (ALL, []), (count, batch_size)


@cases.on(2)
def test_ranks_may_read_a_shuffled_stream_at_different_lines():
    set_seed(0, device_specific=True)
    loader = prepared(Generated(through_a_buffer), dispatch=False)
    with mock.patch.object(store_exchange, "_WAIT_AFTER_SIGN", 0.05), paceline_warnings() as warnings:
        for _ in range(2):
            if dist.get_rank() == 0:  # noqa: SIM108
                own = torch.cat(list(loader)).tolist()
            else:
                own = torch.cat(tuple(loader)).tolist()
            assert sorted(gather_object(own)) == ALL
    assert not warnings


@cases.on(2)
def test_a_rank_that_takes_the_main_ranks_peek_for_its_loop_hears_of_it():
    loader = prepared(Generated(through_a_buffer), dispatch=False)
    with mock.patch.object(store_exchange, "_WAIT_AFTER_SIGN", 0.05), paceline_warnings() as warnings:
        if dist.get_rank() == 0:
            next(iter(loader))
            dist.barrier()  # It comes to the loop only when the other has given up on it.
        list(loader)
        if dist.get_rank() != 0:
            dist.barrier()
    assert ["reads other samples" in each for each in gather_object(warnings)] == [True]


@cases.on(2)
def test_the_main_rank_may_look_at_a_stream_alone_and_a_position_is_restored():
    set_seed(0, device_specific=True)
    loader = prepared(Stream(ALL), dispatch=False)
    if dist.get_rank() == 0:
        next(iter(loader))
    assert [sorted(read(loader)[0]) for _ in range(2)] == [ALL] * 2
    loader = prepared(Generated(through_a_buffer), dispatch=False)
    batches = iter(loader)
    list(itertools.islice(batches, 3))
    state = loader.state_dict()
    rest = torch.cat(list(batches))
    loader.load_state_dict(state)
    assert torch.equal(torch.cat(list(loader)), rest)


@cases.on(2)
def test_ranks_that_read_different_streams_are_told_so_but_augmentation_is_no_difference():
    own = random.Random(dist.get_rank())

    def late_difference():
        return (index + 1000 * own.randrange(99) * (index > 40) for index in range(96))

    for batch_size in (2, None):
        shuffled = Generated(lambda: torch.tensor(own.sample(ALL, 40))[:, None])
        (warning,) = read(prepared(shuffled, batch_size, dispatch=False))[1]
        assert "Rank 1 reads other samples" in warning
        for augment in (lambda x: (torch.tensor([own.random()]), x), lambda x: x + own.random()):
            augmented = Generated(lambda augment=augment: map(augment, torch.arange(40)[:, None]))
            assert not read(prepared(augmented, batch_size, dispatch=False))[1]
    for every, count in [(2, 1), (3, 0)]:
        with patch_environment(paceline_replica_check_every=every):
            assert len(read(prepared(Generated(late_difference), dispatch=False))[1]) == count
    with patch_environment(paceline_replica_check_every=0):
        assert not read(prepared(shuffled, dispatch=False))[1]


def test_masked_tokens_are_the_same_samples_and_moved_measurements_are_not():
    tokens = [[1, index, 2 * index] for index in range(32)]
    assert not are_other_samples(tokens, [[1, 0, 0] if index % 7 == 0 else each for index, each in enumerate(tokens)])
    measurements = [[index / 7] for index in range(32)]
    assert are_other_samples(measurements, measurements[::-1])
    assert are_other_samples(tokens, tokens[:-1])


def agreed_order():
    order = [random.sample(ALL, 40)]
    dist.broadcast_object_list(order)
    return order[0]


def lazily_agreed_order():
    yield from agreed_order()


@cases.on(2)
def test_a_stream_whose_iter_is_a_collective_gives_each_sample_once():
    set_seed(0, device_specific=True)
    for dataset, options in [
        (IterableWrapper(ALL).shuffle(), {}),
        (IterableWrapper(ALL).shuffle(), {"dispatch": True}),
        (IterableWrapper(ALL).shuffle().sharding_filter(), {}),
        (IterableWrapper(ALL).shuffle().sharding_filter(), {"workers": 2}),
        (Generated(agreed_order), {"dispatch": True}),
        (Generated(lazily_agreed_order), {}),
    ]:
        samples, warnings = read(prepared(dataset, **options))
        assert sorted(samples) == ALL != samples and not warnings


@cases.on(2)
def test_split_batches_cuts_batches_of_any_size():
    batches = list(torch.arange(12).split([4, 5, 1, 2]))
    expected = [[[0, 1], [4, 5, 6], [9], [10]], [[2, 3], [7, 8, 0], [0], [11]]][dist.get_rank()]
    by_sampler = {"batch_size": 1, "batch_sampler": [each.tolist() for each in batches]}
    for dataset, options in [
        (Stream(batches), {}),
        (Stream(batches), {"dispatch": False}),
        (batches, {}),
        (ALL, by_sampler),
    ]:
        accelerator, loader = Accelerator(), prepared(dataset, **{"batch_size": None, "split": True} | options)
        assert [batch.tolist() for batch in loader] == expected
        loader = accelerator.prepare(loader)
        assert [each for batch in loader for each in accelerator.gather_for_metrics(batch).tolist()] == ALL[:12]
        if not isinstance(dataset, Stream):
            assert len(loader) == 4
    with pytest.raises(ValueError, match="multiple of 2"):
        prepared(ALL, 3, split=True)
