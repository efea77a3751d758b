"""`paceline env`."""

from __future__ import annotations

import argparse
import os
import platform
import re
from collections.abc import Iterator
from typing import Any

from paceline import __version__
from paceline._internal.cli.parser import add_flag
from paceline._internal.cli.system import package_versions
from paceline._internal.compat import site_switch
from paceline._internal.compat.paths import INTERFACE_VERSION
from paceline._internal.core.errors import SettingError

_RELEVANT_VARIABLE = re.compile(
    r"(ACCELERATE|PACELINE|FSDP|PARALLELISM_CONFIG|NCCL|GLOO|TORCH|PYTORCH|OMP|MKL)_.*|\w+_VISIBLE_DEVICES"
    r"|(LOCAL_)?(RANK|WORLD_SIZE)"
)
_SECRET_NAME = re.compile("TOKEN|SECRET|PASS|CREDENTIAL|AUTH|KEY|^(tpu_env|commands|additional_args)$", re.IGNORECASE)
_SECRET_IN_URL = re.compile(r"(?<=://)[^\s\"]*(?=@)|(?<=\?)[^\s\"]+")
_REFUSED_VALUE = re.compile(r" is .* \(from ")


def register(subparsers: Any) -> None:
    summary = "Print what a bug report needs: versions, hardware and settings, without secrets."
    parser = subparsers.add_parser("env", help=summary, description=summary)
    add_flag(parser, "config_file", "Default: default_config.yaml.", metavar="PATH")
    parser.set_defaults(func=run)


def run(args: argparse.Namespace) -> None:
    drop_in = "enabled" if site_switch.is_enabled() else "not enabled"
    print(f"Paceline: {__version__}, with the interface of Accelerate {INTERFACE_VERSION}; drop-in {drop_in}")
    print(f"Python: {platform.python_version()} on {platform.platform()}")
    variables = [_show(name, value) for name, value in sorted(os.environ.items()) if _RELEVANT_VARIABLE.fullmatch(name)]
    packages = (f"{name} {version}" for name, version in package_versions().items())
    sections = {"Packages": packages, "Hardware": _hardware(), "Config file": _config(args.config_file)}
    for title, lines in (sections | {"Variables": iter(variables or ["none"])}).items():
        print(f"{title}:", *lines, sep="\n  ")


def _hardware() -> Iterator[str]:
    import psutil

    from paceline._internal.core.resources import usable_cores
    from paceline._internal.launch.hardware import find_accelerators, load_torch

    yield f"{usable_cores()} usable cores, {psutil.virtual_memory().total / 2**30:.0f} GiB of memory"
    try:
        torch, (kind, count) = load_torch(), find_accelerators()
        name_of = getattr(torch.get_device_module(kind), "get_device_name", lambda index: kind)
        yield from [f"{kind}:{index} {name_of(index)}" for index in range(count)] or ["no accelerator"]
        backends = [name for name in ("gloo", "nccl", "xccl", "mpi") if torch.distributed.is_backend_available(name)]
        yield f"torch is built for CUDA {torch.version.cuda} and ROCm {torch.version.hip}, with {', '.join(backends)}"
    except Exception as error:  # A broken installation is just what this command is run for.
        yield f"torch failed: {type(error).__name__}: {error}"


def _config(path: str | None) -> Iterator[str]:
    from paceline._internal.core.config_file import find_config

    try:
        config = find_config(path)
    except SettingError as error:
        yield _REFUSED_VALUE.sub(" is (hidden) (from ", str(error))
        return
    yield str(config.path) if config else "none"
    yield from (_show(key, given.value) for key, given in (config.settings if config else {}).items())


def _show(name: str, value: object) -> str:
    return f"{name}={'(hidden)' if _SECRET_NAME.search(name) else _SECRET_IN_URL.sub('(hidden)', str(value))}"
