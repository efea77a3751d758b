"""`paceline test`, on working set-ups and on broken ones."""

import getpass
import json
import os
import socket
import subprocess
import textwrap
from types import SimpleNamespace

import pytest
import torch

from paceline._internal.cli.main import main
from paceline._internal.cli.self_test import worker
from paceline._internal.cli.self_test.report import TITLES
from paceline._internal.core.config_file import write_config
from tests.support.harness import SAFE_ENVIRONMENT, free_port, kill_tree, paceline
from tests.support.launching import PACELINE

pytestmark = [pytest.mark.usefixtures("own_home"), pytest.mark.slow]


def with_faults(folder, code):
    """The environment in which each rank, and not the launcher, first runs `code`."""
    start = "import os, sys\nif 'ACCELERATE_USE_CPU' in os.environ:\n    import torch, paceline\n"
    (folder / "sitecustomize.py").write_text(start + textwrap.indent(textwrap.dedent(code), "    "))
    (folder / "tmp").mkdir()
    return {"PYTHONPATH": os.pathsep.join([str(folder), SAFE_ENVIRONMENT["PYTHONPATH"]]), "TMPDIR": str(folder / "tmp")}


def checks_in(output):
    return {check["name"]: check for check in json.loads(output)["checks"]}


def test_two_nodes_without_a_shared_file_system_pass_every_check(tmp_path):
    content = {"distributed_type": "FSDP", "use_cpu": True, "num_processes": 2, "gradient_accumulation_steps": 2}
    content |= {"num_machines": 2, "main_process_ip": "127.0.0.1", "main_process_port": free_port()}
    write_config(content | {"log_dir": "logs", "checkpoint_every": 1}, tmp_path / "c.yaml")
    folders, launchers = [tmp_path / "node0", tmp_path / "node1"], []
    try:
        for rank, folder in enumerate(folders):
            folder.mkdir()
            command = [*PACELINE, "test", "--config_file", tmp_path / "c.yaml", "--machine-rank", str(rank)]
            env = os.environ | SAFE_ENVIRONMENT | {"TMPDIR": str(folder)}
            launchers.append(subprocess.Popen(command + ["--json"] * rank, env=env, cwd=folder, stdout=subprocess.PIPE))
        text, report = (launcher.communicate(timeout=300)[0].decode() for launcher in launchers)
    finally:
        for launcher in launchers:
            if launcher.poll() is None:
                kill_tree(launcher)
    assert [launcher.returncode for launcher in launchers] == [0, 0], text
    assert "[ok] the ranks start: 2 in all, FSDP on cpu" in text and text.endswith("This set-up works.\n")
    assert text.count("[ok]") == len(TITLES) and "[not applicable] host-to-device bandwidth" in text
    checks = checks_in(report)
    assert list(checks) == ["start", *TITLES] and checks["start"]["measured"]["nodes"] == 2
    assert checks["all_reduce"]["measured"]["bytes_per_second"] > 0 and not checks["host_to_device"]["measured"]
    assert json.loads(report)["passed"] and json.loads(report)["versions"]["torch"].startswith("2.")
    assert not [path for folder in folders for path in folder.iterdir()]


