"""`paceline doctor`."""

from __future__ import annotations

import argparse
import json
from typing import Any


def register(subparsers: Any) -> None:
    summary = "Read a project without running it, and report each use of accelerate that would fail or differ."
    parser = subparsers.add_parser("doctor", help=summary, description=f"{summary} The exit code is 1 if one fails.")
    parser.add_argument("paths", metavar="PATH", nargs="+", help="A folder, a file, or an installed package's name.")
    parser.add_argument("--json", action="store_true", help="Print the findings as JSON.")
    parser.set_defaults(func=run)


def run(args: argparse.Namespace) -> int:
    from paceline._internal.cli.doctor.findings import Verdict, summary
    from paceline._internal.cli.doctor.scan import Scan, locate

    scan = Scan()
    for root in [root for path in args.paths for root in locate(path)]:
        scan.add(root)
    findings = scan.findings()
    if args.json:
        print(json.dumps({"files": scan.files, "findings": [each.to_dict() for each in findings]}, indent=2))
    else:
        print(*findings, summary(findings, scan.files), sep="\n")
    return int(any(each.verdict is Verdict.FAILS for each in findings))
