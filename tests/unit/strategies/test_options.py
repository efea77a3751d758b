"""Plugins, layouts and `to-fsdp2`, which need no other process."""

import json
import pickle

import pytest
import torch
import yaml
from torch.distributed.fsdp import CPUOffload, CPUOffloadPolicy, MixedPrecision, ShardingStrategy

import paceline
from paceline import Accelerator, DeepSpeedPlugin, ParallelismConfig
from paceline import FullyShardedDataParallelPlugin as Plugin
from paceline._internal.cli.main import main
from paceline.parallelism_config import TorchExpertParallelConfig, TorchPipelineParallelConfig
from paceline.utils import HfDeepSpeedConfig, patch_environment


@pytest.mark.parametrize(
    ("options", "reshards"),
    [
        ({}, True),
        ({"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP}, False),
        ({"sharding_strategy": 1}, True),
        ({"reshard_after_forward": "hybrid_shard_zero2"}, False),
        ({"reshard_after_forward": 0}, False),
    ],
)
def test_version_1_resharding_is_translated(options, reshards):
    plugin = Plugin(**options)
    assert (plugin.reshard_after_forward, plugin.fsdp_version) == (reshards, 2)


def test_version_1_policies_are_translated():
    plugin = Plugin(cpu_offload=CPUOffload(True), mixed_precision_policy=MixedPrecision(torch.bfloat16, torch.float32))
    assert isinstance(plugin.cpu_offload, CPUOffloadPolicy)
    assert plugin.mixed_precision_policy.param_dtype == torch.bfloat16
    assert "FULL_STATE_DICT" in str(plugin.state_dict_type)
    assert "SHARDED_STATE_DICT" in str(Plugin(fsdp_version=2).state_dict_type)


def test_code_outranks_the_launcher():
    with patch_environment(fsdp_sharding_strategy="SHARD_GRAD_OP", fsdp_transformer_cls_to_wrap="A, B"):
        assert (Plugin().reshard_after_forward, Plugin().transformer_cls_names_to_wrap) == (False, ["A", "B"])
        assert Plugin(reshard_after_forward=True).reshard_after_forward
    with patch_environment(parallelism_config_tp_size=4, accelerate_deepspeed_zero_stage=3):
        assert (ParallelismConfig().tp_size, ParallelismConfig(tp_size=2).tp_size) == (4, 2)
        assert (DeepSpeedPlugin().zero_stage, DeepSpeedPlugin(zero_stage=1).zero_stage) == (3, 1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Plugin(mixed_precision_policy={"buffer_dtype": torch.bfloat16}), "no equivalent"),
        (lambda: Plugin(mixed_precision_policy=MixedPrecision(keep_low_precision_grads=True)), "no equivalent"),
        (lambda: Plugin(sharding_strategy="FULL_SHARD", reshard_after_forward=False), "contradicts"),
        (lambda: Plugin(auto_wrap_policy="transformer_wrap"), "nearest: TRANSFORMER_BASED_WRAP"),
        (lambda: Plugin(activation_checkpointing_offload=True), "needs activation_checkpointing"),
        (lambda: ParallelismConfig(tp_size=0), "at least 1"),
        (lambda: ParallelismConfig(cp_size=2, sp_size=2), "two ways"),
        (lambda: ParallelismConfig(tp_size=4, dp_shard_size=3).check(8), "fit: dp_shard_size=2, tp_size=4; "),
        (lambda: Accelerator(megatron_lm_plugin=object()), "Megatron-LM.*ParallelismConfig"),
        (lambda: Accelerator(fsdp_plugin=Plugin(), deepspeed_plugin=DeepSpeedPlugin()), "pass one of them"),
        (lambda: Accelerator(fsdp_plugin={}), "must be a FullyShardedDataParallelPlugin"),
        (lambda: DeepSpeedPlugin("missing.json"), "there is no file missing.json"),
        (lambda: DeepSpeedPlugin('{"a": 1, "a": 2}'), "appears twice"),
        (lambda: DeepSpeedPlugin({"zero_optimization": {"stage": 2}}, zero_stage=3), "zero_stage=3.*stage=2"),
    ],
)
def test_bad_options_are_explained(build, message):
    with pytest.raises(paceline.PacelineError, match=message):
        build()


def test_a_layout_survives_trainers_records():
    layout = ParallelismConfig(dp_replicate_size=2, dp_shard_size=2, cp_size=2)
    assert (layout.total_size, layout.fsdp_dim_names) == (8, ["dp_replicate", "dp_shard_cp"])
    assert json.loads(json.dumps(layout.to_json()))["cp_handler"] == {"cp_comm_strategy": "allgather"}
    assert pickle.loads(pickle.dumps(layout)) == layout


def test_a_deepspeed_config_is_read_and_filled_by_dotted_keys():
    given = {"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}}, "a": {"b": "auto", "c": False}}
    config = HfDeepSpeedConfig(given)
    assert config.is_zero3() and config.is_offload() and config.is_false("a.c") and not config.is_false("a.d")
    plugin = DeepSpeedPlugin(config)
    plugin.deepspeed_config_process(**{"a.b": 5})
    assert (plugin.get_value("a.b"), given["a"]["b"]) == (5, "auto")
    with pytest.raises(ValueError, match="contradicts the given 6"):
        plugin.deepspeed_config_process(**{"a.b": 6})


def to_fsdp2(*arguments):
    with pytest.raises(SystemExit) as exit:
        main(["to-fsdp2", *map(str, arguments)])
    return exit.value.code


def test_to_fsdp2_converts_a_config_and_overwrites_nothing_unasked(tmp_path, capsys):
    old, new = tmp_path / "old.yaml", tmp_path / "new.yaml"
    section = {
        "fsdp_sharding_strategy": "HYBRID_SHARD_ZERO2",
        "fsdp_use_orig_params": True,
        "fsdp_offload_params": True,
    }
    top = {"distributed_type": "FSDP", "num_processes": 16, "num_machines": 2}
    old.write_text(text := yaml.safe_dump(top | {"fsdp_config": section}))
    assert to_fsdp2("--config_file", old) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert not to_fsdp2("--config_file", old, "--output_file", new)
    assert old.read_text() == text
    converted = top | {
        "fsdp_config": {
            "fsdp_version": 2,
            "fsdp_reshard_after_forward": False,
            "fsdp_offload_params": True,
            "fsdp_state_dict_type": "FULL_STATE_DICT",
        },
        "parallelism_config": {"parallelism_config_dp_replicate_size": 2, "parallelism_config_dp_shard_size": 8},
    }
    assert yaml.safe_load(new.read_text()) == converted
    assert not to_fsdp2("--config_file", new, "--overwrite")
    assert yaml.safe_load(new.read_text()) == converted


@pytest.mark.parametrize(("axis", "kind"), [("ep", TorchExpertParallelConfig), ("pp", TorchPipelineParallelConfig)])
def test_a_handler_without_its_size_gets_a_warning(axis, kind):
    with pytest.warns(UserWarning, match=f"{axis}_handler has no effect"):
        ParallelismConfig(**{f"{axis}_handler": kind()})
