"""Training with `compile` whatever the clock says, and counting its graphs."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch import nn

from paceline import Accelerator
from paceline._internal.core.torch_private import compiler
from paceline._internal.optimizations.compiled import program
from paceline._internal.optimizations.trial import comparison
from tests.support.optimizing import HandWritten, assert_same_weights, decisions, train


@contextlib.contextmanager
def compiling(backend="aot_eager"):
    """Gives a list with, for each graph, how often it has run."""
    runs = []

    def compile_graph(*arguments, real=compiler.compile_graph):
        compiled, place = real(*arguments), len(runs)
        runs.append(0)

        def run(*tensors):
            runs[place] += 1
            return compiled(*tensors)

        return run

    torch.compiler.reset()
    with (
        mock.patch.object(program, "BACKEND", backend),
        mock.patch.object(program, "_keep_cache_between_runs"),  # Tests stay out of the home folder.
        mock.patch.object(compiler, "compile_graph", compile_graph),
        mock.patch.multiple(comparison, LEAST_SPEEDUP=0, _SECONDS_OF_TIMING=0, _ROUNDS_IF_CLOSE=1),
    ):
        yield runs


def own_loss(model, batch):
    return model(**batch)["loss"]


def with_dropout(blocks=2):
    torch.manual_seed(0)
    model = HandWritten(blocks=blocks)
    for block in model.blocks:
        block.up = nn.Sequential(block.up, nn.Dropout(0.3))
    return model


def assert_trains_as_plain(model, batches, loss_of=own_loss, names=("compile",), margin=1e-5, **options):
    """Returns the decision on the last of the names."""
    plain, batches = copy.deepcopy(model), list(batches)
    accelerator = Accelerator(optimize=names)
    losses = train(model, batches, loss_of, accelerator, **options)
    assert losses == pytest.approx(train(plain, batches, loss_of, device=accelerator.device), margin)
    assert_same_weights(model, plain, margin)
    return decisions(accelerator)[names[-1]]


def assert_resumes_exactly(build, batches, folder, backend):
    """The resumed run compiles anew, with an empty cache, and its first batch has another length."""

    def run(name, batches):
        cache = {"TORCHINDUCTOR_CACHE_DIR": str(folder / name)}
        with compiling(backend) as runs, mock.patch.dict("os.environ", cache):
            accelerator, model = Accelerator(optimize="compile"), build()
            model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
            if name == "resumed":
                accelerator.load_state(folder / "saved")
            for step, batch in enumerate(batches):
                if (name, step) == ("whole", 2):
                    accelerator.save_state(folder / "saved")
                accelerator.backward(own_loss(model, {key: each.to(accelerator.device) for key, each in batch.items()}))
                optimizer.step()
                optimizer.zero_grad()
        assert decisions(accelerator)["compile"]["kept"] and runs and all(runs)
        return model.state_dict()

    torch.testing.assert_close(run("whole", batches), run("resumed", batches[2:]), rtol=0, atol=0)
