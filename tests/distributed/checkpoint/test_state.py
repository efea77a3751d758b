"""`save_state` and `load_state`: contents, hooks, verification and refusals."""

import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from paceline import Accelerator, CheckpointError, DamagedCheckpointError, ProjectConfiguration, SettingError
from paceline._internal.checkpoint import manifest, participation
from tests.support.checkpoints import Box, Job, Net, Trap, as_its_own_machine, assert_same, draws, flip_a_byte, on_main
from tests.support.harness import Cases, paceline_warnings

cases = Cases(__file__)
FIXTURE = Path(__file__).parents[2] / "released" / "checkpoint_format_1"


@cases.on(2)
def test_everything_comes_back_on_each_process(folder):
    for safe, weights in [(True, "model.safetensors"), (False, "pytorch_model.bin")]:
        job = Job(box=True, mixed_precision="fp16").train()
        job.accelerator.scaler.update(512.0)
        torch.manual_seed(job.accelerator.process_index)
        assert job.accelerator.save_state(folder, safe) == str(folder)
        expected = job.state(), draws()
        other = Job(seed=1, box=True, mixed_precision="fp16")
        other.accelerator.load_state(folder)
        assert_same((other.state(), draws()), expected)
        assert (other.box.value, other.accelerator.step, other.accelerator.scaler.get_scale()) == (0, 2, 512)
        others = "optimizer.bin scheduler.bin scaler.pt custom_checkpoint_0.pkl random_states_0.pkl random_states_1.pkl"
        assert set(os.listdir(folder)) == {weights, "paceline_manifest.json", *others.split()}


@cases.on(2)
def test_damage_to_any_file_is_named_before_anything_changes(folder):
    job, other = Job(box=True).train(), Job(seed=1, box=True).train()
    job.accelerator.save_state(folder / "good")
    before = other.state()
    for name in sorted(os.listdir(folder / "good")):
        for harm in [flip_a_byte, lambda path: os.truncate(path, 10)] + [os.remove] * ("manifest" not in name):

            def spoil(name=name, harm=harm):
                shutil.copytree(folder / "good", folder / "bad", dirs_exist_ok=True)
                harm(folder / "bad" / name)

            on_main(job, spoil)
            with pytest.raises(DamagedCheckpointError, match=name):
                other.accelerator.load_state(folder / "bad")
    assert_same(other.state(), before)


@cases.on(2)
def test_hooks_take_over_a_model_on_the_main_process_only(folder):
    def save(models, weights, output_dir):
        assert os.path.basename(output_dir) == "step-5" and type(models[0]) is Net
        if job.accelerator.is_main_process:
            os.mkdir(f"{output_dir}/unet")
            torch.save(weights.pop(), f"{output_dir}/unet/weights.pt")

    def load(models, input_dir):
        models.pop().load_state_dict(torch.load(f"{input_dir}/unet/weights.pt"))

    job, other = Job().train(), Job(seed=1)
    handle = job.accelerator.register_save_state_pre_hook(save)
    job.accelerator.save_state(folder / "step-5")
    with pytest.raises(CheckpointError, match=r"no model\.safetensors.*hooks"):
        other.accelerator.load_state(folder / "step-5")
    other.accelerator.register_load_state_pre_hook(load)
    other.accelerator.load_state(folder / "step-5")
    assert_same(other.state(), job.state())
    on_main(job, lambda: flip_a_byte(folder / "step-5/unet/weights.pt"))
    with pytest.raises(DamagedCheckpointError, match=r"unet/weights\.pt"):
        other.accelerator.load_state(folder / "step-5")
    handle.remove()
    job.accelerator.save_state(folder / "step-5")
    assert not (folder / "step-5/unet").exists() and (folder / "step-5/model.safetensors").exists()


