"""Jobs that go wrong, or only look so. Imports once, then forks the ranks of every scenario at the same time.

The ranks have no launcher, so rank 0 keeps the store. A comment `# here` marks the lines that tests look for.
"""

import gc
import json
import os
import socket
import sys
import threading
import time
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from paceline import Accelerator, FullyShardedDataParallelPlugin
from paceline._internal.core.settings.stalls import recorder_variables
from paceline._internal.runtime.distributed import new_groups
from paceline._internal.runtime.distributed.stores import serve_store
from paceline.parallelism_config import ParallelismConfig, TorchExpertParallelConfig
from paceline.utils import broadcast

SCENARIOS = {}


def scenario(ranks=2, **environment):
    return lambda function: SCENARIOS.setdefault(function.__name__, (function, ranks, environment))[0]


def until_reported():
    """Stands for slow work: it lasts until a rank's log has a report."""
    while not any("has waited" in log.read_text() for log in Path().glob("*.log")):
        time.sleep(0.2)


def training(accelerator):
    model = torch.nn.Linear(2, 2)
    return accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))[0]


@scenario(ranks=3, PACELINE_STALL_TIMEOUT="8")
def sleeps():
    accelerator = Accelerator()
    if accelerator.process_index == 1:
        until_reported()  # here: sleeps
    assert accelerator.gather(torch.ones(1)).sum() == 3  # here: gathers


@scenario(PACELINE_STALL_TIMEOUT="8")
def sleeps_before_ddp_backward():
    accelerator = Accelerator()
    loss = training(accelerator)(torch.ones(2)).sum()
    if accelerator.process_index == 0:
        until_reported()
    accelerator.backward(loss)  # here: ddp


@scenario(PACELINE_STALL_TIMEOUT="8", PACELINE_END_ON_STALL="1")
def hangs_before_fsdp_backward():
    os.environ.update(recorder_variables())  # As the launcher does.
    dist.init_process_group("gloo")
    loss = fully_shard(torch.nn.Linear(2, 2))(torch.ones(2)).sum()
    accelerator = Accelerator()
    if accelerator.process_index == 1:
        time.sleep(600)  # here: hangs
    loss.backward()  # here: fsdp


@scenario(PACELINE_STALL_TIMEOUT="8")
def sleeps_before_its_experts():
    class Experts(torch.nn.Linear):
        def forward(self, tokens, indices, weights):
            return tokens * self.weight[indices[:, 0]] * weights

    class Mixture(torch.nn.Module):
        def forward(self, tokens):
            if accelerator.process_index == 1:
                until_reported()  # here: before the experts
            return self.experts(tokens, torch.ones(1, 1).long(), torch.ones(1, 1))

    layout = ParallelismConfig(ep_size=2, ep_handler=TorchExpertParallelConfig(["experts"]))
    accelerator = Accelerator(parallelism_config=layout)
    model = Mixture()
    model.experts = Experts(2, 2)
    accelerator.prepare(model)(torch.ones(1, 2))


@scenario()
def different_collectives():
    accelerator = Accelerator()
    if accelerator.is_main_process:
        accelerator.reduce(torch.ones(1))  # here: reduces
    accelerator.wait_for_everyone()  # here: skipped the reduce


@scenario(PACELINE_SEPARATE_HOST_GROUP="0")
def reduces_while_another_checks_the_trigger():
    """In one group, both are an all-reduce of one integer, so they pair up."""
    accelerator = Accelerator()
    if accelerator.is_main_process:
        accelerator.check_trigger()
    else:
        accelerator.reduce(torch.tensor(1), "sum")


def epoch_with_a_batch_fewer(accelerator):
    model = training(accelerator)
    for _ in range(4 - accelerator.process_index):
        accelerator.backward(model(torch.ones(2)).sum())  # here: extra step


@scenario()
def batch_fewer():
    accelerator = Accelerator()
    epoch_with_a_batch_fewer(accelerator)
    accelerator.wait_for_everyone()  # here: after the epoch


@scenario(PACELINE_SEPARATE_HOST_GROUP="0")
def batch_fewer_in_one_group():
    batch_fewer()


@scenario(ranks=3)
def batch_fewer_under_fsdp():
    accelerator = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin())
    model = training(accelerator)
    for _ in range(3 - accelerator.is_last_process):
        accelerator.backward(model(torch.ones(2)).sum())
    accelerator.wait_for_everyone()


