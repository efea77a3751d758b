"""train.py FOLDER [KILLS]: a run that can be resumed. It writes its weights to FOLDER/weights.pt.

Before step N it waits for as long as FOLDER/hold-N exists. At each of the first KILLS odd steps one rank kills itself.
"""

import os
import signal
import socket
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

from paceline import Accelerator

folder, kills = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
accelerator = Accelerator(cpu=True, global_batch_size=4, project_dir=folder, checkpoint_every=2)
torch.manual_seed(0)
model = torch.nn.Linear(3, 1)
loader = DataLoader(TensorDataset(torch.randn(60, 3), torch.randn(60, 1)), batch_size=2, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01), loader)
start = accelerator.resume()
rank, step = accelerator.process_index, start.step
print(f"rank {rank} of {accelerator.num_processes} on {socket.gethostname()} starts at {step}\n", end="", flush=True)
for _ in range(start.epoch, 3):
    for inputs, targets in loader:
        if (folder / f"hold-{step}").exists():
            print(f"holding at {step} as {os.getpid()}\n", end="", flush=True)
        while (folder / f"hold-{step}").exists():
            time.sleep(0.1)
        mark = folder / f"killed-{step}"
        if step % 2 and step // 2 < kills and rank == step // 2 % 2 and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        with accelerator.accumulate(model):
            accelerator.backward(torch.nn.functional.mse_loss(model(inputs), targets))
            optimizer.step()
            optimizer.zero_grad()
        step += accelerator.sync_gradients
if accelerator.is_main_process:
    torch.save(accelerator.unwrap_model(model).state_dict(), folder / "weights.pt")
