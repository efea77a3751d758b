"""Models of 70 and 235 billion parameters, each prepared as one of 1,024 fake processes."""

import pytest

from benchmarks.sharding_simulation import EXPERT_LAYOUTS, LAYOUTS, mixture, predict, prepare
from tests.support.harness import Cases

pytestmark = pytest.mark.slow

cases = Cases(__file__)


@cases.on(1)
def test_the_shards_have_the_right_shapes():
    for name, parts, up, down, embedding in [
        ("FSDP 1024", 1024, (28, 8192), (8, 28672), (126, 8192)),
        ("HSDP 16 x 64", 64, (448, 8192), (128, 28672), (2004, 8192)),
        ("TP 8 x FSDP 128", 1024, (28, 8192), (64, 3584), (126, 8192)),
    ]:
        model, optimizer = prepare(LAYOUTS[name])
        mlp = model.model.layers[79].mlp
        weights = (mlp.up_proj.weight, mlp.down_proj.weight, model.lm_head.weight)
        assert [tuple(each.to_local().shape) for each in weights] == [up, down, embedding]
        assert model.num_parameters() == 70_553_706_496
        assert all(each.is_meta for each in model.parameters())
        assert set(optimizer.param_groups[0]["params"]) == set(model.parameters())
        assert predict(model)[0] == pytest.approx(16 * model.num_parameters() / parts, rel=0.01)


@cases.on(1)
def test_a_mixture_is_spread_evenly_and_gathers_few_experts():
    model, _ = prepare(EXPERT_LAYOUTS["Experts 64 within FSDP 1024"], mixture)
    assert model.num_parameters() == 235_093_634_560
    assert model.model.layers[93].mlp.experts.gate_up_proj.to_local().shape == (2, 192, 4096)
    lasting, gathered = predict(model)
    assert lasting == pytest.approx(16 * model.num_parameters() / 1024, rel=0.01) and gathered < 12e9
