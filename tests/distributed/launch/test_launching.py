"""Real launches on one node. Scripts that need no torch do without it, which saves seconds."""

import json
import os
import signal
import socket
import sys

import psutil
import pytest

from paceline._internal.core.resources import usable_cores
from tests.support.harness import free_port, paceline, run
from tests.support.launching import PACELINE, TWO, background, is_gone, script, wait_until

pytestmark = pytest.mark.usefixtures("own_home")

REPORT = """
    import json, os, sys
    import torch
    from paceline import Accelerator

    accelerator = Accelerator()
    ranks = accelerator.gather(torch.tensor([accelerator.process_index], device=accelerator.device)).tolist()
    report = {"ranks": ranks, "accumulation": accelerator.gradient_accumulation_steps, "arguments": sys.argv[1:]}
    report |= {"threads": torch.get_num_threads(), "cores": len(os.sched_getaffinity(0))}
    accelerator.print(json.dumps(report))
"""

# Each rank follows its own argument.
OBEDIENT = """
    import os, signal, subprocess, sys, time

    def save(*_):
        time.sleep(3 * rank)
        print(f"saved {rank}\\n", end="")
        sys.exit(75)

    rank = int(os.environ.get("RANK", 0))
    order = sys.argv[1 + rank]
    if order == "save":
        signal.signal(signal.SIGTERM, save)
        signal.signal(signal.SIGUSR1, save)
    if order == "deaf":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "600"]).pid if order == "parent" else os.getpid()
    print(f"ready {os.getpid()} {child} {os.environ.get('MASTER_PORT')}\\n", end="")
    if order == "saved":
        save()
    if order == "raise":
        raise ValueError("bad batch")
    if order == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if order.isdigit():
        sys.exit(int(order))
    time.sleep(600)
"""


def test_flags_reach_the_script_and_its_arguments_are_untouched(tmp_path):
    arguments = ["--", "$$", "${local_rank}", "--cpu", "a b", ""]
    flags = ["--gradient_accumulation_steps", 4, "--enable_cpu_affinity"]
    result = paceline(*TWO, *flags, script(tmp_path, REPORT), *arguments)
    share, cores = max(1, usable_cores() // 2), max(1, len(os.sched_getaffinity(0)) // 2)
    expected = {"ranks": [0, 1], "accumulation": 4, "arguments": arguments, "threads": share, "cores": cores}
    assert json.loads(result.stdout) == expected
    assert result.stderr == ""


def test_the_same_script_runs_under_python_and_as_a_module(tmp_path):
    assert json.loads(run(sys.executable, script(tmp_path, REPORT)).stdout)["ranks"] == [0]
    assert json.loads(paceline("launch", "--cpu", "-m", "script", "x", cwd=tmp_path).stdout)["arguments"] == ["x"]


@pytest.mark.slow
def test_torchrun_gives_one_run_of_two_and_survives_a_restart(tmp_path):
    fails_once = "    sys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')\n"
    flags = ["--nproc_per_node", 2, "--max_restarts", 1, "--master_addr", "127.0.0.1", "--master_port", free_port()]
    path = script(tmp_path, REPORT + fails_once)
    result = run(sys.executable, "-m", "torch.distributed.run", *flags, path, env={"CUDA_VISIBLE_DEVICES": ""})
    assert json.loads(result.stdout.splitlines()[-1])["ranks"] == [0, 1]


@pytest.mark.parametrize(
    ("orders", "code", "summary"),
    [
        (["raise", "raise"], 1, "failed with ValueError: bad batch"),
        (["sleep", "3"], 3, "rank 1 exited with code 3."),
        (["killed", "0"], 137, "rank 0 was ended by SIGKILL."),
    ],
)
def test_a_failure_is_explained_once_and_its_code_passed_on(tmp_path, orders, code, summary):
    result = paceline(*TWO, script(tmp_path, OBEDIENT), *orders, check=False)
    assert result.returncode == code
    assert summary in result.stderr.splitlines()[-1]
    assert result.stderr.count("Traceback") == ("raise" in orders)


def test_a_lone_process_passes_its_code_on(tmp_path):
    assert paceline("launch", "--cpu", script(tmp_path, OBEDIENT), "7", check=False).returncode == 7


@pytest.mark.parametrize(
    ("number", "orders", "code"),
    [
        (signal.SIGINT, ["sleep", "sleep"], 130),
        (signal.SIGTERM, ["save", "save"], 75),
        (signal.SIGUSR1, ["save", "save"], 75),
        (signal.SIGTERM, ["deaf", "deaf", 0.5], 137),
    ],
)
def test_signals_are_passed_on_and_cause_no_restart(tmp_path, number, orders, code):
    flags = ["--max_restarts", 2, "--grace_period", [*orders, 100][2]]
    with background(tmp_path / "log", *PACELINE, *TWO, *flags, script(tmp_path, OBEDIENT), *orders) as job:
        job.expect("ready ", 2)
        job.process.send_signal(number)
        assert job.finish() == code, job.output
    assert "restart" not in job.output
    assert ("saved 0" in job.output) == ("saved 1" in job.output) == (code == 75)


def test_ranks_that_save_on_a_signal_of_their_own_are_left_to_finish(tmp_path):
    result = paceline(*TWO, "--max_restarts", 2, script(tmp_path, OBEDIENT), "saved", "saved", check=False)
    assert result.returncode == 75 and "saved 1" in result.stdout
    assert result.stderr == "paceline: the job saved its state and stopped. Run it again to resume.\n"


def test_the_store_is_on_loopback_and_workers_end_when_the_launcher_is_killed(tmp_path):
    path = script(tmp_path, OBEDIENT)
    with background(tmp_path / "log", *PACELINE, *TWO, "--no_python", sys.executable, path, "parent", "deaf") as job:
        job.expect("ready ", 2)
        listeners = [each for each in psutil.Process(job.process.pid).net_connections() if each.status == "LISTEN"]
        assert [each.laddr.ip for each in listeners] == ["127.0.0.1"]
        job.process.kill()
        pids = {int(pid) for line in job.output.splitlines() for pid in line.split()[1:3]}
        assert len(pids) == 3
        wait_until(lambda: all(map(is_gone, pids)))


def test_restarts_logs_and_a_taken_port(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ["--main_process_port", taken.getsockname()[1], "--max_restarts", 1, "--role", "trainer"]
        result = paceline(*TWO, *flags, "--log_dir", tmp_path / "logs", script(tmp_path, OBEDIENT), 0, 5, check=False)
    assert result.returncode == 5
    assert "so this job uses" in result.stderr and "restart 1 of 1." in result.stderr
    assert result.stdout.count("[trainer1]:ready") == 2
    assert [log.read_text()[:5] for log in (tmp_path / "logs").rglob("stdout.log")] == ["ready"] * 4


def test_trls_command_line_launches_under_the_drop_in(tmp_path):
    code = "import paceline; paceline.install(); from trl.cli.accelerate_launcher import launch_training_script as go;"
    worker = script(tmp_path, "import os, sys, accelerate; print(accelerate.__file__, os.getenv('RANK')); sys.exit(3)")
    result = run(
        sys.executable, "-c", f"{code} go({str(worker)!r}, ['--cpu', '--num_processes', '1'], [])", check=False
    )
    assert result.returncode == 3, result.stderr
    assert result.stdout.endswith("paceline/__init__.py None\n")
