"""Running a function on several processes, from a notebook or a script."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from paceline._internal.core.environment import patch_environment
from paceline._internal.core.errors import PacelineError, PacelineWarning, SettingError
from paceline._internal.core.settings import Setting, launching, nodes
from paceline._internal.core.settings.training import CPU, MIXED_PRECISION
from paceline._internal.launch.forking import collector_paused, keep_inherited_objects

if TYPE_CHECKING:
    from paceline._internal.launch.agent import Agent
    from paceline._internal.launch.job import Job
    from paceline._internal.launch.log_tail import LogTail
    from paceline._internal.launch.workers import Ending


class LaunchError(PacelineError, RuntimeError):
    """A launched function has failed. Its traceback has been shown already."""


def notebook_launcher(
    function: Callable[..., Any],
    args: Sequence[Any] = (),
    num_processes: int | None = None,
    mixed_precision: str = "no",
    use_port: str | int = "29500",
    master_addr: str = "127.0.0.1",
    node_rank: int = 0,
    num_nodes: int = 1,
    rdzv_backend: str = "static",
    rdzv_endpoint: str = "",
    rdzv_conf: Mapping[str, Any] | None = None,
    rdzv_id: str = "none",
    max_restarts: int = 0,
    monitor_interval: float = 0.1,
    log_line_prefix_template: str | None = None,
) -> Any:
    """Call `function(*args)` in every process of a job, and return what it returns on rank 0.

    Output and errors appear in the cell. The processes are forks of this one, unless it has used an accelerator
    already: then the function and its arguments are pickled and sent to new processes. A job of one process runs here.

    Args:
        function: What each process runs. Create the `Accelerator` inside it.
        args: The positional arguments of `function`.
        num_processes: The number of processes on this node. The default is one per accelerator, or one on a CPU.
        mixed_precision: The default precision of the function's `Accelerator`: `"no"`, `"fp16"`, `"bf16"` or `"fp8"`.
        use_port: The port of the rendezvous. On one node, the default stands for any free port.
        master_addr: The name or the address of node 0.
        node_rank: This node's number, from 0.
        num_nodes: The number of nodes. Make the same call on each.
        rdzv_backend: With `"static"` you number the nodes with `node_rank`. With `"c10d"` they number themselves.
        rdzv_endpoint: The rendezvous as `host:port`, in place of `master_addr` and `use_port`.
        rdzv_conf: Further options of the rendezvous, such as `{"join_timeout": 600}`.
        rdzv_id: A name for the job, which is the same on all its nodes.
        max_restarts: How many times the processes are restarted after a failure.
        monitor_interval: The seconds between two checks of the processes.
        log_line_prefix_template: Starts each line of output, as in `"[${rank}] "`.

    Example:
        ```python
        from paceline import Accelerator, notebook_launcher

        def train(learning_rate):
            accelerator = Accelerator()
            return f"{accelerator.num_processes} process, learning rate {learning_rate}"

        print(notebook_launcher(train, args=(1e-3,), num_processes=1))
        ```
    """
    node_count = nodes.NUM_MACHINES.resolve(num_nodes).value
    per_node = launching.NUM_PROCESSES.resolve(num_processes).value
    max_nodes = int(str(node_count).rpartition(":")[2])
    given: dict[Setting[Any], Any] = {
        launching.NUM_PROCESSES: per_node and per_node * max_nodes,
        launching.MAX_RESTARTS: max_restarts,
        launching.MONITOR_INTERVAL: monitor_interval,
        MIXED_PRECISION: None if mixed_precision == "no" else mixed_precision,
        nodes.NUM_MACHINES: node_count,
        nodes.MACHINE_RANK: node_rank,
        nodes.MAIN_PROCESS_IP: master_addr,
        nodes.MAIN_PROCESS_PORT: None if max_nodes == 1 and use_port == "29500" else use_port,
        nodes.RDZV_BACKEND: rdzv_backend,
        nodes.RDZV_CONF: {"rdzv_endpoint": rdzv_endpoint, "rdzv_id": rdzv_id, **(rdzv_conf or {})},
    }
    return _launch(function, args, given, log_line_prefix_template)


def debug_launcher(function: Callable[..., Any], args: Sequence[Any] = (), num_processes: int = 2) -> Any:
    """Like `notebook_launcher`, but always on the CPU and on one node.

    Args:
        function: What each process runs.
        args: The positional arguments of `function`.
        num_processes: The number of processes.
    """
    return _launch(function, args, {launching.NUM_PROCESSES: num_processes, CPU: True}, None)


def _launch(
    function: Callable[..., Any], args: Sequence[Any], given: Mapping[Setting[Any], Any], prefix: str | None
) -> Any:
    # Loading these takes a while, and `import paceline.utils` comes by here.
    from paceline._internal.core.settings import all_settings
    from paceline._internal.launch import function_worker as worker
    from paceline._internal.launch.agent import Agent
    from paceline._internal.launch.job import Job
    from paceline._internal.launch.log_tail import LogTail
    from paceline._internal.launch.planning import lay_out

    if not callable(function):
        raise SettingError(f"Expected a function, but got {type(function).__name__}. Pass `train`, not `train()`.")
    if not isinstance(args, (tuple, list)):
        raise SettingError(f"args is a {type(args).__name__}, but it must be a tuple, as in args=(config,).")
    job = Job({setting: setting.resolve(given.get(setting)) for setting in all_settings()})
    lay_out(job)
    if job.is_single_process and not job[launching.MAX_RESTARTS].value:
        with patch_environment(**job.environment):
            return function(*args)
    with tempfile.TemporaryDirectory(prefix="paceline-") as name:
        folder, forks = Path(name), _can_fork(job)
        if not forks:
            worker.save_call(folder, function, args)
            job.environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        job.command = [sys.executable, "-m", worker.__name__, name]
        agent = Agent(job, (lambda: worker.run_forked(folder, function, args)) if forks else None)
        ending = _supervise(agent, LogTail(folder, prefix, job.processes))
        if ending.code:
            raise LaunchError(ending.summary or f"The processes ended with code {ending.code}.")
        return _load_result(folder / worker.RESULT)


def _can_fork(job: Job) -> bool:
    """Trying is the only sure way: even `torch.cuda.is_available()` can spoil CUDA for forks."""
    if sys.platform != "linux" or torch.distributed.is_initialized():
        return False
    uses_accelerator = not job[CPU].value and torch.accelerator.device_count() > 0
    with warnings.catch_warnings(), collector_paused():
        warnings.simplefilter("ignore", DeprecationWarning)  # About forking beside threads, which a kernel has.
        if (child := os.fork()) == 0:
            _try_backward(uses_accelerator)
    return os.waitpid(child, 0)[1] == 0


def _try_backward(uses_accelerator: bool) -> NoReturn:
    try:
        keep_inherited_objects(signal.signal(signal.SIGALRM, signal.SIG_DFL))
        signal.alarm(30)
        device = torch.accelerator.current_accelerator() if uses_accelerator else "cpu"
        with torch.inference_mode(False):
            torch.ones(1, device=device, requires_grad=True).sum().backward()
        os._exit(0)
    finally:
        os._exit(1)


def _supervise(agent: Agent, tail: LogTail) -> Ending:
    """On a new thread, since OpenMP hangs in forks of a thread that has used it. Signals stay the kernel's, too."""
    outcome: Future[Ending] = Future()

    def supervise() -> None:
        try:
            outcome.set_result(agent.supervise())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=supervise, name="paceline-agent", daemon=True).start()
    try:
        while not wait([outcome], timeout=0.1).done:
            tail.print_new_output()
    except KeyboardInterrupt:
        for _ in range(2):  # The second ^C kills.
            agent.pass_on(signal.SIGINT)
            try:
                wait([outcome], timeout=10)
            except KeyboardInterrupt:
                continue
        raise
    finally:
        tail.print_new_output()
    return outcome.result()


def _load_result(path: Path) -> Any:
    try:
        return pickle.loads(path.read_bytes()) if path.exists() else None
    except Exception as error:
        message = (
            f"The function has finished, but its return value cannot be rebuilt here ({error}). Return plain data."
        )
        warnings.warn(message, PacelineWarning, stacklevel=4)
        return None
