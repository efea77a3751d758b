"""Starting the command line in the background, and in this process."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

from paceline._internal.cli.commands.launch import launch_command_parser
from paceline._internal.launch.planning import plan_job
from tests.support.harness import SAFE_ENVIRONMENT, kill_tree

PACELINE = (sys.executable, "-m", "paceline")
TWO = ("launch", "--cpu", "--num_processes", "2")


def script(folder, text, name="script.py"):
    (folder / name).write_text(textwrap.dedent(text))
    return folder / name


def plan(*words):
    args = launch_command_parser().parse_args([*map(str, words)])
    return plan_job(vars(args), args.training_script, args.training_script_args)


def wait_until(condition, explain=lambda: "", seconds=150):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            pytest.fail(f"Still waiting after {seconds} s.\n{explain()}")
        time.sleep(0.05)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Background:
    def __init__(self, process, log):
        self.process, self.log = process, log

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def expect(self, text, count=1):
        wait_until(lambda: self.output.count(text) >= count or self.process.poll() is not None, lambda: self.output)
        assert self.output.count(text) >= count, self.output

    def finish(self, seconds=150):
        wait_until(lambda: self.process.poll() is not None, lambda: self.output, seconds)
        return self.process.returncode


@contextlib.contextmanager
def background(log, *command, env=None):
    """Whatever is left of the command ends with the block."""
    with log.open("w") as file:
        process = subprocess.Popen(
            [*map(str, command)],
            env=os.environ | SAFE_ENVIRONMENT | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            cwd=log.parent,
        )
    try:
        yield Background(process, log)
    finally:
        if process.poll() is None:
            kill_tree(process)
            process.wait()