def test_each_fault_fails_its_own_check_and_the_report_stays_private(tmp_path):
    faults = """
        import getpass, signal, socket, safetensors.torch
        print("A library talks on standard output.")
        is_second = os.environ["RANK"] == "1"

        def reduce(self, *args, real=paceline.Accelerator.reduce):
            return os.kill(os.getpid(), signal.SIGKILL) if is_second else real(self, *args)

        def save_file(tensors, path, *args, real=safetensors.torch.save_file, **kwargs):
            if os.path.basename(path) in ("0.safetensors", "1.safetensors"):
                raise OSError(f"{getpass.getuser()} cannot write {socket.gethostname()}:{path}")
            real(tensors, path, *args, **kwargs)

        def all_reduce(tensor, *args, real=torch.distributed.all_reduce, **kwargs):
            work = real(tensor, *args, **kwargs)
            if is_second and tensor.numel() > 10**6:
                tensor[12345] += 1
            return work

        paceline.Accelerator.reduce = reduce
        safetensors.torch.save_file, torch.distributed.all_reduce = save_file, all_reduce
        torch.autocast.__enter__ = torch.autocast.__exit__ = lambda *args: None
        torch.optim.SGD.load_state_dict = lambda *args: None
    """
    names = ["collectives", "loader", "bf16", "resume", "sharding", "offloading", "all_reduce"]
    env = with_faults(tmp_path, faults)
    result = paceline("test", "--cpu", "--num_processes", 2, "--json", *names, env=env, check=False, timeout=400)
    checks = checks_in(result.stdout)
    assert result.returncode == 1 and json.loads(result.stdout)["passed"] is False
    assert [name for name, check in checks.items() if check["status"] == "ok"] == ["start", "loader", "sharding"]
    assert "a rank crashed or ran out of time (exit code 137)" in checks["collectives"]["detail"]
    assert "output types is {torch.float32}" in checks["bf16"]["detail"]
    assert "the update differs from that of plain PyTorch" in checks["resume"]["detail"]
    assert checks["offloading"]["detail"].endswith("raised OSError") and "cannot write" in result.stderr
    assert checks["all_reduce"]["detail"] == "rank 1: the number of wrong sums is 1, and should be 0"
    assert not [
        each
        for each in (str(tmp_path), f"{socket.gethostname()}:", f"{getpass.getuser()} cannot")
        if each in result.stdout
    ]
    assert not list((tmp_path / "tmp").iterdir())


def test_one_rank_with_wrong_gradients_fails_the_checks_that_train(tmp_path):
    env = with_faults(tmp_path, "paceline.Accelerator.backward = lambda self, loss: (1.5 * loss).backward()")
    result = paceline("test", "--cpu", env=env, check=False)
    statuses = [line[1:].partition("]")[0] for line in result.stdout.splitlines()[1:-1]]
    assert statuses == [*["ok"] * 4, *["FAILED"] * 6, "ok", *["not applicable"] * 2], result.stdout
    assert "[FAILED] training steps match plain PyTorch: rank 0: the update differs" in result.stdout
    assert result.returncode == 1 and result.stdout.endswith("Some checks failed.\n")


def test_a_start_that_hangs_is_ended_and_reported(tmp_path):
    env = with_faults(tmp_path, "import time\npaceline.Accelerator.__init__ = lambda self: time.sleep(600)")
    result = paceline("test", "--cpu", "--json", "--timeout", 0.5, "loader", env=env, check=False)
    assert [check["status"] for check in checks_in(result.stdout).values()] == ["failed", "not run"]
    assert result.returncode == 1 and "Timeout" in result.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--config_file", "/no/such.yaml"], "such.yaml"),
        (["shardng"], "Did you mean sharding?"),
        (["--timeout=0"], "above 0"),
    ],
)
def test_bad_arguments_still_give_json(capsys, words, cause):
    with pytest.raises(SystemExit) as stop:
        main(["test", "--json", *words])
    output = capsys.readouterr()
    assert stop.value.code == 2 and cause in output.err and cause not in output.out
    assert checks_in(output.out)["start"]["status"] == "failed"


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("cuda", {"bf16"}),
        ("mps", {"sharding", "sharded_resume", "host_to_device"}),
        ("xla", {"fp16", "sharding", "sharded_resume", "offloading", "all_reduce", "host_to_device"}),
    ],
)
def test_what_a_device_cannot_do_is_skipped_with_a_reason(monkeypatch, device, expected):
    """The devices are pretended. The GPU is an old one, on which torch would emulate bf16."""
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name="V100", total_memory=2**34))
    monkeypatch.setattr(worker, "supports_bf16", lambda device: True)
    accelerator = SimpleNamespace(device=torch.device(device), num_processes=2)
    reasons = {name: result.detail for name in TITLES if (result := worker._reason_to_skip(name, accelerator))}
    assert reasons.keys() == expected and all(device in each or "V100 (16 GiB)" in each for each in reasons.values())
