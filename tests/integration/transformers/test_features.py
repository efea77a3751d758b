"""How transformers gets extended, and what happens when its version does not fit."""

import sys
import types
from unittest import mock

import pytest
from transformers import Trainer

from paceline._internal.integrations.transformers import features
from paceline._internal.integrations.transformers.overrides import are_done_before_super, overrides_of
from paceline._internal.integrations.transformers.patches import Patch
from tests.support.harness import Cases, paceline_warnings, run
from tests.support.trainer_runs import build

cases = Cases(__file__)


@cases.on(1)
def test_a_feature_that_does_not_fit_is_left_out_whole_with_one_warning(folder):
    assert features.is_on("checkpoints") and features.is_on("last_checkpoint")
    module, before = types.ModuleType("future"), Trainer.log
    module.PATCHES = [Patch(Trainer, "log", print), Patch(Trainer, "train", print, ("renamed",))]
    module.is_wanted = lambda trainer: trainer.args.max_steps == 1
    added = (features.Feature("future", "Flying"), features.Feature("absent", "Diving"))
    sys.modules[f"{features.__package__}.future"] = module
    with mock.patch.object(features, "FEATURES", (*features.FEATURES, *added)), paceline_warnings() as texts:
        features.extend_transformers()
        for steps in (2, 1, 1):
            build(folder, max_steps=steps)
    assert Trainer.log is before and not features.is_on("future")
    assert [text.partition(",")[0] for text in texts] == ["Diving is off", "Flying is off"]
    assert "Trainer.train takes (resume_from_checkpoint" in texts[1]


@cases.on(1)
def test_which_overrides_may_look_at_what_was_written():
    class Before(Trainer):
        def save_model(self, *args):
            print("saving")
            return super().save_model(*args)

    class After(Before):
        def save_model(self, *args):
            super().save_model(*args)
            print("saved")

    class Early(Trainer):
        def save_model(self, *args):
            if args:
                super().save_model(*args)
                print("saved")
            super().save_model()

    found = [overrides_of(object.__new__(kind), "save_model") for kind in (Trainer, Before, After, Early)]
    assert [len(each) for each in found] == [0, 1, 2, 1]
    assert [are_done_before_super(each) for each in found] == [True, True, False, False]


@pytest.mark.slow
def test_nothing_loads_before_it_is_needed_and_an_earlier_import_is_extended_too():
    lazy = "import paceline, sys; paceline.install(); assert not [m for m in sys.modules if 'transformers' in m]"
    run(sys.executable, "-c", lazy)
    early = (
        "import sys; sys.modules['peft'] = None\n"  # That module would import PEFT, and with it Accelerate.
        "from transformers.trainer_utils import get_last_checkpoint as newest\n"
        "import paceline, sys; paceline.install()\n"
        "assert hasattr(newest, '__wrapped__') and 'transformers.trainer' not in sys.modules"
    )
    run(sys.executable, "-c", early, timeout=600)
