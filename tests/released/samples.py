"""Objects that a user may have pickled with a release, and a way to use each of them.

`record.py` runs both halves with the released code, and stores the pickle and what using it gave. The tests use the
stored pickle with today's code. Paceline is imported inside the functions, so that a pickle is the first to need it.
"""

import copy
import functools
import pickle
import tempfile
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

FOLDER = Path(__file__).parent / "pickles"


class Sample(NamedTuple):
    make: Any
    use: Any
    ranks: int


SAMPLES = {}


def sample(use, ranks=1):
    def add(make):
        SAMPLES[make.__name__] = Sample(make, use, ranks)
        return make

    return add


def file_of(name, rank=0):
    return FOLDER / (f"{name}.bin" if SAMPLES[name].ranks == 1 else f"{name}.rank{rank}.bin")


def load_and_use(name, rank=0):
    loaded = torch.load(file_of(name, rank), weights_only=False)
    torch.manual_seed(0)
    return SAMPLES[name].use(loaded)


def accelerator(**options):
    from paceline import Accelerator

    torch.manual_seed(0)
    return Accelerator(cpu=True, **options)


def network():
    return nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(3)))


def inputs():
    return torch.linspace(-1, 1, 256).reshape(16, 16)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(11))


def describe(value):
    """The class's name and the public attributes, as JSON holds them."""
    if isinstance(value, (list, tuple)):
        return [describe(each) for each in value]
    if isinstance(value, dict):
        return {str(key): describe(each) for key, each in value.items()}
    if isinstance(value, BaseException):
        return [type(value).__name__, str(value)]
    if hasattr(value, "__dataclass_fields__"):
        fields = {name: describe(getattr(value, name)) for name in value.__dataclass_fields__ if name[0] != "_"}
        return {"class": type(value).__name__} | fields
    return value if value is None or type(value) in (bool, int, float, str) else repr(value)


# Models


def run_model(model):
    from paceline.utils import extract_model_from_parallel, has_compiled_regions

    seen = []
    model[0][0].register_forward_hook(lambda module, args, output: seen.append(str(output.dtype)))
    with torch.no_grad():
        output = model(inputs())
    return {
        "output": output[0].tolist(),
        "dtypes": [seen[0], str(output.dtype)],
        "compiled": has_compiled_regions(model),
        "names": list(model.state_dict()),
        "unwrapped": type(extract_model_from_parallel(model)).__name__,
    }


def run_and_unwrap(model):
    from paceline.utils import extract_model_from_parallel

    facts = run_model(model) | {"copy": run_model(pickle.loads(pickle.dumps(_without_hooks(model))))}
    return facts | {"plain": run_model(extract_model_from_parallel(model, keep_fp32_wrapper=False))["dtypes"]}


def _without_hooks(model):
    model[0][0]._forward_hooks.clear()
    return model


def run_and_remove_hooks(model):
    from paceline.hooks import remove_hook_from_submodules

    facts = run_model(model) | {"devices": [each.device.type for each in model.parameters()]}
    remove_hook_from_submodules(model)
    return facts | {"without_hooks": run_model(model.float())}


@sample(run_and_unwrap)
def model_bf16():
    return accelerator(mixed_precision="bf16").prepare(network())


@sample(run_and_unwrap)
def model_fp16():
    return accelerator(mixed_precision="fp16").prepare(network())


@sample(run_model)
def model_fp8():
    return accelerator(mixed_precision="fp8", fp8_config={"backend": "ao"}).prepare(network())


@sample(run_and_unwrap)
def model_compiled_by_region():
    from paceline.utils import TorchDynamoPlugin

    plugin = TorchDynamoPlugin(backend="eager", use_regional_compilation=True)
    return accelerator(mixed_precision="bf16", dynamo_plugin=plugin).prepare(network())


@sample(run_model)
def model_with_fp32_outputs():
    from paceline.utils import convert_outputs_to_fp32

    model = network()
    model.forward = convert_outputs_to_fp32(model.forward)
    return model


