"""On the CPU, with a counter in place of XLA's. tests/integration/xla has the real one."""

import itertools

import torch
from torch.utils.data import DataLoader

from paceline import Accelerator
from paceline._internal.runtime import xla
from paceline._internal.strategies.xla.recompilation_monitor import RecompilationMonitor
from tests.support.harness import paceline_warnings


def warnings_of_an_epoch(monkeypatch, pads, trains):
    monkeypatch.setattr(xla, "count_compilations", itertools.count().__next__)
    accelerator = Accelerator(cpu=True)
    accelerator.add_callback(RecompilationMonitor())
    loader = accelerator.prepare(DataLoader(torch.ones(5), 2))
    loader.batch_source.sharder.pads_alone = pads
    with paceline_warnings() as warned:
        for batch in loader:
            if trains:
                accelerator.backward(batch.requires_grad_().sum())
    return warned


def test_a_new_shape_is_named(monkeypatch):
    (warning,) = warnings_of_an_epoch(monkeypatch, pads=False, trains=False)
    assert "shapes (1,), and its first had (2,)" in warning and "drop_last" in warning


def test_padding_is_reported_only_if_it_is_trained_on(monkeypatch):
    assert not warnings_of_an_epoch(monkeypatch, pads=True, trains=False)
    (warning,) = warnings_of_an_epoch(monkeypatch, pads=True, trains=True)
    assert "padded from 1 to 2" in warning
