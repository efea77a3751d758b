"""`save`, `load` and `save_model`."""

import io
import json
import os
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, BertConfig, GPT2Config

from paceline import Accelerator, CheckpointError, SettingError, UnsupportedError, cpu_offload, disk_offload, utils
from tests.support.checkpoints import Net, assert_same
from tests.support.harness import paceline_warnings

MODELS = [
    (AutoModelForCausalLM, GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=2, n_head=2)),
    (
        AutoModelForMaskedLM,
        BertConfig(vocab_size=50, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8),
    ),
]


@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize(("kind", "config"), MODELS)
def test_from_pretrained_loads_what_save_model_wrote(tmp_path, kind, config, safe):
    accelerator = Accelerator(cpu=True)
    config.save_pretrained(tmp_path)
    for size, is_sharded in [("2KB", True), ("1GB", False), ("3 KiB", True), (10**6, False), (10**6, False)]:
        model = accelerator.prepare(kind.from_config(config))
        accelerator.save_model(model, tmp_path, size, safe)
        loaded, report = kind.from_pretrained(tmp_path, output_loading_info=True)
        assert_same(loaded.state_dict(), model.state_dict())
        assert not any(report.values())
        assert loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight
        indexes = [json.loads(path.read_text()) for path in tmp_path.glob("*.index.json")]
        assert len(indexes) == is_sharded
        assert len(os.listdir(tmp_path)) == 2 + sum(len(set(index["weight_map"].values())) for index in indexes)


def test_shards_respect_the_limit_and_hold_each_tied_tensor_once(tmp_path):
    model = Net()
    Accelerator(cpu=True).save_model(model, tmp_path, max_shard_size=168)
    shards = [load_file(path) for path in sorted(tmp_path.glob("*.safetensors"))]
    assert [sorted(shard) for shard in shards] == [["offset"], ["embed.weight"], ["hidden.bias", "hidden.weight"]]
    assert json.loads((tmp_path / "model.safetensors.index.json").read_text())["metadata"] == {"total_size": 360}


@pytest.mark.parametrize("to_disk", [False, True])
def test_an_offloaded_model(tmp_path, to_disk):
    model, cpu = Net(), torch.device("cpu")
    expected = {name: value.clone() for name, value in model.state_dict().items() if name != "head.weight"}
    disk_offload(model, tmp_path / "offload", cpu) if to_disk else cpu_offload(model, cpu)
    Accelerator(cpu=True).save_model(model, tmp_path)
    assert_same(load_file(tmp_path / "model.safetensors"), expected)
    assert model.hidden.weight.is_meta


def test_a_refused_save_model_keeps_the_earlier_weights(tmp_path):
    accelerator, sparse = Accelerator(cpu=True), Net()
    sparse.register_buffer("sparse", torch.eye(2).to_sparse())
    accelerator.save_model(Net(), tmp_path)
    before = (tmp_path / "model.safetensors").read_bytes()
    with pytest.raises(SettingError, match="max_shard_size"):
        accelerator.save_model(Net(), tmp_path, "five gigs")
    with pytest.raises(SettingError, match=r"sparse .*safe_serialization=False"):
        accelerator.save_model(sparse, tmp_path)
    with pytest.raises(UnsupportedError, match="meta device"):
        accelerator.save_model(Net().to("meta"), tmp_path)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_weights_of_the_other_format_stay(tmp_path):
    accelerator = Accelerator(cpu=True)
    for safe, is_shadowed in [(False, False), (True, False), (False, True)]:
        with paceline_warnings() as warned:
            accelerator.save_model(Net(), tmp_path, safe_serialization=safe)
        assert ["from_pretrained prefers" in text for text in warned] == [True] * is_shadowed
        assert (tmp_path / "pytorch_model.bin").exists()
    assert (tmp_path / "model.safetensors").exists()


def test_save_model_says_when_it_spoils_a_checkpoint(tmp_path):
    accelerator = Accelerator(cpu=True)
    model = accelerator.prepare(Net())
    for exported, size, spoils in [(model, "1GB", False), (Net(), "1GB", True), (model, 200, True)]:
        accelerator.save_state(tmp_path)
        with paceline_warnings() as warned:
            accelerator.save_model(exported, tmp_path, size)
        assert ["no longer loads" in text for text in warned] == [True] * spoils
        if not spoils:
            accelerator.load_state(tmp_path)


def test_save_and_load(tmp_path):
    path, state = tmp_path / "file", Net().state_dict()
    Accelerator(cpu=True).save(state, path, safe_serialization=True)
    assert_same(load_file(path), state)
    utils.save({"array": np.arange(2)}, path)
    with pytest.raises(CheckpointError, match="cannot be pickled"):
        utils.save(lambda: None, path)
    assert utils.load(path)["array"].tolist() == [0, 1] and os.listdir(tmp_path) == ["file"]
    buffer = io.BytesIO()
    utils.save(Net(), buffer)
    with pytest.raises(pickle.UnpicklingError):
        utils.load(io.BytesIO(buffer.getvalue()))
    assert isinstance(utils.load(io.BytesIO(buffer.getvalue()), weights_only=False), Net)


@pytest.mark.parametrize(
    ("rank", "local_rank", "on_each_node", "writes"), [(2, 0, False, False), (2, 0, True, True), (3, 1, True, False)]
)
def test_who_writes(tmp_path, monkeypatch, rank, local_rank, on_each_node, writes):
    from paceline._internal.runtime import process
    from paceline._internal.runtime.environments import detect

    monkeypatch.setattr(process, "rank_info", lambda: detect.RankInfo(rank, 4, local_rank))
    utils.save(1, tmp_path / "file", save_on_each_node=on_each_node)
    assert (tmp_path / "file").exists() == writes
