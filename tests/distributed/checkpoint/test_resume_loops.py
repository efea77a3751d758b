"""Resuming loops that are more than one `for` over one loader: the unbroken run, or a warning."""

import itertools
import os
import runpy
import signal

import pytest
import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

from paceline import Accelerator, CheckpointError, UsageError
from paceline.utils import set_seed
from tests.support.harness import Cases, paceline_warnings

cases = Cases(__file__)
EPOCHS = 3
MODES = ({}, {"global_batch_size": 4})


class Script:
    """A has 4 batches on each rank and B has 2. It saves after each step, so one run gives every checkpoint."""

    def __init__(self, folder, seed=0, saves=False, samples=16, batch_size=4, loaders=True, **options):
        set_seed(seed)
        self.accelerator = Accelerator(cpu=True, project_dir=folder, **options)
        self.folder, self.saves, self.log = folder, saves, []
        self.batch_size = batch_size // self.accelerator.num_processes
        model = torch.nn.Linear(1, 1)
        self.model, self.optimizer = self.accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01))
        if loaders:
            self.a, self.b = self.loader(0, samples), self.loader(100, 8)

    def loader(self, first, samples):
        return self.accelerator.prepare(DataLoader(range(first, first + samples), self.batch_size, shuffle=True))

    def resume(self, step=None):
        self.start = self.accelerator.resume(input_dir=step and self.folder / f"step{step}")
        self.steps, self.epoch = self.start.step, None
        return self

    def epochs(self):
        for epoch in range(self.start.epoch, EPOCHS):
            self.epoch = epoch
            yield epoch

    def step(self, *batches):
        noise = torch.rand(())
        self.accelerator.backward(self.model(torch.cat(batches)[:, None] / 100 + noise).square().mean())
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1
        rate = self.optimizer.param_groups[0]["lr"]
        self.log.append((self.epoch, [each.tolist() for each in batches], noise.item(), rate))
        if self.saves:
            self.accelerator.save_state(self.folder / f"step{self.steps}")


def resumed_runs(folder, loop, stops, how="save_state", **options):
    """For each stop: whether the rest is the unbroken run's, and the warnings."""
    every = {"checkpoint_every": 1} if how == "checkpoint_every" else {}
    unbroken = Script(folder, saves=not every, **options, **every).resume()
    unbroken.accelerator.project_configuration.total_limit = 100
    loop(unbroken)
    unbroken.accelerator.end_training()
    if every:
        stops = range(len(os.listdir(folder / "checkpoints")))[stops]
        assert stops
    results = {}
    for stop in stops:
        script = Script(folder, seed=1, **options)
        with paceline_warnings() as warned:
            if every:
                script.start = script.accelerator.resume(input_dir=folder / f"checkpoints/checkpoint_{stop}")
                script.steps, script.epoch = script.start.step, None
            else:
                script.resume(stop)
            loop(script)
        is_same = script.log == unbroken.log[script.start.step :]
        is_same &= all(map(torch.equal, script.model.parameters(), unbroken.model.parameters()))
        results[stop] = is_same, warned
    return results


def assert_exact(folder, loop, stops, modes=MODES, how="save_state"):
    for index, options in enumerate(modes):
        results = resumed_runs(folder / f"{loop.__name__}-{how}-{index}", loop, stops, how, **options)
        wrong = {stop: result for stop, result in results.items() if result != (True, [])}
        assert not wrong, (loop.__name__, how, options, wrong)


def assert_warns(folder, loop, stops, text, modes=MODES[:1], is_same=None):
    for index, options in enumerate(modes):
        for stop, (same, warned) in resumed_runs(folder / f"{loop.__name__}{index}", loop, stops, **options).items():
            is_main = Accelerator(cpu=True).is_main_process
            assert [text in each for each in warned] == [True] * is_main, (loop.__name__, stop, warned)
            assert is_same in (None, same), (loop.__name__, stop)


def endless(loader):
    while True:
        yield from loader


def zipped(script):
    for _ in script.epochs():
        for a, b in zip(script.a, script.b, strict=False):
            script.step(a, b)
        torch.rand(1)


def zipped_short_first(script):
    for _ in script.epochs():
        for b, a in zip(script.b, script.a, strict=False):
            script.step(a, b)


def zipped_with_endless(script):
    others = endless(script.a)
    for _ in script.epochs():
        for b, a in zip(script.b, others, strict=False):
            script.step(a, b)


def endless_first(script):
    others = endless(script.b)
    for _ in script.epochs():
        for b, a in zip(others, script.a, strict=False):
            script.step(a, b)


