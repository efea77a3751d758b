import inspect

import torch
from torch import nn

from paceline._internal.core.torch_private import module as private
from paceline._internal.core.torch_private import pytree


def test_tables_are_the_ones_that_the_module_reads():
    model = nn.Linear(2, 2, bias=False)
    model.register_buffer("cache", torch.zeros(1), persistent=False)
    model.first = model.second = nn.ReLU()
    private.parameter_table(model)["weight"] = weight = nn.Parameter(torch.ones(2, 2))
    private.buffer_table(model)["cache"] = cache = torch.ones(1)
    assert model.weight is weight and model.cache is cache
    assert private.non_persistent_buffer_names(model) == {"cache"}
    assert list(private.submodule_table(model)) == ["first", "second"]
    assert vars(model)[private.SUBMODULES_ATTRIBUTE] is private.submodule_table(model)


def test_a_replaced_table_sees_reads_and_the_methods_that_make_them():
    class Table(dict):
        def items(self):
            readers.add(inspect.stack(0)[1].function)
            return super().items()

        def __getitem__(self, key):
            return "looked up"

    model, readers = nn.Linear(2, 2), set()
    private.replace_table(model, private.parameter_table(model), Table(private.parameter_table(model)))
    private.replace_table(model, private.buffer_table(model), {"count": torch.ones(1)})
    assert model.weight == "looked up" and model.count == 1
    model.float().load_state_dict(model.state_dict())
    assert readers == set(private.TENSOR_MANAGING_METHODS) and private.STATE_DICT_METHOD in readers


def test_a_mark_makes_a_tensor_a_parameter():
    setattr(tensor := torch.zeros(1), private.PARAMETER_MARK, True)
    assert isinstance(tensor, nn.Parameter)


def test_a_recurrent_layer_computes_with_replaced_weights():
    rnn = nn.RNN(2, 2)
    table = private.parameter_table(rnn)
    table.update({name: nn.Parameter(torch.zeros_like(each)) for name, each in table.items()})
    private.refresh_flat_weights(rnn)
    assert not rnn(torch.ones(1, 2))[0].any()


def test_hooks_are_found_and_run_inside_the_named_frame():
    model, frames = nn.ReLU(), []
    assert not private.has_forward_hooks(model)
    model.register_forward_pre_hook(lambda *_: frames.extend(each.function for each in inspect.stack(0)))
    model(torch.ones(1))
    assert private.has_forward_hooks(model)
    assert private.CALL_FRAME_NAME in frames


def test_a_function_is_applied_to_parameters_and_buffers():
    model = nn.BatchNorm1d(2)
    private.apply_to_tensors(model, torch.Tensor.double)
    assert model.weight.dtype == model.running_mean.dtype == torch.float64


def test_extra_state_has_its_key():
    class Counting(nn.Module):
        def get_extra_state(self):
            return 3

    assert Counting().state_dict() == {private.EXTRA_STATE_KEY: 3}


def test_kinds_of_module_are_told_apart():
    class Custom(nn.Linear):
        def _load_from_state_dict(self, *args):
            super()._load_from_state_dict(*args)

    modules = [nn.BatchNorm1d(2), nn.InstanceNorm1d(2), nn.LayerNorm(2), Custom(2, 2)]
    assert [private.has_custom_loading(each) for each in modules] == [False, False, False, True]
    assert [private.is_batch_or_instance_norm(each) for each in modules] == [True, True, False, False]


def test_pytree_takes_containers_apart_and_rebuilds_them():
    data = {"a": [1, "x"], "b": (2,)}
    leaves, structure = pytree.tree_flatten(data)
    assert leaves == pytree.tree_leaves(data) == [1, "x", 2]
    assert isinstance(structure, pytree.TreeSpec) and pytree.tree_unflatten(leaves, structure) == data
    assert pytree.tree_map_only(int, str, data) == {"a": ["1", "x"], "b": ("2",)}
