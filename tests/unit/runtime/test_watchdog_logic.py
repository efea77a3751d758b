"""The parts of the watchdog that only NCCL, many ranks or chance reach, on invented answers."""

import threading

import torch

from paceline._internal.core.settings.stalls import recorder_variables
from paceline._internal.core.torch_private import flight_recorder
from paceline._internal.runtime.environments.detect import RankInfo
from paceline._internal.runtime.watchdog import stack_sampler
from paceline._internal.runtime.watchdog.faults import find_fault
from paceline._internal.runtime.watchdog.report import Status, decode, describe
from paceline._internal.runtime.watchdog.watchdog import Watchdog


def test_a_report_for_1024_ranks_fits_a_screen():
    statuses = [
        Status(rank, f"node{rank // 8}", ["a.py:1", "b.py:2", "c.py:3"], waits_in="gather") for rank in range(1020)
    ]
    statuses[700] = Status(700, "node87", ["data.py:9"])
    text = describe(decode("".join(status.encode() for status in statuses)), 1024)
    assert text.startswith("  Rank 700 on node87: busy, at\n    data.py:9\n  Ranks 0-699, 701-1019: waiting in gather")
    assert "Ranks 1020-1023: no answer" in text
    for rank in range(0, 1020, 2):
        statuses[rank] = Status(rank, "", [f"data.py:{rank}", "b.py:2", "c.py:3"])
    lines = describe(statuses, 1024).splitlines()
    assert len(lines) <= 22 and max(map(len, lines)) <= 120 and any("waiting in gather" in each for each in lines)


def test_the_recorder_is_turned_on_unless_the_user_has_chosen(monkeypatch):
    monkeypatch.delenv("TORCH_FR_BUFFER_SIZE", raising=False)
    assert recorder_variables() == {"TORCH_FR_BUFFER_SIZE": "2000"}
    monkeypatch.setenv("TORCH_NCCL_TRACE_BUFFER_SIZE", "0")
    assert recorder_variables() == {}


def test_the_watchdogs_threads_choose_the_ranks_own_gpu(monkeypatch):
    """With a double for CUDA."""
    chosen, device = [], torch.device("cuda", 3)
    monkeypatch.setattr(torch.cuda, "set_device", lambda each: chosen.append((threading.current_thread().name, each)))
    Watchdog(RankInfo(3, 4), device, lambda _: None, None).stop()
    assert chosen == [("paceline-watchdog", device)] * 2


def test_an_exit_is_no_fault_if_the_rank_has_done_its_part_or_has_none():
    waiting = Status(1, waits_in="a", collective=["nccl 0", 9, "nccl:broadcast"], operations={"0": [(4, "any")]})
    done = Status(0, operations={"0": [(4, "any")]}, entered={"nccl 0": 9}, has_exited=True)
    stranger = Status(2, operations={"7": [(1, "any")]}, entered={"nccl 7": 1}, has_exited=True)
    assert find_fault([waiting, done, stranger]) is None
    assert find_fault([waiting, Status(0, entered={"nccl 0": 8}, has_exited=True)]).startswith("Rank 0 has exited")


def waits_on_the_device(rank, number, name="nccl:all_reduce", logged=4):
    collective, operations = ("nccl 0", number, name), {"1": [(logged, "any")]}
    return Status(rank, "", [], "", "backward", 3, collective, collective[:2], operations, {"nccl 0": number})


def test_only_ranks_that_wait_for_each_other_are_a_fault():
    barrier = {"waits_in": "wait_for_everyone", "needs": ("1", 5), "operations": {"1": [(5, "all_gather_object")]}}
    ahead = [waits_on_the_device(rank, 9) for rank in range(1023)]
    assert "and 1023 have entered different" in find_fault([*ahead, Status(1023, **barrier, entered={"nccl 0": 8})])
    # Here the last rank has done its part, and the others wait for a rank that is slow.
    assert find_fault([*ahead, Status(1023, **barrier, entered={"nccl 0": 9}), Status(1024)]) is None
    assert find_fault([*ahead, Status(1023, **barrier)]) is None, "its recorder is off, so nothing is certain"


def test_nccls_collectives_are_compared_by_their_kind():
    first = waits_on_the_device(0, 9, "nccl:all_gather")
    assert find_fault([first, waits_on_the_device(1, 9, "nccl:_all_gather_base")]) is None
    assert "different collective" in find_fault([first, waits_on_the_device(1, 9, "nccl:all_reduce")])


def test_a_wait_is_seen_in_a_group_whose_collectives_had_finished_out_of_order(monkeypatch):
    """With a double for the recorder."""
    backlog, stuck = flight_recorder.Backlog("gloo", "0", 7), flight_recorder.Collective("0", 9, "gloo:all_reduce")
    monkeypatch.setattr(stack_sampler, "SECONDS_BEFORE_CHECK", 0)
    sampler = stack_sampler.StackSampler(0, torch.device("cpu"))
    for last_enqueued, unfinished in ((8, None), (9, stuck)):
        monkeypatch.setattr(sampler, "_causes", lambda number=last_enqueued: {backlog: number})
        monkeypatch.setattr(flight_recorder, "oldest_unfinished", lambda *_, found=unfinished: found)
        sampler.sample()
    assert sampler.wait.collective == stuck


def test_nccl_groups_with_one_name_and_other_ranks_are_told_apart(monkeypatch):
    """With a double for NCCL's recorder."""
    entry = {"process_group": ["split", ""], "is_p2p": False, "profiling_name": "nccl:all_reduce"}
    entry |= {"collective_seq_id": 3, "time_created_ns": 1}
    numbers = []
    for ranks in ("[0, 1]", "[0, 1]", "[2, 3]"):
        dump = {"entries": [entry], "pg_config": {"split": {"ranks": ranks}}}
        monkeypatch.setattr(flight_recorder, "_dumps", lambda *_, dump=dump: [("nccl", dump)])
        numbers.append(flight_recorder.latest_numbers(0))
    assert numbers[0] == numbers[1] != numbers[2] and list(numbers[2].values()) == [3]
