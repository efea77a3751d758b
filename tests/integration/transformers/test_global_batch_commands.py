"""`paceline check` and `paceline launch --global_batch_size` on a Trainer script."""

import json
import re
import textwrap

import pytest
import torch
from torch.utils.data import DataLoader
from transformers import Trainer

from paceline._internal.cli.comparison import compare, load_records
from paceline.utils import patch_environment
from tests.support.harness import ROOT, Cases, paceline
from tests.support.trainers import assert_same, build, global_batch_size, language_model, sequences

cases = Cases(__file__)
SCRIPT = """
    import os, signal, sys
    import torch
    from transformers import TrainerCallback
    from tests.support.trainers import build, language_model, outcome, sequences

    folder, last_step = sys.argv[1], int(sys.argv[2])

    class Killer(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == last_step:
                os.kill(os.getpid(), signal.SIGKILL)

    saving = {"save_strategy": "steps", "save_steps": 3}
    trainer = build(folder, language_model(), sequences(), extra={"callbacks": [Killer()]}, **saving)
    result = outcome(trainer, resume=sys.argv[3] if sys.argv[3:] else None)
    if trainer.is_world_process_zero():
        torch.save(result, f"{folder}/result.pt")
"""


class Unprepared(Trainer):
    def get_train_dataloader(self):
        rank, ranks = self.args.process_index, self.args.world_size
        return DataLoader(self.train_dataset[rank::ranks], batch_size=2, collate_fn=self.data_collator)


class CountsRanks(Trainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) * self.args.world_size


def record(folder, kind=Trainer):
    folder.mkdir(exist_ok=True)
    options = {"gradient_accumulation_steps": 4, "max_grad_norm": 0, "save_strategy": "steps", "save_steps": 1}
    with patch_environment(paceline_check=json.dumps({"folder": str(folder), "steps": 3})), pytest.raises(SystemExit):
        trainer = build(folder / "out", language_model(), sequences(), kind, report_to="tensorboard", **options)
        trainer.train()
    trainer.accelerator.wait_for_everyone()
    assert not list(folder.glob("out/*"))
    return load_records(folder)


@cases.recorded
def recordings(folder):
    records = [record(folder / "plain"), record(folder / "unprepared", Unprepared)]
    with global_batch_size():
        return [*records, record(folder / "global"), record(folder / "counts ranks", CountsRanks)]


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (0, "8 samples on 1 rank, and 16 on 2. Launch with --global_batch_size 8,"),
        (1, "A global batch size cannot cure that for this Trainer: .*not prepared"),
        (2, "agree on 1 and 2 ranks for 3 steps"),
        (3, "cause: the loss.*a factor of the number of ranks"),
    ],
)
def test_check_saves_nothing_and_recommends_what_trainer_can_do(index, expected):
    verdict = compare(*(cases.results(recordings, processes)[0][index] for processes in (1, 2)), None)
    assert re.search(expected, verdict.text) and verdict.agrees == (index == 2)
    assert "Accelerator(" not in verdict.text and "backward(" not in verdict.text


@pytest.fixture
def script(tmp_path):
    (tmp_path / "train.py").write_text(textwrap.dedent(SCRIPT))
    return tmp_path / "train.py"


def command(*arguments, **options):
    return paceline(*arguments, env={"PYTHONPATH": f"{ROOT / 'src'}:{ROOT}"}, timeout=600, **options)


@pytest.mark.slow
def test_killed_on_two_ranks_and_resumed_on_three_it_ends_as_on_one(script, tmp_path):
    def launch(ranks, *arguments, **options):
        flags = ("--cpu", f"--num_processes={ranks}", "--global_batch_size=8")
        return command("launch", *flags, script, *arguments, **options)

    launch(1, tmp_path / "one", 0)
    assert launch(2, tmp_path / "killed", 5, check=False).returncode != 0
    launch(3, tmp_path / "killed", 0, tmp_path / "killed" / "checkpoint-3")
    assert_same(*(torch.load(tmp_path / name / "result.pt")["weights"] for name in ("killed", "one")))


@pytest.mark.slow
def test_the_check_command(script, tmp_path):
    result = command("check", "--global_batch_size=8", script, tmp_path / "out", 0)
    assert "agree on 1 and 2 ranks for 5 steps" in result.stdout
    assert not list(tmp_path.glob("out/*"))
