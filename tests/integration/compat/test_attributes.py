"""The attributes of live objects, beside those of Accelerate's. test_assignments.py has what assigning them does."""

import dataclasses
import enum
import inspect
import os
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

from tests.support.harness import Cases
from tests.support.toys import Regression, SizedStream, mlp, regression_loss

cases = Cases(__file__)
MISSING, RAISES = "is missing", "raises"
# docs/attributes.md gives the reasons.
DIFFERS = {
    "Accelerator": {"fp8_backend"},
    "GradientState": {"remainder"},
    "loader": {"rng_types", "synchronized_generator"},
    "stateful loader": {"rng_types", "synchronized_generator", "base_dataloader", "dl_state_dict"},
    "dispatcher": {"state"},  # An AcceleratorState, which is a PartialState too.
    **{name: {"main_process_only"} for name in ("wandb", "swanlab", "trackio")},
    "dvclive": {"live"},  # Reading it opens the run, which needs the library.
}
# Each has a test in test_assignments.py. Assigning anything else must raise.
ASSIGNABLE = {
    "Accelerator": {
        *("ddp_handler", "autocast_handler", "scaler_handler", "profile_handler", "native_amp", "scaler", "trackers"),
        *("log_with", "flag_tensor", "step", "sync_gradients", "gradient_accumulation_steps", "rng_types"),
        *("device_placement", "step_scheduler_with_optimizer", "dataloader_config", "project_configuration"),
        *("split_batches", "dispatch_batches", "even_batches", "use_seedable_sampler", "non_blocking"),
        "use_stateful_dataloader",
    },
    "AcceleratorState": {"debug", "dynamo_plugin"},
    "PartialState": {"debug"},
    "GradientState": {"sync_gradients", "plugin_kwargs"},
    "optimizer": {"optimizer", "device_placement", "state", "param_groups", "defaults"},
    "scheduler": {"scheduler", "optimizers", "split_batches", "step_with_optimizer"},
    "loader": {"device", "iteration", "skip_batches", "rng_types", "synchronized_generator", "multiprocessing_context"},
    "dispatcher": {"iteration", "skip_batches", "slice_fn", "multiprocessing_context"},
    "tracker": {"tracker", "writer", "name", "main_process_only", "requires_logging_directory"},
}


def plain(value, folder):
    """What can be compared between two libraries and their processes."""
    if isinstance(value, enum.Enum):
        return type(value).__name__, value.value
    if isinstance(value, (str, os.PathLike)):
        return os.fspath(value).replace(str(folder), "")
    if isinstance(value, torch.device):
        return value.type
    if isinstance(value, torch.Tensor):
        return tuple(value.shape) if value.is_floating_point() else value.tolist()
    if isinstance(value, (list, tuple)):
        return [plain(each, folder) for each in value]
    if isinstance(value, dict):
        return {key: plain(each, folder) for key, each in value.items() if isinstance(key, str)}
    if value is None or isinstance(value, (int, float)):
        return value
    if inspect.isroutine(value) or inspect.isclass(value):
        return "callable"
    if dataclasses.is_dataclass(value) and hasattr(value, "find_unused_parameters"):
        return value.find_unused_parameters
    return type(value).__name__


def attributes_of(live, folder, names=None):
    found = {}
    for name in names or {*dir(live), *vars(live)}:
        if not name.startswith("_"):
            try:
                found[name] = plain(getattr(live, name), folder)
            except AttributeError:
                found[name] = MISSING
            except (RuntimeError, TypeError):
                found[name] = RAISES
    return found


