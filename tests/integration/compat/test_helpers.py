"""Accelerate's small helpers give the same results under both libraries."""

import collections
import importlib
import logging
import os
import platform
import random
import socket
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader  # noqa: F401 - the expressions use it

from tests.support.harness import Cases

cases = Cases(__file__)
Pair = collections.namedtuple("Pair", "first second")
HOMES = "utils utils.other utils.operations utils.environment utils.imports utils.modeling utils.ao utils.launch"
HOMES += " utils.fsdp_utils utils.dataclasses utils.bnb data_loader tracking logging optimizer state checkpointing"

EXPRESSIONS = """
[convert_bytes(size) for size in (0, 1023, 1024, 1500.5, 3.456 * 2**20, 2**50, 2**60)]
[get_pretty_name(each) for each in (nn.Linear, model, len, 3, nn.Linear.forward, os)]
merge_dicts({"a": {"b": 1}, "c": 2, "e": {}}, {"a": {"d": 1}, "c": {"x": 1}})
recursive_getattr(model, "1.2.out_features"), do_nothing(1, a=2)
str_to_bool("Y"), str_to_bool("off"), str_to_bool("1", True)
str_to_bool("perhaps")
under(lambda: (get_int_from_env(["Z", "A", "B"], 7), get_int_from_env(["A"], 7)), a=-1, b=0)
under(lambda: (parse_flag_from_env("B"), parse_flag_from_env("Z", True), parse_choice_from_env("Z", 3)), b="no")
under(lambda: (env_var_path_add("A", "/x"), env_var_path_add("Z", "/x")), a="/a::/b")
under(get_cpu_distributed_information, pmi_rank=1, pmi_size=4, mpi_localrankid=1, mpi_localnranks=2)
under(get_cpu_distributed_information, rank=1, world_size=4)
convert_dict_to_env_variables({"A": "1", "B": "<x", "C": "a b", "D": "", "E;": "1", "F": "a=b"})
get_current_device_type(), get_torch_accelerator_backend(), check_cuda_p2p_ib_support()
[get_distributed_backend(each) for each in (None, "cpu", "cuda", "xpu", "mps", "npu")]
are_libraries_initialized("torch", "nothing"), is_bnb_available("0.1"), is_bnb_available("99"), is_numpy_available("99")
get_accelerator_free_memory(mock.Mock(["mem_get_info"], mem_get_info=lambda index: (index, 9)), 3)
get_data_structure({"a": [row, "text"]}), get_shape({"a": (row, torch.ones(2, 3))})
get_data_structure(initialize_tensors(get_data_structure(Pair(row, row.long()))))
is_tensor_information(get_data_structure(row)), is_tensor_information(row)
ignorant_find_batch_size([row]), ignorant_find_batch_size([]), ignorant_find_batch_size("a")
honor_type(Pair(0, 0), iter([1, 2])), honor_type([], iter([1])), move_to_device({"a": [row, 1]}, "meta")
ConvertOutputsToFp32(lambda x: [x.half()])(row)
copy_tensor_to_devices(row), gather_tensor_shape(row.long())
get_module_leaves(sizes), get_module_size_with_ties(["1.0.weight", "2.bias"], 10, sizes, parts)
[fallback_allocate(parts[1:], sizes, limit, kept) for limit in (1, 1200, "1MB") for kept in (None, ["Sequential"])]
fallback_allocate(parts[1:], sizes, 1200, None, [["1.2.weight", "2.weight"]])
find_first_last_linear_layers(model), find_first_last_linear_layers(nn.ReLU())
[(filter_linear_layers(m, n, ["1.0"]), filter_first_and_last_linear_layers(m, n)) for n, m in model.named_modules()]
[(is_repeated_blocks(each), has_repeated_blocks(each)) for each in lists]
model_has_dtensor(model), get_model_tp_size(model), get_model_tp_size(mock.Mock(tp_size=2)), get_parameter_device(model)
clean_state_dict_for_safetensors({"a": row, "b": row, "c": torch.ones(2, 3).t()})
fsdp2_canonicalize_names({"_orig_mod.a._checkpoint_wrapped_module.w": 1, "b._orig_mod.w": 2, "module.c": 3})
filter_trackers(["tensorboard", "wandb", "tensorboard"], "logs"), filter_trackers(None)
filter_trackers("tensorboard")
{"tensorboard", "wandb"} <= set(map(str, get_available_trackers())), LOGGER_TYPE_TO_CLASS["wandb"].__name__
[(set_verbosity(each), get_verbosity(), logging.getLogger("accelerate.x").getEffectiveLevel()) for each in ("info", 10)]
[(f(), get_verbosity()) for f in (set_verbosity_debug, set_verbosity_info, set_verbosity_error, set_verbosity_warning)]
set_verbosity("loud")
get_sampler(DataLoader([5, 6], sampler=[1, 0])), get_sampler(DataLoader(row, batch_sampler=BatchSampler([1], 2, False)))
[(list(s), len(s), s.total_length) for s in [SkipBatchSampler(BatchSampler(range(7), 2, False), 1)]]
[(list(s), len(s), list(s), isinstance(s, DataLoader)) for s in [SkipDataLoader(range(7), 1, batch_size=2)]]
"no" in PrecisionType, "x" in PrecisionType, [(str(e.A), e.list(), "a" in e) for e in [BaseEnum("E", {"A": "a"})]]
is_initialized(), torchao_required(lambda: 2)(), GatheredParameters(model.parameters()).__enter__()
deepspeed_required(lambda: 1)()
under(lambda: (PrepareForLaunch(see, "MULTI_CPU")(1, "x"), seen.pop()), nproc=2, node_rank=1)
under(lambda: (PrepareForLaunch(see)(1), seen.pop()))
""".strip().splitlines()


