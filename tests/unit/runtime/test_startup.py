"""What processes do before they have a group."""

import pytest
from torch.distributed import HashStore

from paceline._internal.core.errors import SettingError
from paceline._internal.runtime.distributed.startup_barrier import StartupBarrier
from paceline._internal.runtime.environments.detect import RankInfo, detect_rank

pytestmark = pytest.mark.usefixtures("own_home")


def test_the_startup_barrier_counts_nobody_from_an_earlier_attempt():
    store, names = HashStore(), set()
    StartupBarrier(store, RankInfo(0, 3))
    assert not StartupBarrier(store, RankInfo(1, 3)).is_complete()  # These two die while rank 2 is missing.
    for _ in range(2):
        second, third = StartupBarrier(store, RankInfo(1, 3)), StartupBarrier(store, RankInfo(2, 3))
        assert not second.is_complete() and not third.is_complete()
        first = StartupBarrier(store, RankInfo(0, 3))
        assert not second.is_complete() and not first.is_complete() and not third.is_complete()
        assert first.is_complete() and second.is_complete() and third.is_complete()
        assert first.name == second.name == third.name not in names
        names.add(first.name)


def test_mpi_processes_without_local_ranks_do_not_run_as_separate_jobs(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "4")
    monkeypatch.setenv("PMI_RANK", "1")
    with pytest.raises(SettingError, match="MPI has started 4 processes"):
        detect_rank()
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert detect_rank() == RankInfo()
