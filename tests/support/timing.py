"""A clock that moves only when a test says so, so that measured times are exact on any machine."""

import contextlib
import json
from pathlib import Path
from unittest import mock

from paceline._internal.loop.metrics.clocks import HostClock


class Time:
    seconds = 1.0

    def passes(self, seconds):
        self.seconds += seconds


@contextlib.contextmanager
def own_time():
    time = Time()
    with mock.patch.object(HostClock, "now", staticmethod(lambda: time.seconds)):
        yield time


def entries(folder, kind=None):
    """The run's record. A strict reader of JSON must take it."""

    def refuse(word):
        raise ValueError(word)

    lines = Path(folder, "paceline-metrics.jsonl").read_text().splitlines()
    return [each for line in lines if kind in (None, (each := json.loads(line, parse_constant=refuse))["kind"])]
