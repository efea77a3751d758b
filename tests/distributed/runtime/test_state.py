"""Settings, and what Accelerators share."""

import os
import pickle
import sys
from datetime import timedelta

import pytest
import torch
from torch.utils.data import DataLoader

from paceline import Accelerator, DistributedType, GradScalerKwargs, InitProcessGroupKwargs, SettingError
from paceline.state import AcceleratorState, GradientState, PartialState
from paceline.utils import patch_environment
from tests.support.harness import Cases, run

cases = Cases(__file__)


@cases.on(1, 2)
def test_making_or_resetting_one_accelerator_never_changes_another():
    first = Accelerator(mixed_precision="no", gradient_accumulation_steps=2)
    second = Accelerator(mixed_precision="bf16")
    assert AcceleratorState().mixed_precision == "bf16" and GradientState().num_steps == 1
    AcceleratorState._reset_state(reset_partial_state=True)
    assert PartialState._shared_state == {}
    assert (first.mixed_precision, first.state.mixed_precision, second.mixed_precision) == ("no", "no", "bf16")
    for _ in second.prepare(DataLoader(range(1))):
        with first.accumulate():
            assert (first.sync_gradients, second.sync_gradients) == (False, True)
        assert (first.gradient_state.end_of_dataloader, second.gradient_state.end_of_dataloader) == (False, True)
    assert first.reduce(torch.ones(())) == PartialState().num_processes == first.num_processes
    assert PartialState._shared_state != {}
    assert pickle.loads(pickle.dumps(PartialState())).process_index == first.process_index


@cases.on(1)
def test_code_comes_before_the_environment():
    with patch_environment(accelerate_gradient_accumulation_steps=2, accelerate_mixed_precision="BF16"):
        assert (Accelerator().gradient_accumulation_steps, Accelerator().mixed_precision) == (2, "bf16")
        assert Accelerator(gradient_accumulation_steps=8).gradient_accumulation_steps == 8
        assert Accelerator(gradient_accumulation_steps=1).gradient_accumulation_steps == 1
        assert Accelerator(mixed_precision="no").mixed_precision == "no"
        with pytest.raises(SettingError, match=r"variable ACCELERATE_GRADIENT_ACCUMULATION_STEPS\) contradicts"):
            Accelerator(global_batch_size=8)


@cases.on(1)
def test_an_error_says_where_the_value_came_from():
    with pytest.raises(SettingError, match=r"'bf61' \(set in code\), but it must be one of no, fp8, fp16, bf16"):
        Accelerator(mixed_precision="bf61")
    with patch_environment(paceline_global_batch_size="many"), pytest.raises(SettingError, match="PACELINE_GLOBAL"):
        Accelerator()
    for steps in (0, 1.5, True):
        with pytest.raises(SettingError, match="whole number of at least 1"):
            Accelerator(gradient_accumulation_steps=steps)
    with pytest.raises(SettingError, match="2 GradScalerKwargs"):
        Accelerator(kwargs_handlers=[GradScalerKwargs(), GradScalerKwargs()])


@cases.on(2)
def test_processes_without_an_accelerator_form_one_run():
    del os.environ["ACCELERATE_USE_CPU"]
    accelerator = Accelerator(cpu=torch.accelerator.is_available())
    assert (accelerator.distributed_type, accelerator.state.backend) == (DistributedType.MULTI_CPU, "gloo")
    assert accelerator.gather(torch.tensor(accelerator.process_index)).tolist() == [0, 1]


@cases.on(2)
def test_options_for_a_group_that_already_stands():
    Accelerator()
    Accelerator(kwargs_handlers=[InitProcessGroupKwargs(timeout=timedelta(seconds=777))])
    assert torch.distributed.group.WORLD._get_backend(torch.device("cpu")).options._timeout.seconds == 777
    with pytest.raises(SettingError, match="comes too late"):
        Accelerator(kwargs_handlers=[InitProcessGroupKwargs(backend="nccl")])


def test_importing_and_help_do_not_load_torch():
    script = (
        "import sys, paceline; from paceline._internal.cli.main import build_parser; paceline.install(); "
        "assert 'launch' in build_parser().format_help(); assert 'torch' not in sys.modules"
    )
    assert run(sys.executable, "-c", script).returncode == 0
