"""Requests, archives and following a job, against moto."""

import io
import json
import re
import tarfile
import time

import pytest
from botocore.session import Session
from botocore.validate import validate_parameters

from paceline._internal.launch.sagemaker import entry, job_monitor
from tests.support.harness import ROOT


def error(code, message="No"):
    return {"Error": {"Code": code, "Message": message}}


def in_turn(*answers):
    """The last answer repeats."""
    left = list(answers)
    return lambda parameters: left.pop(0) if len(left) > 1 else left[0]


def command_of(request):
    parameters = request["HyperParameters"]
    return json.loads("".join(json.loads(parameters[key]) for key in sorted(parameters) if entry.COMMAND_KEY in key))


def archive_of(cloud):
    bucket, key = json.loads(cloud.request["HyperParameters"]["sagemaker_submit_directory"])[5:].split("/", 1)
    with tarfile.open(fileobj=io.BytesIO(cloud.client("s3").get_object(Bucket=bucket, Key=key)["Body"].read())) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def test_a_dry_run_prints_a_valid_request_and_calls_nothing(cloud, monkeypatch):
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    (cloud.folder / "inputs.tsv").write_text("channel_name\tdata_location\ntrain\ts3://data/a b\n\n")
    (cloud.folder / "metrics.tsv").write_text('metric_name\tmetric_regex\r\nloss\t"loss": ([0-9.]+)\r\n')
    arguments = ["--long", '"\\é ' * 1500]
    request = cloud.dry_run(
        *arguments,
        flags=["--mixed_precision", "bf16", "--max_restarts", "2"],
        distributed_type="FSDP",
        num_machines=2,
        image_uri="registry/image:1",
        base_job_name="a" * 70,
        sagemaker_inputs_file="inputs.tsv",
        sagemaker_metrics_file="metrics.tsv",
        additional_args={
            "use_spot_instances": True,
            "max_run": 600,
            "environment": {"A": 1, "no_proxy": True},
            "tags": {"Cost-Center": "x"},
        },
    )
    assert cloud.calls == []
    validate_parameters(
        request, Session().get_service_model("sagemaker").operation_model("CreateTrainingJob").input_shape
    )
    assert len(request["TrainingJobName"]) == 63
    assert request["ResourceConfig"] == {"InstanceType": "ml.g5.xlarge", "InstanceCount": 2, "VolumeSizeInGB": 30}
    assert request["AlgorithmSpecification"] == {
        "TrainingImage": "registry/image:1",
        "TrainingInputMode": "File",
        "MetricDefinitions": [{"Name": "loss", "Regex": '"loss": ([0-9.]+)'}],
    }
    (channel,) = request["InputDataConfig"]
    assert (channel["ChannelName"], channel["DataSource"]["S3DataSource"]["S3Uri"]) == ("train", "s3://data/a b")
    assert request["EnableManagedSpotTraining"] is True
    assert request["StoppingCondition"] == {"MaxRuntimeInSeconds": 600, "MaxWaitTimeInSeconds": 1200}
    assert request["CheckpointConfig"] == {
        "S3Uri": f"s3://sagemaker-eu-west-1-123456789012/{request['TrainingJobName']}/checkpoints",
        "LocalPath": "/opt/ml/checkpoints",
    }
    assert request["Environment"] == {"A": "1", "no_proxy": "true"}
    assert request["Tags"] == [{"Key": "Cost-Center", "Value": "x"}]
    assert cloud.dry_run(additional_args={"tags": request["Tags"]})["Tags"] == request["Tags"]
    assert max(map(len, request["HyperParameters"].values())) <= 2500
    command = command_of(request)
    assert command["words"][-3:] == ["./train.py", *arguments]
    assert sorted(command["words"][:-3]) == ["--max_restarts=2", "--num_machines=2"]
    assert command["variables"] == {
        "ACCELERATE_MIXED_PRECISION": "bf16",
        "ACCELERATE_USE_FSDP": "true",
        "PACELINE_SYNCED_FOLDER": "/opt/ml/checkpoints",
    }


