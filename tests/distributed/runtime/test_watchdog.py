"""The watchdog, on real processes."""

import sys
from pathlib import Path

import pytest

from tests.support.harness import free_port, paceline, run
from tests.support.launching import TWO, script

pytestmark = pytest.mark.usefixtures("own_home")

SCENARIOS = Path(__file__).with_name("stall_scenarios.py")


def without_gloo_lines(output):
    """In torch 2.9, gloo announces each connection."""
    return "".join(line for line in output.splitlines(True) if line.strip() and "peer ranks" not in line)


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stalls")
    run(sys.executable, SCENARIOS, folder, env={"OMP_NUM_THREADS": "1"}, timeout=300)

    def outcome(name):
        codes = [int(file.read_text()) for file in sorted((folder / name).glob("*.code"))]
        return codes, without_gloo_lines("".join(file.read_text() for file in sorted((folder / name).glob("*.log"))))

    return outcome


def line(mark):
    lines = SCENARIOS.read_text().splitlines()
    return f"{SCENARIOS}:{1 + next(i for i, text in enumerate(lines) if text.endswith(f'# here: {mark}'))} in "


def entry(output, start):
    """One entry of a report: its heading and its stack."""
    assert start in output, output
    return output.partition(start)[2].partition("  Rank")[0]


def test_a_sleeping_rank_is_reported_once_with_its_line_and_the_job_goes_on(outcome):
    codes, output = outcome("sleeps")
    assert codes == [0, 0, 0] and output.count(" s for other ranks") == 1, output
    assert line("sleeps") in entry(output, "Rank 1: busy")
    assert line("gathers") in entry(output, "Ranks 0, 2: waiting in gather")


def test_a_wait_in_ddps_backward_is_reported(outcome):
    codes, output = outcome("sleeps_before_ddp_backward")
    assert codes == [0, 0] and "Rank 0: busy" in output, output
    assert line("ddp") in entry(output, "Rank 1: waiting in backward (gloo:all_reduce)")


def test_a_wait_for_another_ranks_tokens_is_reported(outcome):
    codes, output = outcome("sleeps_before_its_experts")
    assert codes == [0, 0] and "Rank 0: waiting in an all-to-all" in output, output
    assert line("before the experts") in entry(output, "Rank 1: busy")


def test_a_wait_in_fsdps_backward_ends_the_job_on_request(outcome):
    codes, output = outcome("hangs_before_fsdp_backward")
    assert codes == [1, 1] and "The job has stalled" in output, output
    assert line("hangs") in entry(output, "Rank 1: busy")
    assert line("fsdp") in entry(output, "Rank 0: waiting in backward (gloo:")


@pytest.mark.parametrize(
    ("name", "call", "first", "second"),
    [
        ("different_collectives", "reduce", "reduces", "skipped the reduce"),
        ("batch_fewer", "backward", "extra step", "after the epoch"),
        ("batch_fewer_in_one_group", "backward", "extra step", "after the epoch"),
    ],
)
def test_different_collectives_are_an_error(outcome, name, call, first, second):
    codes, output = outcome(name)
    assert codes == [1, 1] and "Ranks 0 and 1 have entered different collective operations" in output, output
    assert line(first) in entry(output, f"Rank 0: waiting in {call}")
    assert line(second) in entry(output, "Rank 1: waiting in wait_for_everyone")
    assert "has waited" not in output, "the error must not wait for the stall timeout"


@pytest.mark.parametrize("name", ["batch_fewer_under_fsdp", "reduces_on_the_device_while_another_checks_the_trigger"])
def test_waiting_for_each_other_in_different_groups_is_an_error(outcome, name):
    codes, output = outcome(name)
    assert set(codes) == {1} and "have entered different collective operations" in output, output


def test_waits_that_no_recorder_sees_are_reported(outcome):
    codes, output = outcome("both_receive")
    assert codes == [1, 1] and "The job has stalled" in output, output
    assert line("receives") in entry(output, "Rank 0: waiting in recv")
    assert line("receives") in entry(output, "Rank 1: waiting in wait")


def test_a_hang_while_connecting_is_reported(outcome):
    codes, output = outcome("hangs_while_connecting")
    assert codes == [1, 1] and "The job has stalled" in output, output
    assert line("cannot connect") in entry(output, "Rank 1: waiting in connecting a gloo group")


