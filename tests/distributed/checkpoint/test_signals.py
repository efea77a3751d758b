"""SIGTERM and SIGUSR1 under `checkpoint_every`."""

import gc
import multiprocessing
import os
import signal
import sys
import time
import weakref

import pytest
import torch
from torch.utils.data import DataLoader

from paceline._internal.checkpoint import evaluation_stop
from tests.support.checkpoints import Job, Net, assert_same, draws
from tests.support.harness import Cases, paceline_warnings

cases = Cases(__file__)


class EvaluatingJob(Job):
    """Its learning rate falls once more after each evaluation, so a resume that leaves that out ends elsewhere."""

    def __init__(self, folder, **options):
        super().__init__(project_dir=folder, checkpoint_every=100, samples=8, model=lambda: Net(dropout=0.2), **options)
        self.evaluation = self.accelerator.prepare_data_loader(DataLoader(range(200), 2), evaluation_mode=True)
        self.evaluated = 0

    def run(self, after_batch=lambda job, batch: None, around=lambda job, evaluate: evaluate()):
        def evaluate():
            for batch in self.evaluation:
                self.evaluated += 1
                after_batch(self, batch)

        try:
            for _ in range(self.accelerator.resume().epoch, 2):
                for batch in self.loader:
                    self.work(batch)
                around(self, evaluate)
                self.scheduler.scheduler.step()
        finally:
            self.accelerator.end_training()
        return self.state(), draws()


def signal_at_third_batch(job, batch):
    if job.evaluated == 3 and job.accelerator.is_last_process:
        os.kill(os.getpid(), signal.SIGTERM)


def stopped(job, *arguments, **options):
    with pytest.raises(SystemExit) as caught:
        job.run(*arguments, **options)
    assert caught.value.code == 75
    return job


@cases.on(1, 2)
def test_a_signal_during_an_evaluation_saves_at_once_and_the_run_resumes_exactly(folder):
    def gathering(job, batch):
        signal_at_third_batch(job, batch)
        job.accelerator.gather_for_metrics(batch)
        time.sleep(0.02 * (job.evaluated == 3))

    def apart(job, batch):
        """Rank 0 is some batches ahead when the signal comes."""
        if job.evaluated == (3 if job.accelerator.is_last_process else 9):
            job.accelerator.wait_for_everyone()
        signal_at_third_batch(job, batch)
        time.sleep(0.1 * (job.evaluated > 2))

    for after_batch, options in [(gathering, {}), (apart, {"global_batch_size": 4})]:
        place = folder / after_batch.__name__
        expected = EvaluatingJob(place / "unbroken", **options).run()
        job = stopped(EvaluatingJob(place / "stopped", **options), after_batch)
        assert job.evaluated == 3 or (job.accelerator.use_distributed and job.evaluated < len(job.evaluation))
        assert len(job.seen) == len(job.loader)
        assert_same(EvaluatingJob(place / "stopped", seed=1, **options).run(), expected)


@cases.on(1)
def test_a_schedule_that_advanced_before_the_evaluation_does_not_advance_twice(folder):
    def run(job, after_batch=lambda job, batch: None):
        for _ in range(job.accelerator.resume().epoch, 2):
            for batch in job.loader:
                job.work(batch)
            job.scheduler.scheduler.step()
            for batch in job.evaluation:
                job.evaluated += 1
                after_batch(job, batch)
        job.accelerator.end_training()
        return job.state()

    expected, job = run(EvaluatingJob(folder / "unbroken")), EvaluatingJob(folder / "stopped")
    with pytest.raises(SystemExit):
        run(job, signal_at_third_batch)
    job.accelerator.end_training()
    assert_same(run(EvaluatingJob(folder / "stopped", seed=1)), expected)


