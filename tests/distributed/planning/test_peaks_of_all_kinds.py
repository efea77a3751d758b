"""More layouts and models, whose real tensors take what `plan` says."""

import functools

import peft  # noqa: F401 - loaded once, before the harness starts the cases
import pytest
import transformers  # noqa: F401

from paceline import PartialState
from paceline._internal.planning.layouts import Layout
from tests.support.harness import Cases
from tests.support.planning import MODELS, by_allocator, by_tracker, job_of, planned, real_peak

pytestmark = pytest.mark.slow
cases = Cases(__file__, timeout=800)

PLAIN, ACCUMULATED, SYNCED = (2, False, False), (1, True, False), (1, True, True)
RECOMPUTED, BF16, LORA = {"activation_checkpointing": True}, {"mixed_precision": "bf16"}, {"lora_rank": 4}
NO_AUX = {"changes": {"output_router_logits": False}}
# A model, the options of its job, a layout, and the arguments of `Simulation.step`.
JOBS = {name: (name, {}, Layout(), *PLAIN) for name in MODELS} | {
    "LoRA": ("llama", LORA, Layout(), *PLAIN),
    "QLoRA": ("llama", LORA | {"quantization": "nf4"}, Layout(), *PLAIN),
    "bf16": ("llama", BF16, Layout(), *PLAIN),
    "chunked loss": ("tied", {"optimize": ("chunked_loss",)}, Layout(), *PLAIN),
    "padded": ("llama", {"padded": True}, Layout(), *PLAIN),
    "foreach": ("tied", {"optimizer": "adamw_foreach", "seq_len": 8}, Layout(), *PLAIN),
    "DDP, accumulated and recomputed": ("llama", {}, Layout(dp_replicate=2, **RECOMPUTED), *ACCUMULATED),
    "shard_optimizer": ("tied", {"seq_len": 8}, Layout(dp_replicate=2, shard_optimizer=True), *PLAIN),
    "FSDP, bf16 and accumulated": ("llama", BF16, Layout(dp_shard=2), *ACCUMULATED),
    "FSDP, each batch reduced": ("tied", {}, Layout(dp_shard=2), *SYNCED),
    "FSDP and LoRA": ("llama", LORA, Layout(dp_shard=2, **RECOMPUTED), *PLAIN),
    "TP, recomputed": ("llama", {}, Layout(tp=2, **RECOMPUTED), *PLAIN),
    "CP": ("llama", {}, Layout(cp=2), *PLAIN),
    "EP": ("experts", {}, Layout(dp_shard=2, ep=2), *PLAIN),
    "PP": ("llama", {}, Layout(pp=2), *PLAIN),
    "PP, tied and recomputed": ("tied", {}, Layout(pp=2, **RECOMPUTED), 1, False, False),
    "PP, bf16 and accumulated": ("llama", BF16 | {"global_batch_size": 17 * 3}, Layout(pp=2), *ACCUMULATED),
    "HSDP": ("llama", {}, Layout(dp_replicate=2, dp_shard=2), *PLAIN),
    "TP x FSDP": ("llama", {}, Layout(dp_shard=2, tp=2), *PLAIN),
    "EP in FSDP": ("experts", {}, Layout(dp_shard=4, ep=2), *PLAIN),
    "PP x FSDP": ("llama", BF16, Layout(dp_shard=2, pp=2), 1, False, False),
    "PP x TP": ("llama", {"global_batch_size": 4}, Layout(tp=2, pp=2), 1, False, False),
    "PP x EP": ("experts", NO_AUX, Layout(dp_shard=2, ep=2, pp=2), 1, False, False),
    "PP 4": ("dense_first", NO_AUX, Layout(pp=4), 1, False, False),
}


@cases.recorded(on=[1])
def planned_peaks(folder):
    jobs = {name: job_of(model, folder / name, **options) for name, (model, options, *_) in JOBS.items()}
    return {name: planned(job, [JOBS[name][2:]])[0].peak.sum() for name, job in jobs.items()}


@cases.recorded(on=[1, 2, 4])
def real_peaks(folder):
    rank, size = PartialState().process_index, PartialState().num_processes
    peaks = {}
    for name, (model, options, layout, *step) in JOBS.items():
        if layout.processes == size:
            run = functools.partial(real_peak, job_of(model, folder / f"{name}{rank}", **options), layout, *step)
            # transformers loads quantised weights in other threads.
            peaks[name] = by_allocator(run) if size == 1 and name != "QLoRA" else run(by_tracker)
    return peaks


@pytest.mark.parametrize("name", JOBS)
def test_the_peak_is_within_a_tenth_of_the_real_one(name):
    real = max(each[name] for each in cases.results(real_peaks, JOBS[name][2].processes))
    told = cases.results(planned_peaks, 1)[0][name]
    print(f"{name}: {told / real:.3f} of {real:,} bytes")
    assert told == pytest.approx(real, rel=0.1)
