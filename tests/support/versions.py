"""For the tests that also run against older libraries, in `make test-older`."""

from importlib.metadata import version

from packaging.version import Version


def transformers_is_at_least(release):
    return Version(version("transformers")) >= Version(release)
