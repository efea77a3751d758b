"""The peak that `plan` gives a layout is what the same job's real tensors take."""

import pytest
import transformers  # noqa: F401 - loaded once, before the harness starts the cases

from paceline import PartialState
from paceline._internal.planning.layouts import Layout
from tests.support.harness import Cases
from tests.support.planning import by_tracker, job_of, planned, real_peak

cases = Cases(__file__)

DDP, FSDP, TP = Layout(dp_replicate=2), Layout(dp_shard=2), Layout(tp=2)
# A layout, a micro-batch, whether batches accumulate, and whether each is reduced.
ESSENTIAL = {
    "DDP": (DDP, 2, False, False),
    "FSDP": (FSDP, 1, False, False),
    "TP": (TP, 2, False, False),
    "FSDP, recomputed": (Layout(dp_shard=2, activation_checkpointing=True), 4, False, False),
}


@cases.recorded(on=[1])
def planned_peaks(folder):
    readings = planned(job_of("llama", folder), ESSENTIAL.values())
    return dict(zip(ESSENTIAL, (each.peak.sum() for each in readings), strict=True))


@cases.recorded(on=[2])
def real_peaks(folder):
    job = job_of("llama", folder / str(PartialState().process_index))
    return {name: real_peak(job, *step, by_tracker) for name, step in ESSENTIAL.items()}


@pytest.mark.parametrize("name", ESSENTIAL)
def test_the_peak_is_within_a_tenth_of_the_real_one(name):
    real = max(each[name] for each in cases.results(real_peaks, 2))
    told = cases.results(planned_peaks, 1)[0][name]
    print(f"{name}: {told / real:.3f} of {real:,} bytes")
    assert told == pytest.approx(real, rel=0.1)
