"""Properties of dealing, for any number of processes, played in one."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler

from paceline._internal.data.samplers import BatchSamplerShard
from paceline._internal.data.sharding import source_batches

seeded = settings(max_examples=120, derandomize=True, deadline=None, database=None)
world_sizes = st.one_of(st.integers(1, 9), st.sampled_from([64, 1000, 1024]))


def shard_for_all_ranks(sampler, processes, step_samples=None, **options):
    """For each rank, its deals."""
    shard = BatchSamplerShard(sampler, processes, 0, **options)
    shard.step_samples, shard.pads = step_samples, step_samples is None
    rounds = list(shard.rounds(source_batches(sampler)))
    by_rank = [[each.for_rank(rank, processes) for each in rounds] for rank in range(processes)]
    return shard, by_rank


def real_samples(items):
    return [index for info, indices in items for index in indices[: info.real]]


@seeded
@given(st.integers(0, 200), st.integers(1, 7), st.integers(1, 40), world_sizes)
def test_a_step_takes_the_next_samples_once_each(size, batch_size, batches_per_step, processes):
    step_samples = batch_size * batches_per_step
    shard, by_rank = shard_for_all_ranks(BatchSampler(range(size), batch_size, False), processes, step_samples)
    assert {len(own) for own in by_rank} == {len(shard)}
    steps, current = [], []
    for items in zip(*by_rank, strict=True):
        (step,) = {info.step for info, _ in items}
        assert all(info.real == (0 if info.is_padding else len(indices)) and indices for info, indices in items)
        current += real_samples(items)
        if step.is_ending:
            assert step.samples == len(current)
            steps.append(current)
            current = []
    assert steps == list(BatchSampler(range(size), step_samples, False))


@seeded
@given(st.lists(st.integers(1, 9), max_size=40), st.integers(1, 50), world_sizes)
def test_steps_of_ragged_batches_do_not_depend_on_the_ranks(sizes, step_samples, processes):
    batches = [list(range(sum(sizes[:index]), sum(sizes[: index + 1]))) for index in range(len(sizes))]

    def steps(processes):
        rounds = list(zip(*shard_for_all_ranks(batches, processes, step_samples)[1], strict=True))
        assert [index for items in rounds for index in real_samples(items)] == list(range(sum(sizes)))
        return [items[0][0].step.samples for items in rounds if items[0][0].step.is_ending]

    assert steps(processes) == steps(1)
    assert all(samples >= step_samples for samples in steps(1)[:-1])


@seeded
@given(st.integers(0, 100), st.integers(1, 4), st.integers(1, 9), st.booleans(), st.booleans(), st.booleans())
def test_without_steps_the_real_samples_are_the_dataset_in_order(size, batch_size, processes, split, even, drop_last):
    batch_size *= processes if split else 1
    sampler = BatchSampler(range(size), batch_size, drop_last)
    _, by_rank = shard_for_all_ranks(sampler, processes, split_batches=split, even_batches=even)
    round_size = batch_size * (1 if split else processes)
    expected = math.floor(size / round_size) * round_size if drop_last else size
    assert [index for items in zip(*by_rank, strict=True) for index in real_samples(items)] == list(range(expected))
    for rank in range(processes):
        shard = BatchSamplerShard(sampler, processes, rank, split, even)
        assert len(shard) == len(list(shard))
        if even and processes > 1:
            assert {len(batch) for batch in shard} <= {round_size // processes}


def test_a_short_batch_in_the_middle_loses_nothing():
    class Grouped(list):
        batch_size = 2

    _, by_rank = shard_for_all_ranks(Grouped([[0, 1], [2], [3, 4], [5, 6], [7, 8]]), 2)
    assert [[indices for _, indices in own] for own in by_rank] == [[[0, 1], [3, 4], [7, 8]], [[2], [5, 6], [0, 1]]]
