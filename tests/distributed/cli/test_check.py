"""`paceline check`."""

import json
import re
import textwrap

import pytest
import torch
from torch.ao.quantization import FakeQuantize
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


class Centred(torch.nn.Module):
    """Subtracts a moving average, as a codebook keeps one."""

    def __init__(self):
        super().__init__()
        self.average = torch.nn.Parameter(torch.zeros(3), requires_grad=False)

    def forward(self, x):
        self.average.data.lerp_(x.mean(0), 0.5)
        return x - self.average


def normalised(form):
    def change(model):
        model[0] = form(model[0])
        model[0].weight_u.fill_(0.3) if hasattr(model[0], "weight_u") else model[0].parametrizations.weight[0]._v.fill_(
            1
        )

    return change


def script(
    folder, divides=True, shuffle=False, dropout=0.0, decay=1.0, seeds=True, attention=False, change=id, **options
):
    folder.mkdir(exist_ok=True)
    with patch_environment(paceline_check=json.dumps({"folder": str(folder), "steps": 4})):
        accelerator = Accelerator(**options)
    size = accelerator.num_processes
    model = mlp(dropout, seed=0 if seeds else size)
    if attention:
        model = BertForSequenceClassification(tiny_bert()).train()
    set_seed(0)
    change(model)
    unfreezes = not next(model.parameters()).requires_grad and isinstance(model[0], torch.nn.Linear)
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
            if unfreezes and accelerator.sync_gradients:
                accelerator.unwrap_model(model).requires_grad_()[3].requires_grad_(False)
    return [torch.load(file) for file in sorted(folder.glob("*.pt"))]


EVERYTHING = {"divides": False, "shuffle": True, "dropout": 0.3, "decay": 0.5}
EXACT = {"divides": False, "global_batch_size": 16}
SCRIPTS = {
    "agree on 1 and 2 ranks for 4 steps": {},
    "weights agree": EVERYTHING | {"global_batch_size": 12},
    "agree": EVERYTHING | {"global_batch_size": 12, "attention": True},
    "at step 1.*batch size. The step has 4 samples on 1 rank, and 8 on 2": EVERYTHING,
    "at step 1.*cause: order": {"shuffle": True},
    "at step 2.*learning rate. It is 0.005 on 1 rank, and 0.0025 on 2": {"decay": 0.5},
    "at step 1.*cause: dropout": {"dropout": 0.3},
    "before step 1.*no seed": {"seeds": False},
    r"cause: the state of Linear 0 \(weight_u, weight_v\).*spectral_norm": EXACT
    | {"change": normalised(torch.nn.utils.spectral_norm)},
    r"cause: the state of _SpectralNorm 0.parametrizations.weight.0 \(_u, _v\)": EXACT
    | {"change": normalised(torch.nn.utils.parametrizations.spectral_norm)},
    r"cause: the state of Centred 0 \(average\)": EXACT | {"change": lambda model: model.insert(0, Centred())},
    "cause: the state of .*FakeQuantize 1 .scale": EXACT | {"change": lambda model: model.insert(1, FakeQuantize())},
    "agree.*the state of BatchNorm1d 0 .running_mean": EXACT
    | {"change": lambda model: model.insert(0, torch.nn.BatchNorm1d(3))},
    r"agree on 1 and 2 ranks for 4 steps, [^\n]*$": EXACT | {"change": lambda model: model[0].requires_grad_(False)},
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
