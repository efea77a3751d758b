"""`notebook_launcher` in a real Jupyter kernel. The cells run once, in order."""

import os
import sys
import textwrap

import nbformat
import pytest
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient

from paceline import notebook_launcher
from paceline._internal.core.errors import SettingError

pytestmark = pytest.mark.usefixtures("own_home")

CELLS = {
    "setup": """
        import paceline; paceline.install()
        import dataclasses, os, signal, sys, threading, time, psutil, torch
        from accelerate import Accelerator, debug_launcher, notebook_launcher

        os.environ["ACCELERATE_USE_CPU"] = "true"
        Accelerator()
        torch.set_num_threads(2)
        (torch.ones(500, 500) @ torch.ones(500, 500)).exp().sum()
        handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)]

        @dataclasses.dataclass
        class Result:
            total: float
            precision: str
            forked: bool

        def train(scale):
            accelerator = Accelerator()
            torch.set_num_threads(2)
            (torch.ones(500, 500) @ torch.ones(500, 500)).exp().sum()
            print(f"hello from {accelerator.process_index}")
            os.write(2, b"from below Python\\n")
            total = accelerator.reduce(torch.tensor(accelerator.process_index + 1.0), "sum") * scale
            return Result(total.item(), accelerator.mixed_precision, "ipykernel" in sys.modules)

        def fail():
            accelerator = Accelerator()
            if accelerator.process_index == 1:
                raise ValueError("bad " + "batch")
            accelerator.wait_for_everyone()
    """,
    "first": "notebook_launcher(train, (10,), 2, 'bf16', log_line_prefix_template='<${rank}> ')",
    "failing": "notebook_launcher(fail, num_processes=2)",
    "again": "debug_launcher(train, (1,), 3) == Result(6.0, 'no', True)",
    "restarted": """
        def fail_once():
            assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
            return threading.Lock()
        notebook_launcher(fail_once, num_processes=2, max_restarts=1)
    """,
    "interrupted": """
        kernel = os.getpid()
        def interrupt():
            Accelerator().wait_for_everyone()
            if os.environ["RANK"] == "0":
                os.kill(kernel, signal.SIGINT)
            time.sleep(600)
        try:
            notebook_launcher(interrupt, num_processes=2)
        except KeyboardInterrupt:
            print("interrupted")
    """,
    "spawned": """
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        notebook_launcher(train, (2,), 2) == Result(6.0, 'no', False)
    """,
    "unsendable": "notebook_launcher(train, (threading.Lock(),), 2)",
    "leftovers": """
        same = handlers == [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)]
        same, psutil.Process().children(), "RANK" in os.environ, "ACCELERATE_MIXED_PRECISION" in os.environ
    """,
}


class ThisPython(AsyncKernelManager):
    kernel_spec = KernelSpec(argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"])


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    notebook = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell(textwrap.dedent(code)) for code in CELLS.values()]
    )
    client = NotebookClient(
        notebook, kernel_manager_class=ThisPython, timeout=180, startup_timeout=180, allow_errors=True
    )
    client.execute(env=os.environ | {"IPYTHONDIR": str(tmp_path_factory.mktemp("ipython"))})

    def text_of(output):
        if output.output_type == "error":
            return f"{output.ename}: {output.evalue}\n"
        return output.text if output.output_type == "stream" else f"=> {output.data['text/plain']}\n"

    return {name: "".join(map(text_of, cell.outputs)) for name, cell in zip(CELLS, notebook.cells, strict=True)}


def test_output_and_rank_0s_result_reach_the_cell(cells):
    lines = {"<0> hello from 0", "<1> hello from 1", "<0> from below Python", "<1> from below Python"}
    assert set(cells["first"].splitlines()) == lines | {"=> Result(total=30.0, precision='bf16', forked=True)"}


def test_an_error_is_shown_once_with_its_source_and_raised(cells):
    assert cells["failing"].count("Traceback") == 1 and 'raise ValueError("bad " + "batch")' in cells["failing"]
    assert "LaunchError: rank 1 failed with ValueError: bad batch" in cells["failing"]


def test_the_kernel_launches_again(cells):
    assert "=> True" in cells["again"] and "hello from 2" in cells["again"]


def test_a_restart_and_a_result_that_cannot_travel(cells):
    assert "the return value cannot be sent back" in cells["restarted"] and "LaunchError" not in cells["restarted"]


def test_where_forking_cannot_work_the_function_is_sent_to_new_processes(cells):
    assert "=> True" in cells["spawned"] and "hello from 1" in cells["spawned"]
    assert "UsageError" in cells["unsendable"] and "Make that object inside the function" in cells["unsendable"]


def test_nothing_is_left_behind_even_after_an_interrupt(cells):
    assert "interrupted" in cells["interrupted"]
    assert cells["leftovers"] == "=> (True, [], False, False)\n"


def test_one_process_runs_in_place_and_bad_arguments_are_refused():
    assert notebook_launcher(os.getpid, num_processes=1) == os.getpid()
    for arguments in ((None,), (print, "text"), (print, (), 0), (print, (), 2, "half")):
        with pytest.raises(SettingError):
            notebook_launcher(*arguments)
