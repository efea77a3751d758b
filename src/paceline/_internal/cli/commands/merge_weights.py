"""`paceline merge-weights`."""

from __future__ import annotations

import argparse
from typing import Any

from paceline._internal.cli.parser import add_flag


def register(subparsers: Any) -> None:
    summary = "Join the weights of a sharded checkpoint into one file. They must fit in this node's memory."
    parser = subparsers.add_parser("merge-weights", help=summary, description=summary)
    parser.add_argument("checkpoint_directory", help="A folder of shards, or the checkpoint that holds it.")
    parser.add_argument("output_path", help="The folder for model.safetensors.")
    add_flag(parser, "unsafe_serialization", "Write pytorch_model.bin instead.", action="store_true")
    add_flag(parser, "remove_checkpoint_dir", "Delete the folder of shards afterwards.", action="store_true")
    parser.set_defaults(func=run)


def run(args: argparse.Namespace) -> None:
    from paceline._internal.checkpoint.trainer_format.api import merge_fsdp_weights

    merge_fsdp_weights(
        args.checkpoint_directory, args.output_path, not args.unsafe_serialization, args.remove_checkpoint_dir
    )
    print(f"The weights are in {args.output_path}.")
