"""Pipelines with other models, precisions and kinds of parallelism, and their checkpoints."""

import copy
import itertools

import pytest
import torch
import transformers
from torch.utils.data import DataLoader

from paceline import Accelerator, FullyShardedDataParallelPlugin, init_empty_weights
from paceline.errors import UnsupportedError
from paceline.utils import GradScalerKwargs, gather_object
from tests.support.experts import mixture
from tests.support.harness import Cases, paceline_warnings
from tests.support.pipelines import (
    HandWritten,
    assert_follows_plain,
    assert_gradients,
    batches,
    deep_llama,
    loss_of,
    pipelined,
    plain_steps,
    steps,
)
from tests.support.sharding import VOCABULARY, adamw, assert_weights, rank, samples, zero
from tests.support.versions import transformers_is_at_least

cases, alone = Cases(__file__, timeout=200), Cases(__file__)
pytestmark = pytest.mark.slow
SHORT = batches((5, 2, 8))


def built(name, kind=transformers.AutoModelForCausalLM, **changes):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 4}
    config = transformers.AutoConfig.for_model(name, **sizes | changes, num_attention_heads=2, pad_token_id=0)
    config.update({key: 0.0 for key, value in config.to_dict().items() if "drop" in key and isinstance(value, float)})
    torch.manual_seed(0)
    return kind.from_config(config)


def two_layers(**changes):
    return deep_llama(num_hidden_layers=2, tie_word_embeddings=True, **changes)


def train(accelerator, model, stop=None):
    """Returns the prepared model after six steps of eight samples, or after `stop`."""
    model, optimizer, loader = accelerator.prepare(model, adamw(model), DataLoader(samples(48, ragged=True), 4))
    step = accelerator.resume().step
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss, weight=(batch["labels"][:, 1:] != -100).sum())
            optimizer.step()
            optimizer.zero_grad()
        step += accelerator.sync_gradients
        if step == stop:
            accelerator.save_state()
            break
    return model


@cases.on(2)
def test_other_architectures():
    heads = {"num_key_value_heads": 1, "head_dim": 8}
    masked = [
        each | {"attention_mask": (each["labels"] >= 0).long().index_fill(1, torch.tensor(0), 1)} for each in SHORT
    ]
    for model in (
        built("gpt2"),
        built("qwen3", **heads),
        built("gemma2", sliding_window=3, **heads),
        built("opt", ffn_dim=8, word_embed_proj_dim=8),
        built("bert", transformers.AutoModelForMaskedLM),
    ):
        assert_follows_plain(pipelined(), model, masked)
    classes = [each | {"labels": each["input_ids"][:, 0] % 2} for each in masked]
    assert_follows_plain(pipelined(), built("bert", transformers.AutoModelForSequenceClassification), classes)


@cases.on(2, needs=["peft"])
def test_lora_with_checkpointed_activations():
    import peft

    for reentrant in (False, True):
        model = two_layers()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
        lora = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
        assert_follows_plain(pipelined(), peft.get_peft_model(model, lora), SHORT)


@cases.on(2)
def test_a_frozen_first_stage():
    model = HandWritten()
    for frozen in (model.embedding, model.positions, model.blocks[:2]):
        frozen.requires_grad_(False)
    assert_follows_plain(pipelined(), model, SHORT)


@cases.on(2, on_gpus=True)
def test_mixed_precision():
    assert_follows_plain(pipelined(accelerator={"mixed_precision": "bf16"}), two_layers(), SHORT, 0.05)
    scaler = GradScalerKwargs(init_scale=2.0**40, backoff_factor=2.0**-30)
    accelerator, plain = pipelined(accelerator={"mixed_precision": "fp16", "kwargs_handlers": [scaler]}), two_layers()
    model = copy.deepcopy(plain)
    model, optimizer = accelerator.prepare(model, adamw(model))
    batch = {name: each.to(accelerator.device) for name, each in SHORT[0].items()}
    steps(accelerator, model, optimizer, [batch])
    assert accelerator.optimizer_step_was_skipped
    accelerator.backward(3 * loss_of(model, batch))
    accelerator.unscale_gradients()
    (3 * loss_of(plain, SHORT[0])).backward()
    assert_gradients(model, plain.to(accelerator.device), 0.02)


