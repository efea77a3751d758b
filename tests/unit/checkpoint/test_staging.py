"""These run on a double of an asynchronous device."""

import copy
import io
import pickle

import pytest
import torch
from safetensors.torch import load_file

from paceline import Accelerator
from paceline._internal.checkpoint.staging import Stager
from paceline._internal.runtime import pinned_memory, transfers
from tests.support.async_device import async_device


@pytest.fixture
def device():
    with async_device(is_eager=False) as double:
        yield double


def test_a_copy_has_all_earlier_work_and_no_later_work_of_any_stream(device):
    stager, state = Stager(), [torch.zeros(5, 3).T for _ in range(4)]
    streams = [device.default, device.Stream(), device.Stream(), device.Stream(priority=-2)]
    for each in state:
        device.default.launch(lambda each=each: each.add_(1))
    staged = stager.take(state)
    assert device.host_waits == 0
    for stream, each in reversed(list(zip(streams, state, strict=True))):
        stream.launch(lambda each=each: each.add_(10))
        stream.synchronize()
    stager.wait()
    assert [each.unique().tolist() for each in staged] == [[1]] * 4


def test_the_host_waits_where_the_streams_cannot_be_listed(device, monkeypatch):
    monkeypatch.setattr(transfers, "_STREAMS_PER_PRIORITY", 2)
    assert Stager().take([torch.ones(3)])[0].tolist() == [1] * 3


def test_one_block_is_reused_and_each_tensor_is_saved_alone(device):
    stager, state = (
        Stager(),
        {"large": torch.zeros(5000), "odd": torch.ones(3, dtype=torch.bool), "step": torch.ones(())},
    )
    stager.take(state)
    block = dict(device.registered)
    state["large"] += 1
    staged, file = stager.take(state | {"empty": torch.ones(0)}), io.BytesIO()
    stager.wait()
    assert device.registered == block and len(block) == 1
    assert all(torch.equal(staged[name], state[name]) and staged[name].is_pinned() for name in state)
    torch.save([staged["odd"], staged["step"]], file)
    assert file.tell() < 5000 and len(pickle.dumps(stager)) < 500
    del staged
    stager.take(state | {"more": torch.ones(99)})
    assert len(device.registered) == 1 and device.registered != block
    stager.release()
    assert not device.registered


@pytest.mark.parametrize(("refuses", "pinned"), [(False, [True, False, True]), (True, [False] * 3)])
def test_what_cannot_be_pinned_is_copied_at_once(device, monkeypatch, refuses, pinned):
    monkeypatch.setattr(pinned_memory, "total_ram", lambda: 2000)
    device.refuses, stager, state = refuses, Stager(), [torch.randn(size) for size in (200, 200, 10)]
    staged = stager.take(state)
    assert torch.equal(staged[1], state[1])
    stager.wait()
    assert [each.is_pinned() for each in staged] == pinned and all(map(torch.equal, staged, state))


def test_the_writer_waits_for_the_copies_and_the_next_save_for_the_writer(tmp_path):
    accelerator, saves = Accelerator(), []
    weight = accelerator.prepare(torch.nn.Linear(4, 4)).weight.data
    with async_device(is_eager=False) as device:
        for value in (1, 2):
            device.default.launch(lambda value=value: weight.fill_(value))
            saves.append(accelerator.save_state(tmp_path / str(value), blocking=False))
        device.default.launch(lambda: weight.fill_(3))
        saved = [load_file(f"{save.result()}/model.safetensors")["weight"].unique().tolist() for save in saves]
        assert saved == [[1], [2]] and device.host_waits == 0
        accelerator.end_training()


def test_load_state_sends_weights_and_optimizer_state_through_the_buffers(tmp_path):
    accelerator, model = Accelerator(), torch.nn.Linear(8, 8, bias=False)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    accelerator.backward(model(torch.randn(8)).sum())
    optimizer.step()
    accelerator.save_state(tmp_path)
    expected = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])
    optimizer.step()
    with async_device() as device:
        accelerator.load_state(tmp_path)
    assert sum(size for size, _ in device.copies) == 3 * model.weight.nbytes
    torch.testing.assert_close([model.state_dict(), optimizer.state_dict()["state"]], expected, rtol=0, atol=0)
