"""Prepared loaders that libraries recognise as torchdata's. Importing this module needs torchdata."""

from __future__ import annotations

from torchdata.stateful_dataloader import StatefulDataLoader

from paceline._internal.data.api import DataLoaderDispatcher, DataLoaderShard


class StatefulDataLoaderShard(DataLoaderShard, StatefulDataLoader):  # type: ignore[misc]
    """A prepared loader that every rank reads through torchdata."""


class StatefulDataLoaderDispatcher(DataLoaderDispatcher, StatefulDataLoader):  # type: ignore[misc]
    """A prepared loader that the main rank reads through torchdata."""