@cases.on(1)
def test_weights_that_are_swapped_in_for_an_evaluation_are_not_saved(folder):
    def with_other_weights(job, evaluate):
        kept = [each.detach().clone() for each in job.model.parameters()]
        for each in job.model.parameters():
            each.data.mul_(0.5)
        evaluate()
        for each, value in zip(job.model.parameters(), kept, strict=True):
            each.data.copy_(value)

    expected = EvaluatingJob(folder / "unbroken").run()
    job = stopped(EvaluatingJob(folder / "stopped"), signal_at_third_batch, with_other_weights)
    assert len(job.seen) == len(job.loader) + 1
    assert_same(EvaluatingJob(folder / "stopped", seed=1).run(), expected)


@cases.on(1)
def test_a_training_batch_that_is_fetched_before_an_evaluation_is_not_lost(folder):
    job = EvaluatingJob(folder)
    with pytest.raises(SystemExit):
        for batch in job.loader:
            for _ in job.evaluation if job.seen else ():
                job.evaluated += 1
                signal_at_third_batch(job, None)
            job.work(batch)
    job.accelerator.end_training()
    again = EvaluatingJob(folder, seed=1)
    again.accelerator.resume()
    assert sorted(sample for batch in [*job.seen, *again.loader] for sample in batch) == list(range(8))
    again.accelerator.end_training()


@cases.on(2)
def test_an_evaluation_on_one_rank_leaves_the_signal_to_the_next_steps(folder):
    def on_last_rank(job, evaluate):
        if job.accelerator.is_last_process:
            evaluate()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluation_stop, "_PATIENCE", 0.05)
        job = stopped(EvaluatingJob(folder), signal_at_third_batch, on_last_rank)
    assert len(job.seen) == len(job.loader) + 2


@cases.on(2)
def test_a_step_does_not_wait_for_the_other_ranks_host(folder):
    """Rank 1 leaves its first batch only after rank 0 has been given the second."""
    job = Job(project_dir=folder, checkpoint_every=100)
    for index, batch in enumerate(job.loader):
        if index == 1 and job.accelerator.is_main_process:
            (folder / "went on").touch()
        job.work(batch)
        deadline = time.monotonic() + 30
        while job.accelerator.is_last_process and not (folder / "went on").exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)
    job.accelerator.end_training()
    assert job.accelerator.gather(torch.ones(1)).tolist() == [1, 1]


@cases.on(2)
def test_ranks_with_different_step_counts_still_save_together(folder):
    job = Job(project_dir=folder, checkpoint_every=4)
    with paceline_warnings(), job.accelerator.join_uneven_inputs([job.model]):
        job.train(1 + job.accelerator.process_index)
    for batch in job.loader:
        job.work(batch)
    job.accelerator.end_training()
    assert os.listdir(folder / "checkpoints") == ["checkpoint_0"]


@cases.on(1)
def test_the_earlier_handler_runs_too_and_cannot_exit_before_the_save(folder):
    calls = []

    def earlier(number, frame):
        calls.append(number)
        sys.exit(3)

    signal.signal(signal.SIGTERM, earlier)
    stopped(EvaluatingJob(folder), signal_at_third_batch)
    assert calls == [signal.SIGTERM] and signal.signal(signal.SIGTERM, signal.SIG_DFL) is earlier


@cases.on(1)
def test_dropped_accelerators_are_freed(folder):
    models = [weakref.ref(Job(project_dir=folder, checkpoint_every=5).train(1).model) for _ in range(60)]
    gc.collect()
    assert not any(model() for model in models)
    Job(project_dir=folder, checkpoint_every=5).accelerator.end_training()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def exit_code_after_sigterm(prepare):
    def child():
        gc.disable()
        _kept = prepare()
        os.kill(os.getpid(), signal.SIGTERM)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    return process.exitcode


@cases.on(1)
def test_sigterm_ends_a_process_in_which_nothing_would_save(folder):
    def under_check():
        os.environ["PACELINE_CHECK"] = f'{{"folder": "{folder}", "steps": 5}}'
        return build()

    def build():
        return Job(project_dir=folder, checkpoint_every=5)

    assert exit_code_after_sigterm(build) == 0
    assert exit_code_after_sigterm(lambda: bool(build())) == -signal.SIGTERM
    assert exit_code_after_sigterm(under_check) == -signal.SIGTERM
