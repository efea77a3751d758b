"""`find_executable_batch_size` when memory runs out on one process while the others go on to a collective."""

import contextlib
import gc
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from paceline import (
    Accelerator,
    DDPCommunicationHookType,
    DistributedDataParallelKwargs,
    FullyShardedDataParallelPlugin,
    ParallelismConfig,
)
from paceline._internal.core.errors import CollectiveError, UsageError
from paceline._internal.core.torch_private import dispatcher
from paceline._internal.core.torch_private.distributed import set_timeout
from paceline._internal.runtime import memory
from paceline._internal.runtime.batch_size_finder import oom_vote, search
from paceline.utils import find_executable_batch_size
from tests.support.harness import Cases
from tests.support.toys import Regression, mlp, regression_loss, weights_of

cases = Cases(__file__, timeout=120)
PLACES = ("loading", "forward", "backward", "step", "end")


def exhaust_memory():
    torch.empty(2**60, dtype=torch.uint8)


def train(batch_size, accelerator, place, tried):
    """Above 8 samples, the last process runs out of memory at `place`, in the second step if that is in the loop."""

    def fail_at(here):
        if here == place and batch_size > 8 and accelerator.is_last_process:
            exhaust_memory()

    def fail_in_backward(layer, inputs, output):
        output.register_hook(lambda _: fail_at("backward"))

    accelerator.free_memory()
    tried.append(batch_size)
    model = mlp()
    fail_at("loading")
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    first_layer = model[0]
    loader = DataLoader(Regression(24 * accelerator.num_processes), batch_size)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for step, batch in enumerate(loader):
        if step == 1:
            fail_at("forward")
            first_layer.register_forward_hook(fail_in_backward)
        accelerator.backward(regression_loss(model, batch))
        if step == 1:
            fail_at("step")
        optimizer.step()
        optimizer.zero_grad()
        accelerator.gather(batch["id"])
    weights = accelerator.get_state_dict(model)
    fail_at("end")
    return weights


def assert_recovers(accelerator, places=PLACES):
    gc.freeze()  # Each attempt collects garbage twice, which is slow with all of torch to look through.
    expected = train(8, accelerator, None, [])
    for place in places:
        tried = []
        weights = find_executable_batch_size(train, 9)(accelerator, place, tried)
        assert tried == [9, 8], place
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)


@cases.on(2)
def test_ddp_trains_as_if_it_had_started_at_the_size_that_fits():
    """With several buckets, so that backward fails between two all-reduces. It also covers the private dispatcher."""
    assert_recovers(Accelerator(kwargs_handlers=[DistributedDataParallelKwargs(bucket_cap_mb=1e-5)]))


@cases.on(2)
def test_collectives_that_callbacks_start():
    options = {"start_powerSGD_iter": 2, "min_compression_rate": 0.1}
    hook = DistributedDataParallelKwargs(comm_hook=DDPCommunicationHookType.POWER_SGD, comm_state_option=options)
    assert_recovers(Accelerator(kwargs_handlers=[hook]), ["backward"])


@cases.on(2)
def test_fsdp():
    plugin = FullyShardedDataParallelPlugin(auto_wrap_policy="size_based_wrap", min_num_params=1)
    assert_recovers(Accelerator(fsdp_plugin=plugin))


@cases.on(4)
def test_hsdp():
    layout = ParallelismConfig(dp_replicate_size=2, dp_shard_size=2)
    accelerator = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(), parallelism_config=layout)
    assert_recovers(accelerator, ["forward", "backward"])


@cases.on(4)
def test_a_sharded_model_prepared_outside_is_refused_if_its_copies_have_drifted():
    def search(copies):
        layout = ParallelismConfig(dp_replicate_size=copies, dp_shard_size=4 // copies)
        accelerator = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(), parallelism_config=layout)
        model = accelerator.prepare(mlp())

        def step(batch_size):
            optimizer = torch.optim.AdamW(model.parameters(), 0.1)
            optimizer.zero_grad()
            accelerator.backward(model(torch.ones(3)).sum())
            if batch_size == 2 and accelerator.is_main_process:
                exhaust_memory()
            optimizer.step()
            return batch_size

        return find_executable_batch_size(step, 2)()

    assert search(copies=1) == 1
    with pytest.raises(UsageError, match=r"Rank 0 ran out of memory at batch size 2.*prepare the model inside"):
        search(copies=2)


@cases.on(4)
def test_groups_may_make_different_numbers_of_calls():
    rank = Accelerator().process_index
    pair, _ = dist.new_subgroups(2)

    @find_executable_batch_size(starting_batch_size=3)
    def add_up(batch_size):
        total = torch.ones(1)
        for call in range(2 if rank < 2 else 5):
            if (rank, call, batch_size) == (3, 4, 3):
                exhaust_memory()
            dist.all_reduce(total, group=pair)
        return batch_size, total.item()

    assert add_up() == (2, 4 if rank < 2 else 32)


@cases.on(2)
def test_a_finally_block_does_not_meet_another_collective():
    accelerator = Accelerator()

    @find_executable_batch_size(starting_batch_size=2)
    def add_up(batch_size):
        try:
            if batch_size == 2 and accelerator.is_main_process:
                exhaust_memory()
            return accelerator.reduce(torch.full((3,), batch_size), "sum").tolist()
        finally:
            accelerator.wait_for_everyone()

    assert add_up() == [2, 2, 2]