def with_side_iterator(script):
    others = iter(script.b)
    for _ in script.epochs():
        for a in script.a:
            try:
                b = next(others)
            except StopIteration:
                others = iter(script.b)
                b = next(others)
            script.step(a, b)


def check_loaders_side_by_side(folder):
    assert_exact(folder, zipped, [1, 2, 4, 5, 6])
    assert_exact(folder, zipped, slice(1, 4), how="checkpoint_every")
    assert_exact(folder, zipped_short_first, [2, 3, 4])
    assert_exact(folder, zipped_with_endless, [2, 3, 4])
    assert_exact(folder, with_side_iterator, [2, 3, 4, 7])
    assert_exact(folder, endless_first, [3, 6], MODES[:1])


def a_then_b(script):
    for _ in script.epochs():
        for a in script.a:
            script.step(a)
        for b in script.b:
            script.step(b)


def with_work_between(script):
    """It evaluates on both loaders, and lowers the rate, between the loops and after them."""

    def work(loader):
        script.optimizer.param_groups[0]["lr"] *= 0.9
        assert len(list(loader)) == len(loader)

    for _ in script.epochs():
        for a in script.a:
            script.step(a)
        work(script.b)
        for b in script.b:
            script.step(b)
        work(script.a)


def twice(script, sets_epoch=False):
    for epoch in script.epochs():
        if sets_epoch:
            script.b.set_epoch(epoch)
        for b in script.b:
            script.step(b)
        if sets_epoch:
            script.b.set_epoch(epoch)
        for b in script.b:
            script.step(-b)


def twice_with_set_epoch(script):
    twice(script, sets_epoch=True)


def warm_up(script):
    for epoch in script.epochs():
        if epoch == 0:
            for b in script.b:
                script.step(b)
        else:
            for b in script.b:
                script.step(-b)


def in_turns(script):
    others = endless(script.b)
    for _ in script.epochs():
        for a in script.a:
            script.step(a)
            script.step(next(others))


def check_one_loop_after_another(folder):
    assert_exact(folder, a_then_b, [4, 5, 6, 8, 10, 11, 18])
    assert_exact(folder, a_then_b, slice(3, 12, 2), how="checkpoint_every")
    assert_exact(folder, with_work_between, [4, 5, 10, 11, 12])
    assert_exact(folder, twice, [1, 2, 3])
    assert_exact(folder, twice_with_set_epoch, [3, 6, 7, 8])
    assert_warns(folder, twice, [6, 7], "set_epoch", is_same=True)
    assert_exact(folder, warm_up, [3, 5], MODES[:1])
    assert_exact(folder, in_turns, slice(0, 6), MODES[:1], how="checkpoint_every")


def sliced(script):
    for _ in script.epochs():
        for a in itertools.islice(script.a, 2):
            script.step(a)


def broken_off_then_b(script):
    for _ in script.epochs():
        for index, a in enumerate(script.a):
            if index == 2:
                break
            script.step(a)
        for b in script.b:
            script.step(b)


def left_by_step(script):
    for epoch in script.epochs():
        for a in script.a:
            script.step(a)
            if script.steps == 3 * (epoch + 1):
                break


def sliced_by_step(script):
    for epoch in script.epochs():
        for a in itertools.islice(script.a, 2 * (epoch + 1) - script.steps):
            script.step(a)


def left_at_the_top(script):
    for epoch in script.epochs():
        for a in script.a:
            if script.steps == 2 * (epoch + 1):
                break
            script.step(a)


def one_step_each(script):
    for _ in script.epochs():
        for a in script.a:
            script.step(a)
            break


def check_epochs_that_end_early(folder):
    assert_exact(folder, sliced, [3, 4, 5])
    assert_exact(folder, broken_off_then_b, [3, 5, 6, 7])
    assert_exact(folder, left_by_step, [1, 5, 6], MODES[:1])
    assert_exact(folder, sliced_by_step, [1, 2], MODES[:1])
    assert_exact(folder, left_at_the_top, [2], MODES[:1])
    assert_exact(folder, one_step_each, slice(None), how="checkpoint_every")
    assert_warns(folder, sliced, [1, 2], "start.step", MODES, is_same=False)


def peeking(script):
    next(iter(script.a))
    for _ in script.epochs():
        for a in script.a:
            script.step(a)


def with_kept_peek(script):
    looks = iter(script.b)
    next(looks)
    for _ in script.epochs():
        for a in script.a:
            script.step(a)


