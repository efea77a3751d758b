"""Running a function on CPU ranks that are forked, so that the imports count as no rank's time or memory."""

import os
import socket

import torch.distributed as dist
import torch.multiprocessing


def launch(processes, function, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    torch.multiprocessing.start_processes(_work, (processes, port, function, arguments), processes, start_method="fork")


def _work(rank, processes, port, function, arguments):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(processes))
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=processes)
    function(*arguments)
    dist.barrier()
