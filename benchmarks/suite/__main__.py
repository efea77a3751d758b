"""Time the same work on Paceline, Accelerate, Lightning Fabric and hand-tuned PyTorch, on a GPU if there is one."""

import argparse
import compileall
import json
import os
import sys
from pathlib import Path

from benchmarks.suite import catalogue, report
from benchmarks.suite.comparison import compare
from benchmarks.suite.hardware import Hardware
from benchmarks.suite.sides import ROOT


def parse_arguments():
    cpu, gpu = (", ".join(each) for each in (catalogue.for_cpus(2, True), catalogue.for_gpus(False, False)))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suite", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"Default on a GPU: {gpu}. On the CPU: {cpu}.")
    parser.add_argument("--rounds", type=int, help="Timed turns of each side. Default: each benchmark's own number.")
    parser.add_argument("--cpu", action="store_true", help="Use the CPU even where there is a GPU.")
    parser.add_argument("--small", action="store_true", help="Shrink the GPU benchmarks, to see that they run.")
    parser.add_argument(
        "--compile", action="store_true", help="Add a side with torch.compile to the GPU training steps."
    )
    parser.add_argument(
        "--against", type=Path, metavar="CHECKOUT", help="Compare with this checkout of Paceline instead."
    )
    parser.add_argument("--folder", help="Where up to 6 GB of temporary files go. Default: the temporary folder.")
    parser.add_argument("--json", type=Path, help="Also write the results here.")
    parser.add_argument("--chart", type=Path, help="Draw the speedups into this image.")
    arguments = parser.parse_args()
    if arguments.rounds is not None and arguments.rounds < 2:
        parser.error("quartiles need at least 2 rounds.")
    if arguments.against and not (arguments.against / "src/paceline").is_dir():
        parser.error(f"{arguments.against} has no src/paceline. Name the root of a checkout.")
    return parser, arguments


def choose(parser, arguments, hardware):
    for_cpus = catalogue.for_cpus(hardware.ranks, on_cpu=not hardware.gpus)
    for_gpus = catalogue.for_gpus(arguments.small, arguments.compile)
    known = for_cpus | for_gpus
    if unknown := set(arguments.names) - set(known):
        parser.error(f"{hardware.name} has no benchmark {', '.join(sorted(unknown))}. Choose from {', '.join(known)}.")
    chosen = {
        name: known[name] for name in arguments.names or (for_gpus if hardware.gpus or arguments.small else for_cpus)
    }
    if arguments.against:
        if commands := [name for name, each in chosen.items() if not each.function]:
            parser.error(f"--against cannot time {', '.join(commands)}, which run installed commands. Name the others.")
        return {name: catalogue.against(each, arguments.against.resolve()) for name, each in chosen.items()}
    return chosen


def main():
    parser, arguments = parse_arguments()
    for name in [name for name in os.environ if name.startswith(("ACCELERATE_", "PACELINE_"))]:
        del os.environ[name]  # The sides run on their defaults.
    for checkout in filter(None, [ROOT, arguments.against]):  # An installed package would have its bytecode.
        compileall.compile_dir(checkout / "src/paceline", quiet=2)
    hardware, results = Hardware.find(arguments.cpu), {}
    chosen = choose(parser, arguments, hardware)
    print(report.introduction(hardware), flush=True)
    for name, benchmark in chosen.items():
        results[name] = compare(benchmark, arguments.rounds or benchmark.rounds, hardware, arguments.folder)
        print(f"\n{report.section(name, results[name])}", flush=True)
        if arguments.json:
            content = {"hardware": hardware.name, "versions": report.versions(), "benchmarks": results}
            arguments.json.write_text(json.dumps(content, indent=1))
    if arguments.chart:
        report.draw(results, hardware.name, arguments.chart)
    if failed := [name for name, result in results.items() if result["problems"]]:
        sys.exit(f"\nThere were problems in {', '.join(failed)}.")


if __name__ == "__main__":
    main()
