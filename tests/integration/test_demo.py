"""The script of `make demo`, shortened."""

import re
from pydoc_data.topics import topics

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.harness import ROOT, paceline

pytestmark = pytest.mark.slow


def test_a_pretrained_model_improves_on_two_processes_and_loads_again(tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(topics["specialnames"].split()[:800]), encoding="utf-8")
    arguments = ["--text", "text.txt", "--steps", 4, "--length", 24, "--output", "model"]
    script = ROOT / "examples" / "fine_tune.py"
    result = paceline("launch", "--cpu", "--num_processes", 2, script, *arguments, cwd=tmp_path, timeout=600)
    before, after = map(float, re.findall(r"perplexity \w+: ([\d.]+)", result.stdout))
    assert after < before and "2 processes" in result.stdout and "4/4" in result.stderr
    tokens = AutoTokenizer.from_pretrained(tmp_path / "model")("A class", return_tensors="pt")
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not report["missing_keys"] and model(**tokens).logits.isfinite().all()
