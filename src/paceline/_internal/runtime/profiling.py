"""torch's profiler, with one trace per rank."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from paceline._internal.core.errors import SettingError
from paceline._internal.core.kwargs_handlers import KwargsHandler


@dataclasses.dataclass
class ProfileKwargs(KwargsHandler):
    """Arguments of `torch.profiler.profile`.

    Args:
        activities: Names such as `"cpu"` and `"cuda"`. The default is all that this node has.
        schedule_option: Arguments of `torch.profiler.schedule`.
        on_trace_ready: Called with the profiler whenever a trace is complete.
        record_shapes: Record the shapes of each operator's inputs.
        profile_memory: Record the allocation and the release of tensors' memory.
        with_stack: Record the file and the line of each operator.
        with_flops: Estimate the floating-point operations of matrix products and convolutions.
        with_modules: Record the module of each operator. torch does that for TorchScript models only.
        output_trace_dir: Write the latest Chrome trace here, as `profile_RANK.json`.
    """

    activities: list[str] | None = None
    schedule_option: dict[str, int] | None = None
    on_trace_ready: Callable[[profile], object] | None = None
    record_shapes: bool = False
    profile_memory: bool = False
    with_stack: bool = False
    with_flops: bool = False
    with_modules: bool = False
    output_trace_dir: str | os.PathLike[str] | None = None

    def build(self) -> profile:
        """A profiler with these options."""
        known = {name.lower(): activity for name, activity in ProfilerActivity.__members__.items()}
        for name in set(self.activities or ()) - known.keys():
            raise SettingError(f"activities has {name!r}, but the choices are {', '.join(known)}.")
        return profile(
            activities=[known[name] for name in self.activities] if self.activities else None,
            schedule=torch.profiler.schedule(**self.schedule_option) if self.schedule_option else None,
            on_trace_ready=self.on_trace_ready,
            record_shapes=self.record_shapes,
            profile_memory=self.profile_memory,
            with_stack=self.with_stack,
            with_flops=self.with_flops,
            with_modules=self.with_modules,
        )


@contextmanager
def profiled(options: ProfileKwargs, rank: int) -> Iterator[profile]:
    def export(profiler: profile) -> None:
        if options.output_trace_dir is not None:
            os.makedirs(options.output_trace_dir, exist_ok=True)
            profiler.export_chrome_trace(str(Path(options.output_trace_dir, f"profile_{rank}.json")))
        if options.on_trace_ready is not None:
            options.on_trace_ready(profiler)

    with dataclasses.replace(options, on_trace_ready=export).build() as profiler:
        yield profiler
