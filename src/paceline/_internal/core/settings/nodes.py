"""Settings of jobs on several nodes."""

from __future__ import annotations

from typing import Any

from paceline._internal.core.errors import suggestion
from paceline._internal.core.settings.parsers import boolean, choice, integer, text
from paceline._internal.core.settings.setting import Setting

_TOPIC = "Several nodes"
_BACKENDS = choice("static", "c10d")
_RENDEZVOUS_OPTIONS = {
    **dict.fromkeys(("timeout", "join_timeout", "last_call_timeout", "close_timeout", "read_timeout"), integer(1)),
    **dict.fromkeys(("heartbeat_timeout", "keep_alive_interval", "keep_alive_max_attempt"), integer(1)),
    "is_host": boolean,
    "rdzv_backend": _BACKENDS,
    "rdzv_endpoint": text,
    "rdzv_id": text,
}


def _count_or_range(value: Any) -> int | str:
    try:
        counts = [integer(1)(part) for part in text(value).split(":")]
    except ValueError:
        counts = []
    if len(counts) not in (1, 2) or counts != sorted(counts):
        raise ValueError("a whole number of at least 1, or a range such as 2:4")
    return counts[0] if counts[0] == counts[-1] else f"{counts[0]}:{counts[1]}"


def _rendezvous_options(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        value = dict(pair.partition("=")[::2] for pair in text(value).split(",") if pair.strip())
    options = {}
    for written, given in value.items():
        key = written.strip()
        if key not in _RENDEZVOUS_OPTIONS:
            nearest = suggestion(key, _RENDEZVOUS_OPTIONS).rstrip("?")
            raise ValueError(f"key=value pairs with keys among {', '.join(_RENDEZVOUS_OPTIONS)}.{nearest}".rstrip("."))
        try:
            options[key] = _RENDEZVOUS_OPTIONS[key](given)
        except ValueError as error:
            raise ValueError(f"such that {key} is {error}") from None
    return options


NUM_MACHINES: Setting[int | str] = Setting(
    "num_machines", _count_or_range, 1, "How many, or an elastic range such as 2:4.", _TOPIC
)
MACHINE_RANK: Setting[int | None] = Setting("machine_rank", integer(0), None, "This node's number, from 0.", _TOPIC)
MAIN_PROCESS_IP: Setting[str | None] = Setting("main_process_ip", text, None, "Node 0's name or address.", _TOPIC)
MAIN_PROCESS_PORT = Setting(
    "main_process_port", integer(0, 65535), 0, "Default: 29500, or on one node a free port.", _TOPIC
)
RDZV_BACKEND = Setting(
    "rdzv_backend", _BACKENDS, "static", "static: you number the nodes. c10d: they number themselves.", _TOPIC
)
RDZV_CONF: Setting[dict[str, Any]] = Setting(
    "rdzv_conf", _rendezvous_options, {}, "Options such as join_timeout=600,last_call_timeout=30.", _TOPIC
)
SAME_NETWORK = Setting(
    "same_network", boolean, False, "Not needed: each node finds its own route to node 0.", _TOPIC, switch=True
)
MPIRUN_HOSTFILE: Setting[str | None] = Setting(
    "mpirun_hostfile", text, None, "Start the processes on these hosts with mpirun.", _TOPIC, section="mpirun_config"
)
