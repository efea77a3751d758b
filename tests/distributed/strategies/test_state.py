"""Checkpoints under every strategy, and between them."""

import gc
import os
import shutil
import tempfile
import weakref
from pathlib import Path

import deepspeed  # noqa: F401
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.utils.data import DataLoader
from transformers import LlamaForCausalLM

import paceline
from paceline import Accelerator, FullyShardedDataParallelPlugin, ProjectConfiguration
from paceline._internal.cli.main import main
from paceline.utils import (
    load_fsdp_model,
    load_fsdp_optimizer,
    merge_fsdp_weights,
    save_fsdp_model,
    save_fsdp_optimizer,
)
from tests.support.harness import Cases
from tests.support.sharding import (
    STRATEGIES,
    Regressor,
    adamw,
    assert_weights,
    expected,
    llama,
    llama_config,
    plain_fit,
    rank,
    rows,
    samples,
    train,
)

cases = Cases(__file__)
TIED = {"tie_word_embeddings": True}
FIRST = "checkpoints/checkpoint_0"
REFERENCE = (18, 6, True)
FORMS = {
    "whole": ("FULL_STATE_DICT", True),
    "shards": ("SHARDED_STATE_DICT", True),
    "ranks": ("SHARDED_STATE_DICT", False),
}


@pytest.fixture(scope="module", autouse=True)
def between_launches():
    with tempfile.TemporaryDirectory() as folder:
        cases.env["SHARED_FOLDER"] = folder
        yield Path(folder)


def start(name, seed=0, **arguments):
    accelerator, model = Accelerator(**STRATEGIES[name](), global_batch_size=6, **arguments), llama(seed, **TIED)
    return accelerator, *accelerator.prepare(model, adamw(model), DataLoader(samples(18, ragged=True), 1))


def one_step(accelerator, loader):
    for batch in loader:
        yield batch
        if accelerator.sync_gradients:
            return


def save_after_one_step(name, folder):
    accelerator, model, optimizer, loader = start(name, project_config=ProjectConfiguration(folder, None, True))

    def saving():
        for index, batch in enumerate(loader):
            yield batch
            if accelerator.sync_gradients and index < accelerator.gradient_accumulation_steps:
                accelerator.save_state()

    train(accelerator, model, optimizer, saving(), weighted=True)


def continue_from(name, folder):
    accelerator, model, optimizer, loader = start(name, seed=9, project_dir=folder)
    assert accelerator.resume().step == 1
    losses = train(accelerator, model, optimizer, loader, weighted=True)["losses"]
    reference = expected(*REFERENCE, **TIED)
    assert losses == pytest.approx(reference["losses"][1:], abs=1e-5), name
    assert_weights(accelerator, model, reference["weights"])


@cases.recorded(on=[2])
def saved_under_fsdp():
    save_after_one_step("FSDP", Path(os.environ["SHARED_FOLDER"]) / "run")


@cases.recorded(on=[1, 3])
def continued():
    for name in ("DDP", "FSDP"):
        continue_from(name, Path(os.environ["SHARED_FOLDER"]) / "run")


@pytest.mark.parametrize("processes", [3, 1])
def test_a_run_saved_under_fsdp_on_2_continues_elsewhere_with_the_same_losses(processes):
    cases.results(saved_under_fsdp, 2)
    cases.results(continued, processes)


@cases.on(2)
def test_checkpoints_load_across_layouts(folder):
    names = ["DDP", "FSDP", "TP 2", "CP 2"]
    for saver, loader in zip(names, names[1:] + names[:1], strict=True):
        save_after_one_step(saver, folder / saver)
        continue_from(loader, folder / saver)
    continue_from("FSDP", folder / "TP 2")


@cases.on(2)
def test_zero_resumes_exactly_and_notices_damage(folder):
    for name in ("ZeRO 1", "ZeRO 2", "ZeRO 3"):
        save_after_one_step(name, folder / name)
        continue_from(name, folder / name)
    accelerator = start("ZeRO 3")[0]
    if rank() == 0:
        file = next((folder / "ZeRO 3").rglob("*rank_1*optim_states.pt"))
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 1
        file.write_bytes(content)
    accelerator.wait_for_everyone()
    with pytest.raises(paceline.PacelineError, match=r"optim_states\.pt"):
        accelerator.load_state(folder / "ZeRO 3" / FIRST)


@cases.on(2)
def test_periodic_checkpoints_and_resume(folder):
    for name in ("FSDP", "ZeRO 2"):
        accelerator, model, optimizer, loader = start(name, project_dir=folder / name, checkpoint_every=2)
        train(accelerator, model, optimizer, loader, weighted=True)
        accelerator.end_training()
        accelerator, model, optimizer, loader = start(name, seed=9, project_dir=folder / name)
        assert accelerator.resume().step == 2
        train(accelerator, model, optimizer, loader, weighted=True)
        assert_weights(accelerator, model, expected(*REFERENCE, **TIED)["weights"])


