"""Two launchers on loopback stand for two nodes. tests/integration/cluster has jobs on separate hosts."""

import contextlib
import signal

import pytest

from tests.support.harness import free_port, paceline
from tests.support.launching import PACELINE, background, script

pytestmark = pytest.mark.usefixtures("own_home")

# A rank fails if the file fail-RANK exists, and waits for the file go. SIGTERM makes it "save".
WORKER = """
    import os, signal, sys, time
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(75))
    rank = os.environ["RANK"]
    print(f"rank {rank} of {os.environ['WORLD_SIZE']}\\n", end="")
    while not os.path.exists("go"):
        if os.path.exists(f"fail-{rank}"):
            os.remove(f"fail-{rank}")
            sys.exit(3)
        time.sleep(0.05)
"""


@pytest.fixture
def node(tmp_path):
    endpoint = ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    with contextlib.ExitStack() as stack:

        def start(name, *flags, code=WORKER):
            command = [*PACELINE, "launch", "--cpu", *endpoint, *flags, script(tmp_path, code, f"{name}.py")]
            return stack.enter_context(background(tmp_path / f"{name}.log", *command))

        yield start


def test_static_nodes_keep_their_numbers_and_restart_together(node, tmp_path):
    flags = ["--num_machines", 2, "--num_processes", 4, "--max_restarts", 1]
    second, first = node("b", *flags, "--machine_rank", 1), node("a", *flags, "--machine_rank", 0)
    first.expect(" of 4", 2)
    second.expect(" of 4", 2)
    (tmp_path / "fail-3").touch()
    first.expect("rank 0 of 4", 2)
    second.expect("rank 3 of 4", 2)
    assert "rank 3 exited with code 3" in second.output and "restart 1 of 1" in second.output
    (tmp_path / "go").touch()
    assert (first.finish(), second.finish()) == (0, 0)


def test_a_failure_for_good_ends_the_job_on_every_node(node, tmp_path):
    first, second = (node(f"m{rank}", "--num_machines", 2, "--machine_rank", rank) for rank in (0, 1))
    first.expect("rank 0 of 2")
    (tmp_path / "fail-1").touch()
    assert (first.finish(), second.finish()) == (1, 3)
    assert first.output.endswith("paceline: the job has ended on another node. Its launcher says why.\n")


@pytest.mark.slow
def test_an_elastic_job_grows_and_shrinks(node, tmp_path):
    flags = ["--num_machines", "1:2", "--max_restarts", 1, "--rdzv_conf", "last_call_timeout=2,keep_alive_interval=2"]
    first = node("a", *flags)
    first.expect("rank 0 of 1")
    second = node("b", *flags)
    first.expect("rank 0 of 2")
    second.expect("rank 1 of 2")
    second.process.send_signal(signal.SIGTERM)
    assert second.finish() == 75
    (tmp_path / "fail-0").touch()  # As it would on losing its peer.
    first.expect("rank 0 of 1", 2)
    (tmp_path / "go").touch()
    assert first.finish() == 0


@pytest.mark.slow
def test_a_rank_that_exits_on_another_node_before_joining_is_an_error(node):
    code = "import os\nif os.environ['RANK'] == '0':\n    from paceline import PartialState\n    PartialState()"
    first, second = (node(f"m{rank}", "--num_machines", 2, "--machine_rank", rank, code=code) for rank in (0, 1))
    assert (first.finish(), second.finish()) == (1, 1)
    assert "CollectiveError: Rank 1 has exited" in first.output


def test_a_missing_main_node_is_explained():
    flags = ["--num_machines", 2, "--machine_rank", 1, "--main_process_ip", f"127.0.0.1:{free_port()}"]
    result = paceline("launch", "--cpu", *flags, "--rdzv_conf", "timeout=1", __file__, check=False)
    assert result.returncode == 1 and result.stderr.startswith("paceline: Cannot reach node 0 at 127.0.0.1:")
