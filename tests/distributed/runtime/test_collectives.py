"""Collectives and process helpers."""

import dataclasses
import gc
import itertools
import logging
import time
import tracemalloc
import weakref

import pytest
import torch
from datasets import Dataset

from paceline import Accelerator, CollectiveError, PartialState, SettingError, utils
from paceline._internal.runtime import process
from paceline._internal.runtime.batch_size_finder.oom_vote import Attempt
from paceline.logging import get_logger
from tests.support.harness import Cases

cases = Cases(__file__)


@cases.on(2)
def test_gather_joins_ragged_tensors_of_any_dtype():
    rank = PartialState().process_index
    for dtype in (torch.float32, torch.bfloat16, torch.bool, torch.int16, torch.cfloat):
        result = utils.gather({"a": [torch.full((3, 2 + rank), rank, dtype=dtype).T], "none": None})
        assert torch.equal(result["a"][0], torch.tensor([0, 0, 1, 1, 1], dtype=dtype)[:, None].expand(5, 3))
    assert utils.gather(torch.tensor(rank)).tolist() == [0, 1]
    assert utils.gather(torch.ones(1, 2, dtype=torch.long) if rank else torch.tensor([])).tolist() == [[1, 1]]


@cases.on(2, 3)
def test_what_is_gathered_does_not_depend_on_how_it_travels():
    """Small values share a message with their description. Each process may be on either side of a limit."""
    accelerator = Accelerator()
    ranks = range(accelerator.num_processes)
    for lengths in itertools.product((0, 1, 2040, 4096, 4097), repeat=2):
        parts = [torch.arange(float(lengths[rank > 0])) + rank for rank in ranks]
        own = parts[accelerator.process_index]
        for gather in (accelerator.gather, accelerator.gather_for_metrics):
            assert torch.equal(gather(own.clone().requires_grad_()), torch.cat(parts))
            assert torch.equal(gather((own * 1j).conj()), torch.cat(parts) * -1j)
    for length in range(16384 // len(ranks) - 80, 16384 // len(ranks)):
        texts = ["\0" * (length + rank) for rank in ranks]
        assert utils.gather_object([texts[accelerator.process_index]]) == texts


@cases.on(2)
def test_a_gathered_tensor_and_the_result_can_still_be_resized():
    own = torch.ones(2)
    joined = Accelerator().gather(own)
    assert len(own.resize_(100)) == len(joined.resize_(100)) == 100


@cases.on(2)
def test_a_large_object_is_not_copied_again_for_each_process():
    items = [bytes(10**6 * PartialState().process_index)]
    tracemalloc.start()
    try:
        assert list(map(len, utils.gather_object(items))) == [0, 10**6]
        assert tracemalloc.get_traced_memory()[1] < 3 * 10**6
    finally:
        time.sleep(0.5)  # Python 3.11 crashes if tracing stops while one of gloo's threads is entering it.
        tracemalloc.stop()


@cases.on(2)
def test_bookkeeping_stays_off_the_device_where_one_channel_carries_both():
    """As under gloo or MPI with GPUs. The meta device plays the GPU, and would lose what is put on it."""
    world = process.current().world
    group = dataclasses.replace(world, device=torch.device("meta"), cpu_group=world.device_group)
    assert group.all_gather_object("ranks", group.rank) == [0, 1]
    voters = group.of(*[torch.distributed.new_group()] * 2, group.device)
    assert Attempt(voters, lambda error: False, "").run(lambda: "voted") == "voted"


@cases.on(2)
def test_gathering_small_results_takes_one_collective():
    accelerator, model = Accelerator(), torch.nn.Linear(4, 4)
    with torch.profiler.profile() as profile:
        accelerator.gather_for_metrics({"logits": model(torch.ones(16, 4)), "labels": torch.ones(16)})
    assert sum(event.name.startswith("c10d::") for event in profile.events()) == 1


@cases.on(2)
def test_gather_refuses_what_does_not_fit_on_every_process():
    rank = PartialState().process_index
    with pytest.raises(CollectiveError, match=r"\(2, 3\).* on rank 0; shape \(3, 2\).* on rank 1"):
        utils.gather(torch.ones(2 + rank, 3 - rank))
    with pytest.raises(CollectiveError, match=r"float32 on rank 0; .*int32 on rank 1"):
        utils.gather(torch.ones(2, dtype=torch.int32 if rank else torch.float32))
    with pytest.raises(CollectiveError, match="different structures"):
        utils.gather([torch.ones(1)] * (rank + 1))
    with pytest.raises(TypeError, match="gather_for_metrics"):
        utils.gather("text")
    with utils.patch_environment(accelerate_debug_mode=1), pytest.raises(CollectiveError, match="Cannot reduce"):
        utils.reduce(torch.ones(rank + 1))


@cases.on(1, 2)
def test_reduce_broadcast_pad_and_objects():
    accelerator = Accelerator()
    rank, size = accelerator.process_index, accelerator.num_processes
    value, total = torch.tensor([rank + 1]), size * (size + 1) / 2
    assert accelerator.reduce(value) == total and utils.reduce({"a": value})["a"] == total / size
    assert accelerator.reduce(value, "max", scale=0.5) == size / 2 and accelerator.reduce(value, "none") == rank + 1
    assert value == rank + 1
    strided = torch.full((2, 3), rank).T
    assert accelerator.broadcast(strided, size - 1) is strided and (strided == size - 1).all()
    padded = accelerator.pad_across_processes(torch.ones(2, rank + 1), dim=-1, pad_index=9, pad_first=True)
    assert padded.tolist() == [[9] * (size - rank - 1) + [1] * (rank + 1)] * 2
    assert utils.gather_object([rank, "x"]) == [0, "x", 1, "x"][: 2 * size]
    assert utils.gather_object({"rank": rank}) == [{"rank": each} for each in range(size)]
    objects = [rank] * (rank + 1)
    assert utils.broadcast_object_list(objects, size - 1) is objects and objects == [size - 1] * size
    with pytest.raises(SettingError, match="sum, mean"):
        accelerator.reduce(value, "avg")
    with pytest.raises(SettingError, match="numbered"):
        utils.broadcast(value, size)


@cases.on(2)
def test_who_runs_what_and_when(folder):
    for roles in (Accelerator(), PartialState()):
        rank = roles.process_index
        decorators = [roles.on_main_process, roles.on_local_main_process(), roles.on_last_process]
        decorators += [roles.on_process(process_index=1), roles.on_local_process(local_process_index=1)]
        assert [bool(decorate(lambda: True)()) for decorate in decorators] == [not rank] * 2 + [bool(rank)] * 3
        for first in (roles.main_process_first, roles.local_main_process_first):
            file = folder / f"{type(roles).__name__}-{first.__name__}"
            with first():
                time.sleep(0.1 * (1 - rank))
                assert file.exists() == bool(rank)
                file.touch()
    accelerator = Accelerator()
    if rank:
        accelerator.set_trigger()
    assert [accelerator.check_trigger(), accelerator.check_trigger()] == [True, False]


@cases.on(2)
def test_splitting_between_processes():
    state = PartialState()

    def split(inputs, pad=False):
        with state.split_between_processes(inputs, apply_padding=pad) as part:
            return utils.gather_object([utils.listify(part)])

    assert split([1, 2, 3]) == [[1, 2], [3]] and split((1, 2, 3), pad=True) == [(1, 2), (3, 3)]
    assert split([1]) == [[1], []] and split([], pad=True) == [[], []]
    inputs = {"a": torch.arange(3), "b": list("xyz")}
    assert split(inputs, pad=True) == [{"a": [0, 1], "b": ["x", "y"]}, {"a": [2, 2], "b": ["z", "z"]}]
    assert len(inputs["b"]) == 3
    assert [list(part["x"]) for part in split(Dataset.from_dict({"x": [1, 2, 3]}), pad=True)] == [[1, 2], [3, 3]]
    with pytest.raises(SettingError, match="differ in length"):
        split({"a": [1], "b": [1, 2]})


@cases.on(2)
def test_seeding_and_synchronising():
    def draws(generator=None):
        return len(set(utils.gather_object([torch.rand(1, generator=generator).item()])))

    utils.set_seed(0)
    assert draws() == 1
    utils.set_seed(0, device_specific=True)
    generator = torch.Generator().manual_seed(PartialState().process_index)
    assert draws() == draws(generator) == 2
    utils.synchronize_rng_states(["torch", utils.RNGType.GENERATOR], generator)
    assert draws() == draws(generator) == 1
    with pytest.raises(SettingError, match="only these generators"):
        utils.synchronize_rng_state("nowhere")


@cases.on(2)
def test_loggers_and_progress_bars_speak_once(folder):
    rank, file = PartialState().process_index, folder / "log"
    logger = get_logger("toy", log_level="info")
    logger.logger.addHandler(logging.FileHandler(file))
    logger.info("main %d", rank)
    logger.warning_once("again")
    logger.warning_once("again")
    logger.info("turn %d", rank, main_process_only=False, in_order=True)
    assert file.read_text().splitlines() == ["main 0", "again", "turn 0", "turn 1"]
    assert utils.tqdm(range(2)).disable == bool(rank)
    assert not utils.tqdm(range(2), main_process_only=False).disable


@cases.on(2)
def test_the_watchdog_keeps_no_tensor_alive_after_a_long_wait():
    def wait_with(tensor):
        time.sleep(1.7 * PartialState().process_index)
        torch.distributed.barrier()
        return weakref.ref(tensor)

    gc.freeze()  # A slow collection would give the watchdog time to move on.
    held = wait_with(torch.ones(1))
    utils.release_memory()
    gc.unfreeze()
    assert held() is None
