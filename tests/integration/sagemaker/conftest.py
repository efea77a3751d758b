"""moto's server on loopback stands in for AWS. It runs no job and writes no log, so tests supply those answers."""

import json
import os
import types

import boto3
import pytest
import yaml
from botocore.awsrequest import AWSResponse
from moto.server import ThreadedMotoServer

from paceline._internal.cli.main import main
from paceline._internal.launch.sagemaker import job_monitor
from paceline._internal.launch.sagemaker.client import Aws

SECRET = "made-up-secret-for-these-tests-0123456789"
CONFIG = {
    "compute_environment": "AMAZON_SAGEMAKER",
    "distributed_type": "NO",
    "ec2_instance_type": "ml.g5.xlarge",
    "iam_role_name": "arn:aws:iam::123456789012:role/trainer",
    "region": "eu-west-1",
}


@pytest.fixture(scope="session")
def endpoint():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


class Cloud:
    """Runs `paceline launch` in this process.

    Attributes:
        calls: The operations that Paceline has called, with their parameters.
        answers: By operation, a function that may answer in moto's place. It gets the parameters, and may change them.
    """

    secret = SECRET

    def __init__(self, folder, endpoint, capsys):
        self.folder, self.endpoint, self._capsys = folder, endpoint, capsys
        self.calls, self.answers = [], {}
        self.project = folder / "project"
        self.project.mkdir()
        (self.project / "train.py").write_text("print('hello')\n")

    def client(self, service):
        return boto3.client(service, region_name=CONFIG["region"], endpoint_url=self.endpoint)

    def launch(self, *arguments, flags=(), **config):
        (self.folder / "config.yaml").write_text(yaml.safe_dump(CONFIG | config))
        self._capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(["launch", "--config_file", "config.yaml", *flags, "project/train.py", *arguments])
        out, err = self._capsys.readouterr()
        return types.SimpleNamespace(code=stop.value.code, out=out, err=err)

    def dry_run(self, *arguments, flags=(), **config):
        result = self.launch(*arguments, flags=["--dry_run", *flags], **config)
        assert result.code == 0, result.err
        return json.loads(result.out)

    @property
    def request(self):
        return next(parameters for name, parameters in self.calls if name == "CreateTrainingJob")

    def listen(self, client):
        def note(params, model, context, **_):
            self.calls.append((model.name, dict(params)))
            context["answer"] = self.answers.get(model.name, lambda _: None)(params)

        def answer(context, **_):
            if context["answer"] is not None:
                return AWSResponse(self.endpoint, 400 if "Error" in context["answer"] else 200, {}, None), context[
                    "answer"
                ]

        assert client.meta.endpoint_url == self.endpoint
        client.meta.events.register("before-parameter-build", note)
        client.meta.events.register("before-call", answer)
        return client


@pytest.fixture
def cloud(tmp_path, endpoint, monkeypatch, capsys):
    for name in [name for name in os.environ if name.startswith(("AWS_", "SM_", "PACELINE_"))]:
        monkeypatch.delenv(name)
    environment = {"AWS_ENDPOINT_URL": endpoint, "AWS_EC2_METADATA_DISABLED": "true", "NO_PROXY": "127.0.0.1"}
    environment |= {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": SECRET}
    environment |= dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"), os.devnull)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(job_monitor, "_SECONDS_BETWEEN_POLLS", 0)
    cloud, make_client = Cloud(tmp_path, endpoint, capsys), Aws._client
    monkeypatch.setattr(Aws, "_client", lambda aws, service: cloud.listen(make_client(aws, service)))
    return cloud
