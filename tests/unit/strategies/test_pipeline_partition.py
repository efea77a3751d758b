"""Where a model is cut into stages, and the options that say so."""

import pytest
import torch
from torch import nn

from paceline import Accelerator, ParallelismConfig
from paceline._internal.strategies.pipeline.partition import balanced_starts, partition_model
from paceline.errors import SettingError
from paceline.parallelism_config import TorchPipelineParallelConfig


class Model(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.head, self.embedding = nn.Linear(8, vocabulary, bias=False), nn.Embedding(vocabulary, 8)
        self.blocks = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(8))

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)


def partition(model, ranks=2, **options):
    return partition_model(model, ranks, TorchPipelineParallelConfig(**options))


def test_costs_are_balanced():
    assert balanced_starts([1] * 8, 4) == [0, 2, 4, 6]
    assert balanced_starts([9, 1, 1, 1, 9], 3) == [0, 1, 4]
    assert balanced_starts([1, 1, 50], 3) == [0, 1, 2]


def test_a_large_head_takes_the_place_of_blocks_and_an_embedding_does_not():
    model = Model(32)
    found = partition(model)
    assert found.starts == [0, 6]
    assert (found.holders[model.embedding], found.holders[model.head]) == ({0}, {1})
    model.head.weight = model.embedding.weight
    assert partition(model, 4).holders[model.head] == {0, 3}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split_points": ["blocks.9"]}, "the model lacks"),
        ({"split_points": ["blocks.2", "blocks.4"]}, "2 stages need 1 split_points"),
        ({"split_points": ["blocks.0"]}, "after blocks.0"),
        ({"schedule": "interleaved", "stages_per_rank": 6}, "no list of 12 or more"),
        ({"stages_per_rank": 2}, "does not fit the schedule"),
        ({"schedule": "gpipe"}, "1f1b, interleaved"),
        ({"num_microbatches": 0}, "at least 1"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(SettingError, match=message):
        partition(Model(4), **options)


@pytest.mark.parametrize("typed", ["blocks.2,blocks.4", " blocks.2, blocks.4,", "['blocks.2', 'blocks.4']"])
def test_options_come_from_the_launcher(monkeypatch, typed):
    monkeypatch.setenv("PARALLELISM_CONFIG_PP_SPLIT_POINTS", typed)
    monkeypatch.setenv("PARALLELISM_CONFIG_PP_NUM_MICROBATCHES", "6")
    expected = TorchPipelineParallelConfig("1f1b", 6, None, ["blocks.2", "blocks.4"], None, False)
    assert ParallelismConfig(pp_size=3).pp_handler == expected


def test_a_loss_function_works_without_a_pipeline():
    inputs, labels = torch.randn(3, 2), torch.randn(3, 1)
    model = Accelerator(cpu=True).prepare_model(nn.Linear(2, 1), loss_fn=nn.MSELoss())
    result = model(inputs, labels=labels)
    assert result.loss == nn.functional.mse_loss(model(inputs), labels) and result.output.equal(model(inputs))
    with pytest.raises(SettingError, match="Take its mean"):
        Accelerator(cpu=True).prepare_model(nn.Linear(2, 1), loss_fn=torch.sub)(inputs, labels=labels)
