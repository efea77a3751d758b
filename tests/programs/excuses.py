"""Every warning and error that a program may get. Any other fails it, and so does one of these without its cause."""

import re
from collections.abc import Callable
from typing import NamedTuple

from tests.programs import parts

# What a run is compared with.
PLAIN, OTHER_RANKS, UNBROKEN = "plain PyTorch", "the run on one process", "the unbroken run"
ANY = (PLAIN, OTHER_RANKS, UNBROKEN)
_RESUMED = "The resumed run may differ from an unbroken one: "


class Excuse(NamedTuple):
    """A message of Paceline's.

    Attributes:
        has_cause: Whether a program does what the message says.
        covers: The comparisons whose difference a warning explains. An error ends the program, so it needs none.
    """

    name: str
    pattern: str
    has_cause: Callable
    covers: tuple = ()


def _leaves_a_step(p):
    return p.accumulates and p.loop in parts.COUNT_OWN_BATCHES


def _zips_unlike_steps(p):
    """A short step of one loader meets another step of the other."""
    if not (p.global_batches and p.zips):
        return False
    lengths = {p.samples // p.batch_size, p.other_samples // p.batch_size}
    ending = [min(lengths)] if p.loop == "zip" else lengths
    return len(lengths) > 1 and any(each % p.global_batches for each in ending)


WARNINGS = [
    Excuse(
        "zero_grad while accumulating",
        r"zero_grad\(\) comes before optimizer.step|thrown away, as model.zero_grad",
        lambda p: (
            p.accumulates
            and (
                p.zero_grad == "by the model, at each batch"
                or (p.zero_grad == "before backward" and p.accumulation > 1)
            )
        ),
        ANY,
    ),
    Excuse(
        "saved in the middle of a step",
        r"middle of (gradient )?accumulation",
        lambda p: p.accumulation > 1 and (p.stops_mid_step or p.stop == "after an epoch"),
        (UNBROKEN,),
    ),
    Excuse("unfinished step", r"left an optimizer step unfinished", lambda p: p.global_batches and _leaves_a_step(p)),
    Excuse(
        "resumed with an unknown position",
        _RESUMED + "the script trains on batches that no open loop",
        lambda p: p.loop in {*parts.HOLD_BATCHES, "first batches"},
        (UNBROKEN,),
    ),
    Excuse(
        "resumed behind a prefetcher",
        _RESUMED + "the loop had fetched more",
        lambda p: p.loop == "prefetch",
        (UNBROKEN,),
    ),
    Excuse("resumed in a cycle", _RESUMED + "itertools.cycle repeats", lambda p: "cycle" in p.loop, (UNBROKEN,)),
    Excuse(
        "resumed with several loops over one loader",
        _RESUMED + "the script trains on one loader in several loops",
        lambda p: p.loop == "twice",
        (UNBROKEN,),
    ),
    Excuse(
        "resumed past the code after a loop",
        _RESUMED + "it was saved on an epoch's last batch",
        lambda p: p.evaluation == "after each epoch" and p.evaluated == "training loader",
        (UNBROKEN,),
    ),
    Excuse(
        "idle evaluation",
        r"half or more of this loader's batches were padding",
        lambda p: p.global_batches and p.processes + p.resumes_on_others > 1 and (p.evaluation or p.loop == "list"),
    ),
]

ERRORS = [
    Excuse(
        "batch held under global_batch_size",
        r"backward must be called inside a loop|needs its backward call before the next is fetched",
        lambda p: p.global_batches and p.loop in {*parts.HOLD_BATCHES, "first batches"},
    ),
    Excuse("zipped steps differ", r"Two loaders are under way whose steps differ", _zips_unlike_steps),
]


def find(table, message, program):
    return next((each for each in table if re.search(each.pattern, message) and each.has_cause(program)), None)