@pytest.mark.parametrize(
    ("config", "image"),
    [
        ({}, "pytorch-training:2.9.0-gpu-py312"),
        ({"ec2_instance_type": "ml.m5.large", "pytorch_version": "2.10.0"}, "pytorch-training:2.10.0-cpu-py313"),
        ({"pytorch_version": "2.12.0", "py_version": "py314"}, "pytorch-training:2.12.0-gpu-py314"),
        (
            {"transformers_version": "5.3.0"},
            "huggingface-pytorch-training:2.9.0-transformers5.3.0-gpu-py312-cu130-ubuntu22.04",
        ),
    ],
)
def test_the_image_follows_from_the_versions(cloud, config, image):
    chosen = cloud.dry_run(**config)["AlgorithmSpecification"]["TrainingImage"]
    assert chosen == f"763104351884.dkr.ecr.eu-west-1.amazonaws.com/{image}"


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"iam_role_name": None}, "needs iam_role_name"),
        ({"iam_role_name": "arn:aws:iam::1:user/me"}, "no role's ARN"),
        ({"ec2_instance_type": "g5.xlarge"}, "ml.g5.xlarge"),
        ({"region": None}, "No AWS region"),
        ({"profile": "absent"}, "(absent) could not be found"),
        ({"region": "af-south-1"}, "Set image_uri"),
        ({"pytorch_version": "1.10.2"}, "needs torch 2.9"),
        ({"pytorch_version": "2.10.0", "py_version": "py312"}, "with py313 only"),
        ({"pytorch_version": "2.12.0"}, "Set py_version too"),
        ({"num_machines": "1:2"}, "fixed number"),
        ({"base_job_name": "my_job"}, "letters, digits and hyphens"),
        ({"distributed_type": "MODEL_PARALLEL"}, "FSDP"),
        ({"sagemaker_inputs_file": "project/train.py"}, "line 1: expected channel_name"),
        ({"sagemaker_metrics_file": "absent"}, "Cannot read sagemaker_metrics_file"),
        ({"additional_args": {"use_spot_instance": True}}, "Did you mean use_spot_instances?"),
        ({"additional_args": {"max_wait": 5}}, "for spot instances"),
        ({"additional_args": {"use_spot_instances": True, "max_wait": 5}}, "at least max_run"),
        ({"additional_args": {"environment": {"A": "x" * 513}}}, "Environment.A of the request has size 513"),
        ({"additional_args": {"environment": {"A-B": "x"}}}, "must match"),
        ({"additional_args": {"environment": {"AWS_SESSION_TOKEN": "x"}}}, "through its role"),
        ({"additional_args": {"subnets": ["subnet-1"]}}, "SecurityGroupIds"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_sent(cloud, config, cause):
    result = cloud.launch(**config)
    assert (result.code, cloud.calls) == (2, [])
    assert cause in result.err


def test_arguments_beyond_the_limit_and_a_listed_paceline_are_refused(cloud):
    assert "Put long values in a file" in cloud.launch("x" * 50000).err
    (cloud.project / "requirements.txt").write_text("numpy\nPaceline[s3]>=0.1\n")
    assert "not on PyPI" in cloud.launch().err
    assert cloud.calls == []


def test_the_archive_has_the_folder_and_paceline_and_no_secret(cloud, monkeypatch):
    kept = {"train.py", "pkg/__init__.py", "env/game.py", ".gitignore"}
    private = {".git/config", "pkg/.git", ".env", "pkg/.env.local", "prod.env", ".aws/credentials", "keys.ini"}
    for name in kept | private | {"py/pyvenv.cfg", "py/lib/x.py", "c/conda-meta/history", "pkg/__pycache__/a.pyc"}:
        (cloud.project / name).parent.mkdir(parents=True, exist_ok=True)
        (cloud.project / name).write_text(f"# {cloud.secret if name in private else name}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(cloud.project / "keys.ini"))
    (cloud.folder / "shared.py").write_text("shared")
    (cloud.folder / "ds.json").write_text("{}")
    links = {"settings": ".env", "linked.py": "../shared.py", "outside": "..", "pkg/loop": "..", "broken": "absent"}
    for name, target in links.items():
        (cloud.project / name).symlink_to(target)
    result = cloud.launch(distributed_type="DEEPSPEED", deepspeed_config={"deepspeed_config_file": "ds.json"})
    assert result.code == 0, result.err
    files = archive_of(cloud)
    assert {name for name in files if not name.startswith("_paceline")} == kept | {"linked.py"}
    assert files["linked.py"] == b"shared" and "outside links to a folder" in result.err
    assert "_paceline/paceline/_internal/launch/startup/sitecustomize.py" in files
    assert files[command_of(cloud.request)["variables"]["ACCELERATE_DEEPSPEED_CONFIG_FILE"]] == b"{}"
    assert cloud.secret not in repr((files, cloud.request, result))


def test_a_script_in_the_home_folder_takes_no_tokens_along(cloud, monkeypatch):
    for name in ".cache/huggingface/token", ".bash_history", "pkg/.boto", "pkg/.gitignore", "key.json":
        (cloud.project / name).parent.mkdir(parents=True, exist_ok=True)
        (cloud.project / name).write_text("text")
    monkeypatch.setenv("HOME", str(cloud.project))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "project/key.json")
    assert "is the home folder" in cloud.launch().err
    assert {name for name in archive_of(cloud) if not name.startswith("_paceline")} == {"train.py", "pkg/.gitignore"}


def test_the_secret_in_a_file_or_an_argument_stops_the_launch(cloud):
    in_argument = cloud.launch("--key", cloud.secret)
    (cloud.project / "keys.py").write_text(f"KEY = {cloud.secret!r}")
    in_file = cloud.launch()
    assert (in_argument.code, in_file.code, cloud.calls) == (2, 2, [])
    assert "arguments" in in_argument.err and "keys.py holds the AWS secret" in in_file.err
    assert cloud.secret not in in_argument.err + in_file.err


def test_the_job_installs_what_paceline_requires():
    listed = re.search(r"^dependencies = \[(.*?)^\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M)[1]
    required = {each for each in re.findall(r'"(.+)"', listed) if not each.startswith("torch>")}
    assert set(entry.REQUIREMENTS.values()) == required


def test_a_role_is_found_by_its_name_and_the_models_place_is_printed(cloud):
    role = cloud.client("iam").create_role(RoleName="named", Path="/service-role/", AssumeRolePolicyDocument="{}")
    cloud.client("s3").create_bucket(Bucket="mine", CreateBucketConfiguration={"LocationConstraint": "eu-west-1"})
    result = cloud.launch(iam_role_name="named", additional_args={"output_path": "s3://mine/runs/"})
    job = cloud.client("sagemaker").describe_training_job(TrainingJobName=cloud.request["TrainingJobName"])
    assert job["RoleArn"] == role["Role"]["Arn"]
    assert (result.code, result.out) == (0, f"The model is at {job['ModelArtifacts']['S3ModelArtifacts']}\n")
    assert "s3://mine/runs/" in result.out and "train.py" in archive_of(cloud)


def test_a_missing_role_bucket_and_credentials_give_their_causes(cloud, monkeypatch):
    role = cloud.launch(iam_role_name="absent")
    bucket = cloud.launch(additional_args={"output_path": "s3://absent"})
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    credentials, at_lookup = cloud.launch(), cloud.launch(iam_role_name="absent")
    assert {each.code for each in (role, bucket, credentials, at_lookup)} == {2}
    assert "find the IAM role absent" in role.err and "Create a role" in role.err
    assert "Create the bucket" in bucket.err
    assert all("no AWS credentials" in each.err and "aws configure" in each.err for each in (credentials, at_lookup))
    assert "CreateTrainingJob" not in dict(cloud.calls)


def test_paged_logs_of_each_instance_are_shown_once_in_spite_of_throttling(cloud):
    logs, looks = cloud.client("logs"), []
    logs.create_log_group(logGroupName=job_monitor.LOG_GROUP)

    def describe(parameters):
        looks.append(1)
        for host in "algo-1", "algo-2":
            stream = {
                "logGroupName": job_monitor.LOG_GROUP,
                "logStreamName": f"{parameters['TrainingJobName']}/{host}-17",
            }
            if len(looks) == 1:
                logs.create_log_stream(**stream)
            lines = [{"timestamp": int(time.time() * 1000), "message": f"{len(looks)}.{i}"} for i in range(3)]
            logs.put_log_events(**stream, logEvents=lines)
        running = {"TrainingJobStatus": "InProgress", "SecondaryStatus": "Training"}
        return {1: running, 2: error("ThrottlingException", "Rate exceeded"), 3: running}.get(len(looks))

    pages = in_turn(None, error("ThrottlingException"), None)
    cloud.answers = {
        "DescribeTrainingJob": describe,
        "DescribeLogStreams": lambda parameters: parameters.update(limit=1),
        "GetLogEvents": lambda parameters: parameters.update(limit=2) or pages(parameters),
    }
    result = cloud.launch(num_machines=2)
    assert result.code == 0, result.err
    for label in "[algo-1] ", "[algo-2] ":
        shown = [line.removeprefix(label) for line in result.out.splitlines() if line.startswith(label)]
        assert shown == [f"{look}.{i}" for look in range(1, 6) for i in range(3)]
    assert result.err.count("paceline: Training\n") == result.err.count("Rate exceeded") == 1


@pytest.mark.parametrize(
    ("operation", "answer", "code", "texts"),
    [
        ("DescribeTrainingJob", {"TrainingJobStatus": "Failed", "FailureReason": "OOM"}, 1, ["has failed: OOM"]),
        (
            "DescribeTrainingJob",
            {"TrainingJobStatus": "Stopped", "SecondaryStatus": "MaxRuntimeExceeded"},
            1,
            ["has stopped: MaxRuntimeExceeded"],
        ),
        ("DescribeTrainingJob", error("ThrottlingException"), 2, ["limiting", "stop-training-job"]),
        ("CreateTrainingJob", error("ThrottlingException"), 2, ["create the training job", "Try again"]),
        ("CreateTrainingJob", error("ResourceLimitExceeded", "0 instances"), 2, ["0 instances", "Service Quotas"]),
        ("DescribeLogStreams", error("AccessDeniedException"), 0, ["read the job's log", "in CloudWatch"]),
    ],
)
def test_failures_give_their_cause(cloud, operation, answer, code, texts):
    cloud.answers[operation] = in_turn(answer)
    result = cloud.launch()
    assert result.code == code
    assert all(text in result.err for text in texts), result.err


def test_ctrl_c_says_how_to_stop_the_job(cloud):
    def interrupt(parameters):
        raise KeyboardInterrupt

    cloud.answers["DescribeTrainingJob"] = interrupt
    result, name = cloud.launch(), cloud.request["TrainingJobName"]
    assert result.code == 130
    assert f"aws sagemaker stop-training-job --training-job-name {name} --region eu-west-1" in result.err
