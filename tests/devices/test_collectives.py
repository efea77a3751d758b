"""Collectives of every dtype, on the device and on the host. NCCL and gloo each take only some dtypes."""

import itertools

import torch
from torch.utils.data import DataLoader

from paceline import Accelerator, DataLoaderConfiguration
from paceline.utils import broadcast, broadcast_object_list, gather_object
from tests.support.harness import Cases

cases = Cases(__file__, on_gpus=True)
FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32, torch.uint64]
NUMBERS = [*FLOATS, *INTEGERS, torch.complex64, torch.complex128]
LENGTHS = (3, 20_000)  # Small tensors may travel with their description, by another way than large ones.


def assert_all(check, dtypes):
    """Calls `check(part)`, where `part(rank)` is that rank's tensor. Names all that come back wrong."""
    accelerator, wrong = Accelerator(), []
    for dtype, device, length in itertools.product(dtypes, dict.fromkeys([accelerator.device, "cpu"]), LENGTHS):

        def part(rank, extra=0, dtype=dtype, length=length):
            return ((torch.arange(length + extra) + rank) % 3).to(dtype)

        try:
            result, expected = check(accelerator, part, device)
        except (RuntimeError, TypeError) as error:  # Both ranks refuse alike, so they stay in step.
            wrong.append(f"{length} of {dtype} on {device}: {str(error)[:200]}")
            continue
        found = result.device, result.dtype, result.cpu().tolist()
        if found != (torch.device(device), expected.dtype, expected.tolist()):
            wrong.append(f"{length} of {dtype} on {device}: got {result.cpu()} on {result.device}")
    assert not wrong, "\n".join(wrong)


@cases.on(2)
def test_gather():
    def check(accelerator, part, device):
        rank = accelerator.process_index
        return accelerator.gather(part(rank, extra=rank).to(device)), torch.cat([part(0), part(1, extra=1)])

    assert_all(check, [*NUMBERS, torch.bool])


@cases.on(2)
def test_broadcast():
    def check(accelerator, part, device):
        return broadcast(part(accelerator.process_index).to(device), from_process=1), part(1)

    assert_all(check, [*NUMBERS, torch.bool])


@cases.on(2)
def test_pad():
    def check(accelerator, part, device):
        rank = accelerator.process_index
        own = part(rank, extra=rank)
        return accelerator.pad_across_processes(own.to(device)), own if rank else torch.cat([own, own[:1]])

    assert_all(check, [*NUMBERS, torch.bool])


@cases.on(2)
def test_sum():
    def check(accelerator, part, device):
        own = part(accelerator.process_index)
        expected = (part(0).to(torch.complex128) + part(1).to(torch.complex128)).real.to(own.dtype)
        return accelerator.reduce(own.to(device), "sum"), expected

    assert_all(check, NUMBERS)


@cases.on(2)
def test_ranks_whose_tensors_are_on_different_devices_still_meet():
    accelerator = Accelerator()
    rank = accelerator.process_index
    device = accelerator.device if rank else "cpu"
    for length in LENGTHS:
        own = torch.ones(length, device=device)
        assert accelerator.gather(own if rank else torch.tensor([])).tolist() == [1] * length
        assert accelerator.reduce(own, "sum").tolist() == [2] * length
        assert broadcast(own * rank, from_process=1).tolist() == [1] * length


@cases.on(2)
def test_tensors_inside_objects_and_dispatched_batches():
    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=True))
    rank, device = accelerator.process_index, accelerator.device
    own = torch.tensor([rank], device=device)
    assert [each["ids"].item() for each in gather_object([{"ids": own}])] == [0, 1]
    assert broadcast_object_list([own], from_process=1)[0].item() == 1
    batches = list(accelerator.prepare(DataLoader(torch.arange(8, device=device), 2)))
    assert torch.cat(batches).tolist() == [[0, 1, 4, 5], [2, 3, 6, 7]][rank]
    assert {batch.device for batch in batches} == {device}


@cases.on(2, needs_gpus=True)
def test_wait_for_everyone_waits_for_the_device():
    accelerator = Accelerator()
    if accelerator.device.type == "cuda":
        torch.cuda._sleep(10**9)  # Clock cycles.
    accelerator.wait_for_everyone()
    assert torch.accelerator.current_stream().query()
