"""The process groups that Paceline makes: their timeouts, their descriptors, and a connection that fails."""

import contextlib
import os
import resource
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

from paceline import Accelerator, FullyShardedDataParallelPlugin, InitProcessGroupKwargs, ParallelismConfig, utils
from paceline._internal.checkpoint.async_save import background_group
from paceline._internal.core.torch_private.distributed import collective_counts, get_timeout
from paceline._internal.runtime import process
from paceline._internal.runtime.distributed import new_groups
from tests.support.harness import Cases, paceline
from tests.support.launching import TWO, script

cases = Cases(__file__, timeout=120)


def start_afresh():
    if dist.is_initialized():
        utils.wait_for_everyone()
        process.destroy()


def accelerator_with(seconds, **options):
    return Accelerator(kwargs_handlers=[InitProcessGroupKwargs(timeout=timedelta(seconds=seconds))], **options)


@cases.on(4)
def test_the_timeout_reaches_every_group_and_a_mesh_starts_no_device_collective():
    start_afresh()
    layout = ParallelismConfig(dp_shard_size=2, cp_size=2)
    accelerator_with(777)
    world = process.current().world
    before = collective_counts()
    assert Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(), parallelism_config=layout).torch_device_mesh
    background_group(world)
    groups = dist.distributed_c10d._world.pg_names
    assert len(groups) > 6 and {get_timeout(each).total_seconds() for each in groups} == {777}
    # NCCL opens a communicator, with its buffers, at a group's first collective.
    used = {name for name, count in collective_counts().items() if count != before.get(name, 0)}
    assert used == {world.cpu_group.group_name}
    accelerator_with(888)
    assert {get_timeout(each).total_seconds() for each in groups} == {888}


@cases.on(2)
def test_ddp_uses_the_devices_group_as_it_does_on_gpus():
    model = Accelerator().prepare(torch.nn.Linear(1, 1))
    assert model.process_group is dist.group.WORLD is not process.current().world.cpu_group


@cases.on(2)
def test_a_wait_may_last_longer_than_connecting_may():
    start_afresh()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(new_groups, "CONNECT_SECONDS", 2)
        accelerator = Accelerator()
    world = process.current().world
    assert world.cpu_group is not world.device_group
    time.sleep(3 * accelerator.process_index)
    assert world.all_reduce(torch.ones(10**7))[-1] == 2


@cases.on(2)
def test_the_limit_on_descriptors_is_raised_for_the_sockets():
    Accelerator()
    usual, files = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 20, usual[1]))
    try:
        with contextlib.suppress(OSError):
            while True:
                files.append(os.open(os.devnull, os.O_RDONLY))
        os.close(files.pop())
        assert new_groups.another_cpu_group(process.current().world) is not None
        new_groups.allow_descriptors(1000)
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= min(psutil.Process().num_fds() + 1000, usual[1])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)
        for file in files:
            os.close(file)


def test_a_job_starts_without_libuv(tmp_path):
    """torch for Windows lacks it. Here the stores refuse it as they do there."""
    refuse = """
        import torch.distributed as dist

        real = dist.TCPStore.__init__

        def without_libuv(self, *args, use_libuv=True, **kwargs):
            assert not use_libuv, "PyTorch was built without libuv support"
            real(self, *args, use_libuv=False, **kwargs)

        dist.TCPStore.__init__ = without_libuv
    """
    script(tmp_path, refuse).rename(tmp_path / "sitecustomize.py")
    job = script(tmp_path, "from paceline import *; Accelerator().print(gather_object(['rank']))")
    env = {"USE_LIBUV": "0", "PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}"}
    assert paceline(*TWO, job, env=env).stdout.endswith("['rank', 'rank']\n")