@scenario()
def reduces_on_the_device_while_another_checks_the_trigger():
    reduces_while_another_checks_the_trigger()


@scenario(PACELINE_STALL_TIMEOUT="8", PACELINE_END_ON_STALL="1")
def both_receive():
    rank = Accelerator().process_index
    dist.irecv(torch.ones(1), 0).wait() if rank else dist.recv(torch.ones(1), 1)  # here: receives


@scenario(PACELINE_STALL_TIMEOUT="8", PACELINE_END_ON_STALL="1")
def hangs_while_connecting():
    if os.environ["RANK"] == "1":
        dist.distributed_c10d.new_group = lambda *args, **kwargs: time.sleep(600)  # here: cannot connect
    new_groups.CONNECT_SECONDS = 600
    Accelerator()


@scenario(PACELINE_STALL_TIMEOUT="5", PACELINE_END_ON_STALL="1")
def works_on_beside_an_asynchronous_collective():
    accelerator, layer, end = Accelerator(), torch.nn.Linear(2, 2), time.monotonic() + 12
    work = dist.all_reduce(torch.ones(1), async_op=True) if accelerator.is_main_process else None
    while time.monotonic() < end - 7:
        layer(torch.ones(2))
        time.sleep(0.05)
    time.sleep(7)
    work.wait() if work else dist.all_reduce(torch.ones(1))


@scenario()
def enters_two_groups_in_another_order():
    """That is legal if the first collective is asynchronous. In between, rank 0 is in a long call of torch's."""
    rank, other = Accelerator().process_index, dist.new_group()
    work = dist.all_reduce(torch.ones(1), async_op=True) if rank == 0 else dist.barrier(other)
    if rank == 0:
        reading, writing = os.pipe()
        threading.Timer(8, os.fdopen(reading, "rb").read).start()
        with os.fdopen(writing, "wb") as pipe:
            torch.save(torch.ones(2**16), pipe)
        dist.barrier(other)
    work.wait() if work else dist.all_reduce(torch.ones(1))


@scenario()
def batch_fewer_and_exits():
    epoch_with_a_batch_fewer(Accelerator())


@scenario()
def main_rank_skips_a_gather_and_exits():
    accelerator = Accelerator()
    if not accelerator.is_main_process:
        accelerator.gather(torch.ones(1))  # here: alone


@scenario()
def exits_with_its_sockets_open():
    """As with NCCL, which does not notice that a peer is gone."""
    accelerator = Accelerator()
    if accelerator.is_main_process:
        accelerator.wait_for_everyone()
    elif os.fork() == 0:
        while not Path("0.code").exists():
            time.sleep(0.2)
        os._exit(0)
    else:
        from paceline._internal.runtime.watchdog.watchdog import stop_watchdog

        stop_watchdog()
        os._exit(0)


@scenario()
def skips_a_gather_in_evaluation():
    accelerator = Accelerator()
    for step, batch in enumerate(accelerator.prepare(torch.utils.data.DataLoader(range(8)))):
        if (step, accelerator.process_index) != (1, 1):
            accelerator.gather_for_metrics(batch)


@scenario(ranks=3)
def finishes_early():
    """Rank 0 takes the store with it. The others go on among themselves, and one keeps the other waiting."""
    accelerator = Accelerator()
    pair = dist.new_group([1, 2])
    broadcast(torch.ones(1))
    if not accelerator.is_main_process:
        time.sleep(6 * (accelerator.process_index - 1))
        dist.barrier(pair)


@scenario(PACELINE_STALL_TIMEOUT="8", PACELINE_END_ON_STALL="1")
def waits_in_the_background():
    dist.init_process_group("gloo")
    channel = dist.new_group()
    accelerator = Accelerator()
    saver = threading.Thread(target=lambda: (time.sleep(13 * accelerator.process_index), dist.barrier(channel)))
    saver.start()
    saver.join()


@scenario(PACELINE_STALL_TIMEOUT="10", PACELINE_END_ON_STALL="1")
def trains_while_a_save_waits_in_the_background():
    """Rank 0 is nearly always inside a collective, as with NCCL, but never for long."""
    dist.init_process_group("gloo")
    channel = dist.new_group()
    accelerator = Accelerator()
    dist.barrier()
    saver = threading.Thread(target=lambda: (time.sleep(16 * accelerator.process_index), dist.barrier(channel)))
    saver.start()
    while True:
        time.sleep(0.3 * accelerator.process_index)
        dist.all_reduce(is_saving := torch.tensor(int(saver.is_alive())))
        if not is_saving:
            break


