"""Finds the import paths that today's pickles hold. Run as a program, it adds the new ones to pickled_paths.txt."""

import contextlib
import importlib
import inspect
import io
import pickle
import tempfile
from pathlib import Path

from torch.utils.data import DataLoader

from tests.released import samples
from tests.support import public

FILE = Path(__file__).with_suffix(".txt").resolve()


def listed():
    return set(FILE.read_text().split())


def accelerator_with_a_loader():
    accelerator = samples.accelerator(mixed_precision="bf16", global_batch_size=4)
    return accelerator, accelerator.prepare(DataLoader(range(8), batch_size=2))


def current():
    """The paths of the public classes, and of all that the samples and an Accelerator bring with them."""
    paths = set()

    class Recorder(pickle.Pickler):
        def persistent_id(self, value):
            if (isinstance(value, type) or inspect.isfunction(value)) and value.__module__.startswith("paceline."):
                paths.add(f"{value.__module__}:{value.__qualname__}")

    modules = map(importlib.import_module, public.MODULES)
    classes = [each for module in modules for each in vars(module).values() if isinstance(each, type)]
    makers = [sample.make for sample in samples.SAMPLES.values() if sample.ranks == 1]
    Recorder(io.BytesIO()).dump([classes, accelerator_with_a_loader(), *(make() for make in makers)])
    return paths


if __name__ == "__main__":
    importlib.import_module("paceline").install()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        FILE.write_text("".join(f"{path}\n" for path in sorted(listed() | current())))
