import inspect

import pytest

from paceline._internal.core.errors import UnsupportedError
from paceline._internal.core.transformers_private import trainer as private
from tests.support.versions import transformers_is_at_least


def test_trainer_has_the_methods_and_calls_them():
    trainer = pytest.importorskip("transformers").Trainer
    if not transformers_is_at_least("5.1"):
        assert "ddp_handler = " in inspect.getsource(getattr(trainer, private.WRAP_MODEL))
        return
    for name, arguments in {
        private.BUILD_ACCELERATOR_ARGS: ["kwargs"],
        private.SAVE_OPTIMIZER: ["output_dir"],
        private.LOAD_OPTIMIZER: ["checkpoint"],
    }.items():
        assert list(inspect.signature(getattr(trainer, name)).parameters) == ["self", *arguments]
        assert f"self.{name}(" in inspect.getsource(inspect.getmodule(trainer))


def test_values_from_a_command_line():
    pytest.importorskip("transformers")
    assert private.convert_command_line_values({"a": "false", "b": {"c": "2"}}) == {"a": False, "b": {"c": 2}}


def test_a_method_is_extended_once_and_a_missing_one_is_named():
    class Counter:
        def count(self, start):
            return start

    def add_one(original, counter, start):
        return original(counter, start) + 1

    for _ in range(2):
        private.extend_method(Counter, "count", add_one)
    assert Counter().count(start=1) == 2
    with pytest.raises(UnsupportedError, match=r"no Counter\.gone"):
        private.extend_method(Counter, "gone", add_one)