def while_true(script):
    while script.steps < 10:
        for a in script.a:
            script.step(a)
            if script.steps == 10:
                break


def restarting(script):
    batches = iter(script.b)
    for _ in range(script.start.step, 7):
        try:
            b = next(batches)
        except StopIteration:
            batches = iter(script.b)
            b = next(batches)
        script.step(b)


def in_windows(script):
    """It fetches a step's batches together, and so meets the loader's end before it trains on the last."""
    for _ in script.epochs():
        batches = iter(script.a)
        while window := list(itertools.islice(batches, 3)):
            script.step(*window)


def drawing_first(script):
    for _ in script.epochs():
        offset = torch.randint(9, ())
        for a in script.a:
            script.step(a + offset)
        for b in script.b:
            script.step(b)


def without_loader(script):
    for step in range(script.start.step, 4):
        script.step(torch.tensor([step]))
        for b in script.b:
            b.sum()


def check_other_ways_to_take_batches(folder):
    assert_exact(folder, peeking, [1, 4, 6])
    assert_exact(folder, while_true, [3, 4, 9])
    assert_exact(folder, restarting, [2, 3, 4, 5])
    assert_exact(folder, restarting, slice(1, 5), MODES[:1], how="checkpoint_every")
    assert_exact(folder, in_windows, [1, 2, 3], MODES[:1])
    assert not any(warned for _, warned in resumed_runs(folder / "none", without_loader, [2]).values())
    script = Script(folder / "kept", saves=True).resume()
    with_kept_peek(script)
    assert [script.accelerator.saved_position(input_dir=script.folder / f"step{n}").epoch for n in (3, 6)] == [0, 1]


def cycled(script):
    for a in itertools.islice(itertools.cycle(script.a), 10 - script.start.step):
        script.step(a)


def prefetched(script):
    for _ in script.epochs():
        batches = iter(script.a)
        upcoming = next(batches, None)
        while upcoming is not None:
            a, upcoming = upcoming, next(batches, None)
            script.step(a)


def listed(script):
    for _ in script.epochs():
        for a in list(script.a):
            script.step(a)


def sampled(script):
    for _ in range(script.start.step, 5):
        script.step(next(iter(script.a)))


def check_a_position_that_cannot_be_known_gets_a_warning(folder):
    assert_warns(folder, cycled, [2, 4, 6], "itertools.cycle")
    assert_warns(folder, prefetched, [1, 2, 3, 4, 6], "prefetcher")
    assert_warns(folder, listed, [2], "list(loader)")
    assert_warns(folder, sampled, [2], "next(iter(loader))", is_same=True)
    results = resumed_runs(folder / "periodic", sampled, slice(1, 3), "checkpoint_every")
    assert all(is_same for is_same, _ in results.values())


@cases.on(1)
def test_loaders_side_by_side(folder):
    check_loaders_side_by_side(folder)


@cases.on(1)
def test_one_loop_after_another(folder):
    check_one_loop_after_another(folder)


@cases.on(1)
def test_epochs_that_end_early(folder):
    check_epochs_that_end_early(folder)


@cases.on(1)
def test_other_ways_to_take_batches(folder):
    check_other_ways_to_take_batches(folder)


@cases.on(1)
def test_a_position_that_cannot_be_known_gets_a_warning(folder):
    check_a_position_that_cannot_be_known_gets_a_warning(folder)


@cases.on(2)
def test_some_of_those_on_two_processes(folder):
    assert_exact(folder, zipped, [5])
    assert_exact(folder, drawing_first, [6], MODES[1:])
    assert_exact(folder, a_then_b, [11], MODES[:1])


@pytest.mark.slow
@cases.on(2)
def test_all_of_those_on_two_processes(folder):
    check_loaders_side_by_side(folder / "0")
    check_one_loop_after_another(folder / "1")
    check_epochs_that_end_early(folder / "2")
    check_other_ways_to_take_batches(folder / "3")
    check_a_position_that_cannot_be_known_gets_a_warning(folder / "4")


def evaluating_on_the_training_loader(script):
    for _ in script.epochs():
        for a in script.a:
            script.step(a)
            if script.steps == 5:
                list(script.a)
        list(script.a)


