"""What the first release pickled still loads, and does what it did. See samples.py."""

import json
import os
import sys

import pytest
import torch

from tests.released import samples
from tests.support.harness import ROOT, Cases, run

cases = Cases(__file__)
ONE_RANK = [name for name, sample in samples.SAMPLES.items() if sample.ranks == 1]
TWO_RANKS = [name for name, sample in samples.SAMPLES.items() if sample.ranks == 2]


def assert_as_released(result, name, rank=0):
    is_half = name.startswith("model_") or name.endswith(("bf16", "moments"))
    assert_same(
        result, json.loads(samples.file_of(name, rank).with_suffix(".json").read_text()), 2e-2 if is_half else 1e-5
    )


def assert_same(result, expected, margin):
    """Later releases may add fields to an option class."""
    if isinstance(expected, dict):
        for key in expected:
            assert_same(result[key], expected[key], margin)
    elif isinstance(expected, list):
        assert len(result) == len(expected), (result, expected)
        for pair in zip(result, expected, strict=True):
            assert_same(*pair, margin)
    else:
        assert result == (
            pytest.approx(expected, rel=margin, abs=margin / 10) if isinstance(expected, float) else expected
        )


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("outcomes")
    selected = [item.callspec.params["name"] for item in request.session.items if item.originalname == "test_one_rank"]
    run(
        sys.executable,
        "-m",
        "tests.released.fresh_process",
        folder,
        *selected,
        cwd=ROOT,
        timeout=600,
        env={"OMP_NUM_THREADS": "1"},
    )
    return folder


@pytest.mark.parametrize("name", ONE_RANK)
def test_one_rank(name, outcomes):
    outcome = json.loads((outcomes / name).read_text())
    assert "error" not in outcome, outcome["error"]
    assert_as_released(outcome["result"], name)


@cases.on(2)
def test_two_ranks():
    from paceline import PartialState

    PartialState(cpu=True)
    rank = int(os.environ["RANK"])
    for name in TWO_RANKS:
        assert_as_released(json.loads(json.dumps(samples.load_and_use(name, rank))), name, rank)


@cases.on(1)
def test_every_old_path_resolves():
    from paceline._internal.core.moved_names import moved_names, resolve

    for old, new in moved_names().items():
        if not old.endswith("*"):
            assert resolve(old) is resolve(new)


def test_a_class_on_torchs_allow_list_is_allowed_under_its_old_path():
    from paceline._internal.checkpoint.dataloader_state import ResumePoint
    from paceline.utils import CheckpointError, load

    with pytest.raises((CheckpointError, torch.serialization.pickle.UnpicklingError)):
        load(samples.file_of("resume_point"))
    with torch.serialization.safe_globals([ResumePoint]):
        assert load(samples.file_of("resume_point"))[:2] == (0, 0)
        assert torch.serialization.get_safe_globals().count(ResumePoint) == 1
    assert not any(isinstance(each, tuple) and "paceline" in each[1] for each in torch.serialization.get_safe_globals())
