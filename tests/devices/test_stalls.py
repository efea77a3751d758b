"""The stall report and its errors. Under NCCL a collective returns at once, and the rank waits at its next read."""

import inspect
import time

import pytest
import torch

from paceline import Accelerator
from tests.support.harness import Cases
from tests.support.toys import scalar

cases = Cases(__file__, on_gpus=True, env={"PACELINE_STALL_TIMEOUT": "4"})
uneven = Cases(__file__, on_gpus=True)


def stepper(accelerator):
    model = accelerator.prepare(scalar())
    inputs = torch.ones(1, device=accelerator.device)

    def step():
        accelerator.backward(model(inputs).sum())
        return next(model.parameters()).grad

    for _ in range(3):  # DDP has collectives of its own in the first two.
        step().item()
    return step


@cases.on(2)
def test_the_report_names_the_slow_rank_and_its_line(folder):
    accelerator, log = Accelerator(), (folder.parent / "log").open()
    step, output = stepper(accelerator), ""
    log.read()
    while accelerator.is_last_process and "Rank 0" not in (output := output + log.read()):
        line, _ = inspect.currentframe().f_lineno, time.sleep(0.5)
    assert step().item() == 4
    if accelerator.is_last_process:
        busy, _, waiting = output.partition("Rank 1: busy")[2].partition("Rank 0: waiting in ")
        assert f"{__file__}:{line} in" in busy and __file__ in waiting, output


@uneven.recorded
def a_batch_fewer():
    accelerator = Accelerator()
    step = stepper(accelerator)
    if accelerator.is_main_process:
        step()
    accelerator.wait_for_everyone()


@pytest.mark.gpu
def test_a_rank_with_a_batch_fewer_is_an_error_and_no_mere_stall():
    with pytest.raises(pytest.fail.Exception) as failure:
        uneven.results(a_batch_fewer, 2)
    output = str(failure.value)
    assert "CollectiveError: Ranks 0 and 1 have entered different collective operations" in output, output
    assert "has waited" not in output, output
