"""The launcher's project folder."""

import sys
import types

import pytest
import torch

from paceline import Accelerator, SettingError
from paceline.utils import ProjectConfiguration


def step(accelerator):
    model = torch.nn.Linear(2, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    accelerator.backward(model(torch.ones(2)).sum())
    optimizer.step()
    accelerator.backward(model(torch.ones(2)).sum())


def test_it_serves_a_script_that_gives_none(tmp_path, monkeypatch):
    monkeypatch.setenv("PACELINE_PROJECT_DIR", str(tmp_path))
    accelerator = Accelerator(cpu=True)
    assert accelerator.project_dir == accelerator.logging_dir == str(tmp_path)
    assert accelerator.save_state() == str(tmp_path / "checkpoints" / "checkpoint_0")
    assert Accelerator(cpu=True, project_dir="own").project_dir == "own"
    assert Accelerator(cpu=True, project_config=ProjectConfiguration("own")).project_dir == "own"


def test_beside_trainer_only_an_accelerator_that_trains_needs_one(monkeypatch):
    monkeypatch.setenv("PACELINE_CHECKPOINT_EVERY", "2")
    monkeypatch.delitem(sys.modules, "transformers.training_args", raising=False)
    with pytest.raises(SettingError, match="--project_dir"):
        Accelerator(cpu=True)
    monkeypatch.setitem(sys.modules, "transformers.training_args", types.ModuleType("stand-in"))
    accelerator = Accelerator(cpu=True)
    with pytest.raises(SettingError, match=r"checkpoint_every=2 .* --project_dir"):
        step(accelerator)
