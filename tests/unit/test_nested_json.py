"""JSON that is nested more deeply than Python's parser, or the code after it, can follow."""

import pytest
from torch import nn

from paceline import DeepSpeedPlugin, PacelineError, load_checkpoint_in_model
from paceline._internal.checkpoint.manifest import Manifest
from paceline._internal.checkpoint.storage.temp_dirs import Scratch
from paceline._internal.core.config_file import load_config_from_file
from paceline.utils import OffloadedWeightsLoader
from tests.support.harness import paceline_warnings


def load_weights(path):
    load_checkpoint_in_model(nn.Linear(1, 1), path)


@pytest.mark.parametrize("depth", [600, 10_000])
@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("ds.json", DeepSpeedPlugin),
        ("config.json", load_config_from_file),
        ("model.safetensors.index.json", load_weights),
        ("model.safetensors", load_weights),
        ("index.json", lambda path: OffloadedWeightsLoader(save_folder=path.parent)),
        ("manifest.json", lambda path: Manifest.from_bytes(path.read_bytes(), str(path))),
    ],
)
def test_the_error_names_the_file(tmp_path, name, read, depth):
    data = b'{"a":' + b"[" * depth + b"]" * depth + b"}"
    (tmp_path / name).write_bytes(len(data).to_bytes(8, "little") + data if name.endswith("safetensors") else data)
    with pytest.raises(PacelineError, match=name):
        read(tmp_path / name)


def test_a_scratch_folder_with_such_a_file_has_no_owner(tmp_path):
    (tmp_path / ".owner").write_text("[" * 10_000)
    assert Scratch(tmp_path).owner() == {}


def test_deepspeeds_config_may_repeat_a_key_with_its_value():
    with paceline_warnings() as warned:
        assert DeepSpeedPlugin('{"gradient_clipping": 2, "gradient_clipping": 2}').gradient_clipping == 2
    assert ["gradient_clipping twice" in text for text in warned] == [True]
