"""A GPU job's gloo group on two hosts. A gloo group that is told its interface plays NCCL, which finds its own."""

import contextlib
import sys

import pytest

from tests.support.launching import background, script

JOB = """
    import os, sys
    import torch, torch.distributed as dist
    from paceline import Accelerator
    from paceline._internal.runtime import process

    if sys.argv[1] != "paceline starts the group":
        os.environ["GLOO_SOCKET_IFNAME"] = "wire"
        dist.init_process_group("gloo")
        del os.environ["GLOO_SOCKET_IFNAME"]
    if interface := sys.argv[2:][int(os.environ["RANK"]) :][:1]:
        os.environ["GLOO_SOCKET_IFNAME"] = interface[0]
    accelerator = Accelerator(cpu=True)
    model = accelerator.prepare(torch.nn.Linear(1, 1))
    accelerator.backward(model(torch.ones(1)).sum())
    accelerator.save_state("saved", blocking=False).result()
    world = process.current().world
    print("groups:", len({world.cpu_group, world.device_group}), accelerator.gather_for_metrics([world.rank]))
"""


@pytest.fixture
def outputs_of(hosts, tmp_path):
    """As on Debian and Ubuntu, each host finds its own name at 127.0.1.1."""

    def outputs(*arguments):
        job = script(tmp_path, JOB)
        with contextlib.ExitStack() as stack:
            launchers = []
            for node in (0, 1):
                table = tmp_path / f"hosts{node}"
                table.write_text(
                    f"127.0.1.1 node{node}\n"
                    + (hosts.folder / "hosts").read_text().replace(f" node{node}\n", " other\n")
                )
                torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 2, "--node_rank", node]
                start = f'mount --bind {table} /etc/hosts && cd {tmp_path} && exec "$@"'
                command = hosts.on(node, "sh", "-c", start, "sh", *torchrun, "--master_addr", "node0", job, *arguments)
                launchers.append(stack.enter_context(background(tmp_path / f"{node}.log", *command)))
            assert [each.finish(180) for each in launchers] == [0, 0], [each.output for each in launchers]
        return [each.output for each in launchers]

    return outputs


@pytest.mark.parametrize("start", ["paceline starts the group", "the script starts the group"])
def test_the_interface_towards_the_other_host_is_chosen(outputs_of, start):
    assert all("groups: 2 [0, 1]" in output for output in outputs_of(start))


@pytest.mark.parametrize("interfaces", [("lo", "lo"), ("wire", "missing")])
def test_all_fall_back_together_if_one_cannot_connect(outputs_of, interfaces):
    """Each time, one rank fails at once while the other waits for it."""
    outputs = outputs_of("the script starts the group", *interfaces)
    assert all("groups: 1 [0, 1]" in output and "has waited" not in output for output in outputs), outputs
    assert "could not connect over gloo" in outputs[0] and "GLOO_SOCKET_IFNAME" in outputs[0]