@cases.on(2)
def test_optimize_and_compilation():
    accelerator = pipelined(accelerator={"optimize": True})
    assert_follows_plain(accelerator, two_layers(), SHORT)
    assert "pipeline" in str(accelerator.optimization_report())
    assert_follows_plain(pipelined(accelerator={"dynamo_backend": "eager"}), HandWritten(2), SHORT[:1])


@cases.on(2)
def test_a_run_moves_between_layouts(folder):
    def options(name):
        return {"global_batch_size": 8, "project_dir": folder / name}

    def fsdp(name):
        return Accelerator(**options(name), fsdp_plugin=FullyShardedDataParallelPlugin())

    def pipeline(name, **changes):
        return pipelined(accelerator=options(name), **changes)

    accelerator = Accelerator(**options("unbroken"))
    expected = accelerator.get_state_dict(train(accelerator, two_layers()))
    for name, first, second in (
        ("a", pipeline, fsdp),
        ("b", pipeline, lambda name: Accelerator(**options(name))),
        ("c", fsdp, pipeline),
        ("d", lambda name: Accelerator(**options(name)), pipeline),
        ("e", pipeline, pipeline),
    ):
        train(first(name), two_layers(), stop=3)
        with init_empty_weights():
            empty = two_layers()
        empty.tie_weights()
        accelerator = second(name)
        model = train(accelerator, empty if name == "e" else two_layers(seed=1))
        assert_weights(accelerator, model, expected)
    accelerator.save_model(model, folder / "final")
    accelerator.on_main_process(model.config.save_pretrained)(folder / "final")
    accelerator.wait_for_everyone()
    loaded = transformers.LlamaForCausalLM.from_pretrained(folder / "final")
    torch.testing.assert_close(loaded.state_dict(), expected, atol=1e-5, rtol=0)


@cases.recorded(on=[2])
def stopped_in_a_pipeline(folder):
    train(pipelined(accelerator={"global_batch_size": 8, "project_dir": folder}), two_layers(), stop=3)
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_pipelines_checkpoint_resumes_on_one_process(tmp_path):
    for name, content in cases.results(stopped_in_a_pipeline, 2)[0].items():
        (tmp_path / "run" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "run" / name).write_bytes(content)
    alone.env = {"PACELINE_PROJECT_DIR": str(tmp_path / "run")}
    torch.testing.assert_close(*alone.results(resumed_and_unbroken, 1)[0], atol=1e-5, rtol=0)


@alone.recorded
def resumed_and_unbroken(folder):
    resumed = train(Accelerator(global_batch_size=8), two_layers(seed=1))
    return resumed.state_dict(), train(Accelerator(global_batch_size=8, project_dir=folder), two_layers()).state_dict()


@cases.on(2)
def test_from_pretrained_with_ram_efficient_loading(folder):
    accelerator = pipelined(accelerator={"fsdp_plugin": FullyShardedDataParallelPlugin(cpu_ram_efficient_loading=True)})
    two_layers().save_pretrained(folder)
    accelerator.wait_for_everyone()
    model = transformers.LlamaForCausalLM.from_pretrained(folder)
    model, optimizer = accelerator.prepare(model, adamw(model))
    steps(accelerator, model, optimizer, SHORT)
    assert_weights(accelerator, model, plain_steps(two_layers(), SHORT)["weights"])


@cases.on(2, needs=["deepspeed"])
def test_a_run_moves_from_zero_to_a_pipeline(folder):
    options = {"global_batch_size": 8, "project_dir": folder / "moved"}
    accelerator = pipelined(accelerator=options | {"project_dir": folder / "unbroken"})
    expected = accelerator.get_state_dict(train(accelerator, two_layers()))
    train(Accelerator(**options, **zero(2)), two_layers(), stop=3)
    accelerator = pipelined(accelerator=options)
    assert_weights(accelerator, train(accelerator, two_layers(seed=1)), expected)


class Snapshot:
    def __init__(self, model):
        self.weights = [each.detach().clone() for each in model.parameters()]

    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]


