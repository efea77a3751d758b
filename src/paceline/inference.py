"""Inference across processes."""

from paceline._internal.bigmodel.pipeline import prepare_pippy

__all__ = ["prepare_pippy"]
