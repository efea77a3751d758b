"""`paceline dropin`."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from paceline._internal.compat import site_switch


def register(subparsers: Any) -> None:
    summary = "Make `import accelerate` and the `accelerate` command give Paceline in this whole environment."
    parser = subparsers.add_parser("dropin", help=summary, description=summary)
    parser.add_argument("action", choices=("enable", "disable", "status"))
    parser.set_defaults(func=run)


def run(args: argparse.Namespace) -> None:
    if args.action == "enable":
        site_switch.enable()
    elif args.action == "disable":
        site_switch.disable()
    print(f"The drop-in is {'enabled' if site_switch.is_enabled() else 'disabled'} in {sys.prefix}.")
