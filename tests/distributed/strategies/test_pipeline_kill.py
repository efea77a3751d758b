"""A pipeline that stalls is reported with its line. Killed there, it resumes under FSDP."""

import sys

import pytest
import torch

from tests.support.harness import run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_home")]

SCRIPT = """
import os, pathlib, signal, sys, time
import torch
from torch import nn
from paceline import Accelerator

def stall(*_):
    if sys.argv[1] == "stalls" and steps == 4:
        while "in stall" not in pathlib.Path("log").read_text():
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)

torch.manual_seed(0)
model, steps = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4))), 0
model[3].register_forward_pre_hook(stall)
loader = torch.utils.data.DataLoader(torch.randn(48, 4), 4)
folder = "unbroken" if sys.argv[1] == "unbroken" else "run"
accelerator = Accelerator(global_batch_size=8, project_dir=folder, checkpoint_every=3)
model = accelerator.prepare_model(model, loss_fn=nn.MSELoss())
optimizer, loader = accelerator.prepare(torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3), loader)
accelerator.print("from step", accelerator.resume().step)
for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(batch, labels=batch.flip(1)).loss)
        optimizer.step()
        optimizer.zero_grad()
    steps += accelerator.sync_gradients
accelerator.save(accelerator.get_state_dict(model), f"{sys.argv[1]}.pt")
"""


def test_a_stalled_pipeline_is_reported_and_resumes_under_fsdp(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    launch = sys.executable, "-m", "paceline", "launch", "--cpu", "--num_processes", 2
    flags = "--parallelism_config_pp_size", 2, "--parallelism_config_pp_split_points", 3, "--stall_timeout", 8
    options = {"cwd": tmp_path, "timeout": 300}
    killed = run("sh", "-c", '"$@" > log 2>&1', "sh", *launch, *flags, "train.py", "stalls", check=False, **options)
    log = (tmp_path / "log").read_text()
    assert killed.returncode and "Rank 1: busy" in log and "Rank 0: waiting" in log, log
    assert "from step 3" in run(*launch, "--use_fsdp", "train.py", "resumed", **options).stdout
    run(sys.executable, "train.py", "unbroken", env={"ACCELERATE_USE_CPU": "1"}, **options)
    resumed, unbroken = (torch.load(tmp_path / f"{name}.pt") for name in ("resumed", "unbroken"))
    torch.testing.assert_close(resumed, unbroken, atol=1e-5, rtol=0)