@cases.on(2)
def test_machines_without_a_shared_disk(folder):
    def project(on_each_node):
        return ProjectConfiguration(
            "run", automatic_checkpoint_naming=True, total_limit=1, save_on_each_node=on_each_node
        )

    for on_each_node in (True, False):
        job, other = (Job(seed, project_config=project(on_each_node)) for seed in (0, 1))
        rank = job.accelerator.process_index
        with as_its_own_machine(folder / f"{on_each_node}-{rank}"):
            torch.manual_seed(rank)
            job.train().accelerator.save_state()
            job.train().accelerator.save_state(blocking=False).result()
            expected = job.state(), draws()
            assert os.listdir("run/checkpoints") == ["checkpoint_1"] * (on_each_node or rank == 0)
            if on_each_node and rank == 0:
                shutil.rmtree("run")  # The machine was replaced.
            assert other.accelerator.resume().step == 4
        assert_same((other.state(), draws()), expected)


@cases.on(2)
def test_save_on_each_node_with_a_shared_disk_commits_once(folder):
    job, other = Job(project_config=ProjectConfiguration(save_on_each_node=True)).train(), Job(seed=1)
    for _ in range(2):
        job.accelerator.save_state(folder / "run")
    other.accelerator.load_state(folder / "run")
    assert_same(other.state(), job.state())


@cases.on(2)
def test_a_script_that_saves_and_loads_on_the_main_process_only(folder):
    job, other = Job(), Job(seed=1)
    is_main = job.accelerator.is_main_process
    with pytest.MonkeyPatch.context() as patch, paceline_warnings() as warned:
        patch.setattr(participation, "FIRST_WAIT", 0.1)
        for _ in range(3):
            job.train()
            if is_main:
                job.accelerator.save_state(folder / "latest")
            patch.setattr(participation, "FIRST_WAIT", 1000)  # It has learnt not to wait at that line.
        patch.setattr(participation, "FIRST_WAIT", 0.1)
        if is_main:
            job.accelerator.load_state(folder / "latest")
    assert ["saves alone" in text for text in warned] == [True] * is_main
    job.accelerator.wait_for_everyone()
    before = torch.manual_seed(5).get_state()
    other.accelerator.load_state(folder / "latest")
    assert_same(other.state(), job.state())
    assert torch.equal(torch.get_rng_state(), before) != is_main
    job.train().accelerator.save_state(folder / "latest")
    assert (folder / "latest/random_states_1.pkl").exists()


@cases.on(2)
def test_the_main_process_does_not_wait_for_ranks_that_wait_for_it(folder):
    job = Job().train()
    with pytest.MonkeyPatch.context() as patch, paceline_warnings():
        patch.setattr(participation, "FIRST_WAIT", 1000)
        if job.accelerator.is_main_process:
            job.accelerator.save_state(folder / "before a step")
        job.train()
        if job.accelerator.is_main_process:
            job.accelerator.save_state(folder / "before a barrier")
        job.accelerator.wait_for_everyone()
        time.sleep(job.accelerator.process_index)  # What it has waited for before says nothing of now.
        job.accelerator.save_state(folder / "together")
    assert [path.parent.name for path in folder.glob("*/random_states_1.pkl")] == ["together"]


@cases.on(2)
def test_a_process_that_comes_too_late_for_a_save_is_told_and_does_not_hang(folder):
    job, other = Job().train(), Job(seed=1)
    with pytest.MonkeyPatch.context() as patch, paceline_warnings() as warned:
        patch.setattr(participation, "FIRST_WAIT", 0.1)
        with job.accelerator.main_process_first():
            job.accelerator.save_state(folder / "late")
            other.accelerator.load_state(folder / "late")
    assert_same(other.state(), job.state())
    assert len(warned) == 1 and "alone" in warned[0]


@cases.on(2)
def test_a_zero_redundancy_optimizer(folder):
    jobs = []
    for seed in (0, 1):
        job = Job(seed)
        job.accelerator._optimizers.clear()
        job.optimizer = job.accelerator.prepare(ZeroRedundancyOptimizer(job.model.parameters(), torch.optim.Adam))
        jobs.append(job.train(seed + 1))
    jobs[0].accelerator.save_state(folder)
    jobs[1].accelerator.load_state(folder)
    assert_same(jobs[1].train().weights(), jobs[0].train().weights())


