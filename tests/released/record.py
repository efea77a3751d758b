"""Writes the lists, config files and pickles. Run it from the repository's root, with the release first on the path:

    git worktree add ../release 6c16429
    PYTHONPATH=../release/src:. python -m tests.released.record [SAMPLE ...]
    PYTHONPATH=../release/src:. python -m torch.distributed.run --standalone --nproc-per-node 2 -m tests.released.record

A sample that the release cannot pickle, or cannot use afterwards, is reported and left out.
"""

import json
import os
import sys
from pathlib import Path

import torch

from tests.released import interface, samples

# Members of public classes that had no underscore, but served only Paceline's own modules and were never documented.
INTERNAL_MEMBERS = [
    "advances_per_step",
    "around",
    "around_pass",
    "batches",
    "batches_per_round",
    "batches_per_step",
    "check",
    "choose_seed",
    "clip",
    "compresses",
    "configured_precision",
    "connected",
    "control",
    "count",
    "count_steps",
    "cut",
    "deals",
    "dealt_samples",
    "describe",
    "discard_gradients",
    "expect_gradients",
    "feed",
    "fill",
    "follow_precision",
    "fusion",
    "is_from_trainer",
    "is_undivided",
    "joined",
    "lend",
    "library",
    "load",
    "mesh",
    "module",
    "needs_fsdp",
    "number",
    "of",
    "origin",
    "overflowed",
    "owner",
    "package",
    "pads_alone",
    "plain_step",
    "policy_for",
    "prefetch",
    "preload",
    "progress",
    "rounds",
    "scale",
    "sizes",
    "skipping",
    "source_of",
    "steps",
    "stored",
    "take_weights",
    "to_fp8_config",
    "training_error",
    "translate",
    "unload",
    "unselect",
    "use_fused_kernels",
    "uses_side_stream",
    "view",
]


def write_json(path, mapping):
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(mapping.items())]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_interface():
    from paceline.cli.main import build_parser
    from paceline.core.settings import all_settings

    folder = Path(__file__).parent
    names = interface.python_interface()
    write_json(folder / "names.json", {k: v for k, v in names.items() if k.partition(":")[2] not in INTERNAL_MEMBERS})
    write_json(folder / "flags.json", interface.command_line(build_parser()))
    write_json(folder / "settings.json", interface.settings_of(all_settings()))


def record_configs():
    from paceline.core.config_file import BASE_CONFIG, write_config

    from paceline.utils import write_basic_config

    folder = Path(__file__).parent / "configs"
    write_basic_config("bf16", folder / "default.yaml")
    sections = {"fsdp_config": {"fsdp_version": 2}, "commands": ["echo 'caf\xe9\t\u201cdone\u201d'\n//server/share"]}
    for name in ("many_keys.yaml", "many_keys.json"):
        write_config(BASE_CONFIG | {"distributed_type": "FSDP", "num_machines": "2:4"} | sections, folder / name)


def record_pickle(name, rank):
    file = samples.file_of(name, rank)
    try:
        torch.save(samples.SAMPLES[name].make(), file)
        file.with_suffix(".json").write_text(json.dumps(samples.load_and_use(name, rank)) + "\n")
    except Exception as error:
        file.unlink(missing_ok=True)
        print(f"{name} is left out: {error!r}")


def main(names):
    import paceline

    paceline.install()
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if ranks == 1 and not names:
        record_interface()
        record_configs()
    for name in names or samples.SAMPLES:
        if samples.SAMPLES[name].ranks == ranks:
            record_pickle(name, rank)


if __name__ == "__main__":
    main(sys.argv[1:])
