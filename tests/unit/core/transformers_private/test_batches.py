import inspect

import pytest

from paceline._internal.core.transformers_private import batches as private
from tests.support.versions import transformers_is_at_least


def test_trainer_has_the_methods_and_calls_them():
    trainer = pytest.importorskip("transformers").Trainer
    firsts = {private.SAVE_RANDOM_STATE: "output_dir"}
    if transformers_is_at_least("4.57"):
        firsts[private.COUNT_ITEMS] = "batch_samples"
        firsts[private.SPLIT_INPUTS] = "model"
    for name, first in firsts.items():
        assert list(inspect.signature(getattr(trainer, name)).parameters)[1] == first
        assert f"self.{name}(" in inspect.getsource(trainer)


def test_trainer_uses_the_attributes():
    transformers = pytest.importorskip("transformers")
    source = inspect.getsource(transformers.Trainer)
    assert "self._train_batch_size = " in source and "self.args._n_gpu = 1" in source
    assert "self._loss_shifts_labels = " in source or not transformers_is_at_least("5")
    assert "return self._n_gpu" in inspect.getsource(transformers.TrainingArguments.n_gpu.fget)
