"""Local SGD, the profiler, and the helpers for memory and the environment."""

import json
import os
import unittest

import pytest
import torch

from paceline import Accelerator, ProfileKwargs, SettingError, utils
from paceline.local_sgd import LocalSGD
from tests.support.harness import Cases
from tests.support.toys import scalar

cases = Cases(__file__)


@cases.on(2)
def test_local_sgd_averages_now_and_then():
    accelerator, bare = Accelerator(), scalar()
    model, optimizer = accelerator.prepare(bare, torch.optim.SGD(bare.parameters(), 1.0))
    own, weights = 1.0 + 2 * accelerator.process_index, []
    with LocalSGD(accelerator, model, local_sgd_steps=2) as local_sgd:
        for _ in range(3):
            with accelerator.accumulate(model):
                accelerator.backward(model(torch.tensor([own])).sum())
                optimizer.step()
                optimizer.zero_grad()
                local_sgd.step()
            weights.append(bare.weight.item())
    assert [*weights, bare.weight.item()] == [-own, -4, -4 - own, -6]
    with pytest.raises(SettingError, match="contradicts global_batch_size"):
        LocalSGD(Accelerator(global_batch_size=2), model, 2)


@cases.on(2)
def test_the_profiler_writes_a_trace_for_each_process(folder):
    ready = []
    options = ProfileKwargs(["cpu"], {"wait": 1, "warmup": 1, "active": 1}, ready.append, output_trace_dir=folder)
    accelerator = Accelerator(kwargs_handlers=[options])
    with accelerator.profile() as profiler:
        for _ in range(4):
            torch.ones(2, 2) @ torch.ones(2, 2)
            profiler.step()
    events = json.loads((folder / f"profile_{accelerator.process_index}.json").read_text())["traceEvents"]
    assert len(ready) == 1 and sum(event["name"] == "aten::mm" for event in events) == 1
    with accelerator.profile(ProfileKwargs()) as profiler:
        torch.ones(2).sum()
    assert "aten::sum" in profiler.key_averages().table()


def test_environment_helpers_put_everything_back():
    before = dict(os.environ)
    with utils.patch_environment(path="here", toy=1):
        assert (os.environ["PATH"], os.environ["TOY"]) == ("here", "1")
    with pytest.raises(KeyError), utils.clear_environment():
        os.environ["TOY"] = os.environ["PATH"]

    @utils.purge_accelerate_environment
    class Base(unittest.TestCase):
        pass

    class Derived(Base):
        def test_leaks(self):
            os.environ["ACCELERATE_TOY"] = "1"

    assert Derived("test_leaks").run().wasSuccessful()
    assert dict(os.environ) == before


@cases.on(1, 2)
def test_the_batch_size_shrinks_until_memory_suffices_on_every_process():
    tried = []

    @utils.find_executable_batch_size(starting_batch_size=20)
    def train(batch_size, fits):
        tried.append(batch_size)
        return batch_size if batch_size <= fits else torch.empty(2**60, dtype=torch.uint8)

    assert train(15 if Accelerator().is_last_process else 19) == 14 and tried == [20, 18, 16, 14]
    with pytest.raises(TypeError, match="supplies the batch size"):
        train(8, 15)
    with pytest.raises(RuntimeError, match="every batch size"):
        train(0)
    assert utils.release_memory(1, 2) == [None, None]
