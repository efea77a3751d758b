"""`paceline to-fsdp2`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from paceline._internal.cli.parser import add_flag
from paceline._internal.core.config_file import ConfigFile, load_config_from_file, write_config
from paceline._internal.core.errors import SettingError
from paceline._internal.core.settings import fsdp

_WITHOUT_EFFECT = (fsdp.BACKWARD_PREFETCH, fsdp.BACKWARD_PREFETCH_POLICY, fsdp.USE_ORIG_PARAMS)


def register(subparsers: Any) -> None:
    summary = "Rewrite a config file's FSDP settings from version 1 to version 2. The run stays the same."
    parser = subparsers.add_parser("to-fsdp2", help=summary, description=summary)
    add_flag(parser, "config_file", "The file to convert.", required=True)
    add_flag(parser, "output_file", "Where to write. Default: over the config file.")
    parser.add_argument("--overwrite", action="store_true", help="Replace a file that exists.")
    parser.set_defaults(func=run)


def run(args: argparse.Namespace) -> None:
    config = load_config_from_file(args.config_file)
    output = Path(args.output_file).expanduser() if args.output_file else config.path
    if output.exists() and not args.overwrite:
        raise SettingError(f"{output} exists. Pass --overwrite to replace it, or name a new file with --output_file.")
    write_config(convert(config), output)
    for note in config.notes:
        print(f"The new file leaves this out: {note}")
    print(f"The FSDP2 config is in {output}.")


def convert(config: ConfigFile) -> dict[str, Any]:
    content = config.to_dict()
    if content.get("distributed_type") != "FSDP" and "fsdp_config" not in content:
        raise SettingError(f"{config.path} does not use FSDP, so there is nothing to convert.")
    section = content["fsdp_config"] = dict(content.get("fsdp_config", {}))
    reshard = section.get(fsdp.RESHARD_AFTER_FORWARD.name, True)
    strategy = section.pop(fsdp.SHARDING_STRATEGY.name, reshard if isinstance(reshard, str) else None)
    section[fsdp.RESHARD_AFTER_FORWARD.name] = strategy in fsdp.RESHARDING_STRATEGIES if strategy else reshard
    if section.get(fsdp.VERSION.name) != 2:
        section.setdefault(fsdp.STATE_DICT_TYPE.name, "FULL_STATE_DICT")  # The versions' defaults differ.
    if section.get(fsdp.STATE_DICT_TYPE.name) == "LOCAL_STATE_DICT":
        section[fsdp.STATE_DICT_TYPE.name] = "SHARDED_STATE_DICT"
    section[fsdp.VERSION.name] = 2
    for setting in _WITHOUT_EFFECT:
        section.pop(setting.name, None)
    if strategy in ("NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2") and "parallelism_config" not in content:
        content["parallelism_config"] = _layout(config, strategy)
    return content


def _layout(config: ConfigFile, strategy: str) -> dict[str, int]:
    """Version 2 says with sizes what these strategies said."""
    ranks = config.content.get("num_processes")
    copies = ranks if strategy == "NO_SHARD" else config.content.get("num_machines", 1)
    if not ranks or ranks % copies:
        raise SettingError(
            f"{config.path} has {strategy}, which becomes sizes in parallelism_config. "
            "Give it a num_processes that is a multiple of num_machines."
        )
    return {"parallelism_config_dp_replicate_size": copies, "parallelism_config_dp_shard_size": ranks // copies}
