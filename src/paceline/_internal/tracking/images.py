"""Images as scripts have them, in the one form that every tracker's library takes."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from paceline._internal.core.errors import SettingError

_CHANNEL_COUNTS = (1, 3, 4)


def listed(images: Any) -> list[Any]:
    """The images of a list or a batch, or one image alone. Arrays and tensors become bytes, as `as_pixels` gives."""
    shape: Any = getattr(images, "shape", ())
    is_batch = len(shape) == 4 or (len(shape) == 3 and {shape[0], shape[-1]}.isdisjoint(_CHANNEL_COUNTS))
    return [portable(each) for each in (images if is_batch or isinstance(images, (list, tuple)) else [images])]


def portable(image: Any) -> Any:
    """Anything but an array or a tensor, such as a PIL image or a path, is left to the library."""
    return as_pixels(image) if isinstance(image, (torch.Tensor, np.ndarray)) else image


def as_pixels(image: Any) -> Any:
    """Bytes, as (height, width, 3 or 4). Floats run from 0 to 1, a range that is widened to hold them all."""
    if isinstance(image, torch.Tensor):
        image = image.detach().cpu()
        image = (image.float() if image.is_floating_point() else image).numpy()
    pixels = np.asarray(image.convert("RGB") if hasattr(image, "convert") else image)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif pixels.ndim == 3 and pixels.shape[-1] not in _CHANNEL_COUNTS:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[-1] not in _CHANNEL_COUNTS:
        raise SettingError(f"An image needs 1, 3 or 4 channels, first or last, but has the shape {np.shape(image)}.")
    if pixels.dtype.kind in "fb":
        pixels = np.nan_to_num(pixels.astype(np.float32), posinf=1, neginf=0)
        least, most = min(pixels.min(), 0), max(pixels.max(), 1)
        pixels = ((pixels - least) / (most - least) * 255).round()
    return pixels.clip(0, 255).astype(np.uint8).repeat(3 if pixels.shape[-1] == 1 else 1, axis=-1)


def as_batch(images: Any) -> Any:
    """Bytes, as (count, height, width, 3). Smaller images are padded with black."""
    each = [as_pixels(image)[..., :3] for image in listed(images)]
    height, width, _ = np.max([image.shape for image in each], axis=0)
    return np.stack([np.pad(one, ((0, height - len(one)), (0, width - one.shape[1]), (0, 0))) for one in each])
