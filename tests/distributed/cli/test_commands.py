"""`paceline config` and `env`. The questionnaire runs in a real pseudo-terminal."""

import json
import os
import sys

import pexpect
import pytest
import yaml
from accelerate.commands.config import load_config_from_file as read_with_accelerate

from paceline._internal.cli.main import main
from paceline._internal.core.config_file import default_config_path, load_config_from_file, write_config
from paceline._internal.core.errors import SettingError
from paceline.utils import write_basic_config
from tests.support.harness import paceline, run
from tests.support.launching import plan

pytestmark = pytest.mark.usefixtures("own_home")


def succeed(*words):
    with pytest.raises(SystemExit) as stop:
        main([*map(str, words)])
    assert not stop.value.code


def converse(exchanges, code=0):
    terminal = pexpect.spawn(
        sys.executable,
        ["-m", "paceline", "config"],
        env=os.environ | {"NO_COLOR": "1"},
        encoding="utf-8",
        timeout=150,
        dimensions=(50, 200),
    )
    try:
        for question, answer in exchanges:
            terminal.expect_exact(question)
            terminal.sendeof() if answer is None else terminal.sendline(answer)
        terminal.expect(pexpect.EOF)
    finally:
        terminal.close(force=True)
    assert terminal.exitstatus == code, terminal.before


def both_read_the_same():
    ours, theirs = load_config_from_file(None).to_dict(), read_with_accelerate(str(default_config_path())).to_dict()
    assert not read_with_accelerate.__module__.startswith("paceline")
    assert ours.items() <= theirs.items()
    return ours


def test_the_questionnaire_for_a_mesh_on_a_cluster_asks_again_after_a_bad_answer():
    converse(
        [
            ("Where will jobs run?", "moon"),
            ("must be one of here", "cluster"),
            ("How many nodes?", "two"),
            ("must be a whole number", "2"),
            ("srun", ""),
            ("node 0?", "node1"),
            ("port?", ""),
            ("same file?", "n"),
            ("number, from 0?", "1"),
            ("On what?", "cpu"),
            ("processes on each", "4"),
            ("strategy?", "megatron"),
            ("use ParallelismConfig", "mesh"),
            ("split each layer? 1/2/4/8", "2"),
            ("split each sequence? 1/2/4", ""),
            ("shard one copy?", "2"),
            ("from transformers?", ""),
            ("Recompute", "y"),
            ("on the CPU?", ""),
            ("precision?", "fp8"),
            ("torchao", ""),
            ("Compile", "y"),
        ]
    )
    content, job = both_read_the_same(), plan(__file__)
    assert content["parallelism_config"]["parallelism_config_dp_replicate_size"] == 2
    assert (job.processes, job.rendezvous.node_rank, str(job.rendezvous)) == (4, 1, "node1:29500")
    expected = {
        "ACCELERATE_USE_FSDP": "true",
        "FSDP_ACTIVATION_CHECKPOINTING": "true",
        "ACCELERATE_MIXED_PRECISION": "fp8",
    }
    assert expected.items() <= job.environment.items()


def test_the_questionnaire_for_deepspeed_keeps_the_earlier_file():
    write_config({"debug": True}, default_config_path())
    start = [("Where will", ""), ("On what", "cpu"), ("How many processes", "2"), ("strategy", "deepspeed")]
    converse([*start, ("JSON", None)], code=2)
    assert load_config_from_file(None).to_dict() == {"debug": True}
    offload = [("optimizer state?", "nvme"), ("folder?", "/fast"), ("weights?", "")]
    converse([*start, ("JSON", ""), ("stage", "3"), *offload, ("precision", "bf16"), ("Compile", "")])
    assert both_read_the_same()["deepspeed_config"]["offload_optimizer_nvme_path"] == "/fast"
    assert default_config_path().with_suffix(".yaml.bak").read_text() == "debug: true\n"


def test_without_a_terminal_it_points_to_config_default():
    result = paceline("config", check=False)
    assert result.returncode == 2 and "paceline config default" in result.stderr


def test_config_default_writes_once(tmp_path):
    succeed("config", "default", "--mixed_precision", "bf16")
    succeed("config", "default")
    assert both_read_the_same()["mixed_precision"] == "bf16"
    assert write_basic_config("FP16", tmp_path / "a/c.json") == tmp_path / "a/c.json"
    assert json.loads((tmp_path / "a/c.json").read_text())["mixed_precision"] == "fp16"
    assert write_basic_config(save_location=tmp_path / "a/c.json") is False
    with pytest.raises(SettingError, match="must be one of"):
        write_basic_config("half", tmp_path / "b.yaml")


def test_config_update_modernises_a_file_and_keeps_its_meaning(tmp_path):
    path = tmp_path / "old.yaml"
    path.write_text("distributed_type: multi_cpu\nnum_processes: '2'\nfp16: true\nipex_config:\n  ipex: false\n")
    succeed("config", "update", "--config_file", path)
    content = yaml.safe_load(path.read_text())
    assert {"distributed_type": "MULTI_CPU", "num_processes": 2, "mixed_precision": "fp16"}.items() <= content.items()
    assert read_with_accelerate(str(path)).num_processes == 2
    job = plan("--config_file", path, __file__)
    assert (job.processes, job.environment["ACCELERATE_USE_CPU"], job.notes) == (2, "true", [])


def test_env_shows_versions_and_settings_and_no_secrets(capsys, monkeypatch):
    write_config(
        {"num_processes": 2, "tpu_env": ["A=hush"], "log_dir": "s3://me:hush@bucket/x?sig=hush"}, default_config_path()
    )
    for name in ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "NCCL_AUTH_KEY"):
        monkeypatch.setenv(name, "hush")
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    succeed("env")
    output = capsys.readouterr().out
    assert all(text in output for text in ("torch 2.", "usable cores", "num_processes=2", "NCCL_DEBUG=INFO"))
    assert "hush" not in output
    default_config_path().write_text("num_proceses: 2")
    succeed("env")
    assert "Did you mean num_processes?" in capsys.readouterr().out


def test_output_that_nobody_reads_gives_no_traceback():
    result = run("bash", "-c", f"{sys.executable} -u -m paceline env | true; exit ${{PIPESTATUS[0]}}", check=False)
    assert (result.returncode, result.stderr) == (141, "")
