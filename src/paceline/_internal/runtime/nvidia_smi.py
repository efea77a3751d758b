"""Questions about NVIDIA GPUs that do not initialise CUDA, so that the process can still fork."""

from __future__ import annotations

import subprocess

from packaging.version import Version

_FIRST_DRIVER_THAT_KNOWS = Version("550.40.07")  # Older ones offer peer-to-peer on cards that lack it.


def _query(field: str) -> list[str]:
    """One value for each GPU."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip().splitlines()


def get_gpu_info() -> tuple[list[str], int]:
    """The names of this node's NVIDIA GPUs, and their number. It needs `nvidia-smi`."""
    names = _query("name")
    return names, len(names)


def get_driver_version() -> str:
    """The version of NVIDIA's driver. It needs `nvidia-smi`."""
    return _query("driver_version")[0]


def check_cuda_p2p_ib_support() -> bool:
    """False for several RTX 40 cards on an old driver, which need `NCCL_P2P_DISABLE=1` and `NCCL_IB_DISABLE=1`."""
    try:
        names, count = get_gpu_info()
        is_affected = count > 1 and any("RTX 40" in name for name in names)
        return not is_affected or Version(get_driver_version()) >= _FIRST_DRIVER_THAT_KNOWS
    except (OSError, ValueError, subprocess.CalledProcessError):
        return True
