"""The ranks that `debug_launcher` forks leave the objects of their parent alone."""

import sys

import pytest

from tests.support.harness import run

SCRIPT = """
import atexit, gc, os, signal
from paceline import debug_launcher
from torch.distributed import TCPStore

class Witness:
    def __init__(self, name):
        self.name = name
    def __call__(self, *args):
        print("ran", self.name, "in", "parent" if os.getpid() == parent else "child", flush=True)
    __del__ = __call__

def collect():
    atexit.register(print, "own exit handler")
    own = Witness("own garbage")
    own.cycle = own
    del own
    gc.collect()
    return gc.isenabled()

parent = os.getpid()
gc.set_threshold(10**9)
garbage = Witness("garbage")
garbage.cycle = garbage, TCPStore("127.0.0.1", 0, 1, is_master=True)
del garbage
atexit.register(Witness("exit handler").__call__)
signal.signal(signal.SIGTERM, Witness("signal handler"))
assert debug_launcher(collect) is True
assert gc.isenabled()
gc.collect()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems start new processes")
@pytest.mark.usefixtures("own_home")
def test_a_forked_rank_finalises_its_own_objects_only():
    lines = run(sys.executable, "-c", SCRIPT, timeout=120).stdout.splitlines()
    # From Python 3.12 on, multiprocessing itself may drop the exit handlers in a child.
    ignored = "ran exit handler in child" if sys.version_info >= (3, 12) else None
    assert [line for line in lines if "child" in line and line != ignored] == ["ran own garbage in child"] * 2
    assert lines.count("own exit handler") == 2
    assert "ran garbage in parent" in lines