@cases.on(1)
def test_evaluating_on_a_training_loader_that_has_its_own_generator(folder):
    def build(**options):
        script = Script(folder, loaders=False, **options)
        loader = DataLoader(range(16), 4, shuffle=True, generator=torch.Generator().manual_seed(0))
        script.a = script.accelerator.prepare(loader)
        return script

    evaluating_on_the_training_loader(unbroken := build(saves=True).resume())
    for stop in (4, 6, 8):
        with paceline_warnings() as warned:
            evaluating_on_the_training_loader(script := build(seed=1).resume(stop))
        if stop == 4:
            assert ["after that epoch's loop did not run" in each for each in warned] == [True]
        else:
            assert (script.log, warned) == (unbroken.log[stop:], []), stop


def saving_between_loops(script):
    for epoch in script.epochs():
        for index, loader in enumerate((script.a, script.b)):
            for batch in loader:
                script.step(batch)
            script.optimizer.param_groups[0]["lr"] *= 0.9
            if not script.start.step:
                script.accelerator.save_state(script.folder / f"step{epoch}{index}")


@cases.on(1, 2)
def test_a_save_between_two_loops(folder):
    for index, options in enumerate(MODES):
        unbroken = Script(folder / str(index), **options).resume()
        saving_between_loops(unbroken)
        for name, epoch in [("01", 1), ("10", 1), ("11", 2), ("00", 1)]:
            with paceline_warnings() as warned:
                script = Script(unbroken.folder, seed=1, **options).resume(name)
                saving_between_loops(script)
            assert script.start.epoch == epoch
            if name == "00":
                assert ["further training loop" in each for each in warned] == [
                    True
                ] * script.accelerator.is_main_process
            else:
                assert (script.log, warned) == (unbroken.log[script.start.step :], []), name


@cases.on(1, 2)
def test_a_second_stop_in_the_resumed_epoch_or_before_its_first_step(folder):
    unbroken = Script(folder / "unbroken").resume()
    a_then_b(unbroken)
    a_then_b(Script(folder, saves=True).resume())
    script = Script(folder, seed=1, saves=True).resume(11)
    script.accelerator.save_state(folder / "step11")
    a_then_b(script)
    for stop in (11, 12, 13):
        a_then_b(again := Script(folder, seed=2).resume(stop))
        assert again.log == unbroken.log[stop:], stop


def b_then_a(script):
    for _ in script.epochs():
        for b in script.b:
            script.step(b)
        for a in script.a:
            script.step(a)


@cases.on(1)
def test_a_second_stop_inside_the_same_second_loop(folder):
    b_then_a(unbroken := Script(folder, saves=True).resume())
    b_then_a(Script(folder, seed=1, saves=True).resume(3))
    with paceline_warnings() as warned:
        b_then_a(again := Script(folder, seed=2).resume(5))
    assert (again.log, warned) == (unbroken.log[5:], [])


def run_epoch(script, is_training):
    for a in script.a:
        if is_training:
            script.step(a)


def evaluating_first_in_the_same_function(script):
    for _ in script.epochs():
        run_epoch(script, False)
        run_epoch(script, True)


def evaluating_first_at_the_same_line(script):
    for _ in script.epochs():
        for is_training in (False, True):
            run_epoch(script, is_training)


@cases.on(1)
def test_one_function_that_evaluates_and_trains(folder):
    assert_exact(folder, evaluating_first_in_the_same_function, [2, 7, 8])
    assert_warns(folder, evaluating_first_at_the_same_line, [2], "without training on it")


def zipped_with_a_progress_bar(script):
    for _ in script.epochs():
        for b, a in zip(script.b, tqdm(script.a, disable=True), strict=False):
            script.step(a, b)


def progress_bar_first(script):
    for _ in script.epochs():
        for a, b in zip(tqdm(script.a, disable=True), script.b, strict=False):
            script.step(a, b)


@cases.on(1)
def test_a_progress_bar_inside_a_zip(folder):
    assert_exact(folder, zipped_with_a_progress_bar, [2, 3, 4])
    assert_exact(folder, progress_bar_first, [2, 4])


def saving_after_epochs(script, peeks_in_each):
    run_epoch(script, False)
    next(iter(script.b))
    for epoch in script.epochs():
        if peeks_in_each:
            next(iter(script.b))
        run_epoch(script, True)
        if not script.start.step:
            script.accelerator.save_state(script.folder / f"step{epoch + 1}")


@cases.on(1)
def test_looks_before_the_first_epoch_do_not_count_twice(folder):
    for index, (options, peeks_in_each) in enumerate(itertools.product(MODES, (False, True))):
        saving_after_epochs(unbroken := Script(folder / str(index), **options).resume(), peeks_in_each)
        with paceline_warnings() as warned:
            saving_after_epochs(script := Script(folder / str(index), seed=1, **options).resume(2), peeks_in_each)
        assert (script.log, warned) == (unbroken.log[8:], []), (options, peeks_in_each)


