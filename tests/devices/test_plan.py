"""`plan`'s model of a GPU's kernels, against the GPU's allocator."""

import pytest
import torch

from paceline import PartialState
from tests.support.gpus import gpu_count
from tests.support.harness import Cases

cases = Cases(__file__)
_WIDE = {"vocab_size": 32000, "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
# Large enough that cuBLAS's workspace does not count. GPT-2 has dropout and layer norms.
SIZES = {"llama": _WIDE | {"head_dim": 64}, "gpt2": {"vocab_size": 32000, "n_embd": 1024, "n_head": 16}}
JOBS = {
    "one device": ("llama", {}, {}),
    "GPT-2": ("gpt2", {}, {}),
    "fp32": ("llama", {"mixed_precision": "no"}, {}),
    "padded": ("llama", {"padded": True}, {}),
    "DDP": ("llama", {}, {"dp_replicate": 2}),
    "FSDP, recomputed": ("llama", {}, {"dp_shard": 2, "activation_checkpointing": True}),
    "TP": ("llama", {}, {"tp": 2}),
}


def steps(folder):
    from paceline._internal.planning.layouts import Layout
    from tests.support.planning import job_of

    for name, (model, options, sizes) in JOBS.items():
        options = {"changes": SIZES[model], "seq_len": 1024, "mixed_precision": "bf16", "cpu": False} | options
        yield name, job_of(model, folder / name, **options), (Layout(**sizes), 2, False, False)


def by_gpu_allocator(model, optimizer, step):
    step()
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated()


@cases.recorded(on=[1, 2], on_gpus=True, needs=["transformers"])
def real_peaks(folder):
    state = PartialState()
    if state.device.type != "cuda" or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a CUDA GPU with flash attention")
    from tests.support.planning import real_peak

    own = [each for each in steps(folder / str(state.process_index)) if each[2][0].processes == state.num_processes]
    return {name: real_peak(job, *step, by_gpu_allocator) for name, job, step in own}


@cases.recorded(on=[1])
def planned_peaks(folder):
    from tests.support.planning import planned

    return {name: planned(job, [step])[0].peak.sum() for name, job, step in steps(folder)}


@pytest.mark.gpu
@pytest.mark.parametrize("name", JOBS)
def test_the_peak_is_within_a_tenth_of_max_memory_allocated(name):
    if not gpu_count():
        pytest.skip("needs a GPU")
    real = max(each[name] for each in cases.results(real_peaks, 2 if JOBS[name][2] else 1))
    assert cases.results(planned_peaks, 1)[0][name] == pytest.approx(real, rel=0.1)
