"""These run on a double of an asynchronous device. tests/devices/test_transfers.py has the cases for a real one."""

import mmap
import threading
import weakref

import pytest
import torch

from paceline._internal.core.resources import total_ram
from paceline._internal.runtime import pinned_memory, transfers
from paceline._internal.runtime.devices import CPU
from paceline._internal.runtime.transfers import Upload, copy_to, link_to, wait_for_uploads
from tests.support.async_device import async_device


@pytest.fixture
def device():
    with async_device(is_eager=False) as double:
        yield double


def as_seen_by_a_kernel(device, tensor):
    seen = []
    device.current_stream().launch(lambda: seen.append(tensor.clone()))
    device.current_stream().synchronize()
    return seen[0]


LAYOUTS = {
    "flat": lambda x: x.flatten()[3:],
    "transposed": lambda x: x.T,
    "with gaps": lambda x: x[::2, 1:],
    "expanded": lambda x: x[0].expand(9, -1),
    "small": lambda x: x[0, :3],
    "scalar": lambda x: x[0, 1],
    "empty": lambda x: x[:0],
    "bool": lambda x: x > 0,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_copy_has_the_values_and_strides_of_torchs_own(device, layout, dtype, mode):
    with mode():
        source = LAYOUTS[layout](torch.randn(37, 29))
        expected = source.to(dtype or source.dtype, copy=True)
        copy = copy_to(source, CPU, expected.dtype)
        source.untyped_storage().fill_(0)
        assert torch.equal(as_seen_by_a_kernel(device, copy), expected) and copy.stride() == expected.stride()


def test_a_few_buffers_are_reused_by_several_threads(device, monkeypatch):
    link, together, waited = link_to(CPU), threading.Barrier(2, timeout=60), set()
    send = link.send

    def send_once_two_are_at_work(*arguments):
        if len(waited) < 2 and threading.get_ident() not in waited:
            waited.add(threading.get_ident())
            together.wait()
        return send(*arguments)

    monkeypatch.setattr(link, "send", send_once_two_are_at_work)
    sources = [torch.randn(1000) for _ in range(3)]
    copies = [copy_to(each, CPU, each.dtype) for each in sources]
    assert device.host_waits == 0 and len(device.allocated) == 2 * link.threads < len(device.copies)
    wait_for_uploads()
    assert all(map(torch.equal, copies, sources))


def test_an_abandoned_upload_ends_before_its_memory_is_reused(device):
    upload = Upload(link_to(CPU))
    memory = upload.add(torch.ones(4), torch.float32)
    del upload
    device.default.launch(lambda: memory.fill_(2))
    device.synchronize()
    assert memory.tolist() == [2] * 4


@pytest.mark.parametrize("ending", [Upload.join, Upload.cancel])
def test_no_thread_holds_device_memory_once_an_upload_has_ended(device, monkeypatch, ending):
    """A pool's thread drops a task's arguments only after it has reported the result, which may be much later."""
    link, kept = link_to(CPU), []
    submit = link.workers.submit
    monkeypatch.setattr(link.workers, "submit", lambda *task: kept.append(task) or submit(*task))
    upload = Upload(link)
    memory = weakref.ref(upload.add(torch.ones(1000), torch.float32).untyped_storage())
    ending(upload)
    del upload
    device.synchronize()
    assert kept and memory() is None


def test_uploads_go_on_after_python_has_shut_its_thread_pools_down(device):
    link_to(CPU).workers.shutdown()
    source = torch.randn(500)
    assert torch.equal(as_seen_by_a_kernel(device, copy_to(source, CPU, source.dtype)), source)


def test_another_stream_can_join(device, monkeypatch):
    held, other, upload = [], device.Stream(priority=-1), Upload(link_to(CPU))
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: held.append(stream))
    copy = upload.add(torch.ones(100), torch.float32)
    upload.join()
    with device.stream(other):
        upload.join()
        assert as_seen_by_a_kernel(device, copy).tolist() == [1] * 100 and held == [other]


def test_the_host_waits_only_when_too_many_snapshots_are_in_flight(device, monkeypatch):
    monkeypatch.setattr(transfers, "_MOST_SNAPSHOT_BYTES", 100)
    upload, waits = Upload(link_to(CPU)), []
    for _ in range(5):
        upload.add_snapshot(torch.ones(10))
        upload.flush()
        waits.append(device.host_waits)
    assert waits == [0, 0, 0, 1, 2]


def test_copies_are_right_when_nothing_can_be_pinned(device):
    device.refuses, source = True, torch.randn(500)
    pinned_memory.pin_in_place([source], CPU)
    assert not source.is_pinned() and pinned_memory.remaining_budget() == total_ram() // 2
    assert torch.equal(as_seen_by_a_kernel(device, copy_to(source, CPU, source.dtype)), source)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_tensors_are_pinned_in_place_within_the_ranks_budget(device, monkeypatch, mode):
    monkeypatch.setattr(pinned_memory, "total_ram", lambda: 8000)
    monkeypatch.setenv("PACELINE_PINNED_MEMORY_FRACTION", "0.25")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with mode():
        tensors = [torch.randn(10, 15).T.detach(), torch.randn(150), torch.randn(50), torch.randn(20), torch.randn(40)]
    before, alias = [each.clone() for each in tensors], tensors[3][1:]
    pinned_memory.pin_in_place(tensors, CPU)
    assert [each.is_pinned() for each in tensors] == [True, False, True, False, True]
    assert all(map(torch.equal, tensors, before)) and tensors[0].stride() == (1, 15)
    assert alias.data_ptr() == tensors[3][1:].data_ptr()
    assert sorted(device.registered.values()) == [160, 200, 600] and pinned_memory.remaining_budget() == 40
    assert all(address % mmap.PAGESIZE == 0 for address in device.registered)


def test_pinned_memory_is_given_back_with_its_last_view_and_after_its_last_copy(device):
    source, finished = torch.randn(100), []
    pinned_memory.pin_in_place([source], CPU)
    view = source[1:]
    device.Stream().launch(lambda: finished.append(bool(device.registered)))
    del source
    assert device.registered and not finished
    del view
    assert finished == [True] and not device.registered and pinned_memory.remaining_budget() == total_ram() // 2


def test_pinned_memory_that_is_dropped_during_a_capture_is_given_back_later(device):
    source = torch.randn(100)
    pinned_memory.pin_in_place([source], CPU)
    device.is_capturing = True
    del source
    assert device.registered
    device.is_capturing = False
    assert pinned_memory.remaining_budget() == total_ram() // 2 and not device.registered


def test_a_fraction_above_one_is_refused(monkeypatch):
    monkeypatch.setenv("PACELINE_PINNED_MEMORY_FRACTION", "50")
    with pytest.raises(ValueError, match=r"PACELINE_PINNED_MEMORY_FRACTION.*from 0 to 1"):
        pinned_memory.remaining_budget()