class Names(dict):
    def __missing__(self, name):
        for home in HOMES.split():
            module = importlib.import_module(f"accelerate.{home}")
            if hasattr(module, name) and name not in globals():
                return getattr(module, name)
        return globals()[name]


def small_model():
    torch.manual_seed(0)
    inner = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 32))
    return nn.Sequential(nn.Linear(16, 16), inner, nn.Linear(32, 3))


def under(function, **variables):
    with mock.patch.dict(os.environ, {name.upper(): str(value) for name, value in variables.items()}, clear=True):
        return function()


def same_under_both(case, processes=1):
    ours, theirs = cases.results(case, processes), cases.results(case, processes, library="accelerate")
    assert ours == theirs
    return ours[0]


@cases.recorded(on=[1])
def evaluated():
    from accelerate import Accelerator, utils

    Accelerator()
    model, seen, results = small_model(), [], {}
    names = Names(model=model, row=torch.arange(5.0), sizes=utils.compute_module_sizes(model), seen=seen)
    names["parts"], names["see"] = (
        list(model.named_children()),
        lambda *args: seen.append((args, sorted(os.environ.items()))),
    )
    names["lists"] = [
        nn.ModuleList(),
        nn.ModuleList([model]),
        nn.ModuleList(model),
        nn.Sequential(nn.ModuleList([model])),
    ]
    for expression in EXPRESSIONS:
        try:
            results[expression] = repr(eval(expression, names))
        except ValueError:
            results[expression] = "ValueError"
    return results


@pytest.mark.parametrize("expression", EXPRESSIONS, ids=lambda text: text[:40])
def test_same_result(expression):
    ours, theirs = cases.results(evaluated, 1)[0], cases.results(evaluated, 1, library="accelerate")[0]
    assert ours[expression] == theirs[expression]


@cases.recorded(on=[1])
def availability():
    from accelerate.utils import imports

    asked = [name for name in vars(imports) if name.startswith("is_") and name.endswith(("_available", "gaudi1"))]
    return {name: bool(getattr(imports, name)()) for name in asked}


def test_availability():
    ours, theirs = cases.results(availability, 1)[0], cases.results(availability, 1, library="accelerate")[0]
    del ours["is_rich_available"]  # Accelerate also asks whether its own use of rich is switched on.
    assert len(ours) > 50 and ours.items() <= theirs.items()


NVIDIA_SMI = """#!/bin/sh
fields=$(echo "$1" | cut -d= -f2)
for _ in $(seq "$COUNT"); do
    echo "$fields" | sed "s/,/, /g; s/count/$COUNT/; s/name/$NAME/; s/driver_version/$DRIVER/"
done
"""