@cases.on(2)
def test_a_zero_redundancy_optimizer_without_a_shared_disk(folder):
    job = Job(project_config=ProjectConfiguration(save_on_each_node=True))
    job.accelerator._optimizers.clear()
    job.optimizer = job.accelerator.prepare(ZeroRedundancyOptimizer(job.model.parameters(), torch.optim.Adam))
    with as_its_own_machine(folder / str(job.accelerator.process_index)):
        job.train().accelerator.save_state("run")
        assert len(torch.load("run/optimizer.bin")["state"]) == 3


@cases.on(2)
def test_processes_that_name_different_folders_do_not_hang(folder):
    job, other = Job(), Job(seed=1)
    rank = job.accelerator.process_index
    with pytest.MonkeyPatch.context() as patch, paceline_warnings() as warned:
        patch.setattr(participation, "FIRST_WAIT", 0.1)
        patch.setattr(participation, "_WAIT_FOR_MAIN", 30)
        for step in range(2):
            job.train().accelerator.save_state(folder / f"{step}-of-{rank}")
    assert warned and all("alone" in text for text in warned)
    job.accelerator.wait_for_everyone()
    other.accelerator.load_state(folder / "1-of-0")
    assert_same(other.state(), job.state())


def test_what_a_hook_writes_beside_its_folder_is_kept(tmp_path):
    def hook(models, weights, folder):
        os.mkdir(f"{folder}-ema")
        Path(f"{folder}-ema/weights").write_text(text)
        Path(folder, "../latest").write_text(text)

    accelerator = Job().accelerator
    accelerator.register_save_state_pre_hook(hook)
    for text in ("a new folder", "one that exists"):
        accelerator.save_state(tmp_path / "run")
        assert (tmp_path / "run-ema/weights").read_text() == (tmp_path / "latest").read_text() == text
        assert sorted(os.listdir(tmp_path)) == ["latest", "run", "run-ema"]
    with pytest.raises(CheckpointError, match="beside the folder"):
        accelerator.save_state("memory://beside/run")


def test_the_users_files_stay_even_if_written_during_a_background_save(tmp_path):
    job, place = Job().train(), tmp_path / "run"
    job.accelerator.register_save_state_pre_hook(lambda *_: (place / "tokenizer").mkdir(parents=True, exist_ok=True))
    job.accelerator.save_state(place, blocking=False).result()
    (place / "tokenizer/vocab.txt").write_text("a")
    (place / "optimizer_7.bin").write_text("b")
    job.accelerator.save_state(place, safe_serialization=False)
    assert (place / "tokenizer/vocab.txt").read_text() + (place / "optimizer_7.bin").read_text() == "ab"
    assert not (place / "model.safetensors").exists()


def test_files_get_the_usual_permissions(tmp_path):
    Job().accelerator.save_state(tmp_path / "run")
    (tmp_path / "plain").mkdir()
    (tmp_path / "plain/file").touch()
    assert (tmp_path / "run").stat().st_mode == (tmp_path / "plain").stat().st_mode
    assert {each.stat().st_mode for each in (tmp_path / "run").iterdir()} == {(tmp_path / "plain/file").stat().st_mode}


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    def with_extra_buffer():
        model = Net()
        model.register_buffer("extra", torch.zeros(1))
        return model

    saved = Job(box=True).train()
    saved.accelerator.save_state(tmp_path)
    regrouped = Job(seed=1, box=True)
    regrouped.optimizer.add_param_group({"params": [nn.Parameter(torch.zeros(1))]})
    extended = Job(seed=1, box=True, model=with_extra_buffer)
    for job, message in [
        (Job(seed=1, box=True, model=lambda: Net(5)), r"hidden.bias is \(6,\) in the file and \(5,\) in the model"),
        (extended, "extra is only in the model"),
        (regrouped, r"optimizer.bin.*\[3\] parameters.*\[3, 1\]"),
        (Job(seed=1), "1 registered objects"),
    ]:
        before = job.state()
        with pytest.raises(CheckpointError, match=message):
            job.accelerator.load_state(tmp_path)
        assert_same(job.state(), before)
    extended.accelerator.load_state(tmp_path, strict=False, map_location="on_device")
    assert_same(extended.model.hidden.weight, saved.model.hidden.weight)


