"""Checkpoints of DTensors, to and from other layouts and numbers of processes."""

import os
import pickle
import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from paceline import (
    Accelerator,
    CheckpointError,
    DamagedCheckpointError,
    DeepSpeedPlugin,
    FullyShardedDataParallelPlugin,
    ProjectConfiguration,
)
from tests.support.checkpoints import (
    Box,
    Job,
    Net,
    Trap,
    as_its_own_machine,
    assert_same,
    flip_a_byte,
    no_room_beyond,
    on_main,
    whole,
)
from tests.support.harness import Cases

cases = Cases(__file__)


class ShardedJob(Job):
    """Shards by hand, so that nothing but the checkpoint code is under test."""

    def __init__(self, seed=0, shard=None, optimizer=None, **options):
        torch.manual_seed(seed)
        self.accelerator, self.model, self.seen = Accelerator(cpu=True, **options), Net(), []
        (shard or shard_fully)(self.model, init_device_mesh("cpu", (dist.get_world_size(),)))
        optimizer = (optimizer or torch.optim.AdamW)(self.model.parameters(), lr=0.02)
        self.accelerator.prepare_model(self.model, evaluation_mode=True)
        self.optimizer, self.scheduler = self.accelerator.prepare(
            optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
        )


def shard_fully(model, mesh):
    fully_shard(model.hidden, mesh=mesh)
    fully_shard(model, mesh=mesh)


def shard_one_layer(model, mesh):
    model.hidden = torch.nn.Sequential(torch.nn.Linear(6, 12), torch.nn.Linear(12, 6))
    parallelize_module(model.hidden, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})


@cases.on(2)
def test_a_sharded_run_goes_on_exactly(folder):
    for blocking in (True, False):
        job = ShardedJob().train()
        saving = job.accelerator.save_state(folder / "run", blocking=blocking)
        expected = job.train().state()
        if not blocking:
            saving.result()
        other = ShardedJob(seed=1)
        other.accelerator.load_state(folder / "run")
        assert_same(other.train().state(), expected)
    assert {"pytorch_model_fsdp_0", "optimizer_sharded"} <= set(os.listdir(folder / "run"))


@cases.on(2)
def test_sharded_and_whole_checkpoints_load_into_each_other(folder):
    for saver, loader in [(ShardedJob, Job), (Job, ShardedJob)]:
        for safe in (True, False):
            job, other = saver().train(), loader(seed=1)
            job.accelerator.save_state(folder / "run", safe_serialization=safe)
            other.accelerator.load_state(folder / "run")
            assert_same(other.state(), job.state())
            torch.testing.assert_close(other.train().weights(), job.train().weights())


@cases.on(2)
def test_tensor_parallel_layers_beside_plain_ones(folder):
    job, other = (ShardedJob(seed, shard_one_layer, fast_path=False) for seed in (0, 1))
    job.work(torch.arange(4))
    job.accelerator.save_state(folder / "run")
    other.accelerator.load_state(folder / "run")
    for each in (job, other):
        each.work(torch.arange(5))
    assert_same(other.state(), job.state())


@cases.on(2)
def test_a_registered_object_may_hold_dtensors(folder):
    job, other = ShardedJob(), ShardedJob(seed=1)
    boxes = [Box([each.model.hidden.weight.detach().clone(), "text"]) for each in (job, other)]
    for each, box in zip((job, other), boxes, strict=True):
        each.accelerator.register_for_checkpointing(box)
    job.accelerator.save_state(folder / "run")
    other.accelerator.load_state(folder / "run")
    assert_same(whole(boxes[1].value[0]), whole(boxes[0].value[0]))
    assert boxes[1].value[1] == "text"


@cases.on(2)
def test_torch_reads_the_folder(folder):
    job = ShardedJob().train()
    job.accelerator.save_state(folder / "run")
    on_main(job, lambda: dcp_to_torch_save(folder / "run/pytorch_model_fsdp_0", folder / "merged.pt"))
    assert_same(torch.load(folder / "merged.pt")["model"], job.weights())


@cases.on(2)
def test_a_damaged_shard_is_named_on_every_process(folder):
    job = ShardedJob().train()
    job.accelerator.save_state(folder / "run")
    on_main(job, lambda: flip_a_byte(folder / "run/optimizer_sharded/__1_0.distcp"))
    with pytest.raises(DamagedCheckpointError, match=r"optimizer_sharded/__1_0.distcp"):
        job.accelerator.load_state(folder / "run")


@cases.on(2)
def test_code_in_the_metadata_does_not_run(folder):
    def plant():
        (folder / "run/paceline_manifest.json").unlink()
        (folder / "run/optimizer_sharded/.metadata").write_bytes(pickle.dumps(Trap(folder / "ran")))

    job = ShardedJob().train()
    job.accelerator.save_state(folder / "run")
    on_main(job, plant)
    with pytest.raises(CheckpointError, match="makedirs"):
        job.accelerator.load_state(folder / "run")
    assert not (folder / "ran").exists()