@cases.on(2)
def test_an_optimizer_that_stepped_on_some_processes_only_is_refused():
    accelerator, model = Accelerator(), mlp()
    optimizer = torch.optim.AdamW(model.parameters())

    @find_executable_batch_size(starting_batch_size=2)
    def step(batch_size):
        model(torch.ones(3)).backward()
        optimizer.step()
        if batch_size == 2 and accelerator.is_last_process:
            exhaust_memory()
        optimizer.step()

    with pytest.raises(UsageError, match=r"Rank 1 ran out of memory at batch size 2.*inside the function"):
        step()


@cases.on(2)
def test_a_model_prepared_outside_keeps_equal_replicas_after_a_step_on_some_processes_only():
    accelerator = Accelerator()
    model = accelerator.prepare(mlp())
    hooks = dict(model._forward_pre_hooks)

    @find_executable_batch_size(starting_batch_size=2)
    def step(batch_size):
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        optimizer.zero_grad()
        model(torch.ones(3)).backward()
        if batch_size == 2 and accelerator.is_main_process:
            exhaust_memory()
        optimizer.step()
        return accelerator.gather(weights_of(model)[None])

    first, second = step()
    assert torch.equal(first, second) and model._forward_pre_hooks == hooks


def train_past_the_votes(batch_size, accelerator, fail):
    """Returns how many all-gathers a late step makes. DDP makes none, so they are votes."""
    model = mlp()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01))
    for step in range(oom_vote.GUARDED_STEPS + 3):
        with torch.profiler.profile() if step == oom_vote.GUARDED_STEPS + 2 else contextlib.nullcontext() as profile:
            accelerator.backward(model(torch.ones(3)).sum())
            optimizer.step()
        assert dispatcher.has_python_kernels() == (step < oom_vote.GUARDED_STEPS)
    fail(batch_size)
    return batch_size, sum("allgather" in event.name for event in profile.events())


@cases.on(2)
def test_the_votes_end_after_a_few_steps_and_a_later_failure_on_all_is_tried_again():
    def fail(batch_size):
        return batch_size == 2 and exhaust_memory()

    assert find_executable_batch_size(train_past_the_votes, 2)(Accelerator(), fail) == (1, 0)
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "BackendSelect")


@cases.on(2)
def test_a_late_failure_that_leaves_a_collective_unmatched_is_not_tried_again():
    accelerator, spare = Accelerator(), dist.new_group()

    def fail(batch_size):
        if accelerator.is_main_process:
            dist.all_reduce(torch.ones(1), group=spare, async_op=True)
        exhaust_memory()

    with pytest.raises(CollectiveError, match=r"Ranks 0-1 ran out of memory at batch size 2.*had fitted for 10 steps"):
        find_executable_batch_size(train_past_the_votes, 2)(accelerator, fail)
    if not accelerator.is_main_process:
        dist.all_reduce(torch.ones(1), group=spare)


@cases.on(2)
def test_searches_share_one_process_group():
    Accelerator()
    counts = []
    for _ in range(3):
        assert find_executable_batch_size(lambda batch_size: batch_size)() == 128
        counts.append(dist.get_pg_count())
    assert len(set(counts)) == 1


@cases.on(2)
def test_a_failure_inside_a_collective_is_an_error_on_all():
    accelerator = Accelerator()
    with search.voting_group() as voters:
        attempt = oom_vote.Attempt(voters, memory.should_reduce_batch_size, "at batch size 2")
    # A double for NCCL, whose collectives allocate memory and return before the others have entered. Gloo's do neither.
    start = exhaust_memory if accelerator.is_last_process else lambda: None
    with pytest.raises(CollectiveError, match=r"Rank 1 ran out of memory at batch size 2.*entered the collective"):
        attempt.run(lambda: attempt._intercept("allreduce_", dist.group.WORLD, start))


@cases.on(2)
def test_a_collective_keeps_its_time_limit():
    rank = Accelerator().process_index
    hasty = dist.new_group(timeout=timedelta(seconds=60))
    set_timeout(hasty, timedelta(seconds=0.2))

    def wait(batch_size):
        time.sleep(1) if rank else dist.barrier(hasty)

    with pytest.raises(RuntimeError, match=r"closed|reset" if rank else "Timed out"):
        find_executable_batch_size(wait)()


@cases.on(2)
def test_after_a_send_only_a_failure_on_all_is_tried_again():
    rank = Accelerator().process_index
    line = dist.new_group()

    def relay(batch_size, failing):
        message = torch.tensor(batch_size * rank)
        for call in range(2):
            if call == 1 and batch_size == 2 and rank in failing:
                exhaust_memory()
            dist.send(message, 0, line) if rank else dist.recv(message, 1, line)
        return message.item()

    assert find_executable_batch_size(relay, 2)([0, 1]) == 1
    if rank == 0:
        with pytest.raises(RuntimeError, match=r"closed|reset"):
            find_executable_batch_size(relay, 2)([1])
        return
    usual, oom_vote.UNGUARDED_WAIT = oom_vote.UNGUARDED_WAIT, timedelta(seconds=0.2)
    with pytest.raises(CollectiveError, match=r"Rank 1 ran out of memory at batch size 2.*sends.*starting_batch_size"):
        find_executable_batch_size(relay, 2)([1])
    oom_vote.UNGUARDED_WAIT = usual
    dist.send(torch.tensor(0), 0, line)