def _trained_and_unwrapped(**options):
    each = accelerator(mixed_precision="bf16", **options)
    model = network()
    model, optimizer = each.prepare(model, torch.optim.AdamW(model.parameters()))
    for _ in range(4):
        each.backward(model(inputs()).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    return each.unwrap_model(model)


@sample(run_and_unwrap, ranks=2)
def model_unwrapped_from_ddp():
    return _trained_and_unwrapped()


@sample(run_and_unwrap, ranks=2)
def model_unwrapped_from_zero1():
    return _trained_and_unwrapped(shard_optimizer=True)


@sample(run_and_remove_hooks)
def model_cpu_offload():
    from paceline import cpu_offload

    model = cpu_offload(network(), execution_device="cpu")
    model(inputs())
    return model


@sample(run_and_remove_hooks)
def model_dispatched():
    from paceline import dispatch_model

    model = dispatch_model(network(), {"0": "cpu", "1": "cpu", "2": "cpu"}, force_hooks=True)
    model(inputs())
    return model


@sample(run_and_remove_hooks)
def model_disk_offload():
    from paceline import dispatch_model

    model = network()
    weights = copy.deepcopy(model.state_dict())
    device_map = {"0": "cpu", "1": "disk", "2": "disk"}
    folder = "tests/released/pickles/offloaded"
    model = dispatch_model(model, device_map, state_dict=weights, offload_dir=folder)
    with torch.no_grad():
        model(inputs())
    return model


@sample(run_and_remove_hooks)
def model_with_chained_hooks():
    from paceline.big_modeling import attach_layerwise_casting_hooks, cpu_offload_with_hook
    from paceline.hooks import AlignDevicesHook, ModelHook, add_hook_to_module

    model = network()
    cpu_offload_with_hook(model[2], "cpu")
    attach_layerwise_casting_hooks(model[0], torch.bfloat16, torch.float32)
    add_hook_to_module(model[1], AlignDevicesHook("cpu", offload=True, place_submodules=True))
    add_hook_to_module(model[1], ModelHook(), append=True)
    return model


# Loaders


def read_loader(loader):
    from paceline import skip_first_batches

    def batches(source):
        return [batch.tolist() if isinstance(batch, torch.Tensor) else batch for batch in source]

    return {
        "class": type(loader).__name__,
        "epochs": [batches(loader), batches(loader)],
        "skipped": batches(skip_first_batches(loader, 1)),
        "iteration": loader.iteration,
        "total_batch_size": loader.total_batch_size,
    }


def _loader(source, config=None, **options):
    from paceline.data_loader import prepare_data_loader

    torch.manual_seed(0)
    loader = prepare_data_loader(
        DataLoader(source, **options), **{"num_processes": 2, "process_index": 1} | (config or {})
    )
    list(loader)
    return loader


@sample(read_loader)
def loader_map_style():
    return _loader(range(11), batch_size=2, shuffle=True)


@sample(read_loader)
def loader_seedable():
    return _loader(range(11), {"use_seedable_sampler": True, "data_seed": 3}, batch_size=2, shuffle=True)


@sample(read_loader)
def loader_split_batches():
    return _loader(range(11), {"split_batches": True, "even_batches": False}, batch_size=4)


@sample(read_loader)
def loader_without_batches():
    return _loader(range(11), batch_size=None)


@sample(read_loader)
def loader_with_workers():
    return _loader(range(11), batch_size=2, num_workers=1)


@sample(read_loader)
def loader_stream():
    return _loader(Stream(), {"dispatch_batches": False}, batch_size=2)


@sample(read_loader)
def loader_stream_without_batches():
    return _loader(Stream(), {"dispatch_batches": False}, batch_size=None)


@sample(read_loader)
def loader_distributed_sampler():
    return _loader(range(11), batch_size=2, sampler=DistributedSampler(range(11), 2, 1))


@sample(read_loader)
def loader_stateful():
    return _loader(range(11), {"use_stateful_dataloader": True}, batch_size=2, shuffle=True)


@sample(read_loader)
def loader_skipping():
    from paceline import skip_first_batches

    return skip_first_batches(DataLoader(range(11), batch_size=2), 2)


@sample(read_loader)
def loader_stopped_midway():
    loader = accelerator().prepare(DataLoader(range(11), batch_size=2, shuffle=True))
    for index, _ in enumerate(loader):
        if index == 2:
            break
    return loader


@sample(read_loader)
def loader_global_batch():
    loader = accelerator(global_batch_size=4).prepare(DataLoader(range(11), batch_size=2, shuffle=True))
    list(loader)
    return loader


@sample(read_loader)
def loader_dispatcher():
    return accelerator().prepare(DataLoader(Stream(), batch_size=2))


@sample(read_loader, ranks=2)
def loader_of_two_ranks():
    return accelerator().prepare(DataLoader(range(11), batch_size=2, shuffle=True))


@sample(read_loader, ranks=2)
def loader_dispatcher_of_two_ranks():
    return accelerator().prepare(DataLoader(Stream(), batch_size=2))


@sample(read_loader, ranks=2)
def loader_already_sharded():
    return accelerator().prepare_data_loader(DataLoader(Stream(), batch_size=2), already_sharded=True)


@sample(lambda samplers: [list(each) for each in samplers])
def samplers():
    from paceline.data_loader import BatchSamplerShard, IterableDatasetShard, SeedableRandomSampler

    return [
        BatchSamplerShard(torch.utils.data.BatchSampler(range(11), 2, False), 2, 1),
        IterableDatasetShard(Stream(), 2, False, 2, 1),
        SeedableRandomSampler(range(11), data_seed=3),
    ]


# Optimizers and schedulers


def _steps(model, optimizer, scheduler, backward=torch.Tensor.backward):
    losses = []
    for _ in range(3):
        loss = model(inputs()).square().mean()
        backward(loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return {"losses": losses, "learning_rates": scheduler.get_last_lr(), "state": len(optimizer.state_dict()["state"])}


def _training(each):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    prepared = each.prepare(model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9))
    _steps(*prepared, each.backward)
    return prepared


@sample(lambda prepared: _steps(*prepared))
def optimizer_and_scheduler():
    return _training(accelerator())


@sample(lambda prepared: _steps(*prepared))
def optimizer_and_scheduler_bf16():
    return _training(accelerator(mixed_precision="bf16"))


@sample(lambda prepared: _steps(*prepared))
def optimizer_with_8_bit_moments():
    return _training(accelerator(mixed_precision="fp8", fp8_config={"backend": "msamp", "opt_level": "O2"}))


# State objects. The first release could not pickle an Accelerator or its GradientState.


def read_partial_state(state):
    with state.split_between_processes([1, 2, 3]) as mine:
        state.wait_for_everyone()
    return describe([mine, state.process_index, state.num_processes, state.device, state.distributed_type])


def read_accelerator_state(state):
    plugins = [state.dynamo_plugin, state.deepspeed_plugin, state.fsdp_plugin, state.parallelism_config]
    return [*read_partial_state(state), state.mixed_precision, *describe(plugins)]


@sample(read_partial_state)
def partial_state():
    from paceline import PartialState

    return PartialState(cpu=True)


@sample(read_partial_state, ranks=2)
def partial_state_of_two_ranks():
    return partial_state()


@sample(read_accelerator_state)
def accelerator_state():
    return accelerator(mixed_precision="bf16").state


@sample(read_accelerator_state)
def accelerator_state_fp16():
    return accelerator(mixed_precision="fp16").state


@sample(read_accelerator_state)
def accelerator_state_fp8():
    return accelerator(mixed_precision="fp8", fp8_config={"backend": "ao"}).state


@sample(lambda start: [start.epoch, start.step])
def resume_point():
    with tempfile.TemporaryDirectory() as folder:
        return accelerator(project_dir=folder).resume()


# Options, errors and functions


@sample(lambda handlers: describe([handlers, [each.to_kwargs() for each in handlers]]))
def handlers():
    from paceline import utils

    return [
        utils.AutocastKwargs(enabled=False),
        utils.GradScalerKwargs(init_scale=1024.0),
        utils.InitProcessGroupKwargs(timeout=timedelta(seconds=90)),
        utils.DistributedDataParallelKwargs(comm_hook=utils.DDPCommunicationHookType.BF16),
        utils.GradientAccumulationPlugin(num_steps=4),
        utils.ProfileKwargs(activities=["cpu"], record_shapes=True),
        utils.TorchDynamoPlugin(backend="inductor", mode="max-autotune"),
        utils.AORecipeKwargs(recipe_name="rowwise"),
        utils.TERecipeKwargs(margin=1),
        utils.MSAMPRecipeKwargs(opt_level="O2"),
        utils.FP8RecipeKwargs(backend="te"),
    ]


@sample(describe)
def plugins():
    from paceline import utils

    return [
        utils.DataLoaderConfiguration(split_batches=True),
        utils.ProjectConfiguration(project_dir="run", total_limit=2),
        utils.FullyShardedDataParallelPlugin(auto_wrap_policy="size_based_wrap", min_num_params=10, cpu_offload=True),
        utils.ParallelismConfig(dp_shard_size=2, tp_size=2, cp_size=2),
        utils.DeepSpeedSequenceParallelConfig(sp_seq_length_is_variable=True),
        utils.BnbQuantizationConfig(load_in_4bit=True),
    ]


def read_deepspeed(objects):
    plugin, optimizer, scheduler = objects
    return describe(
        [
            plugin.deepspeed_config,
            plugin.zero_stage,
            plugin.hf_ds_config.is_zero2(),
            optimizer.lr,
            scheduler.warmup_num_steps,
        ]
    )


@sample(read_deepspeed)
def deepspeed_options():
    from paceline.utils import DeepSpeedPlugin, DummyOptim, DummyScheduler

    optimizer = DummyOptim([], lr=0.5)
    return DeepSpeedPlugin(zero_stage=2, gradient_clipping=1.0), optimizer, DummyScheduler(optimizer, 10, 2)


@sample(describe)
def errors_and_enums():
    import enum

    import paceline
    from paceline import utils

    classes = [each for name in dir(paceline) if isinstance(each := getattr(paceline, name), type)]
    errors = [each("the message") for each in classes if issubclass(each, Exception) and each.__name__ != "LaunchError"]
    try:
        utils.load_state_dict("missing.safetensors")
    except Exception as error:
        errors.append(error)
    return errors, [list(each) for each in classes if issubclass(each, enum.Enum)]


@sample(lambda functions: [functions[0](3), torch.initial_seed(), functions[1]([torch.ones(1)] * 2).tolist()])
def functions():
    from paceline.utils import concatenate, set_seed

    return functools.partial(set_seed, device_specific=False), concatenate


def keeps_layer(module, name):
    return name != "0.0"


def read_training_args(arguments):
    from paceline.integrations.transformers import AcceleratorConfig

    config = arguments.accelerator_config
    assert type(config) is AcceleratorConfig
    keeps = config.kwargs_handlers[0].module_filter_func
    handlers = config.to_dict()["kwargs_handlers"][1:]
    return [config.precision(), keeps(None, "0.0"), keeps(None, "1.0"), handlers, arguments.world_size]


@sample(read_training_args)
def training_args():
    from transformers import TrainingArguments

    from paceline import install, utils

    install()
    from paceline.integrations.transformers import AcceleratorConfig

    handlers = [
        utils.AORecipeKwargs(module_filter_func=keeps_layer),
        utils.DistributedDataParallelKwargs(find_unused_parameters=True),
        utils.InitProcessGroupKwargs(timeout=timedelta(seconds=90)),
    ]
    return TrainingArguments("run", use_cpu=True, accelerator_config=AcceleratorConfig(kwargs_handlers=handlers))
