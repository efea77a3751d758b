"""Local SGD."""

from paceline._internal.accelerator.local_sgd import LocalSGD

__all__ = ["LocalSGD"]