@cases.recorded(on=[1])
def nvidia_answers(folder):
    """A script stands in for nvidia-smi."""
    from accelerate.utils import environment as e

    (folder / "nvidia-smi").write_text(NVIDIA_SMI)
    (folder / "nvidia-smi").chmod(0o755)
    ask = lambda: (e.get_gpu_info(), e.get_driver_version(), e.check_cuda_p2p_ib_support())  # noqa: E731
    return [
        under(ask, path=f"{folder}:{os.environ['PATH']}", count=count, name=f"NVIDIA {name}", driver=driver)
        for name in ("GeForce RTX 3090", "GeForce RTX 4090", "GeForce RTX 5090", "RTX 4000 Ada", "H100")
        for count, driver in ((1, "535.1"), (2, "535.1"), (2, "550.40.06"), (2, "550.40.07"))
    ]


def test_questions_to_nvidia_smi():
    assert {answers[2] for answers in same_under_both(nvidia_answers)} == {True, False}


@cases.recorded(on=[1])
def machine():
    from accelerate import PartialState
    from accelerate.utils import other

    PartialState()
    port = other.get_free_port()
    results = [other.is_port_in_use(port)]
    with socket.create_server(("127.0.0.1", port)):
        results.append(other.is_port_in_use(port))
    for release in ("5.4.0-42-generic", "5.5.0", "5.15.0"):
        system = mock.Mock(system="Linux", release=release)
        with mock.patch.object(platform, "uname", lambda s=system: s), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with mock.patch.object(logging.Logger, "handle") as logged:
                other.check_os_kernel()
        results.append(bool(caught) or logged.called)
    return results


def test_ports_and_kernel():
    assert same_under_both(machine) == [False, True, True, False, False]


@cases.recorded(on=[1])
def offloaded_values(folder):
    from accelerate import disk_offload
    from accelerate.utils.modeling import get_state_dict_from_offload

    model = disk_offload(small_model(), folder, torch.device("cpu"))
    state = get_state_dict_from_offload(model[1][2], "1.2.weight", dict.fromkeys(["1.2.weight", "1.2.bias", "x"], ""))
    assert model[1][2].weight.is_meta and torch.equal(state["1.2.weight"], small_model()[1][2].weight)
    return repr(state)


def test_values_of_an_offloaded_module():
    same_under_both(offloaded_values)


@cases.recorded(on=[1], needs=["bitsandbytes"])
def quantised_by_steps():
    from accelerate.utils import bnb

    results = []
    for bits in (4, 8):
        config = bnb.BnbQuantizationConfig(**{f"load_in_{bits}bit": True}, skip_modules=[], keep_in_fp32_modules=[])
        model = bnb.replace_with_bnb_layers(small_model(), config, ["1.0"])
        kinds = [type(each).__name__ for each in model.modules()]
        device_map = bnb.get_quantized_model_device_map(model, config, {"0": 0, "1": 0, "2": 0})
        results.append((kinds, device_map, model.to("cpu")[0].weight.data.tolist()))
    return results


def test_quantising_by_steps():
    assert "Linear4bit" in same_under_both(quantised_by_steps)[0][0]


@cases.recorded(on=[1])
def retied_and_switched():
    from accelerate.utils import ensure_weights_retied, fsdp2_switch_optimizer_parameters

    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    model._tied_weights_keys = ["0.weight", "1.weight"]
    optimizer, old = torch.optim.SGD(model.parameters()), list(model.parameters())
    initialise = ensure_weights_retied(lambda module: module.to_empty(device="cpu", recurse=False), model, "cpu")
    for layer in model:
        initialise(layer)
    for each in old:
        each.data_ptr = id(each)  # Accelerate finds the keys only if callers note them so.
    with pytest.raises(KeyError):
        fsdp2_switch_optimizer_parameters(torch.optim.SGD(old), {})
    fsdp2_switch_optimizer_parameters(optimizer, dict(zip(map(id, old), model.parameters(), strict=True)))
    held = optimizer.param_groups[0]["params"]
    return model[1].weight is model[0].weight, list(map(id, held)) == list(map(id, model.parameters()))


def test_ties_and_optimizers_follow_new_parameters():
    assert same_under_both(retied_and_switched) == (True, True)


