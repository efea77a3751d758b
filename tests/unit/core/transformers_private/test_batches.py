import inspect

import pytest

from paceline._internal.core.transformers_private import batches as private


def test_trainer_has_the_methods_and_calls_them():
    trainer = pytest.importorskip("transformers").Trainer
    firsts = {private.COUNT_ITEMS: "batch_samples", private.SAVE_RANDOM_STATE: "output_dir"}
    for name, first in firsts.items():
        assert list(inspect.signature(getattr(trainer, name)).parameters)[1] == first
        assert f"self.{name}(" in inspect.getsource(trainer)


def test_trainer_uses_the_attributes():
    transformers = pytest.importorskip("transformers")
    source = inspect.getsource(transformers.Trainer)
    for use in ("batch_size=self._train_batch_size", "self.args._n_gpu = 1", "self._loss_shifts_labels = "):
        assert use in source
    assert "return self._n_gpu" in inspect.getsource(transformers.TrainingArguments.n_gpu.fget)
