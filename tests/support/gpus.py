"""Finding this machine's GPUs, hiding them from the CPU's tests, and giving them to the others.

NCCL refuses two ranks with the same host hash and bus id, and takes the host hash from `NCCL_HOSTID` if that is set.
So where ranks must share a GPU, each plays a node of its own, and their traffic goes over loopback sockets.
"""

import functools
import json
import os
import subprocess
import sys
import time
from typing import NamedTuple

from tests.support import simulated_device
from tests.support.environment import LOOPBACK, SAFE_ENVIRONMENT, rank_variables

_VISIBLE = "CUDA_VISIBLE_DEVICES"  # ROCm reads it too.
# These two hand what one process has found to the processes that it starts.
_VISIBLE_AT_FIRST, _FOUND = "TEST_VISIBLE_GPUS", "TEST_FOUND_GPUS"
_ON_A_GPU = {
    "NVIDIA_TF32_OVERRIDE": "0",  # TF32 keeps 10 bits of a float's 23, and results are compared with the CPU's.
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # Makes cuBLAS repeatable across streams.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # A pool of compilers takes longer to start than these models to compile.
    "NCCL_DEBUG": "WARN",
    "NCCL_SOCKET_IFNAME": LOOPBACK,
    "NCCL_IB_DISABLE": "1",
}
_SHARING = {"NCCL_NET": "Socket", "NCCL_MNNVL_ENABLE": "0", "NCCL_NVLS_ENABLE": "0", "NCCL_RAS_ENABLE": "0"}
_LIST_GPUS = "import torch; [print(torch.cuda.get_device_name(each)) for each in range(torch.cuda.device_count())]"
_TRY_NCCL = """
import torch, torch.distributed as dist
dist.init_process_group("nccl")
for group in (None, dist.new_group()):
    total = torch.ones(2**20, device="cuda")
    dist.all_reduce(total, group=group)
    assert total.eq(2).all()
dist.destroy_process_group()
"""
_SECONDS_FOR_NCCL = 60


class GPUs(NamedTuple):
    names: list
    backend: str = "nccl"
    nccl_failure: str = ""

    def __str__(self):
        if not self.names:
            return "No GPU: the tests run on the CPU."
        if self.backend == simulated_device.BACKEND:
            return "No GPU: the tests run on a simulated device."
        if len(self.names) > 1:
            return f"{len(self.names)} GPUs ({self.names[0]}), one to a rank, over NCCL."
        if self.backend == "nccl":
            return f"One GPU ({self.names[0]}). Two ranks share it over NCCL, each as a node of its own."
        return f"One GPU ({self.names[0]}). Two ranks share it over GLOO, since NCCL failed:\n{self.nccl_failure}"


def hide_gpus():
    """Hides them from this process and its children. It must come before anything asks CUDA for its devices."""
    os.environ.setdefault(_VISIBLE_AT_FIRST, os.environ.get(_VISIBLE, "all"))
    os.environ[_VISIBLE] = ""


def simulate_a_gpu():
    """From now on the tests find the simulated device, and no other."""
    os.environ[simulated_device.LIBRARY] = str(simulated_device.build())
    os.environ[_FOUND] = json.dumps(GPUs([simulated_device.NAME], simulated_device.BACKEND))


def is_simulated():
    return simulated_device.LIBRARY in os.environ


def with_gpus(env, count=None):
    """`env`, changed so that a process chooses a GPU. It sees the first `count` of them, or all."""
    visible = env.get(_VISIBLE_AT_FIRST, env.get(_VISIBLE, "all"))
    if count is not None:
        visible = ",".join(map(str, range(count)) if visible == "all" else visible.split(",")[:count])
    if simulated_device.LIBRARY in env:
        env = env | {"PYTHONPATH": env["PYTHONPATH"] + os.pathsep + os.path.dirname(env[simulated_device.LIBRARY])}
    env = {name: value for name, value in env.items() if name not in (_VISIBLE, "ACCELERATE_USE_CPU", "DS_ACCELERATOR")}
    return env | _ON_A_GPU | ({} if visible == "all" else {_VISIBLE: visible})


def sharing_variables(processes):
    ranks = rank_variables(processes, as_nodes=True)
    return [each | _SHARING | {"NCCL_HOSTID": f"node-{rank}"} for rank, each in enumerate(ranks)]


@functools.cache
def find_gpus():
    """Other processes do the looking, so that this one never touches a GPU."""
    if _FOUND not in os.environ:
        names = _list_gpus()
        failure = _try_sharing_over_nccl() if len(names) == 1 else ""
        os.environ[_FOUND] = json.dumps(GPUs(names, "gloo" if failure else "nccl", failure))
    return GPUs(*json.loads(os.environ[_FOUND]))


def gpu_count():
    return len(find_gpus().names)


def _list_gpus():
    import torch

    env = with_gpus(os.environ | SAFE_ENVIRONMENT)
    if not torch.backends.cuda.is_built() or env.get(_VISIBLE) == "":
        return []
    return subprocess.check_output([sys.executable, "-c", _LIST_GPUS], env=env, text=True, timeout=120).splitlines()


def _try_sharing_over_nccl():
    """Returns what went wrong in plain PyTorch, if anything did."""
    env, deadline = with_gpus(os.environ | SAFE_ENVIRONMENT), time.monotonic() + _SECONDS_FOR_NCCL
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [
        subprocess.Popen([sys.executable, "-c", _TRY_NCCL], env=env | own, **output) for own in sharing_variables(2)
    ]
    failures = []
    for rank in ranks:
        try:
            text = rank.communicate(timeout=max(deadline - time.monotonic(), 1))[0]
        except subprocess.TimeoutExpired:
            rank.kill()
            text = f"{rank.communicate()[0]}It had not finished after {_SECONDS_FOR_NCCL} s."
        if rank.returncode:
            failures.append(text[-1000:] or f"A rank exited with {rank.returncode}.")
    return "\n".join(failures)
