import inspect

import pytest

from paceline._internal.core.transformers_private.sharded_training import HAS_SEVERAL_MESHES


def test_trainer_asks_whether_gradients_have_several_meshes():
    transformers = pytest.importorskip("transformers", "5.27")
    assert f"self.{HAS_SEVERAL_MESHES}(" in inspect.getsource(inspect.getmodule(transformers.Trainer))
