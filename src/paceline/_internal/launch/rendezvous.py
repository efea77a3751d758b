"""The launchers' rendezvous before each start of their workers. It is torch's, with a new store for every round.

In a reused store, restarted workers find the addresses of their dead predecessors.
"""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from collections.abc import Iterator
from datetime import timedelta

from torch.distributed import DistError, Store, TCPStore  # type: ignore[attr-defined]
from torch.distributed.elastic import rendezvous
from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousInfo, RendezvousStoreInfo
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler, create_handler

from paceline._internal.core.environment import patch_environment
from paceline._internal.core.errors import PacelineError, SettingError
from paceline._internal.launch.job import Job
from paceline._internal.runtime import network
from paceline._internal.runtime.distributed.startup_barrier import record_exits
from paceline._internal.runtime.distributed.stores import connect_store, serve_store

CONNECTION_ERRORS = (DistError, rendezvous.RendezvousConnectionError)
_POLL_SECONDS = 1.0
_SECONDS_OF_SILENCE = 60.0


class RendezvousError(PacelineError, ConnectionError):
    """The nodes of a job did not complete their rendezvous."""


class Rendezvous(RendezvousHandler):
    """A launcher that is alone. Its store listens on loopback only."""

    code_elsewhere: int | None = None

    def __init__(self, job: Job) -> None:
        self._job, self._config = job, job.rendezvous
        self._workers_store: TCPStore | None = None

    def next_rendezvous(self) -> RendezvousInfo:
        port = self._config.port if self._workers_store is None else 0
        try:
            self._workers_store = serve_store(self._config.address, port)
        except OSError as error:
            self._workers_store = serve_store(self._config.address, 0)
            self._job.tell(
                f"port {port} cannot be used ({error.strerror}), so this job uses {self._workers_store.port}."
            )
        where = RendezvousStoreInfo(self._config.address, self._workers_store.port)
        return RendezvousInfo(self._workers_store, 0, 1, where)

    def tell_workers_of_exits(self, ranks: list[int]) -> None:
        """Others may be waiting for these ranks to join the group."""
        record_exits(self._workers_store, ranks)

    def have_all_finished(self) -> bool:
        """Called again and again once this node's workers have succeeded."""
        return True

    def is_regrouping(self) -> bool:
        """Whether another node already waits for the next round."""
        return False

    def disconnect(self) -> None:
        """Forget a broken connection."""

    @property
    def use_agent_store(self) -> bool:
        return True

    def get_backend(self) -> str:
        return "paceline"

    def get_run_id(self) -> str:
        return self._config.run_id

    def is_closed(self) -> bool:
        """Whether the job has ended on another node."""
        return False

    def set_closed(self) -> None:
        self.end_job(1)

    def end_job(self, code: int) -> None:
        """Tell the other nodes that no round will follow."""

    def num_nodes_waiting(self) -> int:
        return 0

    def shutdown(self) -> bool:
        self._workers_store = None
        return True


