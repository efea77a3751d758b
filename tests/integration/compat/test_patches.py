"""Replacing a function takes effect, or warns once."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch

from paceline._internal.compat.patches import why_ineffective
from tests.support.harness import Cases

cases = Cases(__file__)


@contextlib.contextmanager
def warned_of(*targets):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    own = [each for each in caught if "was replaced" in str(each.message)]
    assert [str(each.message).split()[0] for each in own] == list(targets)


@cases.on(1)
def test_a_function_that_is_never_called_warns_once():
    import accelerate

    original = accelerate.utils.fsdp2_prepare_model
    with warned_of("accelerate.accelerator.fsdp2_prepare_model"):
        for module in (accelerate.accelerator, accelerate.accelerator, accelerate.utils):
            module.fsdp2_prepare_model = print
            module.fsdp2_prepare_model = original
    with pytest.warns(match="operations._gpu_gather was replaced") as caught:
        accelerate.utils.operations._gpu_gather = print
    assert caught[0].filename == __file__


@cases.on(1)
def test_harmless_assignments_are_silent():
    import accelerate

    with warned_of():
        accelerate.utils.reduce = accelerate.utils.reduce
        accelerate.utils._original_reduce = accelerate.utils.helper_of_my_own = print
        accelerate.Accelerator._is_patched = True
        with mock.patch("accelerate.dispatch_model"), mock.patch("accelerate.big_modeling.check_device_map") as check:
            accelerate.big_modeling.dispatch_model(torch.nn.Linear(1, 1), {"": "cpu"})
        accelerate.Accelerator().prepare(torch.nn.Linear(1, 1))
    check.assert_called_once()


@cases.on(1)
def test_a_private_method_of_a_hook_warns_at_dispatch():
    import accelerate

    patch = mock.patch.object(accelerate.hooks.AlignDevicesHook, "_onload_weights", lambda: 0, create=True)
    with warned_of("AlignDevicesHook._onload_weights"), patch:
        accelerate.dispatch_model(torch.nn.Linear(1, 1), {"": "cpu"})


@cases.on(1)
def test_a_private_method_warns_once_at_prepare_and_a_public_one_runs():
    from accelerate import Accelerator

    class Subclass(Accelerator):
        def _prepare_tp(self, *args): ...

        def prepare_model(self, model, device_placement=None, evaluation_mode=False):
            return "replaced"

    patch = mock.patch.object(Accelerator, "_prepare_cp", lambda self: None, create=True)
    with warned_of("Accelerator._prepare_cp", "Accelerator._prepare_tp"), patch:
        Accelerator().prepare(torch.nn.Linear(1, 1))
        assert Subclass().prepare(torch.nn.Linear(1, 1)) == "replaced"


@pytest.mark.parametrize(
    ("target", "is_callable", "is_ineffective"),
    [
        ("accelerate.utils.gather", True, True),
        ("accelerate.utils.launch.prepare_tpu", False, True),
        ("accelerate.accelerator.Accelerator._prepare_cp", False, True),
        ("accelerate.Accelerator.clip_grad_norm_", True, False),
        ("accelerate.Accelerator._is_patched", False, False),
        ("accelerate.big_modeling.check_device_map", True, False),
        ("accelerate.Accelerator", True, False),
    ],
)
def test_the_question_can_be_asked_without_assigning(target, is_callable, is_ineffective):
    assert (why_ineffective(target, is_callable) is not None) == is_ineffective
