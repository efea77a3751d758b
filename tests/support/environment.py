"""What every process of the tests is started with."""

import os
import socket
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
# Keeps every library on this machine, and away from the developer's own settings.
SAFE_ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT)]),
    "GLOO_SOCKET_IFNAME": LOOPBACK,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "TPU_SKIP_MDS_QUERY": "1",
    "PJRT_DEVICE": "CPU",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DS_ACCELERATOR": "cpu",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONDONTWRITEBYTECODE": "",  # Or each launch would compile Paceline again.
    "PACELINE_SEPARATE_HOST_GROUP": "1",  # CPU ranks get the two process groups of a GPU job.
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def rank_variables(processes, as_nodes=False):
    """What a launcher would give each rank. With `as_nodes`, each is the only rank of its node."""
    if processes == 1:
        return [{}]
    shared = {"WORLD_SIZE": processes, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    ranks = [shared | {"RANK": rank, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": processes} for rank in range(processes)]
    if as_nodes:
        ranks = [each | {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1} for each in ranks]
    return [{name: str(value) for name, value in each.items()} for each in ranks]
