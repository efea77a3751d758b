"""Trainer's checkpoints with no flag: what scripts, subclasses and callbacks find, and what a resume takes."""

import errno
import json
import os
import shutil
import socket
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import Trainer
from transformers.trainer_utils import get_last_checkpoint

from paceline import CheckpointError
from paceline.utils import wait_for_everyone
from tests.support.checkpoints import as_its_own_machine
from tests.support.harness import Cases, paceline_warnings, run
from tests.support.sharding import rank
from tests.support.trainer_runs import (
    MANIFEST,
    NO_PROCESS,
    STEPS,
    assert_same,
    assert_whole,
    build,
    flip_a_byte,
    launched_with,
    listed,
    on,
    on_main,
    remove,
    train,
)

cases = Cases(__file__)
BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}


def weights_and_files(folder):
    """With a worse loss counting as better, the best checkpoint is an old one."""
    seen = []
    trainer = build(
        folder, save_total_limit=2, **BEST, callbacks=[on("on_save", lambda _: seen.append(listed(folder)))]
    )
    weights = train(trainer)
    states = [json.loads(file.read_text()) for file in sorted(folder.glob("*/trainer_state.json"))]
    best = [os.path.relpath(each["best_model_checkpoint"], folder) for each in states]
    files = sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.name != MANIFEST)
    return weights, best, files, seen * (rank() == 0)


@cases.recorded(on=[2])
def with_no_flag(folder):
    return weights_and_files(folder)


@pytest.mark.slow
def test_weights_files_and_the_best_checkpoint_are_those_on_accelerate():
    ours, theirs = (cases.results(with_no_flag, 2, library)[0] for library in ("paceline", "accelerate"))
    torch.testing.assert_close(ours[0], theirs[0], atol=1e-6, rtol=0)
    assert ours[1:] == theirs[1:]


@cases.on(2)
def test_a_damaged_checkpoint_is_passed_over(folder):
    reference = train(build(folder / "first"))
    assert listed(folder / "first") == ["checkpoint-2", "checkpoint-4", "checkpoint-5"]
    ways = {"True": lambda _: True, "asked": get_last_checkpoint, "own glob": lambda run: max(run.glob("checkpoint-*"))}

    def checking_after_step_4(run):
        """The damaged one has a higher number, which must not make the limit delete the new one."""

        def check(state):
            if state.global_step == 4:
                wait_for_everyone()
                assert listed(run) == ["_damaged-checkpoint-4", "_damaged-checkpoint-5", "checkpoint-4"]

        return on("on_step_begin", check)

    for name, way in ways.items():
        run = folder / name
        on_main(shutil.copytree, folder / "first", run)
        on_main(flip_a_byte, run / "checkpoint-5/optimizer.pt")
        on_main(os.remove, run / "checkpoint-4/rng_state_1.pth")
        with paceline_warnings() as texts:
            trainer = build(run, save_total_limit=1)
            trainer.add_callback(checking_after_step_4(run))
            assert_same(train(trainer, way(run)), reference)
        assert len(texts) == (rank() == 0)
        assert all("optimizer.pt does not match" in each and "checkpoint-2 instead" in each for each in texts)
        assert [each for each in listed(run) if each.startswith("checkpoint")] == ["checkpoint-5"]
        assert_whole(run / "checkpoint-5")


@cases.on(1)
def test_damage_with_nothing_to_stand_in_is_an_error(folder):
    train(build(folder))
    flip_a_byte(folder / "checkpoint-4/model.safetensors")
    with pytest.raises(CheckpointError, match=rf"checkpoint-4 is damaged.*delete its {MANIFEST}"):
        build(folder).train(str(folder / "checkpoint-4"))
    remove(folder / "checkpoint-2", folder / "checkpoint-5")
    for resume in (lambda: build(folder).train(True), lambda: get_last_checkpoint(folder)):
        with pytest.raises(CheckpointError, match="No older one is whole"):
            resume()
    with pytest.raises(ValueError, match="No valid checkpoint"):
        build(folder / "empty").train(True)


@cases.on(1)
def test_folders_without_a_manifest_load_unless_half_written(folder):
    reference = train(build(folder))
    for file in [*folder.glob(f"*/{MANIFEST}"), folder / "checkpoint-5/trainer_state.json"]:
        file.unlink()
    with paceline_warnings() as texts:
        assert get_last_checkpoint(str(folder)) == str(folder / "checkpoint-4")
        assert_same(train(build(folder), True), reference)
    assert len(texts) == 2 and "no trainer_state.json" in texts[0]
    (folder / "other/checkpoint-7").mkdir(parents=True)
    assert get_last_checkpoint(folder / "other") == str(folder / "other/checkpoint-7")


