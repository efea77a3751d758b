import torch
from torch import nn

from paceline._internal.core.torch_private import dynamo


def test_a_compiled_module_holds_its_model_and_its_options():
    graphs, model, other = [], nn.Linear(2, 2), nn.Linear(2, 3)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    assert dynamo.is_dynamo_imported()
    assert dynamo.is_optimized_module(compiled) and not dynamo.is_optimized_module(model)
    assert dynamo.without_compilation(compiled) is dynamo.without_compilation(model) is model
    assert f"{dynamo.COMPILED_CHILD}.weight" in compiled.state_dict()
    assert dynamo.compiled_like(compiled, other)(torch.ones(2)).shape == (3,) and len(graphs) == 1
