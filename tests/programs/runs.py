"""One run of a script in this process, on a rank of Paceline or in plain PyTorch."""

import functools
import itertools
import traceback
import warnings
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from unittest.mock import patch

import torch

from paceline import Accelerator, PacelineError, PacelineWarning
from paceline._internal.loop.coordinator import StepCoordinator
from tests.programs.plain import PlainAccelerator
from tests.programs.script import HEADER


@dataclass
class Run:
    """What a script has done.

    Attributes:
        seen: For each turn of the loop, the samples from each loader.
        refusal: The message of Paceline's error.
        crash: The traceback of any other error.
        passes: By a loader's first sample, the batches of each pass over it. The oracle has only those of shuffled
            loaders that were trained on.
        noise: All that `randn` has returned.
    """

    weights: list = field(default_factory=list)
    step: int = 0
    seen: list = field(default_factory=list)
    metrics: list = field(default_factory=list)
    warnings: list = field(default_factory=list)
    refusal: str = ""
    crash: str = ""
    has_stopped: bool = False
    passes: dict = field(default_factory=lambda: defaultdict(list))
    noise: list = field(default_factory=list)


def with_paceline(script, folder=None, stops=False):
    run, batches, batch_begins = Run(), weakref.WeakKeyDictionary(), StepCoordinator.batch_begins

    def randn(*shape):
        noise = torch.randn(*shape)
        run.noise.append(noise.tolist())
        return noise

    # A wrapper around the loader would change the stack, from which Paceline tells the script's loops apart.
    def noted_batch(self, iteration, batch):
        if iteration not in batches:
            batches[iteration] = []
            run.passes[next(iter(iteration.loader.dataset))].append(batches[iteration])
        batches[iteration].append(batch.tolist())
        batch_begins(self, iteration, batch)

    with patch.object(StepCoordinator, "batch_begins", noted_batch):
        names = _execute(script, run, Accelerator=Accelerator, randn=randn, folder=folder, stops=stops)
        accelerator = names.get("accelerator")
        names.clear()  # This closes the iterators that the script still holds.
        if accelerator is not None and not run.crash:
            accelerator.end_training()
            accelerator.free_memory()
    return run


def with_plain_pytorch(script, ranks):
    """`ranks` are the runs to take the shuffles and the noise from."""
    run, noise = Run(), zip(*(each.noise for each in ranks), strict=False)
    orders = {
        loader: [_in_turn(batches) for batches in zip(*(each.passes[loader] for each in ranks), strict=False)]
        for loader in ranks[0].passes
    }

    def randn(*shape):
        """Noise for a batch is that of all ranks, joined. Noise for a weight is the first rank's."""
        zeros = torch.zeros(*shape)
        drawn = torch.cat([torch.tensor(each) for each in next(noise, [zeros.tolist()])])[: len(zeros)]
        return drawn if drawn.shape == zeros.shape else zeros

    stand_in = functools.partial(PlainAccelerator, len(ranks), orders)
    names = _execute(script, run, Accelerator=stand_in, randn=randn, stops=False)
    trained = {id(batch) for turn in names.get("seen", ()) for batch in turn}
    for loader, batches in names["accelerator"].passes:
        if loader.shuffles and any(id(each) in trained for each in batches):
            run.passes[loader.samples[0]].append([each.tolist() for each in batches])
    return run


def _in_turn(batches_by_rank):
    turns = itertools.zip_longest(*batches_by_rank, fillvalue=[])
    return [sample for turn in turns for batch in turn for sample in batch]


def _execute(script, run, **replaced):
    names = {}
    exec(HEADER, names)
    names |= replaced
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            exec(compile(script, "<script>", "exec"), names)
        except SystemExit:
            run.has_stopped = True
        except PacelineError as error:
            run.refusal = str(error)
        except Exception:
            run.crash = traceback.format_exc(limit=-6)
    run.warnings = [str(each.message) for each in caught if issubclass(each.category, PacelineWarning)]
    run.weights = [value for each in names.get("weights", ()) for value in each.flatten().tolist()]
    run.step, run.metrics = names.get("step", 0), names.get("metrics", [])
    run.seen = [[batch.tolist() for batch in turn] for turn in names.get("seen", ())]
    return names