@cases.on(2)
def test_a_finished_run_takes_no_further_step(folder):
    reference = train(build(folder))
    again = build(folder)
    assert_same(train(again, True), reference)
    assert again.state.global_step == STEPS and "get_batch_samples" not in vars(again)


@cases.on(2)
def test_callbacks_may_add_rewrite_and_delete_files(folder):
    def edit(state):
        checkpoint = folder / f"checkpoint-{state.global_step}"
        (checkpoint / f"note-{rank()}").write_text("later")
        if rank() == 1:
            (checkpoint / "config.json").write_text((checkpoint / "config.json").read_text() + "\n")
            (checkpoint / "training_args.bin").unlink()

    options = {"callbacks": [on("on_save", edit)], "save_total_limit": 1}
    reference = train(build(folder / "unbroken"))
    train(build(folder, max_steps=4, **options))
    assert listed(folder) == ["checkpoint-4", "unbroken"]
    on_main(os.remove, folder / "checkpoint-4/note-0")
    with paceline_warnings() as texts:
        assert_same(train(build(folder, **options), True), reference)
    assert not texts


@cases.on(2)
def test_saving_a_step_again_keeps_other_files(folder):
    trainer = build(folder)
    train(trainer)
    on_main((folder / "checkpoint-5/notes").write_text, "mine")
    before = (folder / "checkpoint-5" / MANIFEST).read_text()
    trainer._save_checkpoint(trainer.model_wrapped, None)
    assert_whole(folder / "checkpoint-5")
    assert (folder / "checkpoint-5" / MANIFEST).read_text() != before
    assert (folder / "checkpoint-5/notes").read_text() == "mine"
    assert listed(folder) == ["checkpoint-2", "checkpoint-4", "checkpoint-5"]


class AroundSuper(Trainer):
    def _save_checkpoint(self, model, trial, **kwargs):
        checkpoint = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        checkpoint.mkdir(exist_ok=True)
        (checkpoint / f"before-{rank()}").touch()
        super()._save_checkpoint(model, trial, **kwargs)
        assert get_last_checkpoint(self.args.output_dir) == str(checkpoint)
        shutil.copy(checkpoint / "model.safetensors", checkpoint / f"after-{rank()}")


class WithoutSuper(Trainer):
    def _save_checkpoint(self, model, trial, **kwargs):
        self.save_model(f"{self._get_output_dir(trial)}/checkpoint-{self.state.global_step}", _internal_call=True)


