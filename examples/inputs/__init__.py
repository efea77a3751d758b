"""Reading and checking what the examples are given, and what they need. Nothing in here is about training."""

import argparse
import importlib.util
import math
import random
from collections import Counter
from pathlib import Path

PACKAGES = {"PIL": "pillow", "sklearn": "scikit-learn"}


class InputError(SystemExit):
    """Ends a script with a message, and without a traceback."""


def require(*modules):
    """Ends the script with the install command, if a module is missing."""
    specs = {name: importlib.util.find_spec(name) for name in modules}
    # A mere folder of that name, such as `datasets`, has no origin.
    missing = [PACKAGES.get(name, name) for name, spec in specs.items() if spec is None or spec.origin is None]
    if missing == ["accelerate"]:
        raise InputError("Start this example with `paceline launch`, which supplies `accelerate`.")
    if missing:
        raise InputError(
            'This example needs more packages. In a clone, pip install ".[examples]" adds those of all examples. '
            f"Or run: pip install {' '.join(name for name in missing if name != 'accelerate')}"
        )


def positive(kind):
    """An argparse type for numbers above zero."""

    def number(text):
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a number above 0")
        return kind(text)

    return number


def output_folder(text):
    """An argparse type, so that a wrong path is found before the training and not after it."""
    path = Path(text).expanduser()
    existing = next(each for each in (path, *path.parents) if each.exists())
    if not existing.is_dir():
        raise argparse.ArgumentTypeError(f"{existing} is a file. Name a folder.")
    return path


def class_names(labels, source):
    """The distinct labels, sorted. Each needs one sample to train on, and one to hold out."""
    counts = Counter(labels)
    if len(counts) < 2:
        raise InputError(f"{source} needs at least two classes, and has {list(counts) or 'none'}.")
    for name, count in counts.items():
        if count < 2:
            raise InputError(f"{source} has only one sample of the class {name!r}. Add more, or correct its name.")
    return sorted(counts)


def split(labels):
    """Indices to train on, and a fifth of each class to hold out. Every process and every run gets the same."""
    order = random.Random(0).sample(range(len(labels)), len(labels))
    quota = {label: max(1, count // 5) for label, count in Counter(labels).items()}
    training, held_out = [], []
    for index in order:
        quota[labels[index]] -= 1
        (held_out if quota[labels[index]] >= 0 else training).append(index)
    return training, held_out
