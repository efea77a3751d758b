"""For the tests that also run against older libraries, in `make test-older`."""

import os
from importlib.metadata import version

import pytest
from packaging.version import Version


def transformers_is_at_least(release):
    return Version(version("transformers")) >= Version(release)


def needs_transformers(release):
    if not transformers_is_at_least(release):
        pytest.skip(f"needs transformers {release}")


def forget_training_arguments():
    """transformers 4 passes its arguments on in variables, which would count for the next Trainer too."""
    if not transformers_is_at_least("5"):
        left = ("FSDP_", "ACCELERATE_DYNAMO_", "ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED", "ACCELERATE_MIXED_")
        for name in [name for name in os.environ if name.startswith(left)]:
            del os.environ[name]
