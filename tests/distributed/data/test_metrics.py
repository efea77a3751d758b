"""`gather_for_metrics` and `mean_over`."""

from collections import namedtuple
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from paceline import Accelerator, CollectiveError, DataLoaderConfiguration
from paceline.utils import listify
from tests.support.harness import Cases, paceline_warnings
from tests.support.toys import Stream

cases = Cases(__file__, on_gpus=True)
Pair = namedtuple("Pair", "left right")


def results_for(ids):
    text = [str(index) for index in ids.tolist()]
    return {
        "tensor": ids,
        "text": text,
        "nested": Pair([ids * 2, ids[:, None] > 1], (text, {"array": ids.cpu().numpy()})),
        "tokens": [[0] * index for index in ids.tolist()],
        "records": [{"id": index} for index in ids.tolist()],
        "objects": [Fraction(index, 3) for index in ids.tolist()],
        "nothing": None,
    }


@cases.on(1, 2, 3)
def test_any_structure_comes_back_whole_and_in_order():
    for options in ({}, {"global_batch_size": 4}):
        accelerator, start = Accelerator(**options), 0
        for ids in accelerator.prepare(DataLoader(range(7), 2)):
            merged = accelerator.gather_for_metrics(results_for(ids))
            expected = results_for(torch.arange(start, start + len(merged["tensor"]), device=ids.device))
            assert repr(merged) == repr(expected)
            start += len(merged["tensor"])
        assert start == 7


@cases.on(1, 2)
def test_a_single_value_gives_one_item_per_rank():
    accelerator = Accelerator()
    rank, ranks = accelerator.process_index, list(range(accelerator.num_processes))
    assert accelerator.gather_for_metrics(rank / 2) == [each / 2 for each in ranks]
    assert accelerator.gather_for_metrics(f"rank {rank}") == [f"rank {each}" for each in ranks]
    assert accelerator.gather_for_metrics((np.float32(rank), 7)) == (ranks, [7] * len(ranks))
    assert accelerator.gather_for_metrics(torch.tensor(rank)).flatten().tolist() == ranks
    assert accelerator.gather_for_metrics(["a"] * rank) == ["a"] * sum(ranks)
    keys = "ab" if rank else "ba"
    assert listify(accelerator.gather_for_metrics({key: torch.tensor([ord(key)]) for key in keys}))["a"][-1] == 97


@cases.on(2)
def test_lists_of_tensors_are_samples_on_request():
    accelerator, found = Accelerator(), []
    for ids in accelerator.prepare(DataLoader(range(5), 2)):
        found += accelerator.gather_for_metrics([torch.ones(index) for index in ids], use_gather_object=True)
    assert [len(tensor) for tensor in found] == [0, 1, 2, 3, 4]


@cases.on(2)
def test_what_is_not_per_sample_is_never_trimmed():
    accelerator = Accelerator()
    loader = accelerator.prepare(DataLoader(range(7), 4))
    with paceline_warnings() as warnings:
        for ids in loader:
            merged = accelerator.gather_for_metrics({"ids": ids, "classes": torch.ones(10)})
        assert len(accelerator.gather_for_metrics(ids)) == 8
    assert (len(merged["ids"]), len(merged["classes"])) == (7, 20)
    assert len(warnings) == 1 and ("'classes'" if accelerator.is_main_process else "after the loop") in warnings[0]


@cases.on(1, 2)
def test_a_loss_repeated_to_the_batch_size_counts_once_per_sample():
    accelerator = Accelerator()
    for dataset in (range(5), Stream(range(5))):
        loader = accelerator.prepare(DataLoader(dataset, 4))
        assert sum(len(accelerator.gather_for_metrics(torch.tensor(0.5).repeat(4))) for _ in loader) == 5


@cases.on(2)
def test_uneven_batches_get_a_padding_batch_only_if_the_loop_communicates():
    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(even_batches=False))
    for size, shares in ((5, [[[0, 1], [4]], [[2, 3]]]), (1, [[[0]], []])):
        loader = accelerator.prepare(DataLoader(range(size), 2))
        assert listify(list(loader)) == shares[accelerator.process_index]
        for gather in (accelerator.gather, accelerator.gather_for_metrics):
            assert torch.cat([gather(accelerator.pad_across_processes(b[:, None], 1)) for b in loader]).numel() == size


@cases.on(2)
def test_mismatched_calls_are_an_error_on_every_rank():
    accelerator = Accelerator()
    with pytest.raises(CollectiveError, match=r"\['a'\].* on rank 0; .*\['b'\].* on rank 1"):
        accelerator.gather_for_metrics({"ab"[accelerator.process_index]: 1})
    with pytest.raises(CollectiveError, match=r"batch 2 .* on rank 0; .*batch 3 .* on rank 1"):
        for index, batch in enumerate(accelerator.prepare(DataLoader(range(8)))):
            if (index, accelerator.process_index) != (1, 1):
                accelerator.gather_for_metrics(batch)


@cases.on(1, 2, 3)
def test_the_mean_over_a_dataset_is_exact():
    values = torch.arange(11.0).pow(2)
    configs = [{}, {"even_batches": False}, {"split_batches": True}, {"dispatch_batches": False}]
    accelerators = [Accelerator(dataloader_config=DataLoaderConfiguration(**config)) for config in configs]
    for accelerator in [*accelerators, Accelerator(global_batch_size=12)]:
        for dataset in (values, Stream(values)):
            loader = accelerator.prepare(DataLoader(dataset, 6))
            assert accelerator.mean_over(loader, torch.mean) == pytest.approx(35)
            large = accelerator.mean_over(loader, lambda x: ({"large": x[x > 50].mean()}, (x > 50).sum()))
            assert large == {"large": pytest.approx((64 + 81 + 100) / 3)}
