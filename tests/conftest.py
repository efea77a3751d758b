import math
import os

import pytest

from tests.support.gpus import hide_gpus, simulate_a_gpu
from tests.support.harness import SAFE_ENVIRONMENT, Cases

os.environ.update(SAFE_ENVIRONMENT)
hide_gpus()


def pytest_addoption(parser):
    parser.addoption("--simulate", action="store_true", help="Run the GPU tests on a simulated device.")
    parser.addoption("--spawn", action="store_true", help="Start CPU ranks in the way of ranks that share a GPU.")
    parser.addoption("--case-seconds", type=float, default=math.inf, help="Stop any case that takes longer.")
    parser.addoption("--deadline", type=float, default=math.inf, help="Stop all cases at this Unix time.")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: uses the machine's GPUs if it has any, and is part of `make test-gpu`")
    Cases.always_spawn, Cases.most_seconds_per_case = config.option.spawn, config.option.case_seconds
    Cases.deadline = config.option.deadline
    if config.option.simulate:
        simulate_a_gpu()


def pytest_collection_finish(session):
    running = [item for item in session.items if not any(mark.args[0] for mark in item.iter_markers("skipif"))]
    Cases.selected = {(item.module.__file__, item.originalname) for item in running}


@pytest.fixture(autouse=True)
def no_leaked_settings():
    def settings():
        return {name: value for name, value in os.environ.items() if name.startswith(("ACCELERATE_", "PACELINE_"))}

    before = settings()
    yield
    assert settings() == before, "the test left settings in the environment"


@pytest.fixture(autouse=True)
def no_scheduler(monkeypatch):
    """The tests may themselves run in a cluster's job."""
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "PMI_")):
            monkeypatch.delenv(name)


@pytest.fixture
def own_home(tmp_path, monkeypatch):
    """Keeps the developer's config file and thread count out of a launcher's tests."""
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