def live_objects(folder, precision):
    """Yields them before an epoch, on each of its batches, and after it."""
    from accelerate import Accelerator, DistributedDataParallelKwargs, PartialState
    from accelerate.state import AcceleratorState, GradientState
    from accelerate.utils import AutocastKwargs

    AcceleratorState._reset_state()
    GradientState._reset_state()
    handlers = [DistributedDataParallelKwargs(find_unused_parameters=True), AutocastKwargs()]
    options = {"mixed_precision": precision, "kwargs_handlers": handlers if precision == "bf16" else None}
    accelerator = Accelerator(
        cpu=True, log_with="tensorboard", project_dir=folder, gradient_accumulation_steps=2, **options
    )
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    loaders = DataLoader(Regression(11), batch_size=2), DataLoader(SizedStream(range(11)), batch_size=2)
    model, optimizer, scheduler, loader, stream = accelerator.prepare(model, optimizer, scheduler, *loaders)
    accelerator.dataloader_config.use_stateful_dataloader = True
    stateful = accelerator.prepare(DataLoader(Regression(8), batch_size=2))
    accelerator.init_trackers("run")
    objects = {
        "Accelerator": accelerator,
        "AcceleratorState": accelerator.state,
        "PartialState": PartialState(),
        "GradientState": accelerator.gradient_state,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "loader": loader,
        "dispatcher": stream,
        "stateful loader": stateful,
        **({"tracker": accelerator.trackers[0]} if accelerator.is_main_process else {}),
    }
    yield objects
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(regression_loss(model, batch))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        yield objects
    list(stream), list(stateful)
    accelerator.set_trigger()
    yield objects
    accelerator.check_trigger()
    yield objects


def unopened_trackers(folder):
    from accelerate import tracking

    kinds = [kind for name, kind in inspect.getmembers(tracking, inspect.isclass) if name.endswith("Tracker")]
    kinds = [kind for kind in kinds if getattr(kind, "name", "jsonl") != "jsonl"]
    return {kind.name: kind("run", *[folder] * kind.requires_logging_directory) for kind in kinds}


@cases.recorded
def attributes(folder):
    moments = [
        {label: attributes_of(live, folder) for label, live in objects.items()}
        for precision in ("no", "bf16")
        for objects in live_objects(folder, precision)
    ]
    trackers = {}
    for name, tracker in unopened_trackers(folder).items():
        with mock.patch.object(type(tracker), "start", lambda _: None):  # Reading a run would open it.
            trackers[name] = attributes_of(tracker, folder, set(dir(tracker)) - {"tracker", "library"})
    return [*moments, trackers]


@pytest.mark.parametrize("processes", [1, 2])
def test_every_attribute_of_accelerates_objects_can_be_read_and_has_its_value(processes):
    ours, theirs = cases.results(attributes, processes), cases.results(attributes, processes, library="accelerate")
    differences, compared = {}, set()
    for own_moments, their_moments in zip(ours, theirs, strict=True):
        for moment, (own, expected) in enumerate(zip(own_moments, their_moments, strict=True)):
            for label, values in expected.items():
                for name, value in values.items():
                    found = own[label].get(name, MISSING)
                    compared.add((label, name))
                    may_differ = value in (MISSING, RAISES) or (name in DIFFERS.get(label, ()) and found != MISSING)
                    if found != value and not may_differ:
                        differences.setdefault((label, name), (moment, found, value))
    assert not differences, "\n".join(f"{key}: {value}" for key, value in differences.items())
    assert len(compared) > 350


@cases.recorded(on=[1])
def outcomes_of_assignments(folder):
    """For each attribute, whether assigning an odd value to it raises."""
    import accelerate

    if not accelerate.Accelerator.__module__.startswith("paceline"):
        return None
    accepted = {}
    for label, live in next(live_objects(folder, "no")).items():
        live.note_of_the_script = 1
        live.note_of_the_script += 1
        assert live.note_of_the_script == 2
        for name in [name for name in dir(live) if not name.startswith("_")]:
            if name not in ASSIGNABLE.get(label, ()):
                before = dict(vars(live))
                try:
                    setattr(live, name, object())
                except AttributeError as error:
                    assert name in str(error)
                except Exception:
                    accepted.setdefault(label, set()).add(name)
                else:
                    accepted.setdefault(label, set()).add(name)
                    vars(live).pop(name, None)
                    vars(live).update(before)
    return accepted


def test_an_assignment_raises_unless_it_is_known_to_take_effect():
    (accepted,), (theirs,) = cases.results(outcomes_of_assignments, 1), cases.results(attributes, 1, "accelerate")
    for label, assignable in ASSIGNABLE.items():
        data = {name for name, value in theirs[-2][label].items() if value != "callable" and name[0].islower()}
        assert data and not data & accepted.get(label, set()), label
        assert assignable <= set(theirs[-2][label])
