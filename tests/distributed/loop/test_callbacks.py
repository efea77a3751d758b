"""The events that callbacks get, and their state in checkpoints."""

import copy
import pickle
import sys

import pytest
import torch
from torch.utils.data import DataLoader

from paceline import (
    Accelerator,
    DataLoaderConfiguration,
    FullyShardedDataParallelPlugin,
    GradScalerKwargs,
    SettingError,
)
from paceline.callbacks import Callback, StepEvent
from tests.support.callbacks import Log, logged
from tests.support.checkpoints import Job, assert_same
from tests.support.harness import Cases, paceline_warnings, run
from tests.support.toys import Regression, mlp, regression_loss, scalar

cases = Cases(__file__)
# torch copies DDP on the default process group only.
one_group = Cases(__file__, env={"PACELINE_SEPARATE_HOST_GROUP": "0"})


class Counter(Callback):
    def __init__(self):
        self.counts = {"batches": 0, "backwards": 0, "steps": 0}

    def on_batch_end(self, batch):
        self.counts["batches"] += 1

    def on_before_backward(self, loss):
        self.counts["backwards"] += 1

    def on_step_end(self, step):
        self.counts["steps"] += 1

    def state_dict(self):
        return dict(self.counts)

    def load_state_dict(self, state):
        self.counts = dict(state)


def one_weight(accelerator):
    model = scalar()
    return accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1.0))


def update(accelerator, model, optimizer, gradient=1.0):
    accelerator.backward(model(torch.tensor([gradient])).sum())
    optimizer.step()
    optimizer.zero_grad()


def check_an_epoch_of_three_batches(**options):
    accelerator = Accelerator(**options)
    log, model = logged(accelerator), mlp()
    loader = DataLoader(Regression(6 * accelerator.num_processes), 2)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    for batch in loader:
        assert log.batches[-1].batch is batch and log.batches[-1].loader is loader
        with accelerator.accumulate(model):
            accelerator.backward(regression_loss(model, batch))
            optimizer.step()
            optimizer.zero_grad()
    accelerator.end_training()
    held, stepping = ["start", "backward", "end"], ["start", "backward", "update"]
    assert log.events == [*held, *stepping, 1, "end", *stepping, 2, "end", "teardown"]
    assert [each.is_last for each in log.batches] == [False, False, True]
    assert [step.skipped for step in log.steps] == [False, False]


@cases.on(1, 2)
def test_the_events_of_an_epoch_with_accumulation():
    check_an_epoch_of_three_batches(gradient_accumulation_steps=2)
    check_an_epoch_of_three_batches(global_batch_size=4 * Accelerator().num_processes)


@cases.on(2)
def test_the_events_are_the_same_under_fsdp_and_zero1():
    check_an_epoch_of_three_batches(gradient_accumulation_steps=2, fsdp_plugin=FullyShardedDataParallelPlugin())
    check_an_epoch_of_three_batches(gradient_accumulation_steps=2, shard_optimizer=True)


@cases.on(2)
def test_a_batch_event_tells_repeats_and_padding_batches():
    for options, last in [({}, (2, 0, False)), ({"global_batch_size": 4}, (1, 0, True))]:
        accelerator = Accelerator(**options)
        log = logged(accelerator)
        list(accelerator.prepare(DataLoader(range(5), 2)))
        described = [(each.size, each.samples, each.is_padding) for each in log.batches]
        assert described[0] == (2, 2, False) and sum(accelerator.gather(torch.tensor(described))[:, 1]) == 5
        assert accelerator.is_main_process or described[-1] == last


@cases.on(1)
def test_a_step_ends_once_whichever_optimizers_take_part():
    accelerator = Accelerator()
    log, critic, generator = logged(accelerator), one_weight(accelerator), one_weight(accelerator)
    evaluation = accelerator.prepare(DataLoader(range(1)))
    for index in accelerator.prepare(DataLoader(range(3))):
        update(accelerator, *critic)
        if index == 1:
            list(evaluation)
            update(accelerator, *generator)
    turn = ["backward", "update"]
    alone = ["start", *turn]
    assert log.events == [*alone, 1, "end", *alone, "start", "end", *turn, 2, "end", *alone, 3, "end"]


