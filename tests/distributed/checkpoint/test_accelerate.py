"""Each library loads the other's checkpoints."""

import importlib
import os
import shutil
from pathlib import Path

import pytest
import torch

import paceline
from tests.support.checkpoints import Job, Net, assert_same, draws
from tests.support.harness import Cases, paceline_warnings

cases = Cases(__file__)
KINDS = ("safetensors", "pickled", "compiled")


def build(library, kind, seed):
    # Paceline's names have no `_orig_mod.`, so Accelerate loads them into a model that is not compiled.
    is_compiled = kind == "compiled" and (library is paceline or seed == 0)
    model = (lambda: torch.compile(Net(), backend="eager")) if is_compiled else Net
    job = Job(seed, library, model, box=True)
    job.second = job.accelerator.prepare(torch.nn.Linear(2, 2))
    return job if kind == "compiled" else job.train(seed + 1)


def everything(job):
    return (
        job.state(),
        job.accelerator.unwrap_model(job.second).state_dict(),
        job.box.value,
        job.accelerator.step,
        draws(),
    )


@cases.recorded
def save_with_both_and_load_crosswise():
    """Runs beside the real Accelerate, on the one process group that both libraries join."""
    accelerate, results = importlib.import_module("accelerate"), []
    assert accelerate.Accelerator is not paceline.Accelerator
    for kind in KINDS:
        for saver, loader in [(accelerate, paceline), (paceline, accelerate)]:
            job, place = build(saver, kind, 0), Path(os.environ["PLACE"], kind, saver.__name__)
            torch.manual_seed(job.accelerator.process_index)
            job.accelerator.save_state(place, safe_serialization=kind != "pickled")
            job.accelerator.wait_for_everyone()
            expected, other = everything(job), build(loader, kind, 1)
            other.accelerator.load_state(place)
            results.append((everything(other), expected))
    return results


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    place = cases.env["PLACE"] = tmp_path_factory.mktemp("both")
    cases.results(save_with_both_and_load_crosswise, 2, library="accelerate")
    return place


def test_each_library_loads_the_others_checkpoints(place):
    for results in cases.results(save_with_both_and_load_crosswise, 2, library="accelerate"):
        assert len(results) == 6
        for loaded, saved in results:
            assert_same(loaded, saved)


@pytest.mark.parametrize("kind", KINDS)
def test_the_file_names_are_accelerates(place, kind):
    ours, theirs = (set(os.listdir(place / kind / name)) for name in ("paceline", "accelerate"))
    assert ours == theirs | {"paceline_manifest.json"}


def test_resume_takes_over_from_accelerate_and_passes_over_its_half_written_checkpoints(place, tmp_path):
    for number in range(4):
        shutil.copytree(place / "safetensors/accelerate", tmp_path / f"checkpoints/checkpoint_{number}")
    os.truncate(tmp_path / "checkpoints/checkpoint_3/optimizer.bin", 100)
    os.truncate(tmp_path / "checkpoints/checkpoint_2/model.safetensors", 100)
    os.remove(tmp_path / "checkpoints/checkpoint_1/random_states_0.pkl")
    job = build(paceline, "safetensors", 1)
    job.accelerator.project_configuration.set_directories(tmp_path)
    with paceline_warnings() as warned:
        assert job.accelerator.resume() == (0, 0)
    for text, name in zip(
        warned, ["optimizer.bin", "model.safetensors", "random_states_0.pkl", "no epoch"], strict=True
    ):
        assert name in text
    assert job.box.value == 0 and job.accelerator.save_state().endswith("checkpoint_4")


def test_a_save_over_accelerates_checkpoint_leaves_none_of_it(place, tmp_path):
    shutil.copytree(place / "safetensors/accelerate", tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").touch()
    Job().accelerator.save_state(tmp_path, safe_serialization=False)
    expected = "config.json optimizer.bin paceline_manifest.json pytorch_model.bin random_states_0.pkl scheduler.bin"
    assert sorted(os.listdir(tmp_path)) == expected.split()
