"""Generating with a model whose blocks are on disk."""

import torch
from transformers import GPT2LMHeadModel

from benchmarks.suite.libraries import ON_CPU

NAME = "openai-community/gpt2"
RESIDENT = ("transformer.wte", "transformer.wpe", "transformer.drop", "transformer.ln_f", "lm_head")


def offloaded_tokens(turns, library, tokens):
    """Plain PyTorch cannot offload, so its side keeps the whole model in memory, which is the limit."""
    device = "cpu" if ON_CPU else 0
    if library == "torch":
        model = GPT2LMHeadModel.from_pretrained(NAME).to(device)
    else:
        device_map = dict.fromkeys(RESIDENT, device) | {"transformer.h": "disk"}
        model = GPT2LMHeadModel.from_pretrained(NAME, device_map=device_map, offload_folder=f"offload-{library}")
        assert type(model._hf_hook).__module__.startswith(library)
    prompt = torch.tensor([[464, 3139, 286, 4881, 318]]).to(device)
    for _ in turns:
        with turns.timing():
            output = model.generate(prompt, max_new_tokens=tokens, min_new_tokens=tokens, pad_token_id=0)
        turns.report(*output[0])