@cases.on(1)
def test_without_a_loader_a_step_ends_before_the_weights_change_again():
    accelerator = Accelerator()
    log, first, second = logged(accelerator), one_weight(accelerator), one_weight(accelerator)
    for each in (first, second, first, first):
        update(accelerator, *each)
    accelerator.end_training()
    turn = ["backward", "update"]
    assert log.events == [*turn, *turn, 1, *turn, "backward", 2, "update", 3, "teardown"]


@cases.on(1, 2)
def test_fp16_gives_true_gradients_and_tells_which_steps_were_skipped():
    class Gradients(Callback):
        def on_before_optimizer_step(self, optimizer):
            seen.append(optimizer.param_groups[0]["params"][0].grad.item())

    accelerator = Accelerator(mixed_precision="fp16", kwargs_handlers=[GradScalerKwargs(init_scale=64)])
    log, (model, optimizer), seen = logged(accelerator), one_weight(accelerator), []
    accelerator.add_callback(Gradients())
    for gradient in (1.0, 60000.0 if accelerator.is_last_process else 1.0, 2.0):
        update(accelerator, model, optimizer, gradient)
    assert [(step.number, step.skipped) for step in log.steps] == [(1, False), (2, True), (3, False)]
    assert seen == [1.0, float("inf"), 2.0] and next(model.parameters()).item() == -3


@cases.on(1)
def test_the_overflow_flag_is_read_only_on_request():
    step = StepEvent(1, (torch.ones((), device="meta"),))
    assert step.number == 1 and "1" in repr(step)
    with pytest.raises(RuntimeError, match="meta"):
        _ = step.skipped


@cases.on(1)
def test_callbacks_come_and_go_in_the_middle_of_a_loop():
    accelerator, early, late = Accelerator(), Log(), Log()
    handle = accelerator.add_callback(early)
    for index in accelerator.prepare(DataLoader(range(4))):
        if index == 1:
            handle.remove()
            handle.remove()
            accelerator.add_callback(late)
        if index == 2:
            break
    assert early.events == ["start", "end", "start"] and late.events == ["start", "end"]
    with accelerator.add_callback(early):
        accelerator.free_memory()
        accelerator.end_training()
    accelerator.end_training()
    assert early.events[3:] == ["teardown"]


@cases.on(1)
def test_what_is_not_a_callback_is_refused():
    class Half(Callback):
        def state_dict(self):
            return {}

    accelerator = Accelerator()
    refused = [(Log, "the class Log"), (print, "subclass"), (Half(), "only one"), (logged(accelerator), "already")]
    for given, message in refused:
        with pytest.raises(SettingError, match=message):
            accelerator.add_callback(given)


@cases.on(1, 2)
def test_a_periodic_checkpoint_holds_whole_batches_of_a_callbacks_state(folder):
    def counted(name, **options):
        job, counter = Job(project_dir=folder / name, **options), Counter()
        job.accelerator.add_callback(counter)
        return job, counter

    job, _ = counted("loader", checkpoint_every=5)
    for _, batch in zip(range(6), job.loader, strict=False):
        job.work(batch)
    job.accelerator.end_training()
    counted("none", checkpoint_every=2)[0].train(3).accelerator.end_training()
    for name, steps, batches in [("loader", 5, 5), ("none", 2, 0)]:
        job, counter = counted(name)
        log = logged(job.accelerator)
        job.accelerator.resume()
        assert counter.counts == {"batches": batches, "backwards": steps, "steps": steps}
        job.train(1)
        assert log.steps[0].number == steps + 1


