"""`paceline check`."""

import json
import re
import textwrap

import pytest
import torch
from torch.utils.data import DataLoader
from transformers import BertConfig, BertForSequenceClassification

from paceline import Accelerator
from paceline._internal.cli.comparison import compare
from paceline.utils import patch_environment, set_seed
from tests.support.harness import Cases, paceline
from tests.support.toys import Regression, mlp, regression_loss

cases = Cases(__file__)


def tiny_bert():
    return BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)


def script(folder, divides=True, shuffle=False, dropout=0.0, decay=1.0, seeds=True, attention=False, **options):
    folder.mkdir(exist_ok=True)
    with patch_environment(paceline_check=json.dumps({"folder": str(folder), "steps": 4})):
        accelerator = Accelerator(**options)
    size = accelerator.num_processes
    model = mlp(dropout, seed=0 if seeds else size)
    if attention:
        model = BertForSequenceClassification(tiny_bert()).train()
    set_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, decay)
    loader = DataLoader(Regression(64), 4 // size if divides else 4, shuffle=shuffle)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    with pytest.raises(SystemExit):
        for batch in loader:
            tokens = (batch["x"].abs() * 2).long()
            loss = model(tokens, labels=batch["id"] % 2).loss if attention else regression_loss(model, batch)
            accelerator.backward(loss)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return [torch.load(file) for file in sorted(folder.glob("*.pt"))]


EVERYTHING = {"divides": False, "shuffle": True, "dropout": 0.3, "decay": 0.5}
SCRIPTS = {
    "agree on 1 and 2 ranks for 4 steps": {},
    "weights agree": EVERYTHING | {"global_batch_size": 12},
    "agree": EVERYTHING | {"global_batch_size": 12, "attention": True},
    "at step 1.*batch size. The step has 4 samples on 1 rank, and 8 on 2": EVERYTHING,
    "at step 1.*cause: order": {"shuffle": True},
    "at step 2.*learning rate. It is 0.005 on 1 rank, and 0.0025 on 2": {"decay": 0.5},
    "at step 1.*cause: dropout": {"dropout": 0.3},
    "before step 1.*no seed": {"seeds": False},
}


@cases.recorded
def recordings(folder):
    return [script(folder / str(index), **options) for index, options in enumerate(SCRIPTS.values())]


@pytest.mark.parametrize(("index", "expected"), list(enumerate(SCRIPTS)))
def test_the_verdict_names_the_step_and_the_cause(index, expected):
    verdict = compare(*(cases.results(recordings, processes)[0][index] for processes in (1, 2)), None)
    assert verdict.agrees == ("agree" in expected)
    assert re.search(expected, verdict.text, re.DOTALL), verdict.text


def test_the_command_runs_a_script_twice_and_keeps_it_from_saving(tmp_path):
    source = """
        import sys, torch
        from accelerate import Accelerator
        accelerator = Accelerator(project_dir=sys.argv[1], checkpoint_every=1)
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1)
        loader = torch.utils.data.DataLoader(torch.randn(50, 2), 2)
        model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters()), loader)
        for x in loader:
            accelerator.backward(model(x).pow(2).mean())
            optimizer.step()
            optimizer.zero_grad()
            accelerator.save_state(sys.argv[1])
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(source))
    result = paceline("check", "--steps", 3, "train.py", "run", cwd=tmp_path, check=False)
    assert result.returncode == 1 and "step 1" in result.stdout and "batch size" in result.stdout, result
    assert not (tmp_path / "run").exists()
    result = paceline("check", "missing.py", cwd=tmp_path, check=False)
    assert result.returncode == 2 and "missing.py" in result.stderr and "Traceback" not in result.stderr
