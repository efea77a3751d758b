"""`paceline plan`: its answer, its config file, and what it says to bad input."""

import json
import os
from unittest import mock

import transformers

from paceline import Accelerator, GradientAccumulationPlugin
from paceline._internal.core.config_file import load_config_from_file
from tests.support.harness import Cases
from tests.support.planning import command, config_of, flags

cases = Cases(__file__)


@cases.on(1)
def test_it_finds_the_largest_batch_that_fits_and_writes_the_best_layout(folder):
    config_of("llama", num_hidden_layers=2).save_pretrained(folder)
    options = "--cpu", "--mixed_precision", "no", "--json", "--output", folder / "best.yaml"
    code, out, _ = command(folder, *flags(memory="6MB", batch=24), *options)
    answer = json.loads(out)
    plain, recomputed = answer["layouts"]
    assert code == 0 and plain["fits"] and not plain["activation_checkpointing"] and plain["cost"] < recomputed["cost"]
    # A sample takes about 0.9 MB, or 0.5 with recomputation, and the weights with their state 2.2.
    assert (plain["micro_batch_size"], plain["gradient_accumulation_steps"]) == (3, 8)
    assert recomputed["micro_batch_size"] > 3 and plain["peak_bytes"] <= answer["usable_bytes"] == 5_400_000
    parts = [plain[f"{kind}_bytes"] for kind in ("weights", "gradients", "optimizer", "activations")]
    assert sum(parts) == plain["peak_bytes"] and parts[1] == 4 * answer["parameters"]
    assert load_config_from_file(folder / "best.yaml").to_dict() == plain["config"]
    assert "exists" in command(folder, *flags(), *options)[2]


@cases.on(1)
def test_bad_input_gets_its_cause_and_its_cure(folder):
    config_of("llama").save_pretrained(folder / "llama")
    transformers.ViTConfig(num_hidden_layers=1).save_pretrained(folder / "images")
    remote = {"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}
    files = {"empty/notes": "", "lora/adapter_config.json": "{}", "own/config.json": json.dumps(remote)}
    for name, text in (files | {"cut/config.json": '{"model_type": '}).items():
        (folder / name).parent.mkdir()
        (folder / name).write_text(text)
    for model, arguments, message in [
        ("missing", flags(), "There is no file or folder"),
        ("empty", flags(), "has no config.json"),
        ("lora", flags(), "Name its base model"),
        ("cut", flags(), "JSON"),
        ("own", flags(), "--trust_remote_code"),
        ("images", flags(), "reads pixel_values"),
        ("llama", flags(memory="80"), "a size with its unit, such as 80GB"),
        ("llama", flags(memory="80%"), "a size with its unit, such as 80GB"),
        ("llama", flags(seq_len=0), "at least 1"),
        ("llama", flags(processes=12), "--devices_per_node"),
        ("llama", (*flags(), "--reserve", "2GB"), "a part of --device_memory"),
        ("llama", (*flags(), "--quantization", "nf4"), "Add --lora_rank"),
        ("llama", (*flags(8, batch=4), "--quantization", "nf4", "--lora_rank", 4), "without a sample"),
        ("llama", (*flags(), "--optimize", "chunked"), "chunked_loss"),
        ("llama", (*flags(), "--output", folder), "Name a file"),
    ]:
        code, out, error = command(folder / model, *arguments)
        assert code == 2 and not out and message in error, (model, arguments, error)


@cases.on(1)
def test_the_launcher_sets_sync_each_batch_unless_the_script_does():
    def syncs(**options):
        accelerator = Accelerator(gradient_accumulation_plugin=GradientAccumulationPlugin(2, **options))
        return accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)

    assert not syncs() and syncs(sync_each_batch=True)
    with mock.patch.dict(os.environ, PACELINE_SYNC_EACH_BATCH="true"):
        assert syncs() and not syncs(sync_each_batch=False)
