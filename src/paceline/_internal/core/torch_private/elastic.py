"""The protected members of torch's elastic agent, under public names that a subclass can use and override."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import LogsSpecs
from torch.distributed.elastic.multiprocessing.api import SubprocessContext


class ElasticAgent(LocalElasticAgent):
    """A subclass monitors the workers, and does the waiting for other nodes that torch's exit barrier would do."""

    def rendezvous(self, group: WorkerGroup) -> None:
        super()._rendezvous(group)

    def start_workers(self, group: WorkerGroup) -> dict[int, int]:
        """Returns the process ids by local rank."""
        pids: dict[int, int] = super()._start_workers(group)
        return pids

    def monitor_workers(self, group: WorkerGroup) -> RunResult:
        raise NotImplementedError

    def before_stopping_workers(self, group: WorkerGroup) -> None:
        """torch ends the workers that are left after this."""

    @property
    def has_started_workers(self) -> bool:
        return self._pcontext is not None

    @property
    def remaining_restarts(self) -> int:
        return self._remaining_restarts

    def forgo_restarts(self) -> None:
        self._remaining_restarts = 0

    def set_logs_specs(self, specs: LogsSpecs) -> None:
        self._logs_specs = specs

    def exit_code_reader(self, local_rank: int) -> Callable[[], int | None]:
        context: Any = self._pcontext
        if isinstance(context, SubprocessContext):
            return context.subprocess_handlers[local_rank].proc.poll
        return lambda: context._pc.processes[local_rank].exitcode

    def _rendezvous(self, worker_group: WorkerGroup) -> None:
        self.rendezvous(worker_group)

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        return self.start_workers(worker_group)

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        return self.monitor_workers(worker_group)

    def _stop_workers(self, worker_group: WorkerGroup, *args: Any, **kwargs: Any) -> None:
        self.before_stopping_workers(worker_group)
        super()._stop_workers(worker_group, *args, **kwargs)

    def _exit_barrier(self) -> None:
        """Left out, because it would not notice that another node has failed."""
