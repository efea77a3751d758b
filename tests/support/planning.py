"""Small jobs, and the memory that they take with real tensors, by torch's own tools."""

import contextlib
import gc
import io
import itertools
import json
from unittest import mock

import pytest
import torch
import transformers
from torch.distributed._tools.mem_tracker import MemTracker

from paceline import Accelerator, FullyShardedDataParallelPlugin, ParallelismConfig
from paceline._internal.cli.main import main
from paceline._internal.planning.job import Job
from paceline._internal.planning.planner import Planner
from paceline._internal.planning.simulation import quietly, simulated_rank
from paceline.parallelism_config import TorchPipelineParallelConfig

_SIZES = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 8}
_DECODER = _SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "output_router_logits": True}
_VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_T5 = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 8, "num_decoder_layers": 9, "num_heads": 4}
_WINDOWS = {"num_hidden_layers": 12, "layer_types": ["sliding_attention", "full_attention"] * 6, "sliding_window": 16}
MODELS = {
    "llama": ("LlamaForCausalLM", _DECODER),
    "tied": ("Qwen3ForCausalLM", _DECODER | {"tie_word_embeddings": True, "vocab_size": 4096}),
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": 512, "n_embd": 64, "n_layer": 8, "n_head": 4}),
    "bert": ("BertForMaskedLM", _SIZES | {"num_attention_heads": 4}),
    "t5": ("T5ForConditionalGeneration", _T5 | {"vocab_size": 512, "decoder_start_token_id": 0}),
    "experts": ("Qwen3MoeForCausalLM", _DECODER | _EXPERTS),
    "dense_first": ("Qwen3MoeForCausalLM", _DECODER | _EXPERTS | {"num_hidden_layers": 12, "mlp_only_layers": [0, 1]}),
    "windows": ("Gemma3ForCausalLM", _DECODER | _WINDOWS),
    "vision": ("LlavaForConditionalGeneration", {"text_config": _DECODER, "vision_config": _VISION}),
}


def config_of(name, **changes):
    architecture, options = MODELS[name]
    options = json.loads(json.dumps(options | changes))
    return getattr(transformers, architecture).config_class(architectures=[architecture], **options)


def job_of(name, folder, processes=1, changes=None, **options):
    config_of(name, **changes or {}).save_pretrained(folder / name)
    defaults = {"device_memory": 10**12, "seq_len": 64, "global_batch_size": 8, "mixed_precision": "no", "cpu": True}
    return Job(str(folder / name), processes, **defaults | options)


def planned(job, steps):
    """The reading of each step, which is a layout, a micro-batch, and the two flags of `Simulation.step`."""
    with quietly():
        planner, readings = Planner(job), []
        for layout, *step in steps:
            with simulated_rank(job, layout.processes // layout.pp):
                readings.append(planner.simulation(layout).step(*step))
    return readings


def real_model(job):
    config = transformers.AutoConfig.from_pretrained(job.model)
    torch.manual_seed(0)
    model = getattr(transformers, config.architectures[0])(config).to(getattr(torch, job.model_dtype))
    if job.quantization:
        model.save_pretrained(job.model)
        options = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = type(model).from_pretrained(job.model, quantization_config=options)
    for name, weight in model.named_parameters():
        weight.requires_grad &= "vision" not in name and "projector" not in name
    if job.lora_rank:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=job.lora_rank, target_modules="all-linear"))
    return model.train()


def real_peak(job, layout, micro_batch, accumulates, syncs_each_batch, meter):
    """What `meter(model, optimizer, step)` returns."""
    model = real_model(job)
    if layout.activation_checkpointing and not layout.uses_fsdp:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    plugin = FullyShardedDataParallelPlugin(activation_checkpointing=layout.activation_checkpointing)
    parts = layout.micro_batches_per_call(job, micro_batch)
    handler = TorchPipelineParallelConfig(num_microbatches=parts) if layout.pp > 1 else None
    accelerator = Accelerator(
        mixed_precision=job.mixed_precision,
        shard_optimizer=layout.shard_optimizer,
        fsdp_plugin=plugin if layout.uses_fsdp else None,
        parallelism_config=ParallelismConfig(**layout.sizes, pp_handler=handler) if layout.sizes else None,
        optimize=job.optimize or None,
    )
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, foreach=job.optimizer == "adamw_foreach" or None)
    model, optimizer = accelerator.prepare(model, optimizer)

    generator = torch.Generator().manual_seed(0)

    def train_on_a_batch():
        tokens = torch.randint(2, 500, (parts * micro_batch, job.seq_len), generator=generator).to(accelerator.device)
        batch = {"input_ids": tokens, "labels": tokens.clone()}
        if job.padded:
            batch["attention_mask"] = torch.ones_like(tokens).index_fill(1, tokens.new_tensor(job.seq_len - 1), 0)
        with accelerator.maybe_context_parallel(list(batch.values()), [1] * len(batch)):
            accelerator.backward(model(**batch).loss)

    def step():
        for _ in range(2 * accumulates):
            with contextlib.nullcontext() if syncs_each_batch else accelerator.no_sync(model):
                train_on_a_batch()
        train_on_a_batch()
        optimizer.step()
        optimizer.zero_grad()

    peak = meter(model, optimizer, step)
    accelerator.free_memory()
    return peak


def by_tracker(model, optimizer, step):
    """torch's tracker follows every tensor that an operator returns, which includes the views of DDP's buckets."""
    tracker = MemTracker()
    tracker._mod_tracker = mock.MagicMock(is_bw=False)  # Its records of each module allow one call of a module only.
    tracker.track_external(*model.parameters(), *model.buffers())
    with tracker:
        step()
        tracker._peak_mem.clear()
        step()
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def by_allocator(run):
    """The peak of torch's CPU allocator. It sees only this thread, so it is for jobs without collectives."""
    gc.collect()

    def two_steps(model, optimizer, step):
        step()
        with torch.profiler.record_function("steady"):
            step()

    with torch.profiler.profile(profile_memory=True) as profile:
        run(two_steps)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda each: each.start_ns())
    start = next(each.start_ns() for each in events if each.name() == "steady")
    changes = [each for each in events if each.name() == "[memory]"]
    held = itertools.accumulate(each.nbytes() for each in changes)
    return max(size for size, each in zip(held, changes, strict=True) if each.start_ns() >= start)


def command(*arguments):
    """Run `paceline plan` in this process. Returns its exit code, and what it printed and complained."""
    out, error = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(error), pytest.raises(SystemExit) as end:
        main(["plan", *map(str, arguments)])
    return end.value.code, out.getvalue(), error.getvalue()


def flags(processes=1, memory="1GB", seq_len=64, batch=8):
    return "--num_processes", processes, "--device_memory", memory, "--seq_len", seq_len, "--global_batch_size", batch
