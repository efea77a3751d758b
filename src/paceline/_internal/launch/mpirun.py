"""Starting a job's processes with mpirun."""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paceline._internal.core.errors import SettingError
from paceline._internal.core.settings import Resolved, Setting, conflict, nodes
from paceline._internal.core.settings.launching import NUM_PROCESSES
from paceline._internal.launch.rendezvous_config import node_range


def under_mpirun(
    settings: Mapping[Setting[Any], Resolved[Any]], command: list[str], environment: Mapping[str, str]
) -> list[str]:
    """The command that runs `command` on the hosts of the host file."""
    hostfile, total, count = (settings[each] for each in (nodes.MPIRUN_HOSTFILE, NUM_PROCESSES, nodes.NUM_MACHINES))
    try:
        lines = [line.partition("#")[0].split() for line in Path(hostfile.value).read_text("utf-8-sig").splitlines()]
    except (OSError, UnicodeError) as error:
        raise SettingError(f"{hostfile} cannot be read ({error}). Check the path.") from None
    hosts = list(dict.fromkeys(words[0].partition(":")[0] for words in lines if words))
    if not hosts:
        raise SettingError(f"{hostfile} is empty. Write one host name per line.")
    min_nodes, max_nodes = node_range(count.value if count.is_given else len(hosts))
    processes = total.value or max_nodes
    if min_nodes != max_nodes or max_nodes > len(hosts) or processes % max_nodes:
        fix = f"mpirun needs a fixed number of the {len(hosts)} hosts, and equally many processes on each."
        raise conflict(count, f"{hostfile} and {total}", fix)
    program = shutil.which("mpirun") or shutil.which("mpiexec")
    if program is None:
        raise SettingError(f"{hostfile} needs mpirun, which is not on the PATH. Install Open MPI, or leave it out.")
    version = subprocess.run([program, "--version"], capture_output=True, text=True, check=False).stdout
    if "Open MPI" in version or "OpenRTE" in version:
        placing = ["--hostfile", hostfile.value, "--map-by", f"ppr:{processes // max_nodes}:node", "--bind-to", "none"]
    else:
        placing = ["-f", hostfile.value, "-ppn", str(processes // max_nodes)]
    variables = {"MASTER_ADDR": settings[nodes.MAIN_PROCESS_IP].value or hosts[0], **environment}
    if port := settings[nodes.MAIN_PROCESS_PORT].value:
        variables["MASTER_PORT"] = port
    return [program, "-n", str(processes), *placing, "env", *(f"{k}={v}" for k, v in variables.items()), *command]
