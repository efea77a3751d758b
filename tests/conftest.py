import os

import pytest

from tests.support.harness import SAFE_ENVIRONMENT, Cases

os.environ.update(SAFE_ENVIRONMENT)


def pytest_collection_finish(session):
    Cases.selected = {(item.module.__file__, item.originalname) for item in session.items}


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
    """Keeps the developer's config file, thread count and choice of GPUs out of a launcher's tests."""
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    for name in ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
