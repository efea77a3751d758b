"""`make test-programs`: a long search for a training program that Paceline gets wrong."""

import argparse
import ast
import sys

from tests.programs.program import Program
from tests.programs.search import ProgramFails, Search


def _field(text):
    name, _, value = text.partition("=")
    if name not in vars(Program()) or not value:
        raise argparse.ArgumentTypeError(f"{text} is not FIELD=VALUE. The fields are {', '.join(vars(Program()))}.")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def _show_progress(done):
    print(f"{done} programs run", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=5000, help="How many different programs to run.")
    parser.add_argument("--seed", type=int, default=1, help="Another seed gives other programs.")
    parser.add_argument("--workers", type=int, default=2, help="How many programs to run at a time.")
    parser.add_argument("fixed", nargs="*", type=_field, metavar="FIELD=VALUE", help="As in processes=2 or loop=zip.")
    arguments = parser.parse_args()
    if min(arguments.count, arguments.workers) < 1:
        parser.error("--count and --workers must be at least 1.")
    try:
        search = Search(**dict(arguments.fixed))
        search.run(arguments.count, arguments.seed, arguments.workers, _show_progress)
    except ProgramFails as failure:
        sys.exit(str(failure))
    print(search.report())


if __name__ == "__main__":
    main()