@scenario(ranks=4)
def sends_and_subgroups():
    """Ranks wait in different calls at once, and rank 0 works on when the others have exited."""
    rank = Accelerator().process_index
    pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    time.sleep(5 * (rank == 2))
    if rank == 1:
        dist.recv(torch.ones(1), 2)
    if rank in (1, 2):
        dist.send(torch.ones(1), rank - 1)
    if rank == 0:
        dist.recv(torch.ones(1), 1)
    broadcast(torch.ones(1))
    time.sleep(5 * (rank % 2))
    dist.barrier(pairs[0]) if rank < 2 else dist.all_reduce(torch.ones(1), group=pairs[1])
    time.sleep(4 * (rank == 0))


@scenario(ranks=3, WORLD_SIZE="2", TORCHELASTIC_USE_AGENT_STORE="True", LOCAL_WORLD_SIZE="1")
def restarts_on_the_store_of_a_failed_attempt():
    """As under torchrun on two machines. The third process is the agent, which keeps the store."""
    is_agent = os.environ["RANK"] == "2"
    if is_agent:
        agents_store = serve_store("127.0.0.1", int(os.environ["MASTER_PORT"]))  # noqa: F841
    for attempt in (different_collectives, waits_a_while):
        if not is_agent:
            if (pid := os.fork()) == 0:
                return attempt()
            print(attempt.__name__, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
            Path(f"{attempt.__name__}.{os.environ['RANK']}").touch()
        while len(list(Path().glob(f"{attempt.__name__}.*"))) < 2:
            time.sleep(0.2)


def waits_a_while():
    accelerator = Accelerator()
    time.sleep(5 * accelerator.process_index)
    accelerator.wait_for_everyone()


@scenario()
def recovers_from_errors_and_joins_again():
    accelerator = Accelerator()
    try:
        (accelerator.wait_for_everyone if accelerator.is_main_process else lambda: accelerator.gather(torch.ones(1)))()
    except RuntimeError:
        time.sleep(5 * accelerator.process_index)
        accelerator.wait_for_everyone()
    accelerator.end_training()
    assert Accelerator().reduce(torch.ones(1), "sum") == 2


@scenario()
def store_calls():
    callers = set()

    def note(frame, event, function):
        if event == "call" and frame.f_code.co_filename.endswith("store_protocol.py"):
            callers.add(threading.current_thread().name)

    threading.setprofile(note)
    sys.setprofile(note)
    accelerator = Accelerator()
    accelerator.backward(training(accelerator)(torch.ones(2)).sum())
    accelerator.wait_for_everyone()
    accelerator.end_training()
    accelerator.state.destroy_process_group()
    assert callers == {"paceline-watchdog"}, callers


def reserve_port():
    """While this socket is bound, the system gives the port to no other scenario, yet a store can listen on it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port = holder.getsockname()[1]
    if sys.platform == "linux":
        holder.detach()
    return port


def fork_ranks(folder, names):
    """Returns a scenario's function in each rank, and nothing in the parent."""
    children = {}
    gc.freeze()  # Spares each rank a second of collecting at its exit.
    for name in names:
        function, ranks, environment = SCENARIOS[name]
        (folder / name).mkdir()
        rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserve_port()), "WORLD_SIZE": str(ranks)}
        for rank in range(ranks):
            if (pid := os.fork()) == 0:
                os.chdir(folder / name)
                os.environ.update(rendezvous | environment, RANK=str(rank), ACCELERATE_USE_CPU="1")
                log = os.open(f"{rank}.log", os.O_WRONLY | os.O_CREAT)
                os.dup2(log, 1), os.dup2(log, 2)
                return function
            children[pid] = folder / name / f"{rank}.code"
    for _ in range(len(children)):
        pid, status = os.wait()
        children[pid].write_text(json.dumps(os.waitstatus_to_exitcode(status)))
    return None


if __name__ == "__main__" and (chosen := fork_ranks(Path(sys.argv[1]), sys.argv[2:] or SCENARIOS)):
    chosen()
