"""The order of calls around a copy on a side stream. The streams are doubles, and the meta device plays the GPU."""

import contextlib
import pickle
from collections import UserDict
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from paceline import Accelerator
from paceline._internal.data import device_prefetch
from tests.support.harness import Cases

cases = Cases(__file__)


@contextlib.contextmanager
def recorded_events():
    events = []

    def record_event():
        events.append(f"copied {events.count('on the side')}")
        return events[-1]

    side = SimpleNamespace(record_event=record_event)
    main = SimpleNamespace(wait_event=lambda event: events.append(f"wait until {event}"))
    module = SimpleNamespace(
        stream=lambda stream: contextlib.nullcontext(events.append("on the side")), current_stream=lambda device: main
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device_prefetch, "_DEVICES_WITH_STREAMS", ("meta",))
        patch.setattr(device_prefetch, "_side_stream", lambda device: side)
        patch.setattr(torch, "get_device_module", lambda device: module)
        patch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: events.append(("held", stream is main)))
        yield events


def batches_of(items, **options):
    accelerator = Accelerator(**options)
    accelerator.device = torch.device("meta")
    return accelerator.prepare(DataLoader(items, None, collate_fn=lambda item: item))


@cases.on(1)
def test_the_next_batch_is_on_its_way_before_the_step_and_awaited_after_it():
    with recorded_events() as events:
        for batch in batches_of([{"x": [torch.ones(2)], "name": "text"}] * 3):
            assert batch["x"][0].is_meta and batch["name"] == "text"
            events.append("step")
    assert events == [
        *("on the side", "copied 1", "step"),
        *("on the side", "copied 2", "wait until copied 1", ("held", True), "step"),
        *("wait until copied 2", ("held", True), "step"),
    ]


@cases.on(1)
def test_a_batch_that_may_hide_tensors_is_copied_the_plain_way():
    class Graph:
        def to(self, device, non_blocking):
            return torch.ones(1, device=device)

    class Record(UserDict, Graph):
        pass

    with recorded_events() as events:
        for item in (Graph(), Record(x=torch.ones(1)), torch.ones(1, requires_grad=True), torch.ones(1, device="meta")):
            assert [batch[0].is_meta for batch in batches_of([[item]] * 2)] == [True, True]
        assert [batch.is_meta for batch in batches_of([torch.ones(1)] * 2, fast_path=False)] == [True, True]
    assert not events


@cases.on(1)
def test_the_copy_follows_the_loaders_device():
    loader = pickle.loads(pickle.dumps(Accelerator().prepare(DataLoader(torch.ones(3), 1))))
    for device in ("meta", torch.device("cpu"), None):
        loader.device = device
        with recorded_events() as events:
            assert [batch.device.type for batch in loader] == [str(device or "cpu")] * 3
        assert bool(events) == (device == "meta")
