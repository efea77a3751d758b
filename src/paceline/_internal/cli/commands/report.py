"""`paceline report`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from paceline._internal.core.errors import SettingError


def register(subparsers: Any) -> None:
    summary = "Write one HTML page with the loss, the speed and the events of a run that had --report_every."
    parser = subparsers.add_parser("report", help=summary, description=summary)
    parser.add_argument("folder", metavar="RUN_FOLDER", help="The run's project_dir, or Trainer's output_dir.")
    parser.add_argument("-o", "--output", help="The file to write. Default: report.html in the run's folder.")
    parser.set_defaults(func=run)


def run(args: argparse.Namespace) -> None:
    from paceline._internal.cli.report.page import render
    from paceline._internal.cli.report.run import Run, find_record

    record = find_record(args.folder)
    output = Path(args.output).expanduser() if args.output else record.parent
    if output.is_dir():
        output /= "report.html"
    if output.exists() and output.samefile(record):
        raise SettingError(f"{output} is the run's record. Give --output another name, such as report.html.")
    page = render(Run(record), record.resolve().parent.name)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise SettingError(f"Cannot write {output}: {error.strerror}. Choose another place with --output.") from None
    print(f"The report is in {output}.")