EDITED = """
def loop(script):{}
    next(iter(script.a))
    for _ in script.epochs():
        for a in script.a:
            script.step(a)
        for a in script.a:
            pass
"""


@cases.on(1)
def test_lines_that_move_between_the_stop_and_the_resume(folder):
    def loop(added_lines):
        file = folder / f"script{added_lines}.py"
        file.write_text(EDITED.format("\n    pass" * added_lines))
        return runpy.run_path(str(file))["loop"]

    loop(2)(unbroken := Script(folder, saves=True).resume())
    for added_lines in (0, 4):  # Each puts a loop on the line that another had.
        with paceline_warnings() as warned:
            loop(added_lines)(script := Script(folder, seed=1).resume(6))
        assert (script.log, warned) == (unbroken.log[6:], []), added_lines


@cases.on(1)
def test_a_signal_in_the_evaluation_after_a_sliced_epoch(folder):
    def run(script, signalled_at=None):
        held_out = script.accelerator.prepare(DataLoader(range(4)))
        script.resume()
        try:
            for epoch in script.epochs():
                for a in itertools.islice(script.a, 2):
                    script.step(a)
                for _ in held_out:
                    if epoch == signalled_at:
                        os.kill(os.getpid(), signal.SIGUSR1)
                script.optimizer.param_groups[0]["lr"] *= 0.9
        finally:
            script.accelerator.end_training()
        return script.log

    expected = run(Script(folder / "unbroken"))
    with pytest.raises(SystemExit):
        run(Script(folder / "stopped", checkpoint_every=100), signalled_at=0)
    assert run(Script(folder / "stopped", seed=1)) == expected[2:]


@cases.on(1, 2)
def test_load_state_gives_each_loader_the_order_of_its_epoch(folder):
    for index, options in enumerate(MODES):
        zipped_short_first(unbroken := Script(folder / str(index), saves=True, **options).resume())
        script = Script(unbroken.folder, seed=1, **options)
        script.accelerator.load_state(unbroken.folder / "step3")
        b, a = (script.accelerator.skip_first_batches(each, 1) for each in (script.b, script.a))
        assert [[x.tolist(), y.tolist()] for y, x in zip(b, a, strict=False)] == [unbroken.log[3][1]]


@cases.on(1, 2)
def test_other_data_gets_a_warning_with_both_sizes(folder):
    for index, options in enumerate(MODES):
        a_then_b(script := Script(folder / str(index), saves=True, **options).resume())
        changes = [({"samples": 24}, "16 samples and has 24"), ({"samples": 4}, "16 samples and has 4")]
        if not options:
            changes.append(({"batch_size": 2}, f"was {script.batch_size} and is {script.batch_size // 2}"))
        for change, text in changes:
            with paceline_warnings() as warned:
                a_then_b(resumed := Script(script.folder, **options, **change).resume(8))
                Script(script.folder, **options, **change).resume(6)
            assert [text in each for each in warned] == [True] * script.accelerator.is_main_process
            assert resumed.log[-1][0] == EPOCHS - 1


def growing(script, stop=None):
    """Each epoch prepares a loader, and adds a parameter group."""
    loaders = []

    def set_up(epoch):
        script.optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(1))]})
        loaders.append(script.loader(100 * epoch, 8))

    saved = script.accelerator.saved_position(input_dir=stop and script.folder / f"step{stop}")
    for epoch in range(saved.epochs_begun):
        set_up(epoch)
    assert script.resume(stop).start == saved[:2]
    for epoch in script.epochs():
        if epoch >= saved.epochs_begun:
            set_up(epoch)
        for batch in loaders[epoch]:
            script.step(batch)
    return script


@cases.on(1, 2)
def test_the_position_can_be_read_before_loading(folder):
    for index, options in enumerate(MODES):
        unbroken = growing(Script(folder / str(index), saves=True, loaders=False, **options))
        for stop in (1, 2, 3, 4, 5):
            script = growing(Script(unbroken.folder, loaders=False, **options), stop)
            assert script.log == unbroken.log[stop:], (options, stop)
    assert script.accelerator.saved_position() == (3, 6, 3)
    with pytest.raises(UsageError, match="saved_position"):
        Script(unbroken.folder, **options).resume()
    script = Script(unbroken.folder, **options)
    script.loader(0, 8)
    with pytest.raises(CheckpointError, match="saved_position"):
        script.resume()
