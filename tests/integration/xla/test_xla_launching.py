"""Launching on torch-xla's CPU runtime, and the layout on a TPU, for which only the count of chips is made up."""

import sys

import pytest

from paceline._internal.core.errors import SettingError, UnsupportedError
from paceline._internal.launch.planning import plan_job
from paceline._internal.runtime.environments import tpu as tpu_host
from tests.support.harness import paceline, run

SCRIPT = """
import sys
from accelerate import Accelerator

def train():
    accelerator = Accelerator()
    accelerator.print(accelerator.distributed_type.value, accelerator.num_processes, accelerator.device, sys.argv[1:])

if __name__ == "__main__":
    print("as a script")
"""
NOTEBOOK = """
import torch
from paceline import Accelerator, notebook_launcher

def train():
    accelerator = Accelerator()
    total = accelerator.reduce(torch.ones((), device=accelerator.device))
    return total.device.type, total.item()

assert notebook_launcher(train, num_processes=2) == ("xla", 2)
assert notebook_launcher(train) == ("xla", 1)
try:
    notebook_launcher(train, num_processes=2)
except RuntimeError as error:
    print(error)
"""
# Two devices of one process, as torch-xla has them on the CPU. Its collectives need the threads to arrive apart.
TWO_DEVICES = """
import time, torch, torch_xla
from paceline._internal.core.errors import UsageError
from paceline._internal.runtime import xla
from paceline._internal.runtime.environments.detect import RankInfo

def average(rank):
    tensors = [torch.full((size,), 1.0 + 2 * rank).to(torch_xla.device()) for size in (1, 2)]
    assert xla.links_devices()
    xla.average_over_devices(tensors)
    assert "constrain_layout=true" in torch_xla._XLAC._get_xla_tensors_hlo(tensors)
    time.sleep(3 * rank)
    torch_xla.sync()
    assert [each.tolist() for each in tensors] == [[2], [2, 2]]
    try:
        xla.connect(RankInfo())
    except UsageError as error:
        print(error)

if __name__ == "__main__":
    torch_xla.launch(average)
"""


def test_launch_calls_the_main_training_function_on_every_process(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    flags = ["--tpu", "--num_processes", "2", "--main_training_function", "train"]
    printed = paceline("launch", *flags, tmp_path / "train.py", "-m", "a b").stdout
    assert "XLA 2 xla:0 ['-m', 'a b']\n" in printed and "as a script" not in printed


def test_without_a_function_the_script_runs_and_a_wrong_one_is_an_error(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    assert paceline("launch", "--tpu", "-m", "train", cwd=tmp_path).stdout == "as a script\n"
    failed = paceline("launch", "--tpu", "--main_training_function", "trian", "train.py", cwd=tmp_path, check=False)
    assert failed.returncode and "Did you mean train?" in failed.stderr


def test_notebook_launcher_forks_until_the_notebook_has_used_the_device():
    assert "Restart the kernel" in run(sys.executable, "-c", NOTEBOOK, env={"PACELINE_USE_XLA": "true"}).stdout


def test_xlas_own_collective_averages_and_xlas_own_launcher_is_refused(tmp_path):
    (tmp_path / "two.py").write_text(TWO_DEVICES)
    result = run(sys.executable, tmp_path / "two.py", env={"CPU_NUM_DEVICES": "2"})
    assert result.stdout.count("XLA has connected 2 devices") == 2


def test_the_private_functions_that_claim_a_chip_are_still_there():
    claims = "from paceline._internal.runtime.environments import tpu as m; assert not m.is_running(); "
    claims += "m.claim_chip(0, 1, True); m.claim_chip(0, 1, False); assert m.is_running()"
    run(sys.executable, "-c", claims)


@pytest.fixture
def tpu(monkeypatch, tmp_path):
    """The second host of a pod. torch-xla reads it from these variables, and the runtime is never started."""
    monkeypatch.setattr(tpu_host.load("torch_xla._internal.tpu"), "num_available_chips", lambda: 4)
    variables = {"TPU_SKIP_MDS_QUERY": "1", "PJRT_DEVICE": "TPU", "TPU_ACCELERATOR_TYPE": "v4-16"}
    variables |= {"TPU_WORKER_HOSTNAMES": "127.0.0.1,127.0.0.2", "TPU_WORKER_ID": "1", "HF_HOME": str(tmp_path)}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return lambda **flags: plan_job(flags, __file__, [])


def test_a_pods_layout_is_found_without_flags(tpu):
    job = tpu()
    assert (job.processes, job.rendezvous.max_nodes, job.rendezvous.node_rank, job.rendezvous.address) == (
        4,
        2,
        1,
        "127.0.0.1",
    )
    assert job.environment["PACELINE_USE_XLA"] == "true"
    assert "PACELINE_USE_XLA" not in tpu(cpu=True).environment
    assert tpu(num_processes=1).is_single_process


def test_layouts_that_cannot_work_are_refused(tpu, monkeypatch):
    with pytest.raises(SettingError, match="the 8 chips"):
        tpu(num_processes=2)
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v3-32")
    with pytest.raises(UnsupportedError, match="v4 or later"):
        tpu()
    monkeypatch.delenv("PJRT_DEVICE")
    monkeypatch.delenv("TPU_LIBRARY_PATH", raising=False)
    with pytest.raises(SettingError, match="this node has none"):
        tpu(tpu=True)
