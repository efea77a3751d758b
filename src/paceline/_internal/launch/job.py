"""The description of the processes that a launcher starts."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from paceline._internal.core.settings import Resolved, Setting, platforms
from paceline._internal.core.settings import launching as launch
from paceline._internal.launch.rendezvous_config import RendezvousConfig

T = TypeVar("T")


@dataclass
class Job:
    """Every setting with its value, and what follows from them for this launcher.

    Attributes:
        processes: How many processes this launcher starts.
        environment: What the processes get in addition to the launcher's own environment.
        notes: What the user should know about how the settings were read.
        started_by: The scheduler that gives the processes their ranks, if the launcher does not.
    """

    settings: dict[Setting[Any], Resolved[Any]]
    command: list[str] = field(default_factory=list)
    processes: int = 1
    environment: dict[str, str] = field(default_factory=dict)
    rendezvous: RendezvousConfig = field(default_factory=RendezvousConfig)
    notes: list[str] = field(default_factory=list)
    started_by: str | None = None

    def __getitem__(self, setting: Setting[T]) -> Resolved[T]:
        return self.settings[setting]

    @property
    def is_single_process(self) -> bool:
        return self.processes == self.rendezvous.max_nodes == 1

    @property
    def is_for_sagemaker(self) -> bool:
        return self[launch.COMPUTE_ENVIRONMENT].value == "AMAZON_SAGEMAKER"

    @property
    def is_remote(self) -> bool:
        """Whether the launcher only submits the job, to SageMaker or to a TPU pod."""
        is_for_pod = self[platforms.TPU_USE_CLUSTER].value and not self[platforms.NO_TPU_CLUSTER].value
        return is_for_pod or self.is_for_sagemaker

    def override(self, setting: Setting[T], value: T, source: str) -> None:
        self.settings[setting] = replace(self[setting], value=value, source=source, is_given=True)

    def tell(self, note: str) -> None:
        if not self[launch.QUIET].value:
            print(f"paceline: {note}", file=sys.stderr, flush=True)
