"""The code in the README and the manual runs, unless a comment before it says why it cannot."""

import os
import re
import traceback

import pytest
import torch
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

from paceline import Accelerator
from tests.support.harness import ROOT, Cases

cases = Cases(__file__)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?P<excuse><!-- not run: .+ -->\s*)?^```python\n(?P<code>(?s:.*?))^```", re.MULTILINE)
BLOCKS = {
    f"{page.name}:{text[: match.start('code')].count(chr(10)) + 1}": match["code"]
    for page in PAGES
    for text in [page.read_text(encoding="utf-8")]
    for match in BLOCK.finditer(text)
    if not match["excuse"]
}


def toys():
    """What a page may take for granted."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes))
    optimizer = torch.optim.AdamW(model.parameters())
    dataset = [{"input_ids": row, "labels": row} for row in torch.randint(32, (12, 8))]
    return {
        "torch": torch,
        "Accelerator": Accelerator,
        "DataLoader": DataLoader,
        "accelerator": Accelerator(),
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99),
        "dataset": dataset,
        "loader": DataLoader(dataset, 2, shuffle=True),
        "eval_loader": DataLoader(dataset[:5], 2),
    }


@cases.recorded
def failures(folder):
    found, environment = {}, dict(os.environ)
    for index, (name, code) in enumerate(BLOCKS.items()):
        (folder / str(index)).mkdir()
        os.chdir(folder / str(index))
        try:
            exec(compile(code, name, "exec"), toys() | {"__name__": "page"})
        except Exception:
            found[name] = traceback.format_exc()
        os.environ.clear()
        os.environ.update(environment)
    return found


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_runs(name):
    failure = cases.results(failures, 1)[0].get(name)
    assert failure is None, failure
