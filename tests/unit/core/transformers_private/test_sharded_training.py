import inspect

import pytest

from paceline._internal.core.transformers_private import sharded_training as private


@pytest.mark.parametrize("name", [private.LOAD_WEIGHTS, private.HAS_SEVERAL_MESHES])
def test_trainer_calls_the_methods(name):
    transformers = pytest.importorskip("transformers", "5.27" if name == private.HAS_SEVERAL_MESHES else None)
    assert f"self.{name}(" in inspect.getsource(inspect.getmodule(transformers.Trainer))
