"""Real srun and mpirun jobs, with no flag that says where or who the processes are."""

import contextlib
import os
import re
import sys
import time
from pathlib import Path

import pytest

from tests.support.harness import ROOT, SAFE_ENVIRONMENT, run
from tests.support.launching import PACELINE, background, script, wait_until

WHO = """
    import socket
    from paceline import PartialState
    from paceline.utils import gather_object

    state = PartialState(cpu=True)
    places = gather_object([f"{socket.gethostname()}/{state.local_process_index}"])
    if state.is_main_process:
        print(*places)
"""
SLURM = """
ClusterName=test
SlurmctldHost=node0
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
NodeName=node[0-1] CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
LAUNCH = (*PACELINE, "launch", "--cpu")


@pytest.fixture(scope="module")
def slurm(hosts):
    folder = hosts.folder
    (folder / "slurm.conf").write_text(SLURM.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # Never used, but slurmd would look for one.
    (folder / "munge.key").write_bytes(os.urandom(64))
    (folder / "munge.key").chmod(0o600)
    env = {"SLURM_CONF": str(folder / "slurm.conf")}
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    with contextlib.ExitStack() as stack:

        def start(number, program, *options):
            log = folder / f"{program}-{number}.log"
            return stack.enter_context(background(log, *hosts.on(number, program, *options), env=env))

        daemons = [start(0, "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)]
        wait_until((folder / "munge.socket").exists, lambda: daemons[0].output, 30)
        daemons += [start(0, "slurmctld", "-D"), start(0, "slurmd", "-D"), start(1, "slurmd", "-D")]
        states = hosts.on(0, "sinfo", "--noheader", "--format=%D %t")
        wait_until(
            lambda: run(*states, env=env, check=False).stdout == "2 idle\n",
            lambda: "".join(each.output for each in daemons),
            60,
        )
        yield env


@pytest.fixture
def mpi(hosts, tmp_path):
    """Open MPI reaches the other host through a stand-in for ssh."""
    (tmp_path / "hostfile").write_text("node0 slots=2\nnode1 slots=2\n")
    agent = script(tmp_path, f'#!/bin/sh\nhost=$1\nshift\nexec {hosts.enter} "$host" sh -c "$*"\n', "remote")
    agent.chmod(0o755)
    exported = {"OMPI_MCA_mca_base_env_list": "PYTHONPATH", "PYTHONPATH": SAFE_ENVIRONMENT["PYTHONPATH"]}
    return AS_ROOT | exported | {"OMPI_MCA_plm_rsh_agent": str(agent), "OMPI_MCA_hwloc_base_binding_policy": "none"}


@pytest.mark.parametrize(
    ("tasks", "program", "places"),
    [
        ("-N 1 -n 2", [sys.executable], "node0/0 node0/1"),
        ("-N 2 -n 3", LAUNCH, "node0/0 node0/1 node1/0"),
        ("-N 2 --ntasks-per-node=1", [*LAUNCH, "--num_processes", 4], "node0/0 node0/1 node1/0 node1/1"),
    ],
    ids=["one host", "a task per rank", "a launcher per host"],
)
def test_srun(hosts, slurm, tmp_path, tasks, program, places):
    result = run(*hosts.on(0, "srun", *tasks.split(), *program, script(tmp_path, WHO)), env=slurm)
    assert result.stdout == f"{places}\n"


def test_a_batch_script_without_srun_is_one_process(hosts, slurm, tmp_path):
    command = f"{sys.executable} {script(tmp_path, WHO)}"
    run(*hosts.on(0, "sbatch", "--wait", "-n", 2, "-o", tmp_path / "out", "--wrap", command), env=slurm)
    assert (tmp_path / "out").read_text() == "node0/0\n"


@pytest.mark.parametrize(
    ("placing", "places"), [("node0:2", "node0/0 node0/1"), ("node0:1,node1:2", "node0/0 node1/0 node1/1")]
)
def test_mpirun(hosts, mpi, tmp_path, placing, places):
    result = run(*hosts.on(0, "mpirun", "--host", placing, sys.executable, script(tmp_path, WHO)), env=mpi)
    assert result.stdout == f"{places}\n"


def test_the_launcher_starts_mpirun_for_a_host_file(hosts, mpi, tmp_path):
    result = run(*hosts.on(0, *LAUNCH, "--mpirun_hostfile", tmp_path / "hostfile", script(tmp_path, WHO)), env=mpi)
    assert result.stdout == "node0/0 node1/0\n"


def test_the_example_batch_script_saves_on_a_signal_and_requeues_itself(hosts, slurm, tmp_path):
    env = slurm | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    log, hold = tmp_path / "log", tmp_path / "hold-3"
    log.touch()
    hold.touch()
    batch = [ROOT / "examples/configs/slurm.sbatch", "--cpu", ROOT / "tests/integration/cluster/train.py", tmp_path]
    job = run(*hosts.on(0, "sbatch", "--parsable", "-o", log, *batch), env=env).stdout.strip()
    wait_until(lambda: log.read_text().count("holding at 3") == 2, log.read_text)
    run(*hosts.on(0, "scancel", "--signal=USR1", job), env=env)
    time.sleep(3)  # For the signal to arrive.
    hold.unlink()
    state = hosts.on(0, "squeue", "--noheader", "--format=%T", "--jobs", job)
    wait_until(lambda: run(*state, env=env).stdout == "PENDING\n", log.read_text)
    time.sleep(4)  # A node refuses a job that starts in the second in which its last run was ended.
    run(*hosts.on(0, "scontrol", "update", f"JobId={job}", "StartTime=now"), env=env)
    wait_until((tmp_path / "weights.pt").exists, log.read_text)
    assert re.findall(r"rank 1 of 2 on node1 starts at (\d+)", log.read_text()) == ["0", "4"]
