"""DeepSpeed reads `LOCAL_RANK` as a device's index. The contexts here only name GPUs."""

import os
from unittest import mock

import pytest
import torch

from paceline import UnsupportedError
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.runtime.environments.detect import RankInfo
from paceline._internal.runtime.process import DistributedContext
from paceline._internal.strategies.deepspeed.imports import export_device_index, require_true_local_ranks
from paceline.utils import HfDeepSpeedConfig


def fourth_rank_on(device):
    return DistributedContext(RankInfo(3, 4, 3, launched=True), torch.device(device), Group(3, 4), None)


@pytest.mark.parametrize(("device", "index"), [("cuda:0", "0"), ("cuda:3", "3"), ("cpu", "3")])
def test_the_variables_name_the_ranks_device(monkeypatch, device, index):
    names = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")
    for name in names:
        monkeypatch.setenv(name, "3")
    export_device_index(fourth_rank_on(device))
    assert [os.environ[name] for name in names] == [index, index]


def test_options_that_read_the_variable_as_a_rank_are_refused_where_it_is_none():
    config = HfDeepSpeedConfig({"checkpoint": {"use_node_local_storage": True}})
    with mock.patch.object(Group, "any", lambda _, condition: condition):
        require_true_local_ranks(config, fourth_rank_on("cuda:3"))
        require_true_local_ranks(HfDeepSpeedConfig({}), fourth_rank_on("cuda:0"))
        with pytest.raises(UnsupportedError, match=r"use_node_local_storage.*--gpus-per-node"):
            require_true_local_ranks(config, fourth_rank_on("cuda:0"))