@pytest.mark.parametrize(
    ("name", "gone", "place"),
    [
        ("batch_fewer_and_exits", 1, "in epoch_with_a_batch_fewer"),
        ("main_rank_skips_a_gather_and_exits", 0, "in main_rank_skips_a_gather_and_exits"),
        ("exits_with_its_sockets_open", 1, "Rank 0: waiting in wait_for_everyone"),
    ],
)
def test_waiting_for_a_rank_that_has_exited_is_an_error(outcome, name, gone, place):
    codes, output = outcome(name)
    assert (codes[gone], codes[1 - gone]) == (0, 1), output
    assert f"CollectiveError: Rank {gone} has exited" in output and place in output, output


def test_different_calls_that_travel_alike_are_an_error(outcome):
    codes, output = outcome("reduces_while_another_checks_the_trigger")
    assert codes[0] == 1 and "CollectiveError: The ranks are in different operations" in output, output


def test_a_skipped_gather_in_an_evaluation_loop_is_an_error(outcome):
    codes, output = outcome("skips_a_gather_in_evaluation")
    assert codes == [1, 1] and output.count("CollectiveError: gather_for_metrics would mix batch 2") == 2, output


@pytest.mark.parametrize(
    "name",
    [
        *("finishes_early", "waits_in_the_background", "trains_while_a_save_waits_in_the_background"),
        *("sends_and_subgroups", "recovers_from_errors_and_joins_again", "store_calls"),
        *("works_on_beside_an_asynchronous_collective", "enters_two_groups_in_another_order"),
    ],
)
def test_sound_jobs_hear_nothing_from_the_watchdog(outcome, name):
    codes, output = outcome(name)
    assert set(codes) == {0} and output == ""


def test_a_restart_on_a_used_store_is_not_judged_by_the_attempt_before_it(outcome):
    _, output = outcome("restarts_on_the_store_of_a_failed_attempt")
    assert output.count("different_collectives 1\n") == output.count("waits_a_while 0\n") == 2, output
    assert "have entered different collective operations" in output


def test_a_rank_that_exits_before_it_has_joined_is_an_error(tmp_path):
    code = "import os\nif os.environ['RANK'] == '0':\n    from paceline import PartialState\n    PartialState()"
    result = paceline(*TWO, script(tmp_path, code), check=False)
    assert result.returncode == 1 and "CollectiveError: Rank 1 has exited" in result.stderr.splitlines()[-1]


HANGS_ONCE = """
    import os, time
    import torch.distributed as dist
    from paceline import PartialState

    dist.init_process_group("gloo")
    state = PartialState(cpu=True)
    if state.process_index == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        time.sleep(600)
    state.wait_for_everyone()
    state.print("finished")
"""


def test_a_stalled_job_is_ended_and_restarted(tmp_path):
    result = paceline(*TWO, "--stall_timeout", 3, "--end_on_stall", "--max_restarts", 1, script(tmp_path, HANGS_ONCE))
    assert without_gloo_lines(result.stdout) == "finished\n"
    assert "script.py:9 in <module>: time.sleep(600)" in entry(result.stderr, "Rank 1: busy")
    assert "restart 1 of 1." in result.stderr


@pytest.mark.slow
def test_the_watchdog_works_under_torchrun(tmp_path):
    flags = ["--nproc_per_node", 2, "--master_addr", "127.0.0.1", "--master_port", free_port()]
    env = {"PACELINE_STALL_TIMEOUT": "2", "PACELINE_END_ON_STALL": "1"}
    result = run(
        sys.executable, "-m", "torch.distributed.run", *flags, script(tmp_path, HANGS_ONCE), env=env, check=False
    )
    assert result.returncode == 1 and "script.py:9 in <module>" in entry(result.stderr, "Rank 1: busy")


def test_waiting_in_a_save_for_a_main_process_that_has_exited_is_an_error(tmp_path):
    code = "from paceline import Accelerator\na = Accelerator()\nif a.process_index:\n    a.save_state('saved')"
    result = paceline(*TWO, script(tmp_path, code), check=False, cwd=tmp_path, timeout=90)
    assert result.returncode == 1 and "The main process has exited" in result.stderr.splitlines()[-1], result.stderr
