"""`throughput()` and `report_every`, in loops of the script's own."""

import contextlib
import copy
import io
import itertools
import math
import pickle
import time
from collections.abc import Mapping
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from paceline import Accelerator, FullyShardedDataParallelPlugin
from paceline._internal.loop.metrics import clocks
from paceline._internal.runtime.distributed import collectives
from paceline.tracking import GeneralTracker
from tests.support.harness import Cases, paceline_warnings
from tests.support.host_waits import no_waiting_for
from tests.support.timing import entries, own_time

cases = Cases(__file__)
impatient = Cases(__file__, env={"PACELINE_STALL_TIMEOUT": "3"})
LENGTH = 6


class Texts(Dataset):
    """Sample i has 1 + i % LENGTH tokens."""

    def __init__(self, size, delay=int):
        self.size, self.delay = size, delay

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.delay()
        return {"input_ids": torch.arange(LENGTH), "attention_mask": (torch.arange(LENGTH) <= index % LENGTH).long()}


def tokens_in(size):
    return sum(1 + index % LENGTH for index in range(size))


class Model(nn.Module):
    def __init__(self, has_buffer=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head, self.delay = nn.Embedding(LENGTH, 4), nn.Linear(4, 1), int
        if has_buffer:  # DDP then begins each forward pass with a collective.
            self.register_buffer("unused", torch.zeros(1))

    def forward(self, batch):
        hidden = self.embedding(batch["input_ids"])
        self.delay()
        return self.head(hidden).square().mean()


class Run:
    def __init__(self, size=12, loading=int, forward=int, has_buffer=False, **options):
        self.accelerator, model = Accelerator(**options), Model(has_buffer)
        model.delay = forward
        optimizer, loader = torch.optim.SGD(model.parameters(), 0.01), DataLoader(Texts(size, loading), 2)
        self.model, self.optimizer, self.loader = self.accelerator.prepare(model, optimizer, loader)
        self.losses = []

    def step(self, batch, factor=1):
        with self.accelerator.accumulate(self.model):
            self.losses.append(factor * self.model(batch))
            self.accelerator.backward(self.losses[-1])
            self.optimizer.step()
            self.optimizer.zero_grad()

    def epoch(self):
        for batch in self.loader:
            self.step(batch)
        return self


def timed_run(clock, **options):
    """A batch takes 2 s to load and 6 s to train on."""
    return Run(loading=lambda: clock.passes(1), forward=lambda: clock.passes(6), **options)


def assert_undisturbed(figures, batches_per_step=1):
    assert figures["step_seconds"] == pytest.approx(8 * batches_per_step)
    assert figures["samples_per_second"] == pytest.approx(2 / 8)
    assert figures["tokens_per_second"] == pytest.approx(tokens_in(12) / 48)
    assert figures["data_wait_fraction"] == pytest.approx(0.25)


@cases.on(1)
def test_the_first_call_covers_all_steps_and_each_later_one_those_since():
    with own_time() as clock, paceline_warnings():
        run = timed_run(clock)
        known = [name for name, value in run.accelerator.throughput().items() if value is not None]
        assert known == ["peak_memory_bytes"]
        run = timed_run(clock, gradient_accumulation_steps=3)
        clock.passes(100)
        figures = run.epoch().accelerator.throughput()
        assert_undisturbed(figures, 3)
        assert (figures["slowest_rank"], figures["mfu"]) == (0, None) and figures["peak_memory_bytes"] > 10**7
        assert run.accelerator.throughput()["step_seconds"] is None
        run.model.delay = lambda: clock.passes(14)
        assert run.epoch().accelerator.throughput()["step_seconds"] == pytest.approx(48)


@cases.on(1)
def test_evaluations_saves_and_peeks_are_left_out(folder):
    def evaluate(batches):
        for batch in batches:
            run.model(batch)

    def with_own_loop():
        evaluate(other)

    def with_kept_iterator():
        with torch.no_grad():
            evaluate(itertools.islice(kept, 2))

    def save():
        run.accelerator.save_state(folder / "state")
        clock.passes(50)

    with own_time() as clock, paceline_warnings():
        for pause in (with_own_loop, torch.no_grad()(with_own_loop), with_kept_iterator, save):
            run = timed_run(clock)
            other = run.accelerator.prepare(DataLoader(Texts(40, lambda: clock.passes(3)), 5))
            kept = iter(run.accelerator.prepare(DataLoader(Texts(400), 5)))
            next(iter(other))
            for _ in range(2):
                for index, batch in enumerate(run.loader):
                    run.step(batch)
                    if index % 2:
                        pause()
                clock.passes(1000)
            assert_undisturbed(run.accelerator.throughput())
        run = timed_run(clock)
        other = run.accelerator.prepare(DataLoader(Texts(40), 5))
        for batch in run.loader:
            evaluate(other)  # Between a batch and its step.
            run.step(batch)
        assert_undisturbed(run.accelerator.throughput())


@cases.on(1)
def test_other_loops():
    with own_time() as clock, paceline_warnings():
        run = timed_run(clock)
        for batch in run.loader:
            run.model(batch).backward()
            run.optimizer.step()
        assert_undisturbed(run.accelerator.throughput())

        run = timed_run(clock)
        batches = iter(run.loader)
        for _ in range(2):
            for batch in [next(batches) for _ in range(3)]:
                run.accelerator.backward(run.model(batch))
            run.optimizer.step()
        assert_undisturbed(run.accelerator.throughput(), 3)

        run = timed_run(clock)
        for _ in range(3):
            run.step({"input_ids": torch.arange(2)})
        figures = run.accelerator.throughput()
        assert figures["step_seconds"] == 6
        assert figures["samples_per_second"] is figures["tokens_per_second"] is figures["data_wait_fraction"] is None

        run = timed_run(clock)
        for _ in range(3):
            run.step(next(iter(run.loader)))
        figures = run.accelerator.throughput()
        assert figures["samples_per_second"] * figures["step_seconds"] == pytest.approx(2)


class Fields(Mapping):
    def __init__(self, fields):
        vars(self).update(fields)

    def __getitem__(self, key):
        return getattr(self, key)

    def __iter__(self):
        return iter(vars(self))

    def __len__(self):
        return len(vars(self))


@cases.on(1)
def test_unusual_batches_do_not_end_the_run():
    ids = torch.ones(2, LENGTH, dtype=torch.long)
    masks = ids.to_sparse(), torch.nested.nested_tensor([ids[0], ids[1, 1:]])
    for batch in (Fields({"input_ids": ids}), *({"input_ids": ids, "attention_mask": each} for each in masks)):
        run = Run(peak_flops=1e9)
        run.loader = run.accelerator.prepare(DataLoader(range(6), 2, collate_fn=lambda _, batch=batch: batch))
        figures = run.epoch().accelerator.throughput()
        assert figures["tokens_per_second"] * figures["step_seconds"] == pytest.approx(ids.numel())


@cases.on(1)
def test_a_loop_that_takes_no_steps_does_not_keep_its_iterations():
    run = Run(2)
    for _ in range(300):
        run.model(next(iter(run.loader)))
    assert len(run.accelerator._throughput.meter._step.batches) < 300


@cases.on(2, 3)
def test_each_real_sample_and_token_counts_once():
    for options in ({}, {"global_batch_size": 8}, {"fsdp_plugin": FullyShardedDataParallelPlugin()}):
        run = Run(13, **options).epoch()
        figures = run.accelerator.throughput()
        seconds = figures["step_seconds"] * run.accelerator.steps_per_epoch(run.loader)
        assert figures["samples_per_second"] * seconds == pytest.approx(13)
        assert figures["tokens_per_second"] * seconds == pytest.approx(tokens_in(13))
        assert run.accelerator.gather_for_metrics([figures], use_gather_object=True)[0] == figures


def assert_tells_loader_from_forward(slow_rank, **options):
    def sleep(seconds):
        return lambda: time.sleep(seconds * (torch.distributed.get_rank() == slow_rank))

    for delays in ({"loading": sleep(0.1)}, {"forward": sleep(0.2)}):
        run = Run(24, **delays, **options)
        run.accelerator.wait_for_everyone()
        with paceline_warnings() as warned:
            figures = run.epoch().accelerator.throughput()
            run.accelerator.throughput()
        is_data = "loading" in delays
        assert figures["slowest_rank"] == slow_rank
        assert (figures["data_wait_fraction"] > 0.25) == is_data
        if run.accelerator.is_main_process:
            (text,) = warned
            assert text.startswith(f"Rank {slow_rank} " + ("waits for data" if is_data else "keeps the others waiting"))


@cases.on(2)
def test_a_slow_data_set_is_told_from_a_slow_forward_pass():
    assert_tells_loader_from_forward(1, has_buffer=True)


@cases.on(2)
def test_a_rank_that_waits_in_a_gather_is_not_taken_for_slow():
    def forward():
        is_slow = run.accelerator.process_index == 1
        clock.passes(6 if is_slow else 1)
        # By this clock, the fast rank spends the difference inside the call.
        with mock.patch.object(collectives, "gather", lambda *_: clock.passes(0 if is_slow else 5)):
            run.accelerator.gather(torch.ones(1))

    with own_time() as clock, paceline_warnings() as warned:
        run = Run(32, forward=forward)
        assert run.epoch().accelerator.throughput()["slowest_rank"] == 1
    assert not run.accelerator.is_main_process or warned[0].startswith("Rank 1 keeps the others waiting")


@pytest.mark.slow
@cases.on(2)
def test_a_slow_rank_is_found_without_buffers_and_under_fsdp():
    assert_tells_loader_from_forward(0)
    plugin = FullyShardedDataParallelPlugin(auto_wrap_policy="size_based_wrap", min_num_params=1)
    assert_tells_loader_from_forward(1, fsdp_plugin=plugin)


class Notes(GeneralTracker):
    name, requires_logging_directory, tracker = "notes", False, None

    def __init__(self):
        super().__init__()
        self.logged = []

    def log(self, values, step=None):
        self.logged.append((step, values))


@cases.on(1, 2)
def test_reports_reach_the_screen_the_trackers_and_the_record(folder):
    def start():
        run = Run(24, project_dir=folder, report_every=2, log_with=Notes(), global_batch_size=4)
        run.accelerator.init_trackers("test")
        run.accelerator.resume()
        return run

    run = start()
    with contextlib.redirect_stderr(io.StringIO()) as screen:
        for batch in run.loader:
            run.step(batch)
            if run.accelerator.sync_gradients and run.accelerator._loop.steps == 3:
                run.accelerator.save_state()
        losses = run.accelerator.gather(torch.stack(run.losses).detach().view(1, 3, -1)).mean((0, 2))
        # Reports do not shorten the script's own span.
        assert run.accelerator.throughput()["step_seconds"] > 0
        again = start()
        for batch in again.loader:
            again.step(batch, math.nan)
    if not run.accelerator.is_main_process:
        assert not screen.getvalue()
        return
    lines = [line for line in screen.getvalue().splitlines() if line.startswith("step")]
    assert [line.partition(":")[0] for line in lines] == ["step 2", "step 4", "step 6", "step 4", "step 6"]
    assert lines[0].startswith(f"step 2: loss {losses[0]:.4g} | ") and "tokens/s" in lines[0] and "loss nan" in lines[3]
    logged = run.accelerator.trackers[0].logged
    assert [step for step, _ in logged] == [2, 4, 6]
    assert [values["throughput/loss"] for _, values in logged] == pytest.approx(losses.tolist())
    assert " ".join(f"{each['kind']} {each['step']}" for each in entries(folder)) == (
        "start 0 report 2 save 3 report 4 report 6 start 3 report 4 report 6"
    )
    report = entries(folder, "report")[-1]
    assert report["loss"] == "nan" and len(report["compute_ms"]) == run.accelerator.num_processes


@pytest.mark.slow
@impatient.on(2)
def test_a_stall_is_recorded(folder):
    run = Run(project_dir=folder, report_every=100).epoch()
    while run.accelerator.is_main_process and not entries(folder, "stall"):
        time.sleep(0.2)
    run.epoch()
    (stall,) = entries(folder, "stall")
    assert stall["step"] == 3 and "rank 1 has waited" in stall["text"] and "Rank 0: busy" in stall["text"]


@cases.on(1)
def test_a_record_that_cannot_be_written_does_not_end_the_run(folder):
    (folder / "paceline-metrics.jsonl").mkdir()
    with paceline_warnings() as warned:
        Run(project_dir=folder, report_every=1).epoch()
    assert len([each for each in warned if "record cannot be written" in each]) == 1


@cases.on(1)
def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match=r"report_every is -1 .* at least 0"):
        Accelerator(report_every=-1)
    with pytest.raises(ValueError, match="989e12 for 989 TFLOPS"):
        Accelerator(peak_flops=989)


