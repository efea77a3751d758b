"""Running commands on every worker of a TPU pod, through gcloud."""

from __future__ import annotations

import shlex
import shutil
import subprocess

from paceline._internal.core.errors import SettingError, UnsupportedError
from paceline._internal.core.settings import nodes, platforms
from paceline._internal.core.settings.launching import DRY_RUN
from paceline._internal.launch.job import Job
from paceline._internal.launch.remote_settings import forward_settings
from paceline._internal.launch.tpu.planning import refuse_contradictions


def launch_on_pod(job: Job, script: str, arguments: list[str]) -> int:
    """`script` is a path on the workers."""
    refuse_contradictions(job)
    if job[platforms.TPU_VM].value:
        raise UnsupportedError(f"{job[platforms.TPU_VM]} is not supported. {platforms.NO_INSTANCE_GROUPS}")
    variables, flags = forward_settings(job, without=[nodes.NUM_MACHINES])
    assignments = [*(f"{name}={value}" for name, value in variables.items()), *job[platforms.TPU_ENV].value]
    words = [*["sudo"] * job[platforms.TPU_USE_SUDO].value, "env", *assignments]
    words += ["python3", "-m", "paceline", "launch", "--tpu", "--no_tpu_cluster", *flags, script, *arguments]
    name, zone = job[platforms.TPU_NAME].value, job[platforms.TPU_ZONE].value
    return run_on_workers(name, zone, shlex.join(words), only_show=job[DRY_RUN].value)


def run_on_workers(name: str | None, zone: str | None, shell_text: str, only_show: bool, alpha: bool = False) -> int:
    """Returns gcloud's exit code. Only the workers' shell reads `shell_text`."""
    if not name or name.startswith("-"):
        raise SettingError("The TPU's name is missing. Pass --tpu_name, or write tpu_name in the config file.")
    words = [*["alpha"] * alpha, "compute", "tpus", "tpu-vm", "ssh", name, *[f"--zone={zone}"] * bool(zone)]
    words += ["--worker=all", f"--command={shell_text}"]
    if only_show:
        print(shlex.join(["gcloud", *words]))
        return 0
    program = shutil.which("gcloud")
    if program is None:
        raise SettingError("There is no gcloud on PATH. Install the Google Cloud CLI, and run `gcloud auth login`.")
    code = subprocess.run([program, *words], check=False).returncode
    return code if code >= 0 else 128 - code