@cases.recorded(on=[1])
def compiled_regions():
    from accelerate.utils import other

    results = []
    for function in (other.compile_regions_fsdp2, other.compile_regions_deepspeed):
        torch.compiler.reset()
        model, graphs = nn.ModuleDict({"blocks": nn.ModuleList(Block() for _ in range(2))}), []
        returned = function(model, backend=lambda graph, _, graphs=graphs: graphs.append(graph) or graph)
        model.blocks[1](model.blocks[0](torch.ones(16, requires_grad=True)))
        results.append((returned is model, len(graphs), list(model.state_dict())))
    return results


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x):
        return self.linear(x).tanh()


def test_compiling_regions_in_place():
    assert same_under_both(compiled_regions)[0][:2] == (True, 1)


@cases.recorded(on=[1])
def checkpoint_files(folder):
    from accelerate import Accelerator, checkpointing

    def build():
        model = small_model()
        optimizer = torch.optim.Adam(model.parameters())
        return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1), torch.amp.GradScaler("cpu")

    def step(model, optimizer, scheduler, scaler):
        optimizer.zero_grad()
        scaler.scale(model(torch.randn(2, 16)).sum() * random.random()).backward()
        scaler.step(optimizer), scaler.update(), scheduler.step()
        return model[0].bias.tolist()

    Accelerator()
    results = []
    for safe in (True, False):
        random.seed(0)
        (place := folder / str(safe)).mkdir()
        model, optimizer, scheduler, scaler = first = build()
        step(*first)
        lists = [model.state_dict()], [optimizer], [scheduler], []
        assert checkpointing.save_accelerator_state(place, *lists, 0, 5, scaler, safe_serialization=safe) == place
        checkpointing.save_custom_state(scheduler, place, 1)
        unbroken = step(*first)
        model, optimizer, scheduler, scaler = second = build()
        checkpointing.load_custom_state(scheduler, place, 1)
        assert scheduler.last_epoch == 1
        found = checkpointing.load_accelerator_state(place, [model], [optimizer], [scheduler], [], 0, scaler)
        assert step(*second) == unbroken
        results.append((found, sorted(os.listdir(place))))
    return results


def test_checkpoint_files():
    same_under_both(checkpoint_files)


@cases.on(1)
def test_checkpoint_files_keep_ties_and_positions_and_open_with_load_state(folder):
    from accelerate import Accelerator, DataLoaderConfiguration, checkpointing

    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[1].weight = model[0].weight
        accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True))
        return accelerator, *accelerator.prepare(model, DataLoader(range(8), shuffle=True))

    _, model, loader = build(0)
    batches = iter(loader)
    next(batches)
    checkpointing.save_accelerator_state(folder, [model.state_dict()], [], [], [loader], 0, 0)
    rest = list(batches)
    _, other, loader = build(1)
    checkpointing.load_accelerator_state(folder, [other], [], [], [loader], 0)
    torch.testing.assert_close((other.state_dict(), list(loader)), (model.state_dict(), rest))
    accelerator = Accelerator()
    other = accelerator.prepare(build(2)[1])
    accelerator.load_state(folder)
    torch.testing.assert_close(other.state_dict(), model.state_dict())


@cases.on(1)
def test_where_accelerate_fails_or_loses_values():
    from accelerate import utils

    row = torch.arange(5)
    assert utils.pad_input_tensors({"a": row}, 5, 4)["a"].tolist() == [0, 1, 2, 3, 4, 4, 4, 4]
    assert utils.pad_input_tensors(row, 5, 5).tolist() == row.tolist()
    assert utils.pad_input_tensors(torch.ones(2, 3), 3, 2, dim=1).shape == (2, 4)
    cleaned = utils.clean_state_dict_for_safetensors({"whole": row, "part": row[2:], "extra": None})
    assert cleaned["part"].tolist() == [2, 3, 4] and cleaned["part"].storage_offset() == 0 and "extra" in cleaned
    old, new = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
    utils.fsdp2_switch_optimizer_parameters(optimizer := torch.optim.SGD([old]), {old.data_ptr(): new})
    assert optimizer.param_groups[0]["params"][0] is new
    assert not utils.is_torch_xpu_tensor(row) and not utils.check_cuda_fp8_capability()