@cases.on(1)
def test_a_copy_measures_its_own_steps():
    run = Run(report_every=4, peak_flops=1e9).epoch()
    run.losses.clear()
    for twin in (copy.deepcopy(run), pickle.loads(pickle.dumps(run))):
        assert twin.accelerator.throughput()["step_seconds"] is None
        assert twin.epoch().accelerator.throughput()["mfu"] > 0


@cases.on(2)
def test_ranks_with_uneven_steps_report_afterwards(folder):
    run = Run(project_dir=folder, report_every=2)
    batches = list(run.loader)
    with paceline_warnings(), run.accelerator.join_uneven_inputs([run.model]):
        for batch in batches[: 2 + run.accelerator.process_index]:
            run.step(batch)
    run.epoch().accelerator.wait_for_everyone()
    assert len(entries(folder, "report")) == 1


@cases.on(1, 2, on_gpus=True)
def test_no_report_waits_for_the_device(folder):
    run = Run(48, project_dir=folder, report_every=2, peak_flops=1e12)
    if run.accelerator.device.type == "cuda" and run.accelerator.state.backend == "gloo":
        pytest.skip("gloo itself waits for the device")
    batches = iter(run.epoch().loader)
    run.step(next(batches))
    with no_waiting_for(run.accelerator.device, run.model):
        for batch in itertools.islice(batches, 8):
            run.step(batch)
        figures = run.accelerator.throughput()
    run.accelerator.wait_for_everyone()
    assert figures["tokens_per_second"] > 0 and figures["mfu"] > 0 and figures["peak_memory_bytes"] > 0
    assert all(0 < each["loss"] < 10 for each in entries(folder, "report"))


