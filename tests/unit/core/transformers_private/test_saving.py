import inspect

import pytest

from paceline._internal.core.transformers_private import saving as private
from tests.support.versions import transformers_is_at_least


@pytest.fixture
def trainer():
    return pytest.importorskip("transformers").Trainer


def source_of(trainer, *names):
    return "".join(inspect.getsource(getattr(trainer, name)) for name in names if hasattr(trainer, name))


def test_a_save_finds_its_folder_first_and_removes_older_ones_last(trainer):
    source = source_of(trainer, private.SAVE_CHECKPOINT)
    rotate = "rotate_checkpoints" if transformers_is_at_least("5") else f"self.{private.ROTATE}"
    calls = [f"self.{private.OUTPUT_DIR}", "self.save_model", "self.state.save_to_json", f"self.{private.PUSH}", rotate]
    assert [source.index(f"{each}(") for each in calls] == sorted(source.index(f"{each}(") for each in calls)


def test_the_writers_are_those_of_a_save(trainer):
    source = source_of(trainer, private.SAVE_CHECKPOINT, "save_model")
    assert all(f"self.{name}(" in source for name in private.WRITERS if hasattr(trainer, name))


def test_one_method_evaluates_and_saves_after_a_step(trainer):
    for caller, called in zip((private.AFTER_STEP, *private.EVALUATORS), private.EVALUATORS, strict=False):
        assert f"self.{called}" in source_of(trainer, caller)
    assert f"self.{private.SAVE_CHECKPOINT}(" in source_of(trainer, private.AFTER_STEP)
    whole = inspect.getsource(inspect.getmodule(trainer))
    loaders = private.LOAD_RANDOM_STATE, private.LOAD_MODEL, private.LOAD_BEST_MODEL
    assert all(f"self.{name}(" in whole for name in loaders)
