"""What processes do before they have a group, and the parts of the stall watch that only NCCL or chance reaches."""

import threading

import pytest
import torch
from torch.distributed import HashStore

from paceline._internal.core.errors import SettingError
from paceline._internal.core.settings.stalls import recorder_variables
from paceline._internal.runtime.distributed.startup_barrier import StartupBarrier
from paceline._internal.runtime.environments.detect import RankInfo, detect_rank
from paceline._internal.runtime.watchdog import flight_recorder, stack_sampler
from paceline._internal.runtime.watchdog.watchdog import Watchdog

pytestmark = pytest.mark.usefixtures("own_home")


def test_a_roll_call_counts_nobody_from_an_earlier_attempt():
    store, names = HashStore(), set()
    StartupBarrier(store, RankInfo(0, 3))
    assert not StartupBarrier(store, RankInfo(1, 3)).is_complete()  # These two die while rank 2 is missing.
    for _ in range(2):
        second, third = StartupBarrier(store, RankInfo(1, 3)), StartupBarrier(store, RankInfo(2, 3))
        assert not second.is_complete() and not third.is_complete()
        first = StartupBarrier(store, RankInfo(0, 3))
        assert not second.is_complete() and not first.is_complete() and not third.is_complete()
        assert first.is_complete() and second.is_complete() and third.is_complete()
        assert first.name == second.name == third.name not in names
        names.add(first.name)


def test_mpi_processes_without_local_ranks_do_not_run_as_separate_jobs(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "4")
    monkeypatch.setenv("PMI_RANK", "1")
    with pytest.raises(SettingError, match="MPI has started 4 processes"):
        detect_rank()
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert detect_rank() == RankInfo()


def test_the_recorder_is_turned_on_unless_the_user_has_chosen(monkeypatch):
    monkeypatch.delenv("TORCH_FR_BUFFER_SIZE", raising=False)
    assert recorder_variables() == {"TORCH_FR_BUFFER_SIZE": "2000"}
    monkeypatch.setenv("TORCH_NCCL_TRACE_BUFFER_SIZE", "0")
    assert recorder_variables() == {}


def test_the_watchs_threads_choose_the_ranks_own_gpu(monkeypatch):
    """With a double for CUDA."""
    chosen, device = [], torch.device("cuda", 3)
    monkeypatch.setattr(torch.cuda, "set_device", lambda each: chosen.append((threading.current_thread().name, each)))
    Watchdog(RankInfo(3, 4), device, lambda _: None, None).stop()
    assert chosen == [("paceline-stall-watch", device)] * 2


def test_a_wait_is_seen_on_a_channel_whose_collectives_had_finished_out_of_order(monkeypatch):
    """With a double for the recorder."""
    mark, stuck = flight_recorder.Mark("gloo", "0", 7), flight_recorder.Collective("0", 9, "gloo:all_reduce")
    monkeypatch.setattr(stack_sampler, "SECONDS_BEFORE_CHECK", 0)
    looking = stack_sampler.StackSampler(0)
    for last_enqueued, unfinished in ((8, None), (9, stuck)):
        monkeypatch.setattr(flight_recorder, "unfinished_channels", lambda number=last_enqueued: {mark: number})
        monkeypatch.setattr(flight_recorder, "oldest_unfinished", lambda *_, found=unfinished: found)
        looking.look()
    assert looking.wait.collective == stuck