@cases.on(2)
def test_a_checkpoint_after_a_forward_pass_holds_the_shards(folder):
    plugin = FullyShardedDataParallelPlugin(reshard_after_forward=False)
    accelerator, model = Accelerator(fsdp_plugin=plugin), Regressor()
    model, _ = accelerator.prepare(model, adamw(model))
    before = model(*rows(4).tensors)
    accelerator.save_state(folder / "saved")
    other, model = Accelerator(fsdp_plugin=plugin), Regressor(1)
    model, _ = other.prepare(model, adamw(model))
    model(*rows(4).tensors)
    other.load_state(folder / "saved")
    assert model(*rows(4).tensors) == before


@cases.on(2)
def test_save_model_writes_whole_weights(folder):
    for name in ("FSDP", "TP 2", "ZeRO 2", "ZeRO 3"):
        accelerator, model, *_ = start(name)
        accelerator.save_model(model, folder / name)
        accelerator.wait_for_everyone()
        saved, whole = load_file(folder / name / "model.safetensors"), llama(**TIED).state_dict()
        assert len(saved) == len(whole) - 1
        torch.testing.assert_close(saved, {key: whole[key] for key in saved})


@cases.on(2)
def test_a_frozen_model_that_zero_has_sharded_is_saved_and_loaded(folder):
    def prepared(seed, **sizes):
        accelerator = Accelerator(**STRATEGIES["ZeRO 3"]())
        return accelerator, accelerator.prepare(llama(seed, **sizes))

    prepared(0)[0].save_state(folder / "saved")
    accelerator, model = prepared(1)
    accelerator.load_state(folder / "saved")
    assert_weights(accelerator, model, llama(0).state_dict())
    with pytest.raises(ValueError, match=r"embed_tokens.weight is \(32, 16\) in the file and \(8, 16\)"):
        prepared(1, vocab_size=8)[0].load_state(folder / "saved")


@cases.on(2)
def test_the_fsdp_helpers_in_every_format(folder):
    for kind, use_dcp, names, reader in [
        ("FULL_STATE_DICT", True, {"pytorch_model_fsdp.bin", "optimizer.bin"}, "TP 2"),
        ("SHARDED_STATE_DICT", False, {"pytorch_model_fsdp_0", "optimizer_0"}, "FSDP"),
        ("SHARDED_STATE_DICT", True, {"pytorch_model_fsdp_0", "optimizer_0"}, "DDP"),
    ]:
        plugin = FullyShardedDataParallelPlugin(state_dict_type=kind)
        accelerator, model, optimizer, loader = start("FSDP")
        train(accelerator, model, optimizer, one_step(accelerator, loader), weighted=True)
        save_fsdp_model(plugin, accelerator, model, folder, use_dcp=use_dcp)
        save_fsdp_optimizer(plugin, accelerator, optimizer, model, folder, use_dcp=use_dcp)
        assert {each.name for each in folder.iterdir()} == names
        accelerator, model, optimizer, loader = start(reader, seed=9)
        load_fsdp_model(plugin, accelerator, model, folder, use_dcp=use_dcp)
        load_fsdp_optimizer(plugin, accelerator, optimizer, model, folder, use_dcp=use_dcp)
        rest = accelerator.skip_first_batches(loader, accelerator.gradient_accumulation_steps)
        train(accelerator, model, optimizer, rest, weighted=True)
        assert_weights(accelerator, model, expected(*REFERENCE, **TIED)["weights"])
    with pytest.raises(ValueError, match=r"embed_tokens.weight is \(32, 16\) in the file and \(8, 16\) in the model"):
        load_fsdp_model(plugin, accelerator, llama(vocab_size=8), folder)
    with pytest.raises(ValueError, match="There is neither"):
        load_fsdp_model(plugin, accelerator, model, folder, model_index=1)


@cases.on(2)
def test_a_model_prepared_on_the_meta_device_gets_its_weights_from_shards(folder):
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2)
    accelerator = Accelerator(fsdp_plugin=plugin, gradient_accumulation_steps=4)
    save_fsdp_model(plugin, accelerator, accelerator.prepare(llama()), folder)
    with paceline.init_empty_weights():
        model = LlamaForCausalLM(llama_config())
    model, optimizer, loader = accelerator.prepare(model, adamw(model), DataLoader(samples(8), 1))
    load_fsdp_model(plugin, accelerator, model, folder)
    train(accelerator, model, optimizer, loader)
    assert_weights(accelerator, model, expected(8, 8)["weights"])


def command(*arguments):
    with pytest.raises(SystemExit) as exit:
        main([str(each) for each in arguments])
    return exit.value.code


