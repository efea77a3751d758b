"""A Trainer under `global_batch_size` resumes on another number of ranks."""

import os
import tempfile
from pathlib import Path

import pytest
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer

from tests.support.harness import Cases, paceline_warnings
from tests.support.trainers import assert_same, build, encoder, global_batch_size, language_model, outcome, sequences

pytestmark = pytest.mark.slow

cases = Cases(__file__)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(sequences())


class VaryingBatches(Trainer):
    def get_train_dataloader(self):
        sizes = [1, 3, 2, 4, 1, 1, 1, 5, 2, 2, 4, 3, 1, 2, 5]
        batches = [list(range(sum(sizes[:index]), sum(sizes[: index + 1]))) for index in range(len(sizes))]
        loader = DataLoader(self.train_dataset, batch_sampler=batches, collate_fn=self.data_collator)
        return self.accelerator.prepare(loader)


class TwoPasses(Trainer):
    def training_step(self, *args):
        return super().training_step(*args) + super().training_step(*args)


def trainer_for(name, folder, **options):
    model, data, kind = {
        "language model": (language_model, sequences(), Trainer),
        "classifier": (encoder, sequences(labels="classes"), Trainer),
        "stream": (language_model, Stream(), Trainer),
        "varying batches": (language_model, sequences(), VaryingBatches),
        "two passes": (language_model, sequences(), TwoPasses),
    }[name]
    return build(folder, model(), data, kind, max_steps=8, **options)


# An epoch has 5 steps. Trainer does not know where a stream's epochs end.
STOPS = {
    "language model": (3, 5, 7),
    "classifier": (3,),
    "stream": (3, 5, 7),
    "varying batches": (2,),
    "two passes": (6,),
}


@pytest.fixture(scope="module", autouse=True)
def between_launches():
    with tempfile.TemporaryDirectory() as folder:
        cases.env["PACELINE_TEST_FOLDER"] = folder
        yield


def saved(name):
    return Path(os.environ["PACELINE_TEST_FOLDER"], name)


@cases.recorded(on=[2])
def unbroken():
    with global_batch_size():
        return {name: outcome(trainer_for(name, saved(name), save_strategy="steps", save_steps=1)) for name in STOPS}


@cases.recorded(on=[3])
def resumed(folder):
    with global_batch_size(), paceline_warnings() as warnings:
        results = {
            (name, step): outcome(trainer_for(name, folder), saved(name) / f"checkpoint-{step}")
            for name, steps in STOPS.items()
            for step in steps
        }
    assert warnings == []
    with global_batch_size(4), paceline_warnings() as results["another size"]:
        outcome(trainer_for("classifier", folder), saved("classifier") / "checkpoint-7")
    return results


@pytest.mark.parametrize(("name", "step"), [(name, step) for name, steps in STOPS.items() for step in steps])
def test_saved_on_two_ranks_and_resumed_on_three(name, step):
    def steps_of(result):
        return [entry | {"epoch": 0} if name == "stream" else entry for entry in result["log"] if "loss" in entry]

    expected, result = cases.results(unbroken, 2)[0][name], cases.results(resumed, 3)[0][name, step]
    assert_same(result["weights"], expected["weights"])
    assert_same(steps_of(result), steps_of(expected))


def test_resuming_with_another_global_batch_size_gets_a_warning():
    cases.results(unbroken, 2)
    (warning,) = cases.results(resumed, 3)[0]["another size"]
    assert "7 steps were 1.4 epochs" in warning and "they are 0.7" in warning