def test_a_model_on_the_meta_device_is_refused(tmp_path):
    accelerator = Accelerator(cpu=True)
    model = accelerator.prepare(nn.Linear(2, 2))
    accelerator.save_state(tmp_path)
    model.to("meta")
    with pytest.raises(CheckpointError, match="meta device"):
        accelerator.load_state(tmp_path)


def test_pickled_code_runs_only_on_request(tmp_path):
    job = Job(box=True)
    job.box.value = Trap(tmp_path / "ran")
    job.accelerator.save_state(tmp_path / "run")
    with pytest.raises(CheckpointError, match=r"custom_checkpoint_0\.pkl.*weights_only"):
        job.accelerator.load_state(tmp_path / "run")
    assert not (tmp_path / "ran").exists()
    job.accelerator.load_state(tmp_path / "run", load_kwargs={"weights_only": False})
    assert (tmp_path / "ran").exists()


def test_numpy_values_load_and_unpicklable_ones_are_explained(tmp_path):
    job = Job(box=True)
    job.box.value = [np.float64(0.5), np.arange(3)]
    job.accelerator.save_state(tmp_path)
    job.box.value = lambda: None
    with pytest.raises(CheckpointError, match=r"custom_checkpoint_0\.pkl cannot be pickled"):
        job.accelerator.save_state(tmp_path)
    job.accelerator.load_state(tmp_path)
    assert job.box.value[0] == 0.5 and job.box.value[1].tolist() == [0, 1, 2]


class Odd(Net):
    def __init__(self):
        super().__init__()
        self.norm, self.convolution = nn.BatchNorm1d(2), nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        self.register_buffer("view", self.offset[1:3])
        self.register_buffer("empty", torch.zeros(0, 2))
        self.register_buffer("mask", torch.rand(3) > 0.5)
        self.register_buffer("half_sized", torch.randn(3).bfloat16())
        self.norm.num_batches_tracked += torch.randint(100, ())


class WithExtraState(Net):
    label = "none"

    def get_extra_state(self):
        return {"label": self.label}

    def set_extra_state(self, state):
        self.label = state["label"]


@pytest.mark.parametrize("blocking", [True, False])
def test_unusual_tensors_extra_state_and_several_models(tmp_path, blocking):
    job, other = Job(model=Odd).train(), Job(seed=1, model=Odd)
    second, others_second = (each.accelerator.prepare(WithExtraState()) for each in (job, other))
    second.label = "saved"
    job.accelerator.save_state(tmp_path, blocking=blocking)
    job.accelerator.end_training()
    other.accelerator.load_state(tmp_path)
    assert_same(other.state(), job.state())
    assert others_second.label == "saved" and (tmp_path / "pytorch_model_1.bin").exists()
    assert "head.weight" not in load_file(tmp_path / "model.safetensors")


def test_compiled_and_plain_models_load_each_other(tmp_path):
    def compiled():
        return torch.compile(Net(), backend="eager")

    for job, other in [(Job(0, model=compiled), Job(1)), (Job(0), Job(1, model=compiled))]:
        job.accelerator.save_state(tmp_path)
        other.accelerator.load_state(tmp_path)
        assert_same(other.weights(), job.weights())
        assert "hidden.bias" in load_file(tmp_path / "model.safetensors")


def test_loading_drops_the_gradients_of_the_abandoned_run(tmp_path):
    job = Job().train()
    job.accelerator.save_state(tmp_path)
    expected = job.train().state()
    job.accelerator.backward(job.model(torch.arange(3)))
    job.accelerator.load_state(tmp_path)
    assert_same(job.train().state(), expected)


