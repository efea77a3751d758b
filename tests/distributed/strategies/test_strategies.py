"""One script under every strategy, against plain PyTorch on one process."""

import deepspeed  # noqa: F401
import pytest
import torch

from tests.support.harness import Cases, paceline_warnings
from tests.support.sharding import LENGTH, MAX_NORM, STRATEGIES, expected, held, llama, rank, run

cases = Cases(__file__)

# The processes; into how many parts a layer's weight, Adam's state and a sequence are cut.
TABLE = {
    "DDP": (2, 1, 1, 1),
    "FSDP": (2, 2, 2, 1),
    "HSDP 2x2": (4, 2, 2, 1),
    "TP 2": (2, 2, 2, 1),
    "TP 2 x FSDP 2": (4, 4, 4, 1),
    "TP 2 x 2 copies": (4, 2, 2, 1),
    "CP 2": (2, 2, 2, 2),
    "CP 2 x FSDP 2": (4, 4, 4, 2),
    "CP 2 x TP 2": (4, 4, 4, 2),
    "ZeRO 0": (2, 1, 1, 1),
    "ZeRO 1": (2, 1, 2, 1),
    "ZeRO 2": (2, 1, 2, 1),
    "ZeRO 3": (2, 2, 2, 1),
    "ZeRO 2 with offload": (2, 1, 2, 1),
    "ZeRO 3 with offload": (2, 2, 2, 1),
}


def record(name, kind, function):
    function.__name__ = f"{kind} under {name}"
    return cases.recorded(function, on=[TABLE[name][0]])


def accumulating(name):
    def case():
        with paceline_warnings() as warnings:
            # Each process starts from its own weights, as in a script that sets no seed.
            result, (accelerator, model, optimizer) = run(STRATEGIES[name](), llama(seed=rank()))
        weight = accelerator.unwrap_model(model).model.layers[0].mlp.up_proj.weight
        moments = sum(held(each["exp_avg"]) for each in optimizer.state.values())
        return result | {"weight": held(weight), "moments": moments, "warnings": warnings}

    return record(name, "accumulation", case)


def exact(name):
    """Steps of 5, 5 and 1 samples leave some processes with fillers. Tied weights and token counts come on top."""

    def case():
        return run(STRATEGIES[name](), llama(tie_word_embeddings=True), 11, ragged=True, global_batch_size=5)[0]

    return record(name, "a global batch size", case)


ACCUMULATING = {name: accumulating(name) for name in TABLE}
EXACT = {name: exact(name) for name in TABLE}


def assert_all_match(results, reference):
    assert min(reference["norms"]) > MAX_NORM, "clipping must act"
    torch.testing.assert_close(results[0]["weights"], reference["weights"], atol=1e-5, rtol=0)
    for result in results:
        assert result["losses"] == pytest.approx(reference["losses"], abs=1e-5)
        assert result["norms"] == pytest.approx(reference["norms"], rel=1e-5)


@pytest.mark.parametrize("name", TABLE)
def test_training_matches_plain_pytorch_and_is_really_split(name):
    processes, weight_parts, state_parts, sequence_parts = TABLE[name]
    results = cases.results(ACCUMULATING[name], processes)
    assert_all_match(results, expected(24, 8))
    model = llama()
    for result in results:
        assert result["weight"] == model.model.layers[0].mlp.up_proj.weight.numel() // weight_parts
        assert result["moments"] == pytest.approx(model.num_parameters() / state_parts, rel=0.03)
        assert result["lengths"] == {LENGTH // sequence_parts}
        assert not result["warnings"]


@pytest.mark.parametrize("name", TABLE)
def test_global_batch_size_holds(name):
    results = cases.results(EXACT[name], TABLE[name][0])
    assert_all_match(results, expected(11, 5, ragged=True, tie_word_embeddings=True))