@cases.on(2)
def test_deepspeed_resumes_and_runs_pickled_code_only_on_request(folder):
    job, other = (Job(seed, deepspeed_plugin=DeepSpeedPlugin(zero_stage=2)) for seed in (0, 1))
    job.train().accelerator.save_state(folder / "run", blocking=False).result()
    other.accelerator.load_state(folder / "run")
    assert_same(other.train().weights(), job.train().weights())
    job.accelerator.save_state(folder / "run", client_state={"note": Trap(folder / "ran")})
    with pytest.raises(CheckpointError, match=r"model_states\.pt.*weights_only"):
        other.accelerator.load_state(folder / "run")
    assert not (folder / "ran").exists()
    other.accelerator.wait_for_everyone()
    other.accelerator.load_state(folder / "run", load_kwargs={"weights_only": False})
    assert (folder / "ran").exists()
    with pytest.raises(CheckpointError, match=r"model_states\.pt.*weights_only"):
        Job().accelerator.load_state(folder / "run")
    plain = Job(1)
    plain.accelerator.load_state(folder / "run", load_kwargs={"weights_only": False})
    assert_same(plain.weights(), job.weights())


@cases.on(2)
def test_a_full_disk_under_deepspeed_raises_on_all(folder):
    job, other = (Job(seed, deepspeed_plugin=DeepSpeedPlugin(zero_stage=2)) for seed in (0, 1))
    job.train().accelerator.save_state(folder / "run")
    # The larger size strikes the script that DeepSpeed copies into the checkpoint.
    for rank, size in [(0, 1000), (1, 1000), (0, 20_000)]:
        is_here = job.accelerator.process_index == rank
        with no_room_beyond(size, is_here), pytest.raises(CheckpointError, match="could not be saved"):
            job.accelerator.save_state(folder / "run")
    other.accelerator.load_state(folder / "run")
    assert_same(other.train().weights(), job.train().weights())
    job.accelerator.save_state(folder / "run")


@cases.on(2)
def test_shards_on_machines_without_a_shared_disk(folder):
    job = ShardedJob().train()
    rank = job.accelerator.process_index
    with as_its_own_machine(folder / str(rank)):
        with pytest.raises(CheckpointError, match="save_on_each_node"):
            job.accelerator.save_state("run")
        job.accelerator.project_configuration = ProjectConfiguration(save_on_each_node=True)
        job.accelerator.save_state("run", blocking=False).result()
    assert not (folder / f"{rank}/run/optimizer_sharded/__{1 - rank}_0.distcp").exists()
    other = ShardedJob(seed=1)
    with as_its_own_machine(folder / str(1 - rank)):  # The machines come back in another order.
        other.accelerator.load_state("run")
    assert_same(other.state(), job.state())


@cases.on(2)
def test_the_fsdp_plugin_with_checkpoint_every_and_a_model_on_the_meta_device(folder):
    def build(seed, place, model=Net):
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2)
        return Job(seed, model=model, fsdp_plugin=plugin, project_dir=place, global_batch_size=8, checkpoint_every=2)

    def empty():
        model = Net().to("meta")
        model.head.weight = model.embed.weight
        return model

    def train(job):
        for _ in range(job.accelerator.resume().epoch, 1):
            for batch in job.loader:
                job.work(batch)
                with torch.no_grad():
                    job.model(batch)  # Leaves the weights gathered.
        job.accelerator.end_training()
        return job

    expected = train(build(0, folder)).state()
    assert (folder / "checkpoints/checkpoint_0/pytorch_model_fsdp_0").is_dir()
    for model in (Net, empty):
        resumed = train(build(1, folder, model))
        assert len(resumed.seen) == 2
        assert_same(resumed.state(), expected)
    resumed.accelerator.save_model(resumed.model, folder / "model")
    resumed.accelerator.wait_for_everyone()
    del expected["model"]["head.weight"]
    assert_same(load_file(folder / "model/model.safetensors"), expected["model"])


@cases.on(2)
def test_a_full_disk_under_one_ranks_shard(folder):
    job, other = ShardedJob().train(), ShardedJob(seed=1)
    job.accelerator.save_state(folder / "run")
    expected = job.state()
    with no_room_beyond(1000, job.accelerator.is_last_process), pytest.raises(CheckpointError, match="rank 1 did not"):
        job.train().accelerator.save_state(folder / "run", blocking=False).result()
    other.accelerator.load_state(folder / "run")
    assert_same(other.state(), expected)


@cases.recorded(on=[2])
def saved_on_two(folder):
    job = ShardedJob().train()
    job.accelerator.save_state(folder / "run")
    on_main(job, lambda: shutil.make_archive(str(folder / "run"), "tar", folder / "run"))
    return (folder / "run.tar").read_bytes(), job.state()


@cases.recorded(on=[3])
def loaded_on_three():
    job = ShardedJob(seed=1)
    job.accelerator.load_state(os.environ["SAVED_ON_TWO"])
    return job.state()


def test_shards_of_two_processes_load_on_one_and_on_three(tmp_path):
    archive, expected = cases.results(saved_on_two, 2)[0]
    (tmp_path / "run.tar").write_bytes(archive)
    shutil.unpack_archive(tmp_path / "run.tar", tmp_path / "run")
    alone = Job(seed=1)
    alone.accelerator.load_state(tmp_path / "run")
    assert_same(alone.state(), expected)
    cases.env["SAVED_ON_TWO"] = str(tmp_path / "run")
    for state in cases.results(loaded_on_three, 3):
        assert_same(state, expected)
