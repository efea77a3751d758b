"""`paceline estimate-memory`."""

from __future__ import annotations

import argparse
from typing import Any

from paceline._internal.cli.parser import add_flag

_DEFAULT_DTYPES = ("float32", "float16", "int8", "int4")
_NOTES = """Activations and the key-value cache come on top. Training is with Adam, and in 16 bits with mixed precision.
With int8 and int4 the linear layers are quantised, and the rest is in float16."""


def register(subparsers: Any) -> None:
    summary = "Print the memory that a model needs for inference and for training, from its configuration alone."
    parser = subparsers.add_parser("estimate-memory", help=summary, description=summary)
    parser.add_argument(
        "model_name", metavar="MODEL", help="A name on the Hugging Face Hub, a folder or a config.json."
    )
    add_flag(parser, "library_name", "Default: what the config says.", choices=("timm", "transformers"))
    parser.add_argument("--dtypes", nargs="+", choices=(*_DEFAULT_DTYPES, "bfloat16"), default=_DEFAULT_DTYPES)
    add_flag(parser, "trust_remote_code", "Run the modelling code in the model's repository.", action="store_true")
    parser.set_defaults(func=run)


def run(args: argparse.Namespace) -> None:
    from rich.console import Console
    from rich.table import Table

    from paceline._internal.bigmodel.estimate import empty_model, estimate

    model = empty_model(args.model_name, args.library_name, args.trust_remote_code)
    table = Table("dtype")
    for heading in ("Largest layer", "Inference", "Training"):
        table.add_column(heading, justify="right")
    for row in (estimate(model, dtype) for dtype in args.dtypes):
        training = "adapters only" if row.training is None else _readable(row.training)
        table.add_row(row.dtype, _readable(row.largest_layer), _readable(row.inference), training)
    print(f"{args.model_name}: {type(model).__name__}, {sum(each.numel() for each in model.parameters()):,} parameters")
    Console().print(table)
    print(_NOTES)


def _readable(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