@cases.on(1)
def test_callbacks_may_differ_from_those_of_the_run_that_saved(folder):
    class Other(Counter):
        pass

    Job(project_dir=folder / "none").train().accelerator.save_state()
    job = Job(project_dir=folder / "one")
    job.accelerator.add_callback(Counter())
    job.train().accelerator.save_state()
    for name, steps in [("none", 0), ("one", 2)]:
        reader, other, counter = Job(seed=1, project_dir=folder / name), Other(), Counter()
        reader.accelerator.add_callback(other)
        reader.accelerator.add_callback(counter)
        with paceline_warnings() as warned:
            reader.accelerator.resume()
        assert_same(reader.state(), job.state())
        assert (other.counts["steps"], counter.counts["steps"]) == (0, steps) and "Other" in warned[0]
    with paceline_warnings() as warned:
        Job(project_dir=folder / "one").accelerator.resume()
    assert "callback_Counter_0" in warned[0]


@cases.on(1)
def test_a_callback_keeps_its_saved_state_when_another_of_its_class_has_left(folder):
    def counted():
        job, counters = Job(project_dir=folder), [Counter(), Counter()]
        return job, counters, [job.accelerator.add_callback(each) for each in counters]

    job, _, handles = counted()
    handles[0].remove()
    job.train().accelerator.save_state()
    job, counters, _ = counted()
    with paceline_warnings():
        job.accelerator.resume()
    assert [each.counts["steps"] for each in counters] == [0, 2]


@cases.on(1)
def test_an_exception_in_the_loop_abandons_its_batch_and_ends_no_step():
    accelerator = Accelerator()
    log, first, _ = logged(accelerator), one_weight(accelerator), one_weight(accelerator)
    with pytest.raises(ZeroDivisionError):
        for index in accelerator.prepare(DataLoader([1, 0])):
            update(accelerator, *first)
            assert 1 / int(index)
    assert [each.is_abandoned for each in log.batches] == [False, True] and len(log.steps) == 1
    accelerator.end_training()
    assert log.events[-3:] == ["end", 2, "teardown"]


@cases.on(2)
def test_a_rank_without_any_batch_joins_a_collective_in_on_batch_end():
    class Total(Callback):
        def on_batch_end(self, batch):
            totals.append(accelerator.reduce(torch.tensor(batch.samples)).item())

    accelerator, totals = Accelerator(dataloader_config=DataLoaderConfiguration(even_batches=False)), []
    accelerator.add_callback(Total())
    with paceline_warnings():
        list(accelerator.prepare(DataLoader(range(1), 2)))
    assert totals == [1]


@one_group.on(1, 2)
def test_a_copy_of_an_accelerator_trains_like_the_original(folder):
    def epoch(job):
        for batch in job.loader:
            job.work(batch)
        job.accelerator.save_state()
        job.accelerator.end_training()
        return job.seen, job.state(), job.counter.counts

    for index, options in enumerate([{"gradient_accumulation_steps": 2}, {"global_batch_size": 8}]):
        job = Job(project_dir=folder / str(index), checkpoint_every=2, **options)
        job.counter = Counter()
        job.accelerator.add_callback(job.counter)
        epoch(job)
        twins, results = [pickle.loads(pickle.dumps(job)), copy.deepcopy(job), job], []
        for each in twins:
            torch.manual_seed(1)
            with paceline_warnings():
                results.append(epoch(each))
        assert_same(results[0], results[2])
        assert_same(results[1], results[2])


LEAVES_ITERATORS = """
import sys, torch
from paceline import Accelerator

for options in ({}, {"global_batch_size": 2}):
    batches = iter(Accelerator(cpu=True, **options).prepare(torch.utils.data.DataLoader(range(8))))
    next(batches)
    # Held by this module, an iterator is closed only after Paceline's modules have been emptied.
    vars(sys).setdefault("kept", []).append(batches)
sys.modules_kept = [module for name, module in sys.modules.items() if name.startswith("paceline")]
"""


def test_a_live_iterator_at_exit_is_silent():
    assert run(sys.executable, "-c", LEAVES_ITERATORS).stderr == ""
