"""Assigning to an attribute, as scripts written for Accelerate do, takes effect or raises."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from paceline import (
    Accelerator,
    DataLoaderConfiguration,
    DistributedDataParallelKwargs,
    FullyShardedDataParallelPlugin,
    PacelineError,
    PartialState,
)
from paceline.data_loader import DataLoaderDispatcher, DataLoaderShard
from paceline.state import AcceleratorState
from paceline.tracking import GeneralTracker, TensorBoardTracker
from paceline.utils import (
    AutocastKwargs,
    DeepSpeedEngineWrapper,
    DeepSpeedPlugin,
    GradScalerKwargs,
    ProfileKwargs,
    ProjectConfiguration,
    TorchDynamoPlugin,
    reduce,
)
from tests.support.harness import Cases, paceline_warnings
from tests.support.toys import SizedStream, mlp, scalar

cases = Cases(__file__)


def prepared_scalar(accelerator, **options):
    model = scalar()
    return accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1.0, **options))


def step(accelerator, model, optimizer):
    """Returns the gradient before unscaling. The true one is 1."""
    accelerator.backward(model(torch.ones(1, 1)).sum())
    gradient = next(model.parameters()).grad.clone()
    optimizer.step()
    optimizer.zero_grad()
    return gradient


@cases.on(2)
def test_ddp_handler():
    accelerator, model = Accelerator(), mlp()
    model.unused = nn.Parameter(torch.ones(1))
    accelerator.ddp_handler = DistributedDataParallelKwargs(find_unused_parameters=True, bucket_cap_mb=1)
    model = accelerator.prepare(model)
    assert model.bucket_bytes_cap == 2**20
    with paceline_warnings() as for_the_next_model:
        accelerator.ddp_handler = DistributedDataParallelKwargs(broadcast_buffers=False)
        assert not accelerator.prepare(mlp()).broadcast_buffers
        accelerator.backward(model(torch.ones(1, 3)).sum())
    with paceline_warnings() as too_late:
        accelerator.ddp_handler = DistributedDataParallelKwargs(static_graph=True)
        for _ in range(2):
            accelerator.backward(model(torch.ones(1, 3)).sum())
    assert not for_the_next_model
    assert ["Assign it before" in each for each in too_late] == [True] * accelerator.is_main_process
    with pytest.raises(PacelineError, match="must be a DistributedDataParallelKwargs"):
        accelerator.ddp_handler = {"find_unused_parameters": True}


@cases.on(1)
def test_native_amp_and_autocast_handler():
    def autocasts(accelerator):
        model, seen = accelerator.prepare(mlp()), []
        model[0].register_forward_hook(lambda _, __, output: seen.append(output.dtype is torch.bfloat16))
        model(torch.ones(1, 3))
        with accelerator.autocast():
            return [*seen, torch.is_autocast_enabled("cpu")]

    accelerator = Accelerator(mixed_precision="bf16")
    for accelerator.native_amp in (False, True):
        assert autocasts(accelerator) == [accelerator.native_amp] * 2
    accelerator.autocast_handler = AutocastKwargs(enabled=False)
    assert autocasts(accelerator) == [False, False]
    plain = Accelerator()
    plain.native_amp = False
    with pytest.raises(AttributeError, match=r"native_amp would have no effect.*mixed_precision"):
        plain.native_amp = True


@cases.on(1)
def test_a_device_mesh_is_refused_with_the_way_to_get_one():
    with pytest.raises(AttributeError, match=r"device_mesh would have no effect.*ParallelismConfig.*torch_device_mesh"):
        Accelerator().state.device_mesh = object()


@cases.on(1)
def test_scaler():
    accelerator = Accelerator(mixed_precision="fp16")
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    model, optimizer = prepared_scalar(accelerator)
    assert step(accelerator, model, optimizer) == 4
    accelerator.scaler = None
    assert step(accelerator, model, optimizer) == 1 and optimizer.scaler is None
    accelerator.scaler = optimizer.scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    assert step(accelerator, model, optimizer) == 8
    accelerator.scaler_handler = GradScalerKwargs(init_scale=2.0)
    accelerator.native_amp = False
    assert step(accelerator, model, optimizer) == 2 and model.weight == -4

    accelerator.backward(model(torch.ones(1, 1)).sum())
    with pytest.raises(PacelineError, match=r"after optimizer\.zero_grad"):
        accelerator.scaler = None
    with pytest.raises(AttributeError, match=r"Assign to accelerator\.scaler"):
        optimizer.scaler = None
    plain = Accelerator()
    model, optimizer = prepared_scalar(plain)
    plain.scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    assert step(plain, model, optimizer) == 4 and model.weight == -1


@cases.on(1)
def test_prepare_calls_the_methods_that_a_tool_has_replaced():
    def noting(name, method):
        return lambda *args, **kwargs: called.append(name) or method(*args, **kwargs)

    accelerator, model, called = Accelerator(), mlp(), []
    names = ["prepare_data_loader", "prepare_model", "prepare_optimizer", "prepare_scheduler"]
    for name in names:
        setattr(accelerator, name, noting(name, getattr(accelerator, name)))
    optimizer = torch.optim.SGD(model.parameters())
    accelerator.prepare(model, optimizer, DataLoader(range(2)), torch.optim.lr_scheduler.StepLR(optimizer, 1))
    assert called == names


@cases.on(2, needs=["deepspeed"])
def test_deepspeed_engine_wrapped():
    def prepared():
        model = mlp()
        return accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

    assert not hasattr(Accelerator(), "deepspeed_engine_wrapped")
    config = {"zero_optimization": {"stage": 2}, "train_micro_batch_size_per_gpu": 1, "gradient_clipping": 100}
    accelerator, plain = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config)), mlp()
    assert accelerator.deepspeed_engine_wrapped is None
    (first, optimizer), (second, _) = prepared(), prepared()
    accelerator.backward(first(torch.ones(1, 3)).sum())
    optimizer.step()
    plain(torch.ones(1, 3)).sum().backward()
    wrapper, norm = accelerator.deepspeed_engine_wrapped, nn.utils.clip_grad_norm_(plain.parameters(), 100)
    assert wrapper.engine is first and wrapper.get_global_grad_norm() == pytest.approx(norm.item(), rel=1e-4)
    accelerator.deepspeed_engine_wrapped = DeepSpeedEngineWrapper(second)
    assert accelerator.deepspeed_engine_wrapped.engine is second
    with pytest.raises(AttributeError, match="free_memory"):
        accelerator.deepspeed_engine_wrapped = None
    with pytest.raises(PacelineError, match="scales the loss itself"):
        accelerator.scaler = torch.amp.GradScaler("cpu")


@cases.on(2)
def test_scaler_and_plugin_under_fsdp():
    accelerator = Accelerator(mixed_precision="fp16", fsdp_plugin=FullyShardedDataParallelPlugin())
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    AcceleratorState().fsdp_plugin = FullyShardedDataParallelPlugin(ignored_modules="3")
    model = mlp()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1.0))
    assert [hasattr(model[index].weight, "to_local") for index in (0, 3)] == [True, False]
    accelerator.backward(model(torch.ones(1, 3)).sum())
    if accelerator.is_main_process:
        model[0].weight.grad.to_local().fill_(torch.inf)
    optimizer.step()
    assert optimizer.step_was_skipped and accelerator.scaler.get_scale() == 2
    with pytest.raises(AttributeError, match="decides whether FSDP is used"):
        accelerator.state.fsdp_plugin = None


class Recorder(GeneralTracker):
    name, requires_logging_directory, tracker = "recorder", False, None

    def __init__(self):
        self.steps = []

    def log(self, values, step=None):
        self.steps.append(step)


@cases.on(1)
def test_trackers_and_log_with(folder):
    first, second, accelerator = Recorder(), Recorder(), Accelerator()
    accelerator.project_configuration = ProjectConfiguration(folder)
    accelerator.log_with = first
    accelerator.log_with.append("jsonl")
    accelerator.init_trackers("run")
    opened = accelerator.trackers
    with paceline_warnings() as warnings:
        for number, accelerator.trackers in enumerate([[], [second], opened]):
            accelerator.log({"loss": 1}, step=number)
    assert (first.steps, second.steps, warnings) == ([2], [1], [])
    assert len((folder / "run/metrics.jsonl").read_text().splitlines()) == 1
    with pytest.raises(PacelineError, match="Did you mean tensorboard"):
        accelerator.log_with = "tensorbord"


@cases.on(1)
def test_a_trackers_settings_count_until_its_run_is_open(folder):
    tracker, other = TensorBoardTracker("first", folder), TensorBoardTracker("other", folder)
    tracker.run_name = "second"
    assert tracker.writer.log_dir == str(folder / "second")
    with pytest.raises(AttributeError, match="open already"):
        tracker.run_name = "third"
    tracker.finish()
    tracker.writer = other.writer
    assert tracker.tracker is other.tracker
    tracker.finish()


@cases.on(2)
def test_the_accelerators_other_attributes(folder):
    accelerator = Accelerator()
    accelerator.flag_tensor = torch.tensor(accelerator.process_index)
    assert accelerator.check_trigger() and not accelerator.check_trigger()
    accelerator.profile_handler = ProfileKwargs(activities=["cpu"], output_trace_dir=str(folder))
    with accelerator.profile():
        pass
    assert (folder / f"profile_{accelerator.process_index}.json").exists()

    accelerator.gradient_accumulation_steps, accelerator.step = 3, 2
    with accelerator.accumulate():
        assert accelerator.sync_gradients
    accelerator.gradient_state.plugin_kwargs = {"num_steps": 2, "sync_with_dataloader": False}
    assert accelerator.gradient_accumulation_steps == 2 and not accelerator.gradient_state.sync_with_dataloader
    accelerator.gradient_state.plugin_kwargs = {}
    assert accelerator.gradient_accumulation_steps == 1 and accelerator.gradient_state.sync_with_dataloader
    accelerator.gradient_state.sync_gradients = False
    model, optimizer = prepared_scalar(accelerator)
    step(accelerator, model, optimizer)
    assert not accelerator.sync_gradients and model.module.weight == 0

    accelerator.dataloader_config = DataLoaderConfiguration(split_batches=True)
    accelerator.device_placement, accelerator.rng_types, accelerator.non_blocking = False, ["torch"], True
    loader = accelerator.prepare(DataLoader(range(8), batch_size=4))
    assert (len(next(iter(loader))), loader.device, loader.rng_types, loader.non_blocking) == (2, None, ["torch"], True)
    accelerator.step_scheduler_with_optimizer = False
    assert not accelerator.prepare(torch.optim.lr_scheduler.StepLR(optimizer, 1)).step_with_optimizer


@cases.on(2)
def test_the_states_share_what_is_assigned():
    accelerator = Accelerator()
    AcceleratorState().dynamo_plugin = TorchDynamoPlugin(backend="eager")
    assert hasattr(accelerator.prepare(mlp()), "_orig_mod")
    PartialState().note = accelerator.state.other_note = "kept"
    assert PartialState().note == AcceleratorState().other_note == "kept"
    PartialState().debug = True
    with pytest.raises(PacelineError, match="Make them equal"):
        reduce(torch.ones(1 + accelerator.process_index))
    accelerator.state.device, accelerator.state.distributed_type = "cpu", accelerator.distributed_type
    with pytest.raises(AttributeError, match="ACCELERATE_TORCH_DEVICE"):
        accelerator.state.device = torch.device("meta")


@cases.on(2)
def test_optimizers_and_schedulers():
    accelerator = Accelerator()
    model, optimizer = prepared_scalar(accelerator)
    scheduler = accelerator.prepare(torch.optim.lr_scheduler.ExponentialLR(optimizer.optimizer, 0.5))
    step(accelerator, model, optimizer)
    for scheduler.split_batches, rate in [(True, 1 / 2), (False, 1 / 8)]:
        scheduler.step()
        assert scheduler.get_last_lr() == [rate]
    scheduler.gamma, scheduler.step_with_optimizer = 2.0, False
    scheduler.step()
    assert scheduler.get_last_lr() == [1 / 4] and scheduler.state_dict()["gamma"] == 2

    optimizer.optimizer = torch.optim.SGD(model.parameters(), lr=3.0)
    step(accelerator, model, optimizer)
    optimizer.param_groups = [optimizer.param_groups[0] | {"lr": 5.0}]
    step(accelerator, model, optimizer)
    assert model.module.weight == -9
    optimizer.optimizer.noise = 1
    optimizer.noise, optimizer.note = 2, 3
    assert optimizer.optimizer.noise == 2 and not hasattr(optimizer.optimizer, "note")

    Accelerator(gradient_accumulation_steps=2)
    assert optimizer.gradient_state is scheduler.gradient_state is accelerator.gradient_state
    assert optimizer.accelerator_state is accelerator.state


@cases.on(2)
def test_loaders():
    accelerator = Accelerator()
    rank = accelerator.process_index
    loader = accelerator.prepare(DataLoader(range(8), batch_size=2))
    loader.skip_batches, loader.device = 1, torch.device("meta")
    loader.synchronized_generator = generator = torch.Generator().manual_seed(rank)
    assert [batch.is_meta for batch in loader] == [True] and generator.initial_seed() == 0
    accelerator.dispatch_batches = True
    dispatched = accelerator.prepare(DataLoader(range(4), batch_size=2))
    dispatched.slice_fn = lambda batch, part, **_: -batch[part]
    assert next(iter(dispatched)).tolist() == [-2 * rank, -2 * rank - 1]

    own = DataLoader(range(4))
    own.state = "the script's"
    assert accelerator.prepare(own).state == "the script's"


@cases.on(1, 2)
def test_a_stateful_loader_is_one_of_torchdatas():
    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True))
    loader, stream = accelerator.prepare(
        DataLoader(range(12), batch_size=2), DataLoader(SizedStream(range(8)), batch_size=2)
    )
    assert isinstance(loader, DataLoaderShard) and isinstance(stream, DataLoaderDispatcher)
    built = DataLoaderShard(range(4), use_stateful_dataloader=True)
    copies = accelerator.skip_first_batches(loader, 1), copy.copy(loader), pickle.loads(pickle.dumps(loader))
    assert all(isinstance(each, StatefulDataLoader) for each in (loader, stream, built, *copies))
    assert not isinstance(Accelerator().prepare(DataLoader(range(4))), StatefulDataLoader)

    batches = iter(loader)
    next(batches)
    saved, rest = loader.state_dict(), [batch.tolist() for batch in batches]
    loader.load_state_dict(saved)
    assert [batch.tolist() for batch in loader] == rest
