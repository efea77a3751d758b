"""What happens on the instances. The real `sagemaker-training` toolkit runs the archive that was uploaded to moto."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from paceline import Accelerator
from paceline._internal.core.errors import SettingError
from paceline._internal.runtime.environments import sagemaker
from paceline._internal.runtime.environments.detect import RankInfo, detect_rank, detect_task
from tests.support.harness import free_port, paceline_warnings, run

TOOLKIT = Path(sys.prefix) / "sagemaker-training"
ARGUMENTS = [
    *("--do_train", "--flag", "False", "--sizes", "1", "2", "[3, 4]", "--shift", "-1e-3", "-x", "--", "", " a  b "),
    *("it's", '"quoted"', "$HOME `id`; *", "null", "é\n\\", "--flag=again", "long " * 700),
]
SCRIPT = """
import json, os, sys, torch
import paceline
from accelerate import Accelerator
from helper import RATE

accelerator = Accelerator()
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
loader = torch.utils.data.DataLoader(torch.arange(4.0)[:, None], batch_size=1)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), RATE), loader)
for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(batch).sum())
        optimizer.step()
        optimizer.zero_grad()
accelerator.save_model(model, accelerator.model_dir)
seen = [sys.argv[1:], accelerator.process_index, accelerator.num_processes, paceline.__file__]
json.dump([*seen, os.environ["SM_CHANNEL_TRAIN"]], open(os.environ["SM_OUTPUT_DATA_DIR"] + "/seen.json", "w"))
"""


def run_instance(cloud, host, hosts):
    """Lay out what SageMaker gives a container, and start the toolkit in it."""
    assert TOOLKIT.is_dir(), "`make test` installs the toolkit"
    base, request = cloud.folder / host, cloud.request
    for folder in "input/config", "model", "output/data":
        (base / folder).mkdir(parents=True)
    files = {
        "hyperparameters": request["HyperParameters"],
        "resourceconfig": {"current_host": host, "hosts": hosts, "network_interface_name": "lo"},
        "inputdataconfig": {channel["ChannelName"]: {} for channel in request.get("InputDataConfig", ())},
    }
    for name, content in files.items():
        (base / f"input/config/{name}.json").write_text(json.dumps(content))
    env = {"SAGEMAKER_BASE_DIR": str(base), "PYTHONPATH": str(TOOLKIT), "S3_ENDPOINT_URL": cloud.endpoint}
    env |= {"HF_HOME": str(base)}
    return run(sys.executable, "-c", "from sagemaker_training import trainer; trainer.train()", env=env, cwd=base)


@pytest.mark.slow
def test_two_instances_get_the_arguments_as_typed_train_together_and_leave_a_model(cloud):
    (cloud.project / "train.py").write_text(SCRIPT)
    (cloud.project / "helper.py").write_text("RATE = 2.0")
    (cloud.folder / "inputs.tsv").write_text("train\ts3://data/train")
    flags = ["--cpu", "--gradient_accumulation_steps", "2", "--main_process_port", str(free_port())]
    config = {"distributed_type": "DATA_PARALLEL", "num_machines": 2, "sagemaker_inputs_file": "inputs.tsv"}
    assert cloud.launch(*ARGUMENTS, flags=flags, **config).code == 0
    hosts = ["127.0.0.1", "localhost"]
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda host: run_instance(cloud, host, hosts), hosts))
    for rank, host in enumerate(hosts):
        base = cloud.folder / host
        carried, channel = base / "code/_paceline/paceline/__init__.py", base / "input/data/train"
        seen = json.loads((base / "output/data/seen.json").read_text())
        assert seen == [ARGUMENTS, rank, 2, str(carried), str(channel)]
        assert "upload" not in results[rank].stderr
    assert load_file(cloud.folder / hosts[0] / "model/model.safetensors")["weight"].item() == -3


def test_a_job_that_leaves_no_model_is_told_so(cloud):
    assert cloud.launch().code == 0
    result = run_instance(cloud, "localhost", ["localhost"])
    assert "hello" in result.stdout and "no model to upload" in result.stderr


def test_ranks_come_from_the_hosts(monkeypatch):
    monkeypatch.setenv("SM_HOSTS", '["algo-1","algo-2","algo-3"]')
    monkeypatch.setenv("SM_CURRENT_HOST", "algo-3")
    assert (detect_rank(), detect_task().address) == (RankInfo(2, 3, 0, launched=True), "algo-1")
    monkeypatch.setenv("SM_HOSTS", "algo-3")
    with pytest.raises(SettingError, match="JSON list"):
        detect_rank()


def test_model_dir_and_the_warning_about_other_folders(tmp_path, monkeypatch):
    accelerator, model = Accelerator(cpu=True, project_dir=tmp_path), torch.nn.Linear(1, 1)
    with paceline_warnings() as texts:
        assert str(accelerator.model_dir) == str(tmp_path)
        accelerator.save_model(model, tmp_path / "anywhere")
        monkeypatch.setenv("SM_TRAINING_ENV", "{}")
        assert accelerator.model_dir == "/opt/ml/model"
        monkeypatch.setenv("SM_MODEL_DIR", str(tmp_path / "model"))
        accelerator.save_model(model, Path(accelerator.model_dir) / "best")
        accelerator.save_model(model, tmp_path / "model-2")
    assert len(texts) == 1 and "model-2" in texts[0] and "accelerator.model_dir" in texts[0]
    assert sagemaker.loss_warning("s3://bucket/model") is None
