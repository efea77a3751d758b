"""A GPU job's two process groups: one for the device's tensors, and a gloo group for the rest."""

import functools

import pytest
import torch
import torch.distributed as dist

from paceline import PartialState, utils
from paceline._internal.runtime import process
from paceline._internal.runtime.distributed import group as group_module
from tests.support.device_backend import DEVICE, needs_second_device, use_device_only_backend
from tests.support.harness import Cases, paceline
from tests.support.launching import TWO, script

pytestmark = needs_second_device
cases = Cases(__file__, timeout=120)


@functools.cache
def on_the_device():
    use_device_only_backend()
    state = PartialState()
    assert state.device == DEVICE and dist.get_backend(process.current().world.cpu_group) == "gloo"
    return state.process_index


def placed(values, is_on_device, dtype=None):
    return torch.tensor(values, dtype=dtype).to(DEVICE if is_on_device else "cpu")


@cases.on(2)
def test_ranks_agree_on_the_group_wherever_their_tensors_are():
    rank = on_the_device()
    for first, second in [(True, False), (False, True), (True, True), (False, False)]:
        is_on_device = (first, second)[rank]
        for length in (1, 5000, 300_000):  # Enclosed, sent, and large enough to ask the others first.
            own = placed([rank + 1.0] * length, is_on_device)
            results = utils.gather(own), utils.reduce(own, "sum"), utils.broadcast(own.clone(), 1)
            assert [each.device for each in results] == [own.device] * 3
            assert [each.cpu().tolist() for each in results] == [
                [1] * length + [2] * length,
                [3] * length,
                [2] * length,
            ]


@cases.on(2)
def test_an_empty_tensor_has_no_say_in_the_device():
    rank = on_the_device()
    for is_on_device in (True, False):
        own = placed([[1, 2]], is_on_device) if rank else placed([], not is_on_device)
        joined = utils.gather(own)
        assert joined.cpu().tolist() == [[1, 2]] and joined.is_cpu != is_on_device


@cases.on(2)
def test_bookkeeping_and_large_cpu_tensors_stay_off_the_device():
    on_the_device()
    calls = dist.group.WORLD.calls
    calls.clear()
    utils.gather_object(["text"]), utils.gather(torch.ones(5000)), utils.reduce(torch.ones(300_000))
    utils.wait_for_everyone()
    assert calls == []
    utils.gather(placed([1.0], True)), utils.reduce(placed([1.0], True))
    assert calls == ["allgather", "allreduce"]


@cases.on(2)
def test_dtypes_that_nccl_lacks_are_reduced():
    rank = on_the_device()
    for dtype in (torch.int16, torch.uint8, torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn):
        own = torch.tensor([128 + 32 * rank]).to(dtype)
        results = [utils.reduce(own, reduction) for reduction in ("max", "min", "mean")]
        assert [each.float().item() for each in results] == [160, 128, 144] and results[0].dtype == dtype
    assert utils.reduce(torch.tensor([2**63 * rank + 1], dtype=torch.uint64), "max").item() == 2**63 + 1
    assert [utils.reduce(torch.tensor(bool(rank)), way).item() for way in ("sum", "max", "min")] == [1, True, False]


@cases.on(2)
def test_the_barrier_waits_for_the_device_first():
    on_the_device()
    waited = []
    with pytest.MonkeyPatch.context() as patch:  # This device has no streams.
        patch.setattr(group_module, "wait_for_stream", waited.append)
        utils.wait_for_everyone()
    assert waited == [DEVICE]


@cases.on(2)
def test_tensors_inside_objects_arrive_on_the_receivers_own_device():
    """This device has one index only, so this notes where the receiver asks for them."""
    rank, asked, to = on_the_device(), [], torch.Tensor.to
    sent = {"on the device": placed([rank], True), "on the CPU": torch.tensor([rank])}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "to", lambda tensor, device: asked.append(device) or to(tensor, device))
        first, second = utils.gather_object([sent])
    assert asked[-2:] == [DEVICE, DEVICE]
    assert [(each.device.type, each.item()) for each in second.values()] == [(DEVICE.type, 1), ("cpu", 1)]
    assert first["on the device"].item() == 0


def test_a_rank_that_exits_does_not_wait_for_the_others(tmp_path):
    code = """
        import sys, time
        from paceline import PartialState
        from tests.support.device_backend import use_device_only_backend

        use_device_only_backend()
        sys.exit(3) if PartialState().process_index else time.sleep(600)
    """
    assert paceline(*TWO, script(tmp_path, code), check=False, timeout=150).returncode == 3