def test_a_run_that_did_not_resume_is_warned_before_it_deletes_checkpoints(tmp_path):
    for resumes, is_warned in [(False, False), (True, False), (False, True)]:
        job = Job(project_config=ProjectConfiguration(tmp_path, total_limit=2))
        with paceline_warnings() as warned:
            if resumes:
                job.accelerator.resume()
            job.accelerator.save_state()
        assert ["earlier run" in text for text in warned] == [True] * is_warned


def test_automatic_naming_wins_over_a_folder_and_says_so(tmp_path):
    job = Job(project_config=ProjectConfiguration(tmp_path, automatic_checkpoint_naming=True, iteration=4))
    with paceline_warnings() as warned:
        assert job.accelerator.save_state(tmp_path / "mine") == str(tmp_path / "checkpoints/checkpoint_4")
    assert "automatic_checkpoint_naming" in warned[0] and os.listdir(tmp_path) == ["checkpoints"]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 2}, "Upgrade Paceline"), ({"replaces": ["../x"]}, "outside"), ({"folder": "/x"}, "outside")],
)
def test_manifests_that_must_not_be_followed(tmp_path, change, message):
    job, path = Job(), tmp_path / "run/paceline_manifest.json"
    job.accelerator.save_state(tmp_path / "run")
    content = json.loads(path.read_text()) | change
    del content["checksum"]
    path.write_text(json.dumps(content | {"checksum": manifest._checksum(content)}))
    with pytest.raises(CheckpointError, match=message):
        job.accelerator.load_state(tmp_path / "run")
    (tmp_path / "x").touch()
    job.accelerator.save_state(tmp_path / "run")
    assert (tmp_path / "x").exists()


def test_bad_arguments(tmp_path):
    accelerator = Job().accelerator
    (tmp_path / "file").touch()
    limited = ProjectConfiguration(tmp_path, total_limit=0)
    for error, message, call in [
        (SettingError, "project_dir", accelerator.save_state),
        (SettingError, "project_dir", accelerator.load_state),
        (SettingError, "project_dir", lambda: Accelerator(cpu=True, checkpoint_every=5)),
        (SettingError, "checkpoint_every is 0", lambda: Accelerator(cpu=True, checkpoint_every=0)),
        (SettingError, "total_limit is 0", Accelerator(cpu=True, project_config=limited).save_state),
        (SettingError, "as a string", lambda: accelerator.save_state(Path("s3://bucket/run"))),
        (SettingError, "fsspec knows", lambda: accelerator.save_state("nonsense://run")),
        (SettingError, "Argument 1 .* int", lambda: accelerator.register_for_checkpointing(Box(), 3)),
        (CheckpointError, "is a file", lambda: accelerator.save_state(tmp_path / "file")),
        (ValueError, "no checkpoint in", lambda: accelerator.load_state(tmp_path / "nothing")),
        (ValueError, "resume", Accelerator(cpu=True, project_dir=tmp_path).load_state),
        (SettingError, "got strikt", lambda: accelerator.load_state(FIXTURE, strikt=False)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert os.listdir(tmp_path) == ["file"]


def test_a_checkpoint_of_format_1_still_resumes():
    """Saved on two processes after one step, with parameters of 0.25, the samples seen, and one sharded tensor."""
    job, sharded = Job(seed=3, project_dir=FIXTURE, global_batch_size=8, box=True), Box()
    job.accelerator.register_for_checkpointing(sharded)
    assert job.accelerator.resume() == (0, 1)
    assert all((parameter == 0.25).all() for parameter in job.model.parameters())
    assert [state["step"] for state in job.optimizer.state.values()] == [1, 1, 1]
    assert job.scheduler.get_last_lr() == [pytest.approx(0.02 * 0.97)]
    unseen = [sample for batch in job.loader for sample in batch.tolist()]
    assert sorted(unseen + job.box.value) == list(range(24))
    assert sharded.value.tolist() == [0, 1, 2, 3, 4]