def test_merge_weights_joins_a_checkpoint(between_launches, tmp_path, capsys):
    cases.results(saved_under_fsdp, 2)
    saved = Path(shutil.copytree(between_launches / "run" / FIRST, tmp_path / "run"))
    reference = expected(6, 6, True, **TIED)["weights"]
    assert not command("merge-weights", saved, tmp_path / "safe")
    merged = load_file(tmp_path / "safe" / "model.safetensors")
    torch.testing.assert_close(merged, dict(reference), atol=1e-5, rtol=0)
    shards = saved / "pytorch_model_fsdp_0"
    assert command("merge-weights", shards, shards / "inside", "--remove_checkpoint_dir") == 2
    assert command("merge-weights", tmp_path / "safe", tmp_path / "none") == 2
    assert "holds no sharded weights" in capsys.readouterr().err
    assert not command("merge-weights", shards, tmp_path / "bin", "--unsafe_serialization", "--remove-checkpoint-dir")
    torch.testing.assert_close(torch.load(tmp_path / "bin" / "pytorch_model.bin"), merged)
    assert not shards.exists()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_merging_runs_no_code_from_the_checkpoint(tmp_path):
    class Intruder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "intruded"),)

    dcp.save({"model": {"weight": torch.ones(1), "extra": Intruder()}}, checkpoint_id=tmp_path / "shards", no_dist=True)
    with pytest.raises(paceline.PacelineError, match="cannot read"):
        merge_fsdp_weights(tmp_path / "shards", tmp_path / "out", remove_checkpoint_dir=True)
    assert not (tmp_path / "intruded").exists() and (tmp_path / "shards").exists()


class Counting(Regressor):
    """Its extra state is a tensor that grows, as that of Transformer Engine's layers does."""

    seen = ()

    def get_extra_state(self):
        return torch.tensor(self.seen, dtype=torch.uint8)

    def set_extra_state(self, state):
        self.seen = tuple(state.tolist())


@cases.on(2)
def test_extra_state_that_is_a_tensor_is_restored(folder):
    def prepared(name, seen=()):
        accelerator, model = Accelerator(**STRATEGIES[name]()), Counting()
        model.seen = seen
        accelerator.prepare(model)
        return accelerator, model

    for name in ("DDP", "FSDP", "ZeRO 3"):
        prepared(name, (1, 2, 3))[0].save_state(folder / name)
        accelerator, model = prepared(name)
        accelerator.load_state(folder / name)
        assert model.seen == (1, 2, 3), name
    for kind, use_dcp in FORMS.values():
        plugin = FullyShardedDataParallelPlugin(state_dict_type=kind)
        save_fsdp_model(plugin, *prepared("FSDP", (4, 5)), folder, use_dcp=use_dcp)
        accelerator, model = prepared("FSDP")
        load_fsdp_model(plugin, accelerator, model, folder)
        assert model.seen == (4, 5), (kind, use_dcp)


@cases.on(2)
def test_trainers_files_of_the_first_release_and_of_torch_itself_load(folder):
    """Each holds `Regressor()` under FSDP on two ranks, after one step on the first four rows."""

    def prepared(seed):
        accelerator, model = Accelerator(**STRATEGIES["FSDP"]()), Regressor(seed)
        return accelerator, *accelerator.prepare(model, adamw(model))

    def step(accelerator, model, optimizer, batch):
        accelerator.backward(model(*batch))
        optimizer.step()
        optimizer.zero_grad()

    accelerator, model, optimizer = prepared(0)
    step(accelerator, model, optimizer, rows(8)[:4])
    weights, moments = get_state_dict(model, optimizer.optimizer)
    dcp.save({"model": weights}, checkpoint_id=folder / "pytorch_model_fsdp_0")
    dcp.save({"optimizer": moments}, checkpoint_id=folder / "optimizer_0")
    for place in (folder, *(Path(__file__).parents[2] / "released/trainer_files" / form for form in FORMS)):
        accelerator, model, optimizer = prepared(9)
        load_fsdp_model(None, accelerator, model, place)
        load_fsdp_optimizer(None, accelerator, optimizer, model, place)
        step(accelerator, model, optimizer, rows(8)[4:])
        assert_weights(accelerator, model, plain_fit(Regressor(), 8))


@cases.on(2)
def test_free_memory_frees_deepspeeds_engines():
    for name in ("ZeRO 1", "ZeRO 2", "ZeRO 3"):
        accelerator, model = Accelerator(**STRATEGIES[name]()), Regressor()
        held = [weakref.ref(model), weakref.ref(model.up.weight)]
        model, optimizer = accelerator.prepare(model, adamw(model))
        held += [weakref.ref(model), weakref.ref(model.optimizer)]
        accelerator.backward(model(*rows(4).tensors))
        optimizer.step()
        model, optimizer = accelerator.free_memory(model, optimizer)
        gc.collect()
        assert [each() is None for each in held] == [True] * 4, name


@cases.on(2)
def test_free_memory_leaves_a_frozen_model_working_unless_it_is_given_up():
    accelerator = Accelerator(**STRATEGIES["ZeRO 3"]())
    frozen = accelerator.prepare(Regressor())
    held = weakref.ref(frozen.module)
    accelerator.free_memory()
    with torch.no_grad():
        torch.testing.assert_close(frozen(*rows(4).tensors), Regressor()(*rows(4).tensors))
    (frozen,) = accelerator.free_memory(frozen)
    gc.collect()
    assert held() is None
