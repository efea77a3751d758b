"""Running a job's processes under torch's elastic agent."""

from __future__ import annotations

import logging
import math
import os
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path

from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException, Std

from paceline._internal.core.environment import patch_environment
from paceline._internal.core.errors import SettingError
from paceline._internal.core.settings import launching as launch
from paceline._internal.core.settings.stalls import recorder_variables
from paceline._internal.core.settings.training import DEBUG
from paceline._internal.core.torch_private.elastic import ElasticAgent
from paceline._internal.launch import failures
from paceline._internal.launch.forking import collector_paused
from paceline._internal.launch.job import Job
from paceline._internal.launch.orphan_reaper import OrphanReaper
from paceline._internal.launch.rendezvous import CONNECTION_ERRORS, RendezvousError, open_rendezvous
from paceline._internal.launch.signals import WARNINGS, Signals
from paceline._internal.launch.workers import SAVED, SAVED_ON_SIGNAL, SECONDS_AFTER_FAILURE, Ending, Worker, Workers
from paceline._internal.runtime.distributed.startup_barrier import FRESH_STORE_VARIABLE
from paceline._internal.runtime.network import gloo_variables

_RECONNECTIONS = 10
_RANK_VARIABLES = (
    *("WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE", "LOCAL_RANK"),
    *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"),
)


