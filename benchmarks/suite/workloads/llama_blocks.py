"""Twelve blocks of an 8B Llama, with random weights in bf16: loading them, and generating with them offloaded."""

import gc
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from filelock import FileLock
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.suite.libraries import ON_CPU, imported

DEVICE = torch.device("cpu" if ON_CPU else f"{torch.accelerator.current_accelerator().type}:0")
TOKENS = 4
_FILE = Path("blocks.safetensors")
_RESIDENT = ("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head")
_THREADS, _CHUNK = 8, 2**25


def offloaded_tokens(turns, library, small):
    """The blocks are in the host's memory, or on disk if there is no GPU. The prompt is one token long."""
    blocks = [sum(each.nbytes for each in block.parameters()) for block in _model(small, "meta").model.layers]
    if library == "torch":
        return _bare_copies(turns, blocks)
    _write_checkpoint(small)
    main, host = ("cpu", "disk") if ON_CPU else (0, "cpu")
    model = _load(library, small, dict.fromkeys(_RESIDENT, main) | {"model.layers": host}).eval()
    assert next(model.model.layers.parameters()).is_meta, "The blocks are not offloaded."
    prompt = torch.tensor([[1]], device=DEVICE)
    for _ in turns:
        with turns.timing():
            output = model.generate(prompt, max_new_tokens=TOKENS, min_new_tokens=TOKENS, pad_token_id=0)
        turns.report(*output[0], size=sum(blocks))


def loading(turns, library, small):
    """From a file in the page cache to the device."""
    _write_checkpoint(small)
    buffers = [_pinned(_CHUNK) for _ in range(_THREADS * (library == "torch"))]
    for _ in turns:
        with turns.timing():
            weights = (
                _read_by_hand(buffers) if buffers else _load(library, small, {"": "cpu" if ON_CPU else 0}).state_dict()
            )
        assert {each.device for each in weights.values()} == {DEVICE}
        sums = [weights[name].sum(dtype=torch.float64) for name in sorted(weights)]
        turns.report(torch.stack(sums).abs().sum(), size=sum(each.nbytes for each in weights.values()))
        del weights
        gc.collect()
        if not ON_CPU:
            torch.accelerator.empty_cache()  # A real load must allocate too.


def _config(small):
    sizes = (32, 64, 2, 1) if small else (4096, 14336, 32, 8)
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    return LlamaConfig(num_hidden_layers=12, vocab_size=1024, **dict(zip(names, sizes, strict=True)))


def _model(small, device):
    with torch.device(device):
        return AutoModelForCausalLM.from_config(_config(small), dtype=torch.bfloat16)


def _write_checkpoint(small):
    """The sides have one folder, and the first to come writes the file."""
    with FileLock(f"{_FILE}.lock"):
        if not _FILE.exists():
            torch.manual_seed(0)
            save_file(_model(small, DEVICE).state_dict(), f"{_FILE}.partial", {"format": "pt"})
            os.rename(f"{_FILE}.partial", _FILE)
            with _FILE.open("rb") as file:
                os.fsync(file.fileno())  # Writing it out later would disturb the timings.
            if not ON_CPU:
                torch.accelerator.empty_cache()
                torch.accelerator.reset_peak_memory_stats()


def _load(library, small, device_map):
    accelerate = imported(library)
    with accelerate.init_empty_weights():
        model = _model(small, "cpu")
    return accelerate.load_checkpoint_and_dispatch(model, str(_FILE), device_map, offload_folder=f"offload-{library}")


def _pinned(size):
    return torch.ones(size, dtype=torch.uint8, pin_memory=not ON_CPU)


def _bare_copies(turns, blocks):
    """The limit for a token: one copy of each block's bytes from pinned memory, and no computation."""
    sources, target = [_pinned(size) for size in blocks], torch.empty(blocks[0], dtype=torch.uint8, device=DEVICE)
    for _ in turns:
        with turns.timing():
            for source in sources * TOKENS:
                target.copy_(source, non_blocking=True)
        turns.report(size=sum(blocks))


def _read_by_hand(buffers):
    """The limit for a load: threads copy the file's bytes, through a pinned buffer each, into one allocation."""
    with _FILE.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
        data = torch.empty(_FILE.stat().st_size - start, dtype=torch.uint8, device=DEVICE)

        def copy(thread):
            buffer = buffers[thread]
            for offset in range(thread * _CHUNK, len(data), _THREADS * _CHUNK):
                count = os.preadv(file.fileno(), [buffer.numpy()], start + offset)
                data[offset : offset + count].copy_(buffer[:count])

        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(copy, range(_THREADS)))
    del header["__metadata__"]
    return {name: data[slice(*entry["data_offsets"])].view(torch.bfloat16) for name, entry in header.items()}