class QueuedDevice:
    """A double of a GPU's stream and its events. It works off its queue while the host goes on."""

    def __init__(self):
        self.host = self.busy_until = 1.0

    def host_works(self, seconds):
        self.host += seconds

    def queue(self, seconds):
        self.busy_until = max(self.busy_until, self.host) + seconds

    def event(self, *_, **__):
        def elapsed_time(other):
            assert event.query() and other.query(), "The host would wait."
            return 1000 * (other.moment - event.moment)

        event = mock.NonCallableMock(["record", "query", "elapsed_time", "moment"], elapsed_time=elapsed_time)
        event.record = lambda stream: setattr(event, "moment", max(self.busy_until, self.host))
        event.query = lambda: event.moment <= self.host
        return event


@cases.on(1)
def test_on_a_gpu_only_the_time_in_which_it_has_no_work_is_a_wait_for_data():
    for seconds_to_load, step_seconds, fraction in ((2, 6, 0), (8, 8, 0.25)):
        gpu = QueuedDevice()
        with (
            mock.patch.object(clocks, "_DEVICES_WITH_EVENTS", ("cpu",)),
            mock.patch.object(torch, "Event", gpu.event),
            mock.patch.object(torch.accelerator, "current_stream"),
            paceline_warnings(),
        ):
            run = Run(80, lambda: gpu.host_works(seconds_to_load / 2), lambda: gpu.queue(6))  # noqa: B023
            batches = iter(run.loader)
            for count in (10, 20):
                for batch in itertools.islice(batches, count):
                    run.step(batch)
                figures = run.accelerator.throughput()
            batches.close()
        assert figures["step_seconds"] == pytest.approx(step_seconds)
        assert figures["data_wait_fraction"] == pytest.approx(fraction)