class Agent(ElasticAgent):
    """Adds to torch's agent: signals with a grace period, one explanation of a failure, and no orphans.

    Args:
        forked: Runs in forks of this process, in place of the job's command.
    """

    def __init__(self, job: Job, forked: Callable[[], None] | None = None) -> None:
        self._job, self._handler = job, open_rendezvous(job)
        self._scratch = tempfile.TemporaryDirectory(prefix="paceline-")
        command = _without_rank(job) if job.is_single_process and os.name == "posix" else job.command
        spec = WorkerSpec(
            role=job[launch.ROLE].value,
            local_world_size=job.processes,
            entrypoint=forked or command[0],
            args=() if forked else tuple(word.replace("$", "$$") for word in command[1:]),  # torch expands templates.
            rdzv_handler=self._handler,
            max_restarts=job[launch.MAX_RESTARTS].value,
            monitor_interval=job[launch.MONITOR_INTERVAL].value,
        )
        super().__init__(spec, self._plan_logs(), start_method="fork")
        self._reaper = OrphanReaper(self._scratch.name)
        self._workers = Workers({}, Path(), 0, signal_groups=False)
        self._stop_signal: signal.Signals | None = None
        self._has_ended_elsewhere = False
        self._ending = Ending(0)

    def supervise(self) -> Ending:
        if not self._job[DEBUG].value:
            logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
        self._signals = Signals()
        try:
            with self._signals.restoring(), patch_environment(**self._job.environment):
                self.run()
                # With restarts, the other nodes wait for one that was told to stop to be replaced.
                if self._ending.code and not (self._stop_signal and self._job[launch.MAX_RESTARTS].value):
                    self._handler.end_job(self._ending.code)
        except SignalException as stop:  # From torch's own handler, in the moment in which workers start.
            return Ending(128 + int(stop.sigval))
        except RendezvousError as error:
            return Ending(self._ending.code or 1, str(error))
        finally:
            self._handler.shutdown()
            self._reaper.stop()
            self._scratch.cleanup()
        return self._ending

    def pass_on(self, number: signal.Signals) -> None:
        means_stop = number.name not in WARNINGS
        if means_stop:
            self._stop_signal = number
        self._workers.pass_on(number, means_stop)

    def _plan_logs(self) -> DefaultLogsSpecs:
        folder, tee = self._job[launch.LOG_DIR], self._job[launch.TEE].value
        streams = Std.from_str(tee or ("3" if folder.value else "0"))
        try:
            return DefaultLogsSpecs(folder.value or self._scratch.name, tee=streams)
        except OSError as error:
            raise SettingError(f"{folder} cannot be used: {error}. Choose another folder.") from None

    def rendezvous(self, group: WorkerGroup) -> None:
        if self._stop_signal is not None:
            raise SignalException("A signal came during a restart.", self._stop_signal)
        self._reaper.set_workers([])
        self._signals.end_launcher()
        for _ in range(_RECONNECTIONS):
            try:
                super().rendezvous(group)
                return
            except CONNECTION_ERRORS:
                self._handler.disconnect()
        raise RendezvousError(
            f"The connection to {self._job.rendezvous} keeps breaking. Check that no other program uses it."
        )

    def start_workers(self, group: WorkerGroup) -> dict[int, int]:
        job, folder = self._job, tempfile.mkdtemp(dir=self._scratch.name)
        if self.has_started_workers:
            self.set_logs_specs(self._plan_logs())  # torch would write over a round that did not count as a restart.
        variables = {failures.FOLDER_VARIABLE: folder}
        if not job.is_single_process:
            variables |= gloo_variables(job.rendezvous.address) | recorder_variables() | {FRESH_STORE_VARIABLE: "1"}
        with patch_environment(**variables), collector_paused():
            pids = super().start_workers(group)
        self._reaper.set_workers(pids.values())
        by_rank = {group.workers[i].global_rank: Worker(pid, self.exit_code_reader(i)) for i, pid in pids.items()}
        self._workers = Workers(by_rank, Path(folder), job[launch.GRACE_PERIOD].value, job[launch.NO_PYTHON].value)
        self._signals.route_to(self.pass_on)
        if self._stop_signal is not None:
            self.pass_on(self._stop_signal)
        return pids

    def monitor_workers(self, group: WorkerGroup) -> RunResult:
        """In place of torch's, which ends all workers as soon as one exits with a code, even while they save."""
        workers = self._workers
        workers.poll()
        if not workers.are_ending and (ranks := workers.take_succeeded()):
            self._handler.tell_workers_of_exits(ranks)
        if not workers.are_ending and self._handler.is_closed():
            self._has_ended_elsewhere = True
            workers.wind_down(math.inf)
        if workers.are_ending:
            workers.wait()
        if workers.running:
            return RunResult(WorkerState.HEALTHY)
        self._ending = self._judge(workers)
        has_saved = self._ending.code == SAVED_ON_SIGNAL
        is_final = self._stop_signal is not None or self._has_ended_elsewhere or workers.died_of_signal is not None
        if not self._ending.code:
            if not is_final and not self._handler.have_all_finished():
                return RunResult(WorkerState.HEALTHY)
            return RunResult(WorkerState.SUCCEEDED, {worker.global_rank: None for worker in group.workers})
        if not is_final and self._handler.is_regrouping():
            if not has_saved:
                self._job.tell(self._ending.summary)
            return RunResult(WorkerState.HEALTHY)  # torch now restarts, and does not count it.
        if is_final or has_saved:
            self.forgo_restarts()
        if self.remaining_restarts:
            allowed = group.spec.max_restarts
            self._job.tell(self._ending.summary)
            self._job.tell(f"restart {allowed - self.remaining_restarts + 1} of {allowed}.")
        return RunResult(WorkerState.FAILED)

    def _judge(self, workers: Workers) -> Ending:
        own, code_elsewhere = workers.ending(), self._handler.code_elsewhere
        if not self._has_ended_elsewhere or own.code not in (0, SAVED_ON_SIGNAL):
            return own
        if code_elsewhere == SAVED_ON_SIGNAL:
            return SAVED
        if code_elsewhere or workers.were_terminated:
            return Ending(1, "the job has ended on another node. Its launcher says why.")
        return own

    def before_stopping_workers(self, group: WorkerGroup) -> None:
        if group.state == WorkerState.HEALTHY:
            self._job.tell("another node is starting its processes, so those here restart too.")
            # Where the nodes are fixed, one has failed, so there is no time to be given for saving.
            is_elastic = self._job.rendezvous.min_nodes < self._job.rendezvous.max_nodes
            self._workers.wind_down(math.inf if is_elastic else SECONDS_AFTER_FAILURE, settle=0)
            self._workers.wait()


def _without_rank(job: Job) -> list[str]:
    """A single process runs as under plain Python, or with the rank that a scheduler gave the launcher."""
    inherited = [f"{name}={value}" for name, value in (os.environ | job.environment).items() if name in _RANK_VARIABLES]
    return ["env", *(f"-u{name}" for name in _RANK_VARIABLES), *inherited, *job.command]