@cases.on(2)
def test_a_registered_copy_of_the_weights_is_saved_whole(folder):
    def run(accelerator, model):
        snapshot = Snapshot(accelerator.prepare(model))
        accelerator.register_for_checkpointing(snapshot)
        return accelerator, snapshot

    accelerator, saved = run(pipelined(), two_layers())
    accelerator.save_state(folder / "saved")
    for accelerator, expected in ((pipelined(), saved), (Accelerator(), Snapshot(two_layers()))):
        accelerator, loaded = run(accelerator, two_layers(seed=1))
        accelerator.load_state(folder / "saved")
        torch.testing.assert_close(loaded.weights, expected.weights)


@cases.on(2)
def test_torchs_own_clipping_gets_a_warning():
    for clips_by_torch, precision in itertools.product((False, True), ("no", "fp16")):
        accelerator, model = pipelined(accelerator={"mixed_precision": precision}), HandWritten(2)
        model, optimizer = accelerator.prepare(model, adamw(model))
        with paceline_warnings() as warnings:
            accelerator.backward(loss_of(model, SHORT[1]))
            accelerator.unscale_gradients()
            (torch.nn.utils if clips_by_torch else accelerator).clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        assert ["wrong norm" in each for each in warnings] == [True] * (clips_by_torch and rank() == 0)


@cases.recorded(on=[2, 4])
def with_dropout(folder):
    replicas = Accelerator().num_processes // 2
    options = {"global_batch_size": 12, "project_dir": folder}
    split = {"split_points": [f"model.layers.{replicas}"], "num_microbatches": 2}
    accelerator = pipelined({"dp_replicate_size": replicas}, options, **split)
    return accelerator.get_state_dict(train(accelerator, deep_llama(num_hidden_layers=3, attention_dropout=0.3)))


def test_a_global_batch_size_gives_one_result_with_dropout_for_any_replicas_and_cuts():
    torch.testing.assert_close(cases.results(with_dropout, 4)[0], cases.results(with_dropout, 2)[0], atol=1e-5, rtol=0)


@cases.on(4)
def test_four_stages():
    assert_follows_plain(pipelined({"pp_size": 4}), HandWritten(5), batches((5, 1, 8)))


@cases.on(4)
def test_tensor_parallel_stages():
    assert_follows_plain(pipelined({"tp_size": 2}), two_layers(), SHORT)


@cases.on(4)
def test_interleaved_sharded_stages_with_recomputed_activations():
    plugin = FullyShardedDataParallelPlugin(activation_checkpointing=True)
    accelerator = pipelined({"dp_shard_size": 2}, {"fsdp_plugin": plugin}, schedule="interleaved", num_microbatches=2)
    assert_follows_plain(accelerator, deep_llama(tie_word_embeddings=True), SHORT)
    assert_follows_plain(pipelined({"dp_shard_size": 2}, {"mixed_precision": "bf16"}), two_layers(), SHORT, 0.05)


@cases.on(4)
def test_stages_with_spread_experts():
    if not transformers_is_at_least("5"):
        pytest.skip("needs transformers 5")
    model, _ = assert_follows_plain(pipelined({"ep_size": 2}, num_microbatches=2), mixture(), SHORT)
    with pytest.raises(UnsupportedError, match="auxiliary loss"):
        model(**SHORT[0], output_router_logits=True)
    # Equal weights on all ranks take the way without a second pass.
    even = [{"input_ids": each["input_ids"], "labels": each["input_ids"]} for each in batches((4, 4))]
    assert_follows_plain(pipelined({"ep_size": 2}, num_microbatches=2), mixture(), even)


@cases.on(4)
def test_the_replica_check_compares_the_copies_of_a_stage():
    accelerator, model = pipelined({"dp_replicate_size": 2}, {"replica_check_every": 1}), two_layers()
    model, optimizer = accelerator.prepare(model, adamw(model))
    with paceline_warnings() as warnings:
        norms = steps(accelerator, model, optimizer, SHORT)["norms"]
    torch.testing.assert_close(norms, plain_steps(two_layers(), SHORT)["norms"], atol=1e-5, rtol=1e-5)
    assert not warnings
    if rank() == 3:
        model.model.norm.weight.detach().to_local().add_(1)
    with paceline_warnings() as warnings:
        steps(accelerator, model, optimizer, SHORT[:1])
    assert any("model.norm.weight" in each for each in gather_object(warnings))