class ReadsBack(Trainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        if self.args.should_save:
            shutil.copy(f"{output_dir}/model.safetensors", f"{output_dir}-copy")


@cases.on(2)
def test_subclasses_find_what_they_expect(folder):
    for every in (None, 100):
        for kind in (AroundSuper, WithoutSuper, ReadsBack):
            run = folder / f"{kind.__name__}-{every}"
            with launched_with(every):
                train(build(run, kind, max_steps=4))
            for checkpoint in (run / "checkpoint-2", run / "checkpoint-4"):
                assert_whole(checkpoint)
                assert kind is not AroundSuper or {"before-0", "before-1", "after-0", "after-1"} < {*listed(checkpoint)}
                assert kind is not ReadsBack or Path(f"{checkpoint}-copy").is_file()
            assert len(listed(run)) == (4 if kind is ReadsBack else 2)


@cases.on(2)
def test_save_only_model(folder):
    train(build(folder, save_only_model=True))
    assert_whole(folder / "checkpoint-4")
    assert "optimizer.pt" not in listed(folder / "checkpoint-4")


@cases.on(2)
def test_a_disk_in_each_node(folder):
    reference = train(build(folder / "shared"))
    with as_its_own_machine(folder / str(rank())):
        train(build("run"))
        assert_whole("run/checkpoint-4")
        assert rank() == 0 or listed("run/checkpoint-4") == [MANIFEST, "rng_state_1.pth"]
        if rank() == 1:
            flip_a_byte(Path("run/checkpoint-5/rng_state_1.pth"))
        with paceline_warnings():
            assert_same(train(build("run"), get_last_checkpoint("run")), reference)
        if rank() == 1:  # As after a crash between the two nodes' commits.
            os.renames("run/checkpoint-5", "run/_paceline/.paceline-scratch-0/checkpoint-5")
        steps, trainer = [], build("run")
        trainer.add_callback(on("on_step_end", steps.append))
        assert_same(train(trainer, True), reference)
        assert not steps and "_paceline" not in listed("run")


@cases.on(2)
def test_a_crash_between_two_nodes_commits_of_the_first_save(folder):
    """`get_last_checkpoint` clears the staged files of the node that had not committed."""
    reference = train(build(folder / "shared", max_steps=2))
    with as_its_own_machine(folder / str(rank())):
        train(build("run", max_steps=2))
        for late in range(2):
            save_id = json.loads(Path("run/checkpoint-2", MANIFEST).read_text())["id"]
            scratch = Path(f"run/_paceline/.paceline-scratch-{save_id}")
            scratch.mkdir(parents=True)
            (scratch / ".owner").write_text(json.dumps({"host": socket.gethostname(), "pid": NO_PROCESS}))
            if rank() == late:
                os.rename("run/checkpoint-2", scratch / "checkpoint-2")
            with paceline_warnings() as texts:
                assert_same(train(build("run", max_steps=2), get_last_checkpoint("run")), reference)
            assert ["starts afresh" in each for each in texts] == [True] * (rank() == 0)
            assert listed("run") == ["checkpoint-2"]
        if rank() == 1:  # A disk that has lost a committed checkpoint is no reason to start afresh.
            shutil.rmtree("run/checkpoint-2")
        with pytest.raises(CheckpointError, match="on rank 1, it is missing"):
            build("run").train(True)


@cases.on(1)
def test_a_file_system_that_cannot_rename_folders(folder):
    reference = train(build(folder / "unbroken"))
    with mock.patch("os.rename", side_effect=OSError(errno.ENOTSUP, "Operation not supported")):
        train(build(folder / "run", max_steps=4, save_total_limit=1))
        assert listed(folder / "run") == ["checkpoint-4"]
        assert_same(train(build(folder / "run"), True), reference)


@cases.on(1)
def test_a_failed_save_leaves_the_checkpoint_before(folder):
    class Failing(Trainer):
        def _save_rng_state(self, output_dir):
            if self.state.global_step == 4:
                raise OSError(errno.ENOSPC, "No space left on device")
            super()._save_rng_state(output_dir)

    with pytest.raises(OSError, match="No space"):
        train(build(folder, Failing, save_total_limit=1))
    assert [each for each in listed(folder) if each != "_paceline"] == ["checkpoint-2"]


@cases.on(1)
def test_the_hub_gets_committed_folders(folder):
    """The upload is a double."""
    pushed = []

    class Pushing(Trainer):
        def init_hf_repo(self, *args, **kwargs):
            self.push_in_progress = None

        def _push_from_checkpoint(self, checkpoint_folder):
            assert_whole(checkpoint_folder)
            pushed.append(checkpoint_folder)

    with launched_with(checkpoint_every=3):
        train(build(folder, Pushing, push_to_hub=True, save_total_limit=1))
    assert pushed == [str(folder / f"checkpoint-{step}") for step in (2, 3, 4, 5)]


@cases.on(1)
def test_each_trial_of_a_search_starts_afresh_in_its_own_folder(folder):
    """The trials are doubles of Optuna's."""
    from transformers.trainer_utils import HPSearchBackend

    reference = train(build(folder))
    with launched_with(checkpoint_every=1), paceline_warnings() as texts:
        for number in range(2):
            trainer = build(folder)
            trainer.hp_search_backend, trainer.hp_space = HPSearchBackend.OPTUNA, lambda _: {}
            trial = mock.Mock(number=number, params={})
            params = mock.patch("transformers.integrations.hp_params", return_value={})
            with params, mock.patch("transformers.trainer.hp_params", return_value={}, create=True):
                assert trainer.train(trial=trial).training_loss > 0
            assert listed(folder / f"run-{number}") == ["checkpoint-2", "checkpoint-4", "checkpoint-5"]
            assert_whole(folder / f"run-{number}/checkpoint-4")
            assert_same([each.detach() for each in trainer.model.parameters()], reference)
    assert len(texts) == 1 and "hyperparameter search" in texts[0]


@cases.recorded(on=[1])
def saved_files(folder):
    with launched_with(checkpoint_every=3):
        weights = train(build(folder, save_strategy="no"))
    return weights, {file.name: file.read_bytes() for file in (folder / "checkpoint-3").iterdir()}


@pytest.mark.slow
def test_plain_transformers_on_accelerate_resumes_from_a_background_save(tmp_path):
    weights, files = cases.results(saved_files, 1)[0]
    (tmp_path / "checkpoint-3").mkdir()
    for name, content in files.items():
        (tmp_path / "checkpoint-3" / name).write_bytes(content)
    script = (
        "import sys, torch, transformers.trainer as module\n"
        "from tests.support.trainer_runs import build\n"
        "trainer = build(sys.argv[1]); trainer.train(True)\n"
        "assert 'paceline' not in module.Accelerator.__module__ and not hasattr(module.Trainer.train, '__wrapped__')\n"
        "torch.save([each.detach() for each in trainer.model.parameters()], sys.argv[1] + '/weights.pt')"
    )
    run(sys.executable, "-c", script, tmp_path, timeout=600)
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), weights, atol=1e-6, rtol=0)
