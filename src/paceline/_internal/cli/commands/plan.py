"""`paceline plan`."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from paceline._internal.cli.parser import add_flag
from paceline._internal.core.config_file import write_config
from paceline._internal.core.errors import SettingError, UnsupportedError
from paceline._internal.core.settings import Given
from paceline._internal.core.settings.optimizations import MEMORY_BUDGET, OPTIMIZE, bytes_of_budget
from paceline._internal.core.settings.parsers import choice, integer
from paceline._internal.core.sizes import convert_file_size_to_int
from paceline._internal.planning.job import Job

_COUNTS = {
    "num_processes": "The number of devices, on all nodes together.",
    "seq_len": "The tokens in the longest sample.",
    "global_batch_size": "Samples per optimizer step, over all devices.",
}
_HALF_TYPES = {"bf16": "bfloat16", "fp16": "float16"}


def register(subparsers: Any) -> None:
    summary = "List the layouts in which a model's training fits on your devices, from its configuration alone."
    parser = subparsers.add_parser("plan", help=summary, description=summary)
    parser.add_argument("model", metavar="MODEL", help="A name on the Hugging Face Hub, a folder or a config.json.")
    for name, text in _COUNTS.items():
        add_flag(parser, name, text, type=_checked(integer(1)), required=True, metavar="N")
    add_flag(parser, "device_memory", "Of each device, such as 80GB.", type=_checked(_size), required=True)
    add_flag(parser, "devices_per_node", "Default: 8.", type=_checked(integer(1)), default=8, metavar="N")
    add_flag(parser, "reserve", "What tensors leave free, as a share or a size. Default: 10%%.", default="10%")
    precision = _checked(choice("no", "bf16", "fp16"))
    add_flag(parser, "mixed_precision", "no, bf16 or fp16. Default: bf16.", type=precision, default="bf16")
    text = "The type in which the weights are loaded. Default: float32, and under LoRA that of the precision."
    add_flag(parser, "model_dtype", text, choices=("float32", *_HALF_TYPES.values()))
    add_flag(parser, "optimizer", "Default: adamw, fused.", choices=("adamw", "adamw_foreach", "sgd"), default="adamw")
    add_flag(parser, "lora_rank", "Train LoRA adapters of this rank.", type=_checked(integer(1)), metavar="N")
    add_flag(parser, "lora_targets", "The layers to adapt. Default: all linear ones.", nargs="+", default=())
    add_flag(parser, "quantization", "Hold the frozen weights as bitsandbytes does.", choices=("nf4", "int8"))
    add_flag(parser, "optimize", "As in `paceline launch`. The chunked loss is counted.", nargs="?", const="true")
    add_flag(parser, "padded", "Batches have padding, and so attention has a mask.", action="store_true")
    add_flag(parser, "cpu", "Plan for CPU processes, with the CPU's kernels.", action="store_true")
    add_flag(parser, "trust_remote_code", "Run the modelling code in the model's repository.", action="store_true")
    add_flag(parser, "output", "Write the best layout here, as a config file for `paceline launch`.", metavar="FILE")
    add_flag(parser, "overwrite", "Replace that file if it exists.", action="store_true")
    add_flag(parser, "json", "Print JSON in place of the table.", action="store_true")
    parser.set_defaults(func=run)


def run(args: argparse.Namespace) -> int:
    job, output = _job(args), args.output and Path(args.output).expanduser()
    if output and (output.is_dir() or (output.exists() and not args.overwrite)):
        cure = "Name a file in it." if output.is_dir() else "Name another file, or add --overwrite."
        raise SettingError(f"{output} exists. {cure}")
    if sys.platform == "win32":
        raise UnsupportedError("plan needs Linux or macOS. On Windows, run it under WSL.")

    from rich.console import Console
    from rich.progress import track

    from paceline._internal.planning import report
    from paceline._internal.planning.planner import make_plan

    def with_progress(results: Iterable[Any], count: int) -> Iterable[Any]:
        console, is_hidden = Console(stderr=True), not sys.stderr.isatty()
        return track(results, "Simulating", count, auto_refresh=False, console=console, disable=is_hidden)

    with contextlib.redirect_stdout(sys.stderr):  # A model's code may print.
        plan = make_plan(job, with_progress)
    if args.json:
        print(json.dumps(report.as_json(plan), indent=2))
    else:
        report.show(plan)
    if output and not plan.outcomes[0].fits:
        print(f"paceline: {output} is not written, since no layout fits.", file=sys.stderr)
        return 1
    if output:
        write_config(report.launch_config(job, plan.outcomes[0]), output)
        print(f"Wrote {output}. Pass it to `paceline launch` as --config_file.", file=sys.stderr)
    return 0


def _job(args: argparse.Namespace) -> Job:
    for name in ("quantization", "lora_targets"):
        if getattr(args, name) and not args.lora_rank:
            raise SettingError(f"--{name} is for training adapters on frozen weights. Add --lora_rank, such as 16.")
    if args.num_processes > args.devices_per_node and args.num_processes % args.devices_per_node:
        raise SettingError(
            f"{args.num_processes} processes do not fill nodes of {args.devices_per_node} devices. "
            "Give --devices_per_node the number that each of your nodes has."
        )
    half = _HALF_TYPES.get(args.mixed_precision) if args.lora_rank else None
    read: dict[str, Any] = {
        "model_dtype": args.model_dtype or half or "float32",
        "reserve": _reserve(args.reserve, args.device_memory),
        "lora_targets": tuple(name for each in args.lora_targets for name in each.split(",") if name),
        "optimize": _optimizations(args.optimize),
    }
    return Job(**{name: value for name, value in vars(args).items() if name in Job.__dataclass_fields__} | read)


def _optimizations(given: str | None) -> tuple[str, ...]:
    """The plan sets no memory budget, so the config file must not name that optimisation."""
    names = () if given is None else OPTIMIZE.read(Given(given, "from the flag --optimize")).value
    if names == ("memory_budget",):
        raise SettingError("plan lists each layout with every block recomputed and with none. Leave memory_budget out.")
    return tuple(name for name in names if name != "memory_budget")


def _checked(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"it is {text!r}, but it must be {error}.") from None

    return read


def _size(text: str) -> int:
    with contextlib.suppress(ValueError):
        return convert_file_size_to_int(str(MEMORY_BUDGET.parse(text)))
    raise ValueError("a size with its unit, such as 80GB or 80GiB")


def _reserve(text: str, capacity: int) -> int:
    with contextlib.suppress(ValueError):
        is_nothing = text.strip().rstrip("%") == "0"
        if (size := 0 if is_nothing else bytes_of_budget(str(MEMORY_BUDGET.parse(text)), capacity)) < capacity:
            return size
    raise SettingError(f"--reserve is {text!r}, but it must be a part of --device_memory, such as 10% or 4GB.")
