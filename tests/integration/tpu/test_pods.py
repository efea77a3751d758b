"""Pod launching and `tpu-config`. A stand-in takes gcloud's place, and hands the command to a shell as ssh would."""

import json
import os
import shlex
import sys

import pytest
import yaml

from paceline._internal.cli.main import main
from paceline._internal.core.packages import is_installed

AWKWARD = ["--text", "a  b", "it's", '"x"', "$HOME; `id` && *", "", "-1", "two\nlines"]
RECORD = "import json, os, sys; json.dump([sys.argv[1:], dict(os.environ)], open(sys.argv[0] + '.json', 'w'))\n"
GCLOUD = RECORD + "os.execv('/bin/sh', ['sh', '-c', sys.argv[-1].removeprefix('--command=')])"


@pytest.fixture
def pod(tmp_path, monkeypatch):
    """PATH holds nothing but the stand-ins and `env`. Returns what a stand-in was given."""
    programs = tmp_path / "bin"
    programs.mkdir()
    sudo = RECORD + "os.execvp(sys.argv[1], sys.argv[1:])"
    for name, text in {"gcloud": GCLOUD, "python3": RECORD, "sudo": sudo}.items():
        (programs / name).write_text(f"#!{sys.executable} -IS\n{text}\n")
        (programs / name).chmod(0o755)
    (programs / "env").symlink_to("/usr/bin/env")
    monkeypatch.setenv("PATH", str(programs))
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return lambda name: json.loads((programs / f"{name}.json").read_text())


def paceline(command, *words, **config):
    with open("config.yaml", "w") as file:
        yaml.safe_dump({"tpu_name": "pod", "tpu_zone": "zone-a"} | config, file)
    with pytest.raises(SystemExit) as stop:
        main([command, "--config_file", "config.yaml", *words])
    return stop.value.code


def test_every_worker_gets_the_settings_and_the_arguments_as_typed(pod):
    flags = ["--env", "A=1 $2", "--env", "B='", "--mixed_precision", "bf16", "--tpu_use_sudo"]
    config = {"distributed_type": "XLA", "tpu_use_cluster": True, "main_training_function": "go", "downcast_bf16": "no"}
    assert paceline("launch", *flags, "on pod.py", *AWKWARD, **config) == 0
    assert pod("gcloud")[0][:-1] == ["compute", "tpus", "tpu-vm", "ssh", "pod", "--zone=zone-a", "--worker=all"]
    words, environment = pod("python3")
    launcher = ["-m", "paceline", "launch", "--tpu", "--no_tpu_cluster", "--main_training_function=go"]
    assert words == [*launcher, "on pod.py", *AWKWARD]
    assert [environment[name] for name in ("A", "B", "ACCELERATE_MIXED_PRECISION")] == ["1 $2", "'", "bf16"]
    assert pod("sudo")[0][0] == "env"


def test_a_dry_run_prints_the_command(pod, capsys):
    assert paceline("launch", "--tpu_cluster", "--dry_run", "train.py", *AWKWARD, tpu_env=[""], tpu_vm=[""]) == 0
    words = shlex.split(capsys.readouterr().out)
    assert (words[0], shlex.split(words[-1])[-len(AWKWARD) :]) == ("gcloud", AWKWARD)
    assert not os.path.exists("bin/gcloud.json")


def test_tpu_config_runs_the_file_then_the_commands_and_stops_at_a_failure(pod, tmp_path):
    (tmp_path / "setup.sh").write_text("cd bin # a comment\ncd ..\necho first > log")
    commands = ["--command", "echo second >> log", "--command", "python3", "a b", "$HOME", "--command", "env false"]
    code = paceline("tpu-config", "--use_alpha", "--command_file", "setup.sh", *commands, "--command", "echo x >> log")
    assert code == 127
    assert (tmp_path / "log").read_text() == "first\nsecond\n"
    assert (pod("gcloud")[0][0], pod("python3")[0]) == ("alpha", ["a b", "$HOME"])


def test_tpu_config_stops_at_a_chain_that_fails_early(pod, tmp_path):
    assert paceline("tpu-config", "--command", "cd absent && echo x", "--command", "echo x > log") != 0
    assert not (tmp_path / "log").exists()


def test_tpu_config_installs_paceline_and_takes_commands_from_the_file(pod, tmp_path):
    assert paceline("tpu-config", "--install_paceline", "/a b/x.whl", commands=["echo done > log"]) == 0
    assert pod("python3")[0] == ["-m", "pip", "install", "--", "/a b/x.whl"]
    assert (tmp_path / "log").read_text() == "done\n"


@pytest.mark.parametrize(
    ("words", "config", "cause"),
    [
        (["tpu-config"], {}, "nothing to run"),
        (["tpu-config", "--command", "ls"], {"tpu_name": None}, "--tpu_name"),
        (["tpu-config", "--command_file", "absent"], {}, "Cannot read command_file"),
        (["tpu-config", "--install_accelerate"], {}, "--install_paceline"),
        (["tpu-config", "--install_paceline", "paceline"], {}, "not on PyPI"),
        (["tpu-config", "--command", "ls"], {}, "no gcloud on PATH"),
        (["launch", "--tpu_cluster", "--env", "A", "x.py"], {}, "NAME=value"),
        (["launch", "--tpu_cluster", "x.py"], {"tpu_vm": ["a"]}, "instance groups"),
        (["launch", "--tpu", __file__], {"downcast_bf16": "yes"}, "--mixed_precision bf16"),
        (["launch", "--tpu", "--use_fsdp", __file__], {}, "contradicts training on a TPU"),
        *[(["launch", "--tpu", __file__], {}, "pip install 'torch-xla")] * (not is_installed("torch_xla")),
    ],
)
def test_bad_input_gives_its_cause(pod, capsys, words, config, cause):
    os.remove("bin/gcloud")
    assert paceline(*words, **config) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        (["tpu", "pod", "zone-a", "bf16"], {"distributed_type": "XLA", "tpu_use_cluster": True, "tpu_name": "pod"}),
        (["sagemaker", "", "", "role", "", "2", "", ""], {"iam_role_name": "role", "num_machines": 2}),
    ],
)
def test_the_questionnaire_writes_a_file_that_is_sent_off(pod, tmp_path, monkeypatch, answers, expected):
    from paceline._internal.cli.questionnaire import interview
    from paceline._internal.core.config_file import write_config
    from paceline._internal.launch.planning import plan_job

    typed = iter(answers)
    monkeypatch.setattr("builtins.input", lambda *_: next(typed))
    content = interview()
    assert expected.items() <= content.items()
    write_config(content, tmp_path / "written.yaml")
    assert plan_job({"config_file": "written.yaml"}, "train.py", []).is_remote