class ClusterRendezvous(Rendezvous):
    """Several nodes. Static jobs use torch's c10d rendezvous too, since its static one cannot agree on a restart."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._server = self._serve()
        self._handler: DynamicRendezvousHandler | None = None
        self._store: Store | None = None
        self._round: RendezvousInfo | None = None
        self._workers_address = ("", 0)
        self._has_joined = self._is_over = self._has_finished = False
        self._waiting, self._polled_at = 0, 0.0
        self._heartbeats = (0, 0.0)

    def next_rendezvous(self) -> RendezvousInfo:
        config = self._config
        try:
            handler = self._handler = self._handler or self._connect()
            with patch_environment(TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1), self._explaining_delay():
                joined = handler.next_rendezvous()
        except rendezvous.RendezvousTimeoutError:
            raise RendezvousError(
                f"Fewer than {config.min_nodes} nodes joined at {config} in {config.options['join_timeout']} s. Start "
                "the same command on each, or allow more time with --rdzv_conf join_timeout=SECONDS."
            ) from None
        except (rendezvous.RendezvousClosedError, rendezvous.RendezvousGracefulExitError):
            raise RendezvousError(f"The job at {config} has ended on another node.") from None
        if joined.rank == 0:
            is_first = self._server is not None and self._workers_store is None
            self._workers_store = self._server if self._server and is_first else serve_store(config.address, 0)
            address = config.address if self._server else network.own_address_towards(config.address)
            joined.store.set("paceline/workers", f"{address} {self._workers_store.port}")
        address, port = joined.store.get("paceline/workers").decode().split()
        self._round, self._waiting, self._has_joined, self._has_finished = joined, 0, True, False
        self._workers_address = (address, int(port))
        return RendezvousInfo(joined.store, joined.rank, joined.world_size, RendezvousStoreInfo(*self._workers_address))

    def tell_workers_of_exits(self, ranks: list[int]) -> None:
        if self._round is None:
            return
        with contextlib.suppress(*CONNECTION_ERRORS):
            own = self._workers_store if self._round.rank == 0 else None
            record_exits(own or connect_store(*self._workers_address, timedelta(seconds=5)), ranks)

    def have_all_finished(self) -> bool:
        """A finished node stays while others work: they may need its store, or fail and need it for a restart."""
        if self._round is None:
            return True
        with self._tolerating_outage():
            store = self._round.store
            finished = store.add("paceline/finished", int(not self._has_finished))
            heartbeats = store.add("paceline/heartbeats", 0)
            if not self._has_finished or heartbeats != self._heartbeats[0]:
                self._has_finished, self._heartbeats = True, (heartbeats, time.monotonic())
            return finished == self._round.world_size or time.monotonic() - self._heartbeats[1] > _SECONDS_OF_SILENCE
        return True

    def is_regrouping(self) -> bool:
        time.sleep(_POLL_SECONDS)  # torch caches its answer that long.
        return self.num_nodes_waiting() > 0

    def is_closed(self) -> bool:
        self._poll()
        return self._is_over

    def num_nodes_waiting(self) -> int:
        self._poll()
        return self._waiting

    def end_job(self, code: int) -> None:
        """In an elastic job the others may go on without this node, unless it hosts the store."""
        if self._store is not None and (self._server is not None or self._config.min_nodes == self._config.max_nodes):
            with self._tolerating_outage():
                self._store.set(self._over_key, str(code))
                assert self._handler is not None
                with contextlib.suppress(rendezvous.RendezvousTimeoutError):
                    self._handler.set_closed()
                if self._server is not None:
                    time.sleep(2 * _POLL_SECONDS)

    def disconnect(self) -> None:
        self._handler = self._store = self._round = None
        self._waiting = 0

    def shutdown(self) -> bool:
        self.disconnect()
        self._server = None
        return super().shutdown()

    @property
    def _over_key(self) -> str:
        return f"paceline/{self._config.run_id}/over"

    def _poll(self) -> None:
        if time.monotonic() - self._polled_at < _POLL_SECONDS:
            return
        if self._handler is None or self._store is None or self._round is None:
            with contextlib.suppress(OSError):
                self._is_over = self._is_over or not self._is_listening()
        else:
            with self._tolerating_outage():
                if self._store.check([self._over_key]):
                    self._is_over, self.code_elsewhere = True, int(self._store.get(self._over_key))
                self._round.store.add("paceline/heartbeats", int(not self._has_finished))
                self._waiting = self._handler.num_nodes_waiting()
        self._polled_at = time.monotonic()

    @contextlib.contextmanager
    def _tolerating_outage(self) -> Iterator[None]:
        """The workers may outlast a broken link, and the next round connects anew."""
        try:
            yield
        except CONNECTION_ERRORS:
            self.disconnect()

    @contextlib.contextmanager
    def _explaining_delay(self) -> Iterator[None]:
        note = f"waiting for other nodes to join at {self._config}."
        timer = threading.Timer(_SECONDS_OF_SILENCE, self._job.tell, (note,))
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _serve(self) -> TCPStore | None:
        config = self._config
        if config.is_host is False or (config.is_host is None and not network.is_this_node(config.address)):
            return None
        if not network.is_this_node(config.address):
            self._job.tell(f"this is node 0, but {config.address} is not its address. Check --machine_rank.")
        try:
            return serve_store(config.address, config.port)
        except OSError as error:
            if config.is_host is None:
                return None  # Another launcher on this node was first.
            raise SettingError(
                f"Port {config.port} cannot be used: {error.strerror}. Pass another --main_process_port on every "
                "node, and check that only one has --machine_rank 0."
            ) from None

    def _is_listening(self) -> bool:
        """Raises `OSError` if the node cannot be reached at all."""
        try:
            socket.create_connection((self._config.address, self._config.port), timeout=2).close()
        except ConnectionRefusedError:
            return False
        return True

    def _connect(self) -> DynamicRendezvousHandler:
        config = self._config
        if self._server is None:
            self._wait_for_host()
        host = self._server.host if self._server else config.address
        store = self._store = connect_store(
            host, config.port, timedelta(seconds=config.options.get("read_timeout", 60))
        )
        # torch ranks nodes by this name, and with its store sharing off never uses it as an address.
        name = f"{int(self._server is None)}-{config.node_rank:06}-{socket.gethostname()}"
        if self._server is None:
            name += f"-{network.own_address_towards(config.address)}"
        parameters = rendezvous.RendezvousParameters(
            "c10d", str(config), config.run_id, config.min_nodes, config.max_nodes, name, **config.options
        )
        return create_handler(store, C10dRendezvousBackend(store, config.run_id), parameters)

    def _wait_for_host(self) -> None:
        config, start, has_told = self._config, time.monotonic(), False
        while True:
            try:
                if self._is_listening():
                    return
                problem = "nothing listens there"
            except OSError as error:
                problem = error.strerror or str(error)
            else:
                if self._has_joined:
                    raise RendezvousError(f"The job has ended on the node at {config}.")
            waited = time.monotonic() - start
            if waited > config.options["join_timeout"]:
                raise RendezvousError(
                    f"Cannot reach node 0 at {config}: {problem}. Start the launcher there, and check "
                    "--main_process_ip, --main_process_port and the firewall."
                )
            if waited > 10 and not has_told:
                has_told = True
                self._job.tell(f"waiting for node 0 at {config}: {problem}.")
            time.sleep(0.5)


def open_rendezvous(job: Job) -> Rendezvous:
    return Rendezvous(job) if job.rendezvous.max_nodes == 1 else ClusterRendezvous(job)
