"""Time the same work on Paceline, Accelerate, Lightning Fabric and hand-tuned PyTorch, on a GPU if there is one."""

import argparse
import compileall
import json
import os
from pathlib import Path

import paceline
from benchmarks.suite import report
from benchmarks.suite.catalogue import catalogue
from benchmarks.suite.conductor import compare
from benchmarks.suite.hardware import Hardware


def main():
    names = [work.name for work in catalogue(2, on_cpu=True)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suite", description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"Default: all of {', '.join(names)}.")
    parser.add_argument("--rounds", type=int, help="Timed turns of each side. Default: each work's own number.")
    parser.add_argument("--cpu", action="store_true", help="Use the CPU even where there is a GPU.")
    parser.add_argument("--folder", help="Where 1 GB of temporary files go. Default: the temporary folder.")
    parser.add_argument("--json", type=Path, help="Also write the results here.")
    parser.add_argument("--chart", type=Path, help="Draw the speeds into this image.")
    arguments = parser.parse_args()
    if unknown := set(arguments.works) - set(names):
        parser.error(f"there is no work {', '.join(sorted(unknown))}. Choose from {', '.join(names)}.")
    if arguments.rounds is not None and arguments.rounds < 2:
        parser.error("quartiles need at least 2 rounds.")
    for name in [name for name in os.environ if name.startswith(("ACCELERATE_", "PACELINE_"))]:
        del os.environ[name]  # The sides run on their defaults.
    # An installed package has its bytecode, and an editable one may not.
    compileall.compile_dir(Path(paceline.__file__).parent, quiet=2)
    hardware, results = Hardware.find(arguments.cpu), {}
    works = catalogue(hardware.processes, on_cpu=not hardware.gpus)
    if unsuited := set(arguments.works) - {work.name for work in works}:
        parser.error(f"{', '.join(sorted(unsuited))} cannot be measured on {hardware.name}. Pass --cpu.")
    print(f"On {hardware.name}. Speed is the first side's time over this side's, turn by turn.\n\n{report.HEADER}")
    for work in works:
        if work.name in (arguments.works or names):
            results[work.name] = compare(work, arguments.rounds or work.rounds, hardware, arguments.folder)
            print(*report.rows(results[work.name]), sep="\n", flush=True)
            if arguments.json:
                arguments.json.write_text(json.dumps({"hardware": hardware.name, "works": results}, indent=1))
    if arguments.chart:
        report.draw(results, hardware.name, arguments.chart)


if __name__ == "__main__":
    main()
