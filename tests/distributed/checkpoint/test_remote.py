"""Checkpoints in S3, as a moto server on loopback plays it."""

import itertools
import os
import secrets
import tempfile

import fsspec
import pytest
import torch
from moto.server import ThreadedMotoServer

from paceline import CheckpointError, DamagedCheckpointError, ProjectConfiguration
from paceline._internal.checkpoint.storage.fsspec_store import RemoteFolder
from tests.distributed.checkpoint.test_crashes import NotedJob
from tests.distributed.checkpoint.test_sharded import ShardedJob
from tests.support.checkpoints import Job, assert_same, draws
from tests.support.harness import Cases, paceline_warnings

cases = Cases(__file__)


def connect(endpoint):
    fsspec.config.conf["s3"] = {"client_kwargs": {"endpoint_url": endpoint}}
    return fsspec.filesystem("s3")


@pytest.fixture(scope="module", autouse=True)
def store():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    cases.env["MOTO"] = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    store = connect(cases.env["MOTO"])
    store.mkdir("bucket")
    yield store
    del fsspec.config.conf["s3"]
    server.stop()


@pytest.fixture
def url():
    return f"s3://bucket/{secrets.token_hex(4)}"


def keys(store, url):
    store.invalidate_cache()
    return sorted(key.removeprefix(url.removeprefix("s3://") + "/") for key in store.find(url))


def write(store, url, data):
    with store.open(url, "wb") as file:
        file.write(data)


@cases.on(2)
def test_two_machines_save_and_resume(folder):
    store, url = connect(os.environ["MOTO"]), "s3://bucket/two"
    job, other = (
        NotedJob(seed, project_config=ProjectConfiguration(url, automatic_checkpoint_naming=True, total_limit=1))
        for seed in (0, 1)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(folder / str(job.accelerator.process_index)))
        assert job.accelerator.resume().step == 0
        job.accelerator.save_state()
        assert job.train().accelerator.save_state(blocking=False).result() == f"{url}/checkpoints/checkpoint_1"
        expected = job.state(), draws()
        assert other.accelerator.resume().step == 4
        assert not os.listdir(tempfile.gettempdir())
    assert_same((other.state(), draws()), expected)
    assert {key.split("/")[1] for key in keys(store, url)} == {"checkpoint_1"}


@cases.on(2)
def test_sharded_state():
    connect(os.environ["MOTO"])
    job, other = ShardedJob().train(), ShardedJob(seed=1)
    job.accelerator.save_state("s3://bucket/sharded")
    other.accelerator.load_state("s3://bucket/sharded")
    assert_same(other.state(), job.state())


def test_the_store_may_stop_answering_after_any_request(store, url, monkeypatch):
    old, new, reader = Job(1).train(), Job(2).train(), Job(3)
    write(store, f"{url}/mine.txt", b"the user's")
    survivors = []
    for limit in itertools.count():
        old.accelerator.save_state(url)
        assert len(keys(store, url)) == 6
        requests = itertools.count()
        with monkeypatch.context() as patch:
            for name in ("put", "delete"):

                def failing(*arguments, real=getattr(RemoteFolder, name), requests=requests, limit=limit):  # noqa: B008
                    if next(requests) >= limit:
                        raise ConnectionError("gone")
                    real(*arguments)

                patch.setattr(RemoteFolder, name, failing)
            try:
                new.accelerator.save_state(url)
                break
            except CheckpointError as error:
                assert "gone" in str(error)
        reader.accelerator.load_state(url)
        survivors.append(old if torch.equal(reader.model.offset, old.model.offset) else new)
        assert_same(reader.state(), survivors[-1].state())
    assert survivors == [old] * 5 + [new] * 4  # Four files and the manifest go up, and then four files go.
    assert "mine.txt" in keys(store, url)


def test_damage_is_found_and_resume_takes_the_one_before(store, url):
    job = Job(project_dir=url)
    job.train().accelerator.save_state()
    newest = job.train().accelerator.save_state()
    (name,) = [key for key in keys(store, newest) if key.endswith("optimizer.bin")]
    write(store, f"{newest}/{name}", b"short")
    with pytest.raises(DamagedCheckpointError, match=r"optimizer\.bin has 5 bytes"):
        job.accelerator.load_state(newest)
    store.rm(f"{newest}/{name}")
    with paceline_warnings() as warned:
        assert job.accelerator.resume().step == 2
    assert "optimizer.bin is missing" in warned[0]


def test_a_downloaded_copy_loads_and_can_be_saved_over(store, url, tmp_path):
    job, other = Job().train(), Job(seed=1)
    job.accelerator.save_state(url)
    for key in keys(store, url):
        (tmp_path / key).parent.mkdir(exist_ok=True)
        (tmp_path / key).write_bytes(store.cat(f"{url}/{key}"))
    other.accelerator.load_state(tmp_path)
    assert_same(other.state(), job.state())
    other.accelerator.save_state(tmp_path)
    assert all(each.is_file() for each in tmp_path.iterdir())


def test_single_files_and_models(store, url):
    job = Job()
    job.accelerator.save({"a": 1}, f"{url}/one.pt")
    job.accelerator.save_model(job.model, url, max_shard_size=200)
    job.accelerator.save_model(job.model, url)
    assert keys(store, url) == ["model.safetensors", "one.pt"]


def test_shards_replace_shards_of_the_same_names(store, url):
    job = Job()
    for place, models in [("again", [Job(seed=1).model, job.model]), ("once", [job.model])]:
        for model in models:
            job.accelerator.save_model(model, f"{url}/{place}", max_shard_size=200)
    again, once = ({key: store.cat(f"{at}/{key}") for key in keys(store, at)} for at in (f"{url}/again", f"{url}/once"))
    assert len(once) > 2 and again == once


def test_a_failed_upload_of_a_model_keeps_the_earlier_one(store, url, monkeypatch):
    def fail(*_):
        raise ConnectionError("gone")

    job = Job()
    job.accelerator.save_model(job.model, url, max_shard_size=200)
    before = {key: store.cat(f"{url}/{key}") for key in keys(store, url)}
    monkeypatch.setattr(RemoteFolder, "put", fail)
    with pytest.raises(ConnectionError):
        job.accelerator.save_model(Job(seed=1).model, url, max_shard_size=200)
    assert len(before) > 2 and before == {key: store.cat(f"{url}/{key}") for key in keys(store, url)}


def test_a_bucket_that_does_not_exist():
    with pytest.raises(CheckpointError, match="s3://missing/run could not be saved"):
        Job().accelerator.save_state("s3://missing/run")


def test_the_best_stay_and_a_damaged_one_does_not_count(store, url):
    accelerator = Job(project_config=ProjectConfiguration(url, keep_best=1)).accelerator
    for metric in (3, 1, 2):
        accelerator.save_state(metric=metric)
    assert accelerator.best_checkpoint() == f"{url}/checkpoints/checkpoint_1"
    store.rm(next(f"{url}/{key}" for key in keys(store, url) if "checkpoint_1/" in key and "optimizer" in key))
    with paceline_warnings() as warned:
        accelerator.save_state(metric=4)
        assert accelerator.best_checkpoint() == f"{url}/checkpoints/checkpoint_2"
    assert {key.split("/")[1] for key in keys(store, url)} == {f"checkpoint_{number}" for number in (1, 2, 3)}
    assert len(warned) == 2
