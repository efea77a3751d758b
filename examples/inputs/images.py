"""Labelled images: scikit-learn's digits, or a folder with a subfolder for each class."""

import contextlib
import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import Dataset, Subset

from inputs import InputError, class_names, require, split

SYSTEM_FILES = ("Thumbs.db", "desktop.ini", "__MACOSX")


class Images(Dataset):
    """Gives `(pixels, label)`, with pixels of shape `(3, size, size)` from 0 to 1. Files are read as needed."""

    def __init__(self, images, labels, size):
        self.images, self.labels, self.size = images, labels, size

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index]
        if isinstance(image, Path):
            with _opened(image) as file:
                image = _as_seen(file)
        pixels = np.array(ImageOps.fit(image, (self.size, self.size)).convert("RGB"))
        return torch.from_numpy(pixels).permute(2, 0, 1) / 255, self.labels[index]


def load_images(folder=None, size=None):
    """Images to train on, images to hold out, and the names of the classes."""
    images, labels = _digits() if folder is None else _find_images(Path(folder).expanduser())
    classes = class_names(labels, folder)
    numbers = {name: number for number, name in enumerate(classes)}
    whole = Images(images, [numbers[label] for label in labels], size or (8 if folder is None else 64))
    training, held_out = split(labels)
    return Subset(whole, training), Subset(whole, held_out), classes


def _digits():
    require("sklearn")
    from sklearn.datasets import load_digits

    digits = load_digits()
    return [Image.fromarray(np.uint8(image * 255 / 16)) for image in digits.images], list(map(str, digits.target))


def _find_images(folder):
    layout = "Name a folder with a subfolder for each class, as in pets/cat/1.jpg and pets/dog/2.jpg."
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. {layout}")
    classes = sorted(each for each in folder.iterdir() if each.is_dir() and _is_visible(each, folder))
    names = {each.name.lower() for each in classes}
    if "train" in names and names <= {"train", "test", "val", "valid", "validation"}:
        raise InputError(f"The subfolders of {folder} are splits, and not classes. Name its train folder.")
    if not classes:
        raise InputError(f"{folder} has no subfolders. {layout}")
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    images, labels, others = [], [], [each for each in folder.iterdir() if each.is_file()]
    for subfolder in classes:
        files = sorted(each for each in subfolder.rglob("*") if not each.is_dir() and _is_visible(each, folder))
        found = [each for each in files if each.suffix.lower() in suffixes]
        if not found:
            raise InputError(f"{subfolder} has no images that Pillow reads, such as JPEG or PNG. Add some, or move it.")
        images += found
        labels += [subfolder.name] * len(found)
        others += [each for each in files if each.suffix.lower() not in suffixes]
    if others := sorted(each for each in others if _is_visible(each, folder)):
        warnings.warn(
            f"Files that are no class's images are left out: {len(others)}, such as {others[0]}.", stacklevel=3
        )
    for path in images:
        with _opened(path) as file:
            file.verify()
    return images, labels


def _is_visible(path, folder):
    return not any(part.startswith(".") or part in SYSTEM_FILES for part in path.relative_to(folder).parts)


@contextlib.contextmanager
def _opened(path):
    try:
        with Image.open(path) as file:
            yield file
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path}: {error}. Replace it, or remove it.") from None


def _as_seen(image):
    """Upright, in 8 bits, and on white. A plain `convert` would turn 16 bits white, and transparency black."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        image = Image.fromarray(np.uint8(np.array(image) >> 8))
    elif image.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no known range")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
